//! `keiki file`: the files of a saved sandbox.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use clap::Subcommand;
use keiki_sandbox::{FileInfo, FileKind, Sandbox, printable};
use serde_json::json;

use crate::notice;
use crate::resumed::{Effect, Saved};
use crate::signals::Signals;
use crate::trail::Trail;

/// How soon a watch notices a signal.
const SIGNAL_LATENCY: Duration = Duration::from_millis(200);

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Copy a file to standard output
    Read(Target),
    /// Replace or make a file from standard input, and save the snapshot
    Write(Target),
    /// Describe a file, as JSON
    Stat(Target),
    /// List a directory
    #[command(visible_alias = "ls")]
    List(Tree),
    /// Move a file or a directory, and save the snapshot
    #[command(visible_alias = "mv")]
    Move {
        #[command(flatten)]
        target: Target,
        /// Its new path
        to: PathBuf,
    },
    /// Remove a file, or a directory with all that is in it, and save the snapshot
    #[command(visible_alias = "rm")]
    Remove(Target),
    /// Let the snapshot's processes run, and print their changes as lines of JSON
    Watch(Tree),
}

#[derive(clap::Args)]
pub(crate) struct Target {
    #[command(flatten)]
    saved: Saved,
    /// A path in its guest; a relative one starts where jobs do
    path: PathBuf,
    /// Use this user's rights [default: the template's user]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Tree {
    #[command(flatten)]
    target: Target,
    /// Take in the directories beneath it too
    #[arg(short, long)]
    recursive: bool,
}

impl Tree {
    fn depth(&self) -> u32 {
        if self.recursive { u32::MAX } else { 0 }
    }
}

pub(crate) fn main(command: &Command, signals: &Signals) -> Result<u8> {
    let (target, effect) = match command {
        Command::Read(target) | Command::Stat(target) => (target, Effect::Looks),
        Command::List(tree) | Command::Watch(tree) => (&tree.target, Effect::Looks),
        Command::Move { target, .. } | Command::Remove(target) => (target, Effect::Changes),
        Command::Write(target) => (target, Effect::ChangesByInput),
    };
    let work = |sandbox: &mut Sandbox, trail: &Trail| {
        record(command, target, trail)?;
        perform(command, target, sandbox, signals)
    };
    target.saved.resume(effect, signals, work).or_else(|error| {
        let is_unread = (error.downcast_ref::<io::Error>())
            .is_some_and(|it| it.kind() == ErrorKind::BrokenPipe);
        if is_unread && effect == Effect::Looks {
            Ok(128 + libc::SIGPIPE as u8)
        } else {
            Err(error)
        }
    })
}

fn record(command: &Command, target: &Target, trail: &Trail) -> Result<()> {
    let (action, to) = match command {
        Command::Read(_) => ("read", Path::new("")),
        Command::Write(_) => ("write", Path::new("")),
        Command::Move { to, .. } => ("move", &**to),
        Command::Remove(_) => ("remove", Path::new("")),
        Command::Stat(_) | Command::List(_) | Command::Watch(_) => return Ok(()),
    };
    let [path, to] = [&*target.path, to].map(Path::to_string_lossy);
    let user = target.user.as_deref().unwrap_or_default();
    trail.begin(
        "file",
        &json!({"action": action, "path": path, "to": to, "user": user}),
    )
}

fn perform(
    command: &Command,
    target: &Target,
    sandbox: &mut Sandbox,
    signals: &Signals,
) -> Result<()> {
    let (path, mut output) = (&target.path, BufWriter::new(io::stdout()));
    let mut files = match &target.user {
        Some(user) => sandbox.files().user(user),
        None => sandbox.files(),
    };
    match command {
        Command::Read(_) => _ = io::copy(&mut files.open(path, 0)?, &mut output)?,
        Command::Write(_) => {
            let mut file = files.create(path)?;
            io::copy(&mut io::stdin(), &mut file)?;
            file.finish()?;
        }
        Command::Stat(_) => writeln!(output, "{:#}", object(&files.stat(path)?))?,
        Command::List(tree) => {
            for file in files.list(path, tree.depth())? {
                writeln!(output, "{}", row(&file?))?;
            }
        }
        Command::Move { to, .. } => files.rename(path, to)?,
        Command::Remove(_) => files.remove(path)?,
        Command::Watch(tree) => {
            let mut watch = files.watch(path, tree.depth())?;
            notice("watching");
            while !watch.is_over() && signals.status().is_none() {
                if let Some(it) = watch.next(sandbox, Some(Instant::now() + SIGNAL_LATENCY))? {
                    writeln!(
                        output,
                        "{}",
                        json!({ "change": it.change, "path": it.path.to_string_lossy() })
                    )?;
                    output.flush()?;
                }
            }
        }
    }
    Ok(output.flush()?)
}

fn kind(file: &FileInfo) -> &'static str {
    match file.kind {
        FileKind::File => "file",
        FileKind::Directory => "directory",
        FileKind::Link => "link",
        _ => "other",
    }
}

fn modified(file: &FileInfo) -> String {
    humantime::format_rfc3339_seconds(file.modified.max(SystemTime::UNIX_EPOCH)).to_string()
}

fn object(file: &FileInfo) -> serde_json::Value {
    json!({
        "path": file.path.to_string_lossy(),
        "kind": kind(file),
        "bytes": file.bytes,
        "mode": format!("{:04o}", file.mode),
        "uid": file.uid,
        "gid": file.gid,
        "modified": modified(file),
        "target": file.target.as_deref().map(Path::to_string_lossy),
    })
}

fn row(file: &FileInfo) -> String {
    let shown = |path: &Path| printable(path.as_os_str().as_bytes());
    let target = file
        .target
        .as_deref()
        .map(|it| format!(" -> {}", shown(it)));
    format!(
        "{:9}  {:04o}  {:>11}  {:>12}  {}  {}{}",
        kind(file),
        file.mode,
        format!("{}:{}", file.uid, file.gid),
        file.bytes,
        modified(file),
        shown(&file.path),
        target.unwrap_or_default()
    )
}

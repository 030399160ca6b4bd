//! `keiki sandbox exec` and `shell`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use keiki_client::{Client, Command, Event, Process};
use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::consts::SIGPIPE;

use crate::signals::Signals;
use crate::terminal::{self, Raw, Resizes};

const INPUT_BYTES: usize = 256 << 10;

#[derive(Default, clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// The sandbox's id
    id: String,
    #[command(flatten)]
    env: Variables,
    /// Run as this user
    #[arg(short, long)]
    user: Option<String>,
    /// Start in this directory of the guest
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Forward standard input even if it is a terminal
    #[arg(short, long)]
    interactive: bool,
    /// Give the command a terminal, and yours to it
    #[arg(short, long)]
    tty: bool,
    /// A program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Default, clap::Args)]
pub(super) struct Variables {
    /// Set a variable, or pass on one of yours; may be repeated
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
}

impl Variables {
    pub(super) fn resolve(&self) -> Result<BTreeMap<String, String>> {
        let mut variables = BTreeMap::new();
        for entry in &self.env {
            let (name, value) = entry
                .split_once('=')
                .map_or((&**entry, None), |it| (it.0, Some(it.1.to_owned())));
            ensure!(!name.is_empty(), "--env {entry:?} names no variable");
            let own = || env::var_os(name).map(|it| it.to_string_lossy().into());
            variables.extend(value.or_else(own).map(|it| (name.into(), it)));
        }
        Ok(variables)
    }
}

impl Args {
    pub(super) fn shell(id: &str, user: Option<String>) -> Self {
        Self {
            id: id.into(),
            user,
            tty: keiki_emulator::is_terminal(io::stdin()),
            interactive: true,
            command: ["sh", "-c", r#"exec "$(command -v bash || echo sh)""#]
                .map(Into::into)
                .into(),
            ..Self::default()
        }
    }

    pub(super) fn run(&self, client: &Client, signals: &Signals) -> Result<u8> {
        let (resizes, size) = (Resizes::catch()?, terminal::size());
        let mut command = Command {
            argv: self.command.clone(),
            env: self.env.resolve()?,
            user: self.user.clone(),
            directory: self.workdir.clone(),
            has_input: self.interactive || self.tty || terminal::is_piped(),
            terminal: self.tty.then_some((size.rows, size.columns)),
        };
        if let Some(kind) = env::var("TERM").ok().filter(|_| self.tty) {
            command.env.entry("TERM".into()).or_insert(kind);
        }
        let mut running = super::running(client, &self.id)?.start(&command)?;
        let (_raw, process) = (self.tty.then(Raw::enter), running.process.clone());
        let (bell, has_terminal) = (signals.own_bell()?, self.tty);
        thread::Builder::new()
            .spawn(move || watch(&process, &bell, has_terminal.then_some(&resizes)))?;
        if command.has_input {
            let process = running.process.clone();
            thread::Builder::new().spawn(move || feed(&process))?;
        }
        loop {
            let written = match running.event()? {
                Event::Stdout(bytes) => io::stdout()
                    .write_all(&bytes)
                    .and_then(|()| io::stdout().flush()),
                Event::Stderr(bytes) => io::stderr().write_all(&bytes),
                Event::Ended(status) => return Ok(status),
            };
            if let Err(error) = written {
                let _ = running.process.terminate();
                return match error.kind() {
                    ErrorKind::BrokenPipe => Ok(128 + SIGPIPE as u8),
                    _ => Err(error).context("cannot write the command's output"),
                };
            }
        }
    }
}

/// A failure here means that the command has ended, which its events tell.
fn feed(process: &Process) -> Result<()> {
    let mut buffer = vec![0; INPUT_BYTES];
    while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
        process.write(buffer.split_at(count).0)?;
    }
    Ok(process.close_input()?)
}

/// Passes on each change of size, until a signal asks keiki to stop.
fn watch(process: &Process, bell: &OwnedFd, resizes: Option<&Resizes>) -> Result<()> {
    loop {
        let mut sources = vec![PollFd::new(bell, PollFlags::IN)];
        sources.extend(resizes.map(|it| PollFd::new(it, PollFlags::IN)));
        rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
        if sources.first().is_some_and(|it| !it.revents().is_empty()) {
            return Ok(process.terminate()?);
        } else if let Some(size) = resizes.and_then(Resizes::take) {
            process.resize((size.rows, size.columns))?;
        }
    }
}

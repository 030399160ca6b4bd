//! What `keiki run` keeps of a sandbox when its job has ended: a patch, files, a snapshot.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
use keiki_sandbox::{
    Changes, Home, Masked, PatchOptions, Sandbox, Snapshot, Treatment, WorkspaceMode, printable,
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::notice;
use crate::trail::Trail;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Results", group = ArgGroup::new("changes").multiple(true))]
pub(super) struct Args {
    /// Write the workspace's changes to FILE, as a git patch
    #[arg(long, value_name = "FILE", group = "changes")]
    pub(super) patch: Option<PathBuf>,
    /// Write the changed files themselves into DIR
    #[arg(long, value_name = "DIR", group = "changes")]
    output: Option<PathBuf>,
    /// Put new files in those even if git would ignore them
    #[arg(long, requires = "changes")]
    include_ignored: bool,
    /// Write the code's figures and other results into DIR, as files
    #[arg(long, value_name = "DIR")]
    pub(super) artifacts: Option<PathBuf>,
    /// Save the sandbox as it is at the end, in place of any snapshot of that name
    #[arg(long, value_name = "NAME")]
    pub(super) save: Option<String>,
}

/// What there is to tell about the workspace.
#[derive(Default)]
pub(super) struct Kept {
    masked: Vec<Masked>,
    changes: Option<Changes>,
    /// How many changed paths went nowhere.
    thrown_away: u64,
}

impl Args {
    /// Refuses now what would otherwise fail after the job. Returns the directories to write in.
    pub(super) fn prepare(
        &self,
        home: &Home,
        workspace: Option<&Path>,
        mode: WorkspaceMode,
    ) -> Result<Vec<PathBuf>> {
        ensure!(
            mode == WorkspaceMode::Copy || (self.patch.is_none() && self.output.is_none()),
            "--patch and --output need the workspace mode copy, and this one is {mode}"
        );
        (self.save.iter()).try_for_each(|name| Snapshot::check_name(home, name))?;
        let mut writable = Vec::from_iter(self.artifacts.clone());
        if let Some(path) = &self.patch {
            ensure!(
                path != "-",
                "--patch needs a file; /dev/stdout is standard output"
            );
            ensure!(
                !path.is_dir(),
                "cannot write the patch to {path:?}: it is a directory"
            );
            if let Some(path) = replaceable(path) {
                draft_beside(&path)?;
                writable.push(parent_of(&path).into());
            } else {
                // The emulated host has standard streams of its own, but no other descriptor.
                ensure!(
                    path.exists(),
                    "cannot write the patch to {path:?}, which is not open here; name a file"
                );
            }
        }
        if let Some(path) = &self.output {
            let made = fs::create_dir_all(path).and_then(|()| NamedTempFile::new_in(path));
            let whole = made.and_then(|_| path.canonicalize());
            let whole = whole.with_context(|| format!("cannot write in {path:?}"))?;
            let workspace = workspace.and_then(|it| it.canonicalize().ok());
            ensure!(
                workspace.is_none_or(|workspace| !workspace.starts_with(&whole)),
                "--output {path:?} holds the workspace; use --patch, or the mode write-through"
            );
            writable.push(whole);
        }
        Ok(writable)
    }

    pub(super) fn wants_changes(&self) -> bool {
        self.patch.is_some() || self.output.is_some()
    }

    /// A job that was killed has spoilt the sandbox, which then replaces no snapshot.
    pub(super) fn save(
        &self,
        home: &Home,
        sandbox: &mut Sandbox,
        trail: &Trail,
        is_spoilt: bool,
    ) -> Result<()> {
        let Some(name) = &self.save else {
            return Ok(());
        };
        if is_spoilt && Snapshot::list(home)?.contains(name) {
            notice(format_args!(
                "kept the snapshot {name:?} as it was, since the job was killed"
            ));
            return Ok(());
        }
        let saved = sandbox.save_as(name).map(|_| trail.note_save(name));
        saved.with_context(|| format!("cannot save the snapshot {name:?}"))
    }

    /// Tries both parts, so that one failure loses no other, and returns the first.
    pub(super) fn write(
        &self,
        sandbox: &mut Sandbox,
        trail: &Trail,
        is_copy: bool,
        kept: &mut Kept,
    ) -> Result<()> {
        let mut options = PatchOptions::default();
        options.include_ignored = self.include_ignored;
        if is_copy && self.save.is_none() && !self.wants_changes() {
            kept.thrown_away = sandbox.workspace_changes().unwrap_or(0);
        }
        let patch = (self.patch.as_ref()).map(|path| {
            write_patch(sandbox, &options, path).inspect(|_| trail.note_file("patch", path))
        });
        let files = (self.output.as_ref()).map(|path| {
            let changes = sandbox.write_changes(&options, path)?;
            let details = json!({"path": path.to_string_lossy(), "written": changes.written.len()});
            trail.note("output", &details);
            Ok(changes)
        });
        let mut outcome = Ok(());
        for part in [patch, files].into_iter().flatten() {
            match part {
                Ok(changes) => _ = kept.changes.get_or_insert(changes),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    /// For a sandbox that has gone with its changes.
    pub(super) fn tell_of_loss(&self) {
        for path in self.patch.iter().chain(&self.output) {
            notice(format_args!(
                "wrote nothing to {path:?}, which is as it was"
            ));
        }
    }
}

impl Kept {
    pub(super) fn ask_for_masked(&mut self, sandbox: &mut Sandbox) {
        // A sandbox that has been ended has nothing more to say.
        self.masked = sandbox.masked().unwrap_or_default();
    }

    pub(super) fn tell(&self) {
        for Masked {
            path, treatment, ..
        } in &self.masked
        {
            notice(match treatment {
                Treatment::Hidden => format!("hid {} from the guest", shown(path)),
                Treatment::Tracked => format!("did not mask {}, since git tracks it", shown(path)),
                _ => format!("masked the secrets in {}", shown(path)),
            });
        }
        for (path, why) in self.changes.iter().flat_map(|it| &it.withheld) {
            notice(format_args!(
                "left out the change to {}: {why}",
                shown(path)
            ));
        }
        if let Some(count @ 1..) = self.changes.as_ref().map(|it| it.ignored) {
            notice(format_args!(
                "left out {count} new file{} that git ignores; --include-ignored keeps them",
                plural(count)
            ));
        }
        if let count @ 1.. = self.thrown_away {
            notice(format_args!(
                "threw away the changes to {count} path{} in the workspace; --patch FILE keeps them",
                plural(count)
            ));
        }
    }

    pub(super) fn masked_json(&self) -> Value {
        let each = |it: &Masked| json!({ "path": it.path.to_string_lossy(), "treatment": it.treatment.to_string() });
        self.masked.iter().map(each).collect()
    }

    pub(super) fn changes_json(&self) -> Value {
        let texts =
            |paths: &[PathBuf]| Value::from_iter(paths.iter().map(|it| it.to_string_lossy()));
        json!(self.changes.as_ref().map(|changes| json!({
            "written": texts(&changes.written),
            "deleted": texts(&changes.deleted),
            "withheld": Value::from_iter(changes.withheld.iter().map(|it| (it.0.to_string_lossy(), it.1))),
            "ignored": changes.ignored,
        })))
    }
}

/// A file appears whole or not at all. A pipe or a terminal gets the bytes as they come.
fn write_patch(sandbox: &mut Sandbox, options: &PatchOptions, path: &Path) -> Result<Changes> {
    let failure = || format!("cannot write the patch to {path:?}");
    let mut fill = |file: &File| -> Result<Changes> {
        let mut output = BufWriter::new(file);
        let changes = sandbox.write_patch(options, &mut output)?;
        Ok(output.flush().map(|()| changes)?)
    };
    let Some(path) = replaceable(path) else {
        let stream = File::options()
            .append(true)
            .open(path)
            .with_context(failure)?;
        return fill(&stream).with_context(failure);
    };
    let draft = draft_beside(&path)?;
    let changes = fill(draft.as_file()).with_context(failure)?;
    draft.as_file().sync_all().with_context(failure)?;
    draft.persist(&path).with_context(failure)?;
    Ok(changes)
}

/// The regular file that `path` names or would name, unless it stands for an open descriptor.
pub(crate) fn replaceable(path: &Path) -> Option<PathBuf> {
    let streams = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];
    match path.canonicalize() {
        _ if streams.iter().any(|it| path.starts_with(it)) => None,
        Ok(whole) => whole.is_file().then_some(whole),
        Err(_) => Some(path.into()),
    }
}

fn draft_beside(path: &Path) -> Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder
        .prefix(".keiki-")
        .permissions(fs::Permissions::from_mode(0o666));
    (builder.tempfile_in(parent_of(path)))
        .with_context(|| format!("cannot write the patch to {path:?}"))
}

fn parent_of(path: &Path) -> &Path {
    path.parent()
        .filter(|it| *it != "")
        .unwrap_or(Path::new("."))
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_bytes())
}

fn plural(count: u64) -> &'static str {
    if count == 1 { "" } else { "s" }
}

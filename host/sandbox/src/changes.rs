//! What a guest has done to its workspace, and what it was kept from seeing there.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keiki_patch::{Change, Kind, Side, Summary, Trees};
use keiki_protocol::{Refresh, Request};
use keiki_workspace::{self as workspace, Binding, Review};

use crate::attachment::open_directory;
use crate::{Error, PatchOptions, Result, Sandbox, Treatment, WorkspaceMode};

/// How long the guest has to hand over what is still in its shared mappings.
const FLUSH_TIME: Duration = Duration::from_secs(30);

/// The paths, relative to the workspace, that went into a patch or were left out of it. The guest
/// chose them: show them with [`printable`](crate::printable).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Changes {
    /// The files and links that were made or changed.
    pub written: Vec<PathBuf>,
    /// Those that were deleted.
    pub deleted: Vec<PathBuf>,
    /// How many new files were left out because git would ignore them.
    pub ignored: u64,
    /// Those that were left out for another reason, and the reason.
    pub withheld: Vec<(PathBuf, &'static str)>,
}

/// A workspace's changes, for `git apply`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Patch {
    /// The diff, which is empty if nothing has changed.
    pub bytes: Vec<u8>,
    /// What it holds and lacks.
    pub changes: Changes,
}

/// A file or directory that the masks apply to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Masked {
    /// Where it is in the guest. Show it with [`printable`](crate::printable).
    pub path: PathBuf,
    /// What the guest saw of it.
    pub treatment: Treatment,
}

impl Sandbox {
    /// How many paths the guest has changed in a copied workspace.
    pub fn workspace_changes(&mut self) -> Result<u64> {
        self.check_alive()?;
        Ok(self.monitor.workspace_changes()?)
    }

    /// The files with secrets that the guest has come across so far.
    pub fn masked(&mut self) -> Result<Vec<Masked>> {
        self.check_alive()?;
        let layout = &self.attachment.layout;
        let place = |it: workspace::Masked| {
            let path = layout.guest_directory(it.mount)?.join(path_of(&it.path));
            let treatment = it.treatment;
            Some(Masked { path, treatment })
        };
        Ok(self
            .monitor
            .masked()?
            .into_iter()
            .filter_map(place)
            .collect())
    }

    /// The changes to a copied workspace as a git patch, less new files that git would ignore.
    pub fn patch(&mut self) -> Result<Patch> {
        let mut bytes = Vec::new();
        let changes = self.write_patch(&PatchOptions::default(), &mut bytes)?;
        Ok(Patch { bytes, changes })
    }

    /// Writes the changes to a copied workspace as a git patch. The guest goes on meanwhile.
    pub fn write_patch(
        &mut self,
        options: &PatchOptions,
        output: &mut dyn Write,
    ) -> Result<Changes> {
        self.review(|trees| keiki_patch::write_patch(trees, options, output))
    }

    /// Writes the files that a patch would make or change beneath `directory`.
    pub fn write_changes(&mut self, options: &PatchOptions, directory: &Path) -> Result<Changes> {
        self.review(|trees| keiki_patch::write_files(trees, options, directory))
    }

    fn review(
        &mut self,
        write: impl FnOnce(&mut dyn Trees) -> std::result::Result<Summary, keiki_patch::Error>,
    ) -> Result<Changes> {
        let mode = self.attachment.layout.mode;
        if mode != WorkspaceMode::Copy {
            return Err(Error::Invalid(format!(
                "only a workspace in the mode copy has changes to give, and this one is {mode}"
            )));
        }
        self.wake()?;
        // A guest that does not answer still has its files looked at.
        self.session
            .tell(&Request::Refresh(Refresh { flush: true }));
        self.ask(&Request::Ping, FLUSH_TIME)?;

        let changes = self
            .monitor
            .seal_workspace()
            .map_err(Error::from)
            .and_then(|state| {
                let mut trees = Reviewed(Review::open(state, self.binding()?)?);
                let summary = write(&mut trees)?;
                Ok(Changes::new(summary, trees.0.withheld()))
            });
        let released = self.monitor.release();
        changes.and_then(|changes| Ok(released.map(|()| changes)?))
    }

    /// The monitor's directories, for this process to look at.
    fn binding(&self) -> Result<Binding> {
        let own = |fd: BorrowedFd<'_>| {
            fd.try_clone_to_owned()
                .map_err(Error::system("copy a descriptor"))
        };
        let attachment = &self.attachment;
        Ok(Binding {
            mode: attachment.layout.mode,
            directory: attachment.root(None).map(own).transpose()?,
            scratch: Some(self.open_scratch()?),
            packs: (self.packs.iter().map(|it| own(it.file().as_fd()))).collect::<Result<_>>()?,
            mounts: (attachment.mounts.iter().map(|it| own(it.as_fd()))).collect::<Result<_>>()?,
            quota: attachment.layout.quota,
            masks: attachment.layout.masks.clone(),
        })
    }

    pub(crate) fn open_scratch(&self) -> Result<OwnedFd> {
        let path = self.origin.home.scratch().join(self.monitor.scratch());
        open_directory("read the workspace's changes in", &path)
    }
}

impl Changes {
    fn new(summary: Summary, masked: Vec<Vec<u8>>) -> Self {
        let (written, deleted): (Vec<_>, _) =
            (summary.changed.iter()).partition(|it| it.after.is_some());
        let paths = |changes: Vec<&Change>| changes.iter().map(|it| path_of(&it.path)).collect();
        let masked = masked.into_iter().map(|path| (path, "it is masked"));
        let withheld = masked.chain(summary.refused);
        Self {
            written: paths(written),
            deleted: paths(deleted),
            ignored: summary.ignored,
            withheld: withheld.map(|(path, why)| (path_of(&path), why)).collect(),
        }
    }
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

struct Reviewed(Review);

impl Trees for Reviewed {
    fn changes(&mut self) -> io::Result<Vec<Change>> {
        let kind = |kind| match kind {
            workspace::Kind::File => Kind::File,
            workspace::Kind::Executable => Kind::Executable,
            workspace::Kind::Link => Kind::Link,
        };
        let change = |it: workspace::Change| Change {
            path: it.path,
            before: it.before.map(kind),
            after: it.after.map(kind),
        };
        Ok(self.0.changes()?.into_iter().map(change).collect())
    }

    fn read(&mut self, side: Side, path: &[u8]) -> io::Result<Option<(u64, Box<dyn Read + '_>)>> {
        let side = match side {
            Side::Before => workspace::Side::Before,
            Side::After => workspace::Side::After,
        };
        self.0.read(side, path)
    }
}

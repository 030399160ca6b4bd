//! Changes to a guest's files, as they happen.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Instant;

use keiki_protocol::{Change, ChangeKind};

use super::path_of;
use super::streams::{Progress, Task};
use crate::{Result, Sandbox};

/// What has happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FileChange {
    /// It has appeared, or been moved here.
    Created,
    /// Its contents have changed.
    Written,
    /// It has been removed.
    Removed,
    /// It has been moved away.
    Moved,
    /// Its mode, owner or times have changed.
    Attributes,
    /// Changes beneath it came faster than they were taken, and some are lost.
    Overflow,
}

/// One change. The guest chose its path: show that with [`printable`](crate::printable).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileEvent {
    /// What happened.
    pub change: FileChange,
    /// To what.
    pub path: PathBuf,
}

/// A watch in one sandbox, which is free for other calls meanwhile. Its changes are no events of
/// [`Sandbox::next_event`].
#[must_use = "a watch goes on until it is stopped"]
pub struct Watch(Progress);

impl Watch {
    pub(super) fn new(mut task: Task<'_>) -> Result<Self> {
        match task.message::<Change>()? {
            Some(_ready) => Ok(Self(task.release())),
            None => Err(task.failure(ErrorKind::InvalidData.into())),
        }
    }

    /// The next change. There is none if `limit` passes first, or if the watch [is over](Self::is_over).
    pub fn next(
        &mut self,
        sandbox: &mut Sandbox,
        limit: Option<Instant>,
    ) -> Result<Option<FileEvent>> {
        loop {
            let Some(Change { kind, path }) = self.0.take_message()? else {
                if self.0.has_ended()? || !self.0.advance(sandbox, limit)? {
                    return Ok(None);
                }
                continue;
            };
            let change = match ChangeKind::try_from(kind) {
                Ok(ChangeKind::Created) => FileChange::Created,
                Ok(ChangeKind::Written) => FileChange::Written,
                Ok(ChangeKind::Removed) => FileChange::Removed,
                Ok(ChangeKind::Moved) => FileChange::Moved,
                Ok(ChangeKind::Attributes) => FileChange::Attributes,
                Ok(ChangeKind::Overflow) => FileChange::Overflow,
                Ok(ChangeKind::Ready) | Err(_) => continue,
            };
            let path = path_of(path);
            return Ok(Some(FileEvent { change, path }));
        }
    }

    /// Whether the watched path itself has gone, and all its changes have been taken.
    pub fn is_over(&self) -> bool {
        self.0.outcome.is_some()
    }

    /// Ends the watch.
    pub fn stop(self, sandbox: &mut Sandbox) {
        sandbox.abandon(self.0.id);
    }
}

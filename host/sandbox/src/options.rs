//! What a caller chooses for one sandbox.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use crate::attachment::Attachment;
use crate::layout::Layout;
use crate::{Masks, Network, Prefetch, Result, WorkspaceMode};

/// What is particular to one sandbox.
///
/// A snapshot that was saved with a workspace brings its own directories, paths, mode, quota and
/// masks. A directory given here then stands in for the saved one, and must have the same files.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The directory that the guest sees as its workspace. Without one, that is the template's
    /// [own](crate::Template::workspace_from) or else starts out empty.
    pub workspace: Option<PathBuf>,
    /// A directory of the image to use as the workspace, where it is, in place of the template's.
    pub workspace_from: Option<PathBuf>,
    /// What becomes of the guest's writes there.
    pub workspace_mode: WorkspaceMode,
    /// Where the guest sees it, and where jobs start, if not at `/workspace`.
    pub workspace_path: Option<PathBuf>,
    /// Further directories, which the guest can only read.
    pub mounts: Vec<Mount>,
    /// How much data the guest may add to the workspace, if not the snapshot's or 16 GiB.
    pub quota_bytes: Option<u64>,
    /// How many files and directories it may add, if not the snapshot's or 1,048,576.
    pub inodes: Option<u64>,
    /// The files whose secrets the guest does not see.
    pub masks: Masks,
    /// Whether to resume a snapshot although files that its guest had read have changed since.
    /// [`Sandbox::changed_since_save`](crate::Sandbox::changed_since_save) then lists them.
    pub accept_changes: bool,
    /// What the guest may reach.
    pub network: Network,
    /// Gets the guest's serial console. The guest waits while it is full.
    pub console: Option<Arc<OwnedFd>>,
    /// Whether to map the snapshot's working set before the guest runs.
    pub prefetch: Prefetch,
}

/// A directory of the host that the guest can read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mount {
    /// On the host.
    pub directory: PathBuf,
    /// Where the guest sees it.
    pub path: PathBuf,
}

impl Mount {
    /// Shows `directory` at `path`.
    pub fn new(directory: impl Into<PathBuf>, path: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            path: path.into(),
        }
    }
}

impl Options {
    /// Says whether a clone of a template could have these directories.
    pub fn check(&self) -> Result<()> {
        Attachment::open(Layout::default().with(self)?).map(drop)
    }
}

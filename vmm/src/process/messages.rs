//! What an owner, its launcher and its monitors say to each other. All are of one release.

use std::io;
use std::path::PathBuf;

use keiki_snapshot::{Layer, MemoryMap, PageSet, WorkingSet};
use keiki_workspace::{Binding, Masked, Masks, Mode, Quota, State};
use serde::{Deserialize, Serialize};

use super::channel::Rights;
use crate::error::Error;
use crate::jail::Ids;
use crate::{BootConfig, Statistics, Stop};

pub(super) const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The first message to a new process of the launcher's executable. Every answer from such a
/// process is a `Result<_, Failure>`.
#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    /// With the root image's pieces, the disk's layers, and then the kernel or the memory's layers.
    /// The answer is the jail's layers.
    Launch {
        release: String,
        place: Place,
        pieces: usize,
        disk: Option<MemoryMap>,
        origin: Origin,
    },
    /// Answers with the jail's layers from inside it, and exits.
    Probe(Place),
    /// With a directory. The answer comes with a detached mount of it.
    Detach { read_only: bool },
    /// Answers from inside a new user namespace, and stays there.
    HoldUserNamespace,
}

/// Where on the host a launcher keeps its monitors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    /// The directory for their workspaces' changes.
    pub scratch: PathBuf,
    /// The parent of their cgroups. Without one, the launcher looks above its own.
    pub cgroup: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Origin {
    Boot(BootConfig),
    Snapshot {
        state: Vec<u8>,
        memory_map: MemoryMap,
        working_set: WorkingSet,
    },
}

/// What a launcher is asked once it has started.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Spawn(Spawn),
    KeepHot,
}

/// Asks the launcher for a monitor. The descriptors are the monitor's channel, then those that the
/// fields announce. The answer is a process id and a scratch directory's name, with a pidfd.
#[derive(Serialize, Deserialize)]
pub(super) struct Spawn {
    pub(super) kept_connection: bool,
    pub(super) console: bool,
    pub(super) disk_top: bool,
    pub(super) switchboard: bool,
    pub(super) workspace: Option<Bind>,
    pub(super) files_as: Option<Ids>,
    pub(super) prefetch: Prefetch,
}

/// The descriptors are those that the fields announce, in their order.
#[derive(Serialize, Deserialize)]
pub(super) struct Bind {
    pub(super) mode: Mode,
    pub(super) directory: bool,
    pub(super) mounts: usize,
    pub(super) packs: usize,
    pub(super) quota: Quota,
    pub(super) masks: Masks,
}

impl Bind {
    /// The scratch directory is the monitor's to add.
    pub(super) fn receive(self, rights: &mut Rights) -> io::Result<Binding> {
        Ok(Binding {
            mode: self.mode,
            directory: rights.take_if(self.directory)?,
            mounts: rights.take_many(self.mounts)?,
            packs: rights.take_many(self.packs)?,
            scratch: None,
            quota: self.quota,
            masks: self.masks,
        })
    }
}

/// With the socket for the kept connection, then the layers, the packs, and the disk as for
/// [`Request::ReleaseDisk`].
#[derive(Serialize, Deserialize)]
pub(super) struct RollBack {
    pub(super) state: Vec<u8>,
    pub(super) memory_map: MemoryMap,
    pub(super) differences: PageSet,
    pub(super) is_recent: bool,
    pub(super) packs: usize,
    pub(super) disk: Option<MemoryMap>,
}

/// What a monitor says that it has saved. None of it has been checked.
#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    /// The CPUs and devices.
    pub state: Vec<u8>,
    /// The pages that went to the layer's file.
    pub layer: Layer,
    /// Whether the machine now runs on that file, so that later changes count from there.
    pub is_mapped: bool,
    /// Pages that the guest has no use for, whatever the layers beneath hold.
    pub free: PageSet,
    /// How the scratch disk differs from its layers. The blocks are in its top.
    pub disk: Layer,
}

/// What a clone does about its snapshot's working set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Prefetch {
    /// Maps it before the guest runs.
    #[default]
    On,
    /// Ignores it.
    Off,
    /// Ignores it, and records a new one.
    Record,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// With the socket.
    Connect {
        port: u32,
        keep: bool,
    },
    Bind(Bind),
    Changes,
    Masked,
    Console,
    Statistics,
    /// With the layer's file.
    Save {
        also: PageSet,
    },
    ChangedPages,
    /// With the layer's file.
    Stage {
        pages: PageSet,
        also: PageSet,
    },
    Capture,
    SealWorkspace,
    Release,
    /// With the layers that the map describes and then a top, if the disk is to move to those.
    ReleaseDisk(Option<MemoryMap>),
    RollBack(RollBack),
    WorkingSet,
}

/// The answer to a request or, for the last three, the monitor's last message at any time.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply<Text = String> {
    Done,
    Changes(u64),
    Console(Vec<u8>),
    Statistics(Statistics),
    Masked(Vec<Masked>),
    Pages(PageSet),
    Saved(Saved),
    Workspace(Box<State>),
    RolledBack { is_mapped: bool },
    WorkingSet(WorkingSet),
    Refused(Failure),
    Stopped { why: Stop, console: Vec<u8> },
    Failed(Failure),
    Died(Text),
}

/// Why a launcher or a monitor did not do as it was asked.
///
/// The message may come from a monitor that a guest has broken into: show it as untrusted text.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The class of the failure.
    pub kind: FailureKind,
    /// What failed and why.
    pub message: String,
}

/// What a [`Failure`] is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// The kernel file cannot be booted.
    Kernel,
    /// The snapshot cannot be restored on this host.
    Snapshot,
    /// The guest has stopped for good.
    Stopped {
        /// The last of its console's output.
        console: Vec<u8>,
    },
    /// Anything else.
    Other,
}

impl Failure {
    pub(super) fn other(message: impl Into<String>) -> Self {
        Self {
            kind: FailureKind::Other,
            message: message.into(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
        let message: Vec<_> = causes.map(ToString::to_string).collect();
        Self {
            message: message.join(": "),
            kind: match error {
                Error::Kernel(_) => FailureKind::Kernel,
                Error::Incompatible(_) | Error::InvalidState(_) => FailureKind::Snapshot,
                Error::Config(_) | Error::System { .. } => FailureKind::Other,
            },
        }
    }
}

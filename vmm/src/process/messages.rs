//! What an owner, its launcher and its monitors say to each other. All are of one release.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use keiki_snapshot::{Layer, MemoryMap, WorkingSet};
use keiki_workspace::Mode;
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
    /// With the root image and then the kernel or the layers. The answer is the jail's layers.
    Launch {
        release: String,
        place: Place,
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
/// fields announce. The answer is a process id, with a pidfd.
#[derive(Serialize, Deserialize)]
pub(super) struct Spawn {
    pub(super) kept_connection: bool,
    pub(super) console: bool,
    pub(super) workspace: Option<Bind>,
    pub(super) files_as: Option<Ids>,
    pub(super) prefetch: Prefetch,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Bind {
    pub(super) mode: Mode,
    /// Whether a directory comes with the message.
    pub(super) directory: bool,
}

impl Bind {
    pub(super) fn receive(self, rights: &mut Rights) -> io::Result<(Mode, Option<OwnedFd>)> {
        Ok((self.mode, rights.take_if(self.directory)?))
    }
}

/// What a clone does about its snapshot's working set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    Console,
    Statistics,
    /// With the layer's file.
    Save {
        whole: bool,
    },
    WorkingSet,
}

/// The answer to a request or, for the last three, the monitor's last message at any time.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply<Text = String> {
    Done,
    Changes(u64),
    Console(Vec<u8>),
    Statistics(Statistics),
    Saved { state: Vec<u8>, layer: Layer },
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

//! What can keep a sandbox from being made or used.

use std::io;
use std::path::{Path, PathBuf};

use keiki_vmm::{Failure, FailureKind};

use crate::text::{last_lines, printable};
use crate::{Outcome, Reason};

/// The result of a call to this library.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of keiki's own. A job that fails is an [`Outcome`] instead.
///
/// Text that came from a guest has had its control characters escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument cannot be used, for the reason given.
    #[error("{0}")]
    Invalid(String),
    /// No template has this name.
    #[error("there is no template named {0:?}; `keiki template list` shows those that exist")]
    UnknownTemplate(String),
    /// No snapshot has this name.
    #[error("there is no snapshot named {0:?}; `keiki snapshot list` shows those that exist")]
    UnknownSnapshot(String),
    /// These files of the host, which a snapshot's guest had read, are no longer what they were.
    #[error("{} changed since the snapshot was saved", some_of(.0))]
    HostFilesChanged(Vec<PathBuf>),
    /// A workspace's files cannot be saved or read.
    #[error(transparent)]
    Workspace(#[from] keiki_workspace::Error),
    /// A workspace's changes cannot be written.
    #[error(transparent)]
    Patch(#[from] keiki_patch::Error),
    /// A template's files are not as they were written.
    #[error("the template {name:?} is damaged: {problem}; `keiki template build {name}` mends it")]
    DamagedTemplate {
        /// The template.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A warm snapshot could not be used. It is only a cache, so it has been removed.
    #[error(
        "the warm snapshot was unusable and has been removed, so the next run will make another"
    )]
    Discarded(#[source] Box<Error>),
    /// A stored snapshot cannot be read or written.
    #[error(transparent)]
    Snapshot(#[from] keiki_snapshot::Error),
    /// A snapshot is whole, and cannot be restored here.
    #[error("{0}")]
    Unrestorable(String),
    /// A kernel is not one that a sandbox can boot.
    #[error("cannot boot {path:?}: {problem}")]
    Kernel {
        /// The kernel's file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The guest has stopped, hangs, or does not follow the protocol. Its sandbox is gone.
    #[error("{what}{}", last_lines("its console ended with", console))]
    Crashed {
        /// What happened.
        what: String,
        /// The last of the console's output, as the guest wrote it.
        console: Vec<u8>,
    },
    /// A job that keiki itself needed, such as a build's step or an interpreter, has failed.
    #[error("{what} {how}{}", last_lines("it said", output))]
    Failed {
        /// Which job.
        what: &'static str,
        /// How it ended.
        how: String,
        /// The last of its output, as the guest wrote it.
        output: Vec<u8>,
    },
    /// A template's start command did not pass its readiness check in time.
    #[error(
        "the start command was not ready within {seconds} s{}",
        last_lines("it said", output)
    )]
    NotReady {
        /// The time that it had.
        seconds: f64,
        /// The last of its output, as the guest wrote it.
        output: Vec<u8>,
        /// The last check's failure.
        source: Box<Error>,
    },
    /// A part of a recipe could not be carried out.
    #[error("{place}")]
    Step {
        /// Its file and line, or its flag.
        place: String,
        /// What went wrong there.
        source: Box<Error>,
    },
    /// A recipe is wrong.
    #[error(transparent)]
    Recipe(#[from] keiki_recipe::Error),
    /// A network policy is wrong, or its proxy cannot start.
    #[error(transparent)]
    Egress(#[from] keiki_egress::Error),
    /// An image cannot be fetched or pushed.
    #[error(transparent)]
    Oci(#[from] keiki_oci::Error),
    /// The guest could not work on one of its files.
    #[error("cannot {action} {path:?} in the guest")]
    GuestFile {
        /// A verb.
        action: &'static str,
        /// Its object.
        path: PathBuf,
        /// The guest's reason.
        source: io::Error,
    },
    /// A port of the guest cannot be reached.
    #[error("cannot connect to port {port} of the guest")]
    Port {
        /// Its number.
        port: u16,
        /// The guest's reason.
        source: io::Error,
    },
    /// The launcher or a monitor has failed.
    #[error("{0}")]
    Monitor(String),
    /// The guest kernel could not be built.
    #[error(transparent)]
    KernelBuild(#[from] keiki_kernel::Error),
    /// A root image could not be built or opened.
    #[error(transparent)]
    Image(#[from] keiki_rootfs::Error),
    /// A tool, a download or the cache of a build has failed, or the build was cancelled.
    #[error(transparent)]
    Build(#[from] keiki_toolchain::Error),
    /// The file system refused.
    #[error("cannot {action} {path:?}")]
    File {
        /// A verb.
        action: &'static str,
        /// Its object.
        path: PathBuf,
        /// The system's reason.
        source: io::Error,
    },
    /// Some other system call failed.
    #[error("cannot {action}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The system's reason.
        source: io::Error,
    },
}

fn some_of(paths: &[PathBuf]) -> String {
    const SHOWN: usize = 5;
    let shown = Vec::from_iter(paths.iter().take(SHOWN).map(|path| format!("{path:?}"))).join(", ");
    match paths.len() {
        1 => format!("{shown} has"),
        ..=SHOWN => format!("{shown} have"),
        count => format!("{shown} and {} more have", count - SHOWN),
    }
}

impl Error {
    /// Whether a [build](crate::Build) has stopped because its caller asked for that.
    pub fn is_cancelled(&self) -> bool {
        use keiki_toolchain::Error::Cancelled;
        match self {
            Self::Step { source, .. } => source.is_cancelled(),
            Self::Build(Cancelled)
            | Self::KernelBuild(keiki_kernel::Error::Toolchain(Cancelled))
            | Self::Image(keiki_rootfs::Error::Toolchain(Cancelled))
            | Self::Oci(keiki_oci::Error::Cancelled) => true,
            _ => false,
        }
    }

    pub(crate) fn failed(what: &'static str, outcome: Outcome, output: impl Into<Vec<u8>>) -> Self {
        let how = match (outcome.error, outcome.reason) {
            (Some(why), _) => format!("did not start: {why}"),
            (_, Reason::Timeout) => "ran out of time".into(),
            (_, Reason::Oom) => "ran out of memory".into(),
            _ => format!("failed with status {}", outcome.status),
        };
        let output = output.into();
        Self::Failed { what, how, output }
    }

    pub(crate) fn at(self, place: &impl ToString) -> Self {
        match self {
            // It names its own place.
            Self::Recipe(_) => self,
            _ => Self::Step {
                place: place.to_string(),
                source: self.into(),
            },
        }
    }

    pub(crate) fn into_io(self) -> io::Error {
        match &self {
            Self::GuestFile { source, .. } => io::Error::new(source.kind(), self),
            _ => io::Error::other(self),
        }
    }

    pub(crate) fn from_io(error: io::Error) -> Self {
        error
            .downcast()
            .unwrap_or_else(Self::system("move a file's bytes"))
    }

    pub(crate) fn file<E: Into<io::Error>>(
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(E) -> Self {
        move |source| Self::File {
            action,
            path: path.to_owned(),
            source: source.into(),
        }
    }

    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System {
            action,
            source: source.into(),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let what = printable(failure.message.as_bytes());
        match failure.kind {
            FailureKind::Stopped { console } => Self::Crashed { what, console },
            FailureKind::Snapshot => Self::Unrestorable(what),
            // Whoever booted the kernel knows its path.
            FailureKind::Kernel => Self::Kernel {
                path: PathBuf::new(),
                problem: what,
            },
            FailureKind::Other => Self::Monitor(what),
        }
    }
}

#[test]
fn a_cancelled_build_is_told_from_a_failed_one() {
    let (cancelled, directory) = (true.into(), tempfile::tempdir().unwrap());
    let home = crate::Home::new(directory.path()).unwrap();
    let build = |base| {
        let (recipe, build) = (
            crate::Recipe::new(base),
            crate::Build::new(&cancelled, &|_| ()),
        );
        crate::Template::build(&home, "it", &recipe, &build).unwrap_err()
    };
    assert!(build(keiki_recipe::Base::Stock("python".into())).is_cancelled());
    assert!(!build(keiki_recipe::Base::Stock("absent".into())).is_cancelled());
}

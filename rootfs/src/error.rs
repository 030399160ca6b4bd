//! The ways in which the store can fail.

use std::io;
use std::path::PathBuf;

use crate::{ImageId, LayerId, STOCK};

/// How much of a name from an archive goes into a message.
const SHOWN_BYTES: usize = 200;

/// The result of an operation on the store.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a layer or an image could not be made or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The caller's reader failed, with this very error.
    #[error("cannot read the archive")]
    Read(#[source] io::Error),
    /// The caller's writer failed.
    #[error("cannot write the archive")]
    Write(#[source] io::Error),
    /// The archive ends too soon.
    #[error("the archive is cut short; fetch or make it again")]
    Truncated,
    /// The bytes are not a sound archive.
    #[error("the archive is not a sound tar file, plain or in gzip, zstd, xz or bzip2: {0}")]
    Malformed(String),
    /// One entry cannot be part of an image.
    #[error("{path:?} cannot be part of an image: {problem}")]
    Entry {
        /// The start of its name.
        path: String,
        /// What is wrong with it.
        problem: String,
    },
    /// Something is past one of the [`Limits`](crate::Limits).
    #[error("{what} is over keiki's limit of {limit} {unit}")]
    TooLarge {
        /// What is too large.
        what: String,
        /// The most that is allowed.
        limit: u64,
        /// What the limit counts.
        unit: &'static str,
    },
    /// A file of the store is missing, or is not what was written.
    #[error("{path:?} is missing or damaged; build or pull the template again")]
    Damaged {
        /// The file.
        path: PathBuf,
    },
    /// The store has no such image.
    #[error("the image {0} is not in the store; build or pull the template again")]
    UnknownImage(ImageId),
    /// The store has no such layer.
    #[error("the layer {0} is not in the store; build or pull the template again")]
    UnknownLayer(LayerId),
    /// There is nothing to extract at this path.
    #[error("the image has no directory {0:?}")]
    NoDirectory(PathBuf),
    /// Somebody has a [`Hold`](crate::Hold) on the store.
    #[error("a build or another prune is using the images in {0:?}; prune when it has ended")]
    Busy(PathBuf),
    /// A name is not well formed.
    #[error("{name:?} is not {expected}")]
    BadName {
        /// The start of the name.
        name: String,
        /// What it should have been.
        expected: &'static str,
    },
    /// The name is not in [`STOCK`].
    #[error("there is no stock template named {0:?}; keiki has: {names}", names = STOCK.join(", "))]
    UnknownTemplate(String),
    /// An ordinary user could not become root of a user namespace.
    #[error(
        "building a root image needs root, or user namespaces and a range of ids for this user \
         in /etc/subuid and /etc/subgid (see usermod --add-subuids and --add-subgids)"
    )]
    NoUserNamespace(#[source] keiki_toolchain::Error),
    /// A tool, a download or a system call failed, or the job was cancelled.
    #[error(transparent)]
    Toolchain(#[from] keiki_toolchain::Error),
}

impl Error {
    pub(crate) fn entry(path: &[u8], problem: impl Into<String>) -> Self {
        Self::Entry {
            path: shown(path),
            problem: problem.into(),
        }
    }

    pub(crate) fn malformed(problem: &str) -> Self {
        Self::Malformed(problem.to_owned())
    }

    pub(crate) fn bad_name(name: &str, expected: &'static str) -> Self {
        let name = shown(name.as_bytes());
        Self::BadName { name, expected }
    }
}

/// As much of somebody else's name as a message needs. It is still to be quoted.
pub(crate) fn shown(name: &[u8]) -> String {
    match name.split_at_checked(SHOWN_BYTES) {
        Some((start, [_, ..])) => format!("{}...", String::from_utf8_lossy(start)),
        _ => String::from_utf8_lossy(name).into_owned(),
    }
}

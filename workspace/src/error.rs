//! Failures that are reported to the host. The guest's are plain error numbers.

use std::io;

use rustix::io::Errno;

use crate::{MAX_MOUNTS, MAX_PACKS, Mode};

/// Why a server could not be bound, saved or restored, or its state packed or reviewed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text names no [`Mode`].
    #[error("{0:?} is not a workspace mode; use copy, read-only or write-through")]
    UnknownMode(String),
    /// A server is bound once in its life.
    #[error("this sandbox already has a workspace")]
    AlreadyBound,
    /// Write-through has nowhere to write.
    #[error("the workspace mode write-through needs a directory; give one, or use copy")]
    NoDirectory,
    /// The layer has nowhere to go.
    #[error("the workspace mode copy needs a scratch directory")]
    NoScratch,
    /// The directory's descriptor is not usable.
    #[error("cannot use the workspace's directory")]
    Directory(#[source] io::Error),
    /// A mount's descriptor is not usable.
    #[error("cannot use the directory of mount {0}")]
    Mount(usize, #[source] io::Error),
    /// There are more than [`MAX_MOUNTS`].
    #[error("a sandbox can have at most {MAX_MOUNTS} mounts")]
    TooManyMounts,
    /// There are more than [`MAX_PACKS`].
    #[error("a saved workspace can have at most {MAX_PACKS} packs")]
    TooManyPacks,
    /// Write-through cannot put a layer's changes on the host.
    #[error("the saved workspace has changes of its own, so it cannot be write-through; use copy")]
    LayerInWriteThrough,
    /// Only `copy` mode has a layer.
    #[error("a workspace in {0} mode keeps no changes to compare; use copy")]
    NothingToReview(Mode),
    /// The tree is deeper than a review follows.
    #[error("the workspace has directories more than {0} deep")]
    TooDeep(usize),
    /// A data file or a pack could not be read or written.
    #[error("cannot read or write the workspace's data")]
    Data(#[source] io::Error),
    /// The data file with this id is nowhere, or is not what the state describes.
    #[error("the workspace's data file {0} is missing or has changed")]
    DataMissing(u64),
    /// The pack was written in a format that this build does not know.
    #[error("a pack of the workspace has format {found}, but this keiki reads format {supported}")]
    PackVersion {
        /// The version in the pack.
        found: u64,
        /// The version that this build writes.
        supported: u64,
    },
    /// The pack breaks one of the format's rules.
    #[error("a pack of the workspace is damaged: {0}")]
    PackDamaged(&'static str),
    /// The state would have to hold a file that no name leads to.
    #[error(
        "the guest has a file open there that is deleted, or is being written without write \
         permission; close it"
    )]
    SaveWithPinnedFile,
    /// The state was written in a format that this build does not know.
    #[error("the saved workspace has format {found}, but this keiki reads format {supported}")]
    StateVersion {
        /// The version in the state.
        found: u32,
        /// The version that this build writes.
        supported: u32,
    },
    /// The state breaks one of the server's rules.
    #[error("the saved workspace is damaged: {0}")]
    StateDamaged(&'static str),
}

impl Error {
    pub(crate) fn data(errno: Errno) -> Self {
        Self::Data(errno.into())
    }
}

//! Failures that are reported to the host. The guest's are plain error numbers.

use std::io;

/// Why a server could not be bound, saved or restored.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text names no [`Mode`](crate::Mode).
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
    /// The state would have to describe a directory of the host.
    #[error("cannot save a sandbox whose workspace is a directory of the host")]
    SaveWithDirectory,
    /// The state would have to hold the guest's files.
    #[error(
        "cannot save a sandbox that has files in its workspace; close and remove them, \
         or keep them elsewhere in the guest"
    )]
    SaveWithFiles,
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

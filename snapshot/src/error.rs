//! What can go wrong with a stored snapshot.

use std::io;
use std::path::{Path, PathBuf};

use crate::FORMAT_VERSION;

/// The result of reading or writing a snapshot.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure to read or write a snapshot.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no snapshot at this path.
    #[error("there is no snapshot at {0:?}")]
    NotFound(PathBuf),
    /// Something is already stored at the destination.
    #[error("{0:?} already exists; remove it or choose another name")]
    Exists(PathBuf),
    /// A file is missing, cut short or altered.
    #[error("damaged snapshot: {path:?} {problem}")]
    Damaged {
        /// The file at fault.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A later release wrote the snapshot.
    #[error(
        "the snapshot {path:?} has format version {version}, and this keiki reads up to \
         {FORMAT_VERSION}; upgrade keiki"
    )]
    Newer {
        /// The snapshot's manifest.
        path: PathBuf,
        /// The version that it states.
        version: u32,
    },
    /// The file system refused.
    #[error("cannot {action} {path:?}")]
    Io {
        /// A verb.
        action: &'static str,
        /// Its object.
        path: PathBuf,
        /// The system's reason.
        source: io::Error,
    },
}

impl Error {
    pub(crate) fn damaged(path: &Path, problem: impl Into<String>) -> Self {
        Self::Damaged {
            path: path.to_owned(),
            problem: problem.into(),
        }
    }

    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io {
            action,
            path: path.to_owned(),
            source,
        }
    }
}

//! What can be wrong with a log, or with a record for it.

use std::io;
use std::path::{Path, PathBuf};

/// The result of a call to this library.
pub type Result<T> = std::result::Result<T, Error>;

/// No message holds a record's text.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A record cannot be written, for the reason given. The log is as it was.
    #[error("cannot write an audit record: {0}")]
    Invalid(String),
    /// The log is not as its writers left it.
    #[error("the audit log is broken at {path:?}, line {line}: {reason}")]
    Broken {
        /// A segment's file.
        path: PathBuf,
        /// Counted from 1.
        line: u64,
        /// What is wrong there.
        reason: String,
    },
    /// A file cannot be read or written.
    #[error("cannot {action} {path:?}")]
    File {
        /// A verb.
        action: &'static str,
        /// Its object.
        path: PathBuf,
        /// The system's reason.
        source: io::Error,
    },
}

impl Error {
    pub(crate) fn file(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::File {
            action,
            path: path.into(),
            source,
        }
    }
}

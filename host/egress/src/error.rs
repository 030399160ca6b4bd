//! What can be wrong with a policy, or with what its proxy needs.

use std::io;
use std::path::{Path, PathBuf};

/// The result of a call to this library.
pub type Result<T> = std::result::Result<T, Error>;

/// No message holds a secret's value.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rule, a secret or a setting cannot be used, for the reason given.
    #[error("{0}")]
    Invalid(String),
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
    /// The proxy cannot get a thread or a descriptor.
    #[error("cannot start the network proxy")]
    Start(#[source] io::Error),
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

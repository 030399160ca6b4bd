//! The ways in which finding or moving an image can fail.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keiki_toolchain::Job;

/// How much of somebody else's text a message repeats.
const MAX_SHOWN_CHARS: usize = 400;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image could not be found, read or pushed. No variant holds a credential, and what a
/// server or a file said is escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job's cancel flag was set. This is never wrapped in [`Error::Image`].
    #[error("the transfer was cancelled")]
    Cancelled,
    /// Says which image another error is about.
    #[error("cannot {action} {image}")]
    Image {
        /// What was tried, as a verb.
        action: &'static str,
        /// The image's full name.
        image: String,
        /// What went wrong.
        source: Box<Error>,
    },
    /// A name, a document or a setting is malformed, missing or of a kind that is not supported.
    #[error("{0}")]
    Invalid(String),
    /// Something is larger than keiki takes.
    #[error("{what} is over the limit of {limit} {unit}")]
    Limit {
        /// What is too large.
        what: String,
        /// The most that is taken.
        limit: u64,
        /// What the limit counts.
        unit: &'static str,
    },
    /// Content is not what its digest and size promised.
    #[error("{digest} is damaged or was altered: {found}")]
    Mismatch {
        /// The promised digest.
        digest: String,
        /// How the content differs.
        found: String,
    },
    /// There is no image for keiki's guests.
    #[error("keiki runs linux/amd64, and the image is only for: {offered}")]
    Platform {
        /// The platforms that there are.
        offered: String,
    },
    /// A server could not be reached, fell silent or hung up.
    #[error("the connection to {host} failed: {reason}")]
    Connection {
        /// The server.
        host: String,
        /// What happened.
        reason: String,
    },
    /// A server's certificate was not accepted.
    #[error(
        "the certificate of {host} is not trusted ({reason}): put its authority's certificate in \
         /etc/docker/certs.d/{registry}/ca.crt, or name the host in KEIKI_INSECURE_REGISTRIES"
    )]
    Certificate {
        /// The server, which the registry may have pointed to.
        host: String,
        /// The registry.
        registry: String,
        /// What is wrong with the certificate.
        reason: String,
    },
    /// Going on would need plain HTTP.
    #[error("{host} uses plain HTTP: to allow that, name it in KEIKI_INSECURE_REGISTRIES")]
    PlainHttp {
        /// The server.
        host: String,
    },
    /// A server answered with a failure.
    #[error("{host} answered {status}{detail}")]
    Status {
        /// The server.
        host: String,
        /// The HTTP status.
        status: u16,
        /// The status's name, the server's explanation, and advice.
        detail: String,
        /// How long the server asked to be left alone.
        retry_after: Option<Duration>,
    },
    /// A system call failed.
    #[error("cannot {action} {}", path.display())]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// What it was tried on.
        path: PathBuf,
        /// The system's reason.
        source: io::Error,
    },
    /// A layer or a document could not be read or written to its end.
    #[error(transparent)]
    Stream(io::Error),
}

impl Error {
    pub(crate) fn limit(what: impl Into<String>, limit: u64, unit: &'static str) -> Self {
        let what = what.into();
        Self::Limit { what, limit, unit }
    }

    pub(crate) fn about(self, action: &'static str, image: impl ToString) -> Self {
        match self {
            Self::Cancelled => self,
            _ => Self::Image {
                action,
                image: image.to_string(),
                source: Box::new(self),
            },
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Takes back an error that travelled through `Read` or `Write`.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Stream)
    }
}

/// For `map_err`: turns a failure into "cannot `action` `path`".
pub(crate) fn cannot(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        error.downcast().unwrap_or_else(|source| Error::Io {
            action,
            path: path.to_owned(),
            source,
        })
    }
}

/// Fails if the job has been cancelled.
pub(crate) fn heed(job: &Job) -> Result<()> {
    job.check().map_err(|_| Error::Cancelled)
}

/// Somebody else's text, as one short line that does nothing to a terminal.
pub(crate) fn shown(text: &str) -> String {
    let mut line = String::new();
    let mut chars = text.chars();
    for char in chars.by_ref().take(MAX_SHOWN_CHARS) {
        match char {
            '"' | '\'' => line.push(char),
            _ => line.extend(char.escape_debug()),
        }
    }
    if chars.next().is_some() {
        line.push('…');
    }
    line
}

//! A blocking client of `keiki serve`, with what `keiki sandbox` and `keiki bench` need of it.

#![forbid(unsafe_code)]

mod process;
mod remote;
mod service;

pub use process::{Command, Event, Process, Running};
pub use remote::Remote;
pub use service::{Client, Listing};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call has failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No answer has come.
    #[error("cannot reach the service at {url}")]
    Unreachable {
        /// Where it should be.
        url: String,
        /// What went wrong.
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    /// The service has said no, in these words, which have no control characters.
    #[error("{0}")]
    Refused(String),
    /// An answer is cut off, or is not what keiki would send.
    #[error("cannot read the service's answer")]
    Answer(#[from] std::io::Error),
    /// An argument cannot be sent.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// From an error's JSON, whose message may quote a guest.
    pub(crate) fn refused(error: &serde_json::Value, fallback: impl ToString) -> Self {
        let said = error.get("message").and_then(|it| it.as_str());
        let said = said.map_or_else(|| fallback.to_string(), Into::into);
        Self::Refused(said.replace(char::is_control, " "))
    }

    pub(crate) fn malformed(why: impl ToString) -> Self {
        std::io::Error::other(why.to_string()).into()
    }
}

//! Why a benchmark has no result.

use std::io;

/// The result of measuring.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure that ends the whole run: a figure that leaves out its failures would mislead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A guest's answer was not the expected one.
    #[error("under {monitor}, the guest answered {got} instead of {expected}")]
    WrongAnswer {
        /// The monitor.
        monitor: &'static str,
        /// What came back.
        got: String,
        /// What should have.
        expected: String,
    },
    /// Another monitor failed.
    #[error("{monitor} {problem}")]
    Peer {
        /// The monitor.
        monitor: &'static str,
        /// What it did.
        problem: String,
    },
    /// keiki itself failed.
    #[error(transparent)]
    Sandbox(#[from] keiki_sandbox::Error),
    /// A call to its service failed.
    #[error(transparent)]
    Service(#[from] keiki_client::Error),
    /// The run was cancelled, or a file could not be hashed.
    #[error(transparent)]
    Toolchain(#[from] keiki_toolchain::Error),
    /// A system call failed.
    #[error("cannot {action}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The system's reason.
        source: io::Error,
    },
}

pub(crate) trait Context<T> {
    fn cannot(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: &'static str) -> Result<T> {
        self.map_err(|source| Error::System {
            action,
            source: source.into(),
        })
    }
}

//! Why a machine could not be made, run or saved.

use std::error::Error as StdError;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A failure inside the launcher or a monitor.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The machine that was asked for cannot exist.
    #[error("{0}")]
    Config(String),
    /// The kernel file cannot be booted, for this reason.
    #[error("{0}")]
    Kernel(String),
    /// The snapshot is sound, and this host cannot stand in for the one that saved it.
    #[error("the snapshot cannot run on this host: {0}")]
    Incompatible(String),
    /// The saved state makes no sense.
    #[error("the snapshot's state is invalid: {0}")]
    InvalidState(String),
    /// A call to KVM or the operating system failed.
    #[error("cannot {action}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The reason.
        source: Box<dyn StdError + Send + Sync>,
    },
}

/// Says what a failed call was for.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str) -> Result<T>;
}

impl<T, E: StdError + Send + Sync + 'static> Context<T> for std::result::Result<T, E> {
    fn context(self, action: &'static str) -> Result<T> {
        self.map_err(|source| Error::System {
            action,
            source: Box::new(source),
        })
    }
}

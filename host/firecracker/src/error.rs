//! Why a request, a file or a flag was refused.

use std::fmt::Display;
use std::path::Path;

pub(crate) type Result<T> = std::result::Result<T, Fault>;

/// What a client gets as its `fault_message`.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("{0}")]
    Refused(String),
    #[error("the metadata would take {size} bytes, and --mmds-size-limit is {limit}")]
    TooLarge { size: usize, limit: usize },
    /// A feature of Firecracker's that keiki lacks.
    #[error("keiki-vmm does not support {0}")]
    Unsupported(&'static str),
    #[error(transparent)]
    Machine(#[from] keiki_vmm::Failure),
}

/// Returns a [`Fault::Refused`] with a message as for `format!`.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::Fault::Refused(format!($($message)*)))
    };
}
pub(crate) use refuse;

/// Says what a failed call was for.
pub(crate) trait Context<T>: Sized {
    fn cannot(self, action: impl Display) -> Result<T>;

    fn cannot_at(self, action: &str, path: impl AsRef<Path>) -> Result<T> {
        self.cannot(format_args!("{action} {:?}", path.as_ref()))
    }
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|error| Fault::Refused(format!("cannot {action}: {error}")))
    }
}

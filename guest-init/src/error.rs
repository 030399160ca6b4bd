//! The two ways to fail: the guest cannot go on, or one job cannot start.

use std::fmt::Display;
use std::io;

use keiki_protocol::{Failure, FailureClass};

/// Ends the guest, after one line on the console.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fatal {
    #[error("cannot {action}: {source}")]
    System { action: String, source: io::Error },
    #[error("cannot {action}: {source}; the kernel may lack {option}")]
    Kernel {
        action: String,
        source: io::Error,
        option: &'static str,
    },
    #[error("the kernel command line has no keiki.root=DEVICE")]
    NoRoot,
}

/// Says what a failed system call was for.
pub(crate) trait Context<T> {
    /// The guest cannot go on without `action`.
    fn or_fatal(self, action: impl Display) -> Result<T, Fatal>;

    /// The guest cannot go on without `action`, which needs the kernel's `option`.
    fn or_lacks(self, action: impl Display, option: &'static str) -> Result<T, Fatal>;

    /// A job cannot start without `action`.
    fn or_fail(self, action: impl Display) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn or_fatal(self, action: impl Display) -> Result<T, Fatal> {
        self.map_err(|error| Fatal::System {
            action: action.to_string(),
            source: error.into(),
        })
    }

    fn or_lacks(self, action: impl Display, option: &'static str) -> Result<T, Fatal> {
        self.map_err(|error| Fatal::Kernel {
            action: action.to_string(),
            source: error.into(),
            option,
        })
    }

    fn or_fail(self, action: impl Display) -> Result<T, Failure> {
        self.map_err(|error| failure(format_args!("cannot {action}: {}", error.into())))
    }
}

/// A job's surroundings could not be set up.
pub(crate) fn failure(message: impl Display) -> Failure {
    classed_failure(FailureClass::Setup, message)
}

/// Messages quote the request, so they are cut to fit a frame.
pub(crate) fn classed_failure(class: FailureClass, message: impl Display) -> Failure {
    const MAX_MESSAGE_BYTES: usize = 8192;
    let mut message = message.to_string();
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    Failure {
        class: class.into(),
        message,
    }
}

//! The ways in which any build can fail.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

/// Why a tool, a download or the cache failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job's cancel flag was set.
    #[error("the build was cancelled")]
    Cancelled,
    /// A program or a data file of the system is not installed.
    #[error(
        "{what} is missing: install the package {package} (its name on Debian and Ubuntu); `keiki doctor` lists the rest"
    )]
    Missing {
        /// The program's name or the file's path.
        what: &'static str,
        /// The Debian package that holds it.
        package: &'static str,
    },
    /// A tool ran and reported failure.
    #[error("{program} failed ({status}); its last lines were:\n{last_lines}")]
    ToolFailed {
        /// The program's name.
        program: &'static str,
        /// How it ended.
        status: ExitStatus,
        /// The end of what it printed.
        last_lines: String,
    },
    /// Debian's archive has no such package.
    #[error("Debian's archive has no package named {0}")]
    UnknownPackage(String),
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
}

/// Adds the action and the path to an I/O error.
pub trait IoContext<T> {
    /// Turns a failure into "cannot `action` `path`".
    fn cannot(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn cannot(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|source| Error::Io {
            action,
            path: path.as_ref().to_owned(),
            source,
        })
    }
}

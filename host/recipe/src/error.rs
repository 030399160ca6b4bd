//! Where a mistake is, and what it is.
//!
//! Most of the crate reports a [`Problem`] or a bare message. Whoever knows the line adds it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use crate::text::escaped;

/// The result of reading, planning or copying.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a recipe cannot be used. Messages escape the recipe's text, so they are safe to print.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Something must change in the recipe or its context.
    #[error("{place}: {message}")]
    Mistake {
        /// Where.
        place: Place,
        /// What is wrong, and the fix.
        message: String,
    },

    /// The recipe's own file could not be read.
    #[error("cannot read {}", escaped(&path.to_string_lossy()))]
    Open {
        /// The file.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },

    /// A file that the recipe names could not be read.
    #[error("{place}: cannot read {}", escaped(&path.to_string_lossy()))]
    Read {
        /// What names it.
        place: Place,
        /// The file.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },

    /// The writer given to [`Copy::write_tar`](crate::Copy::write_tar) failed.
    #[error("{place}: cannot send the files")]
    Output {
        /// The step.
        place: Place,
        /// The cause.
        source: io::Error,
    },
}

/// Where an instruction came from. It reads as `FILE:LINE`, or as a flag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place(Origin);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Origin {
    Line(Arc<Path>, usize),
    Flag(&'static str),
}

impl Place {
    /// Whether it is a line of a file, and not a flag.
    pub fn is_in_a_file(&self) -> bool {
        matches!(self.0, Origin::Line(..))
    }

    pub(crate) fn line(file: &Path, line: usize) -> Self {
        Self(Origin::Line(file.into(), line))
    }

    pub(crate) const fn flag(name: &'static str) -> Self {
        Self(Origin::Flag(name))
    }

    pub(crate) fn blame(&self, problem: impl Into<Problem>) -> Error {
        let place = self.clone();
        match problem.into() {
            Problem::Mistake(message) => Error::Mistake { place, message },
            Problem::Read(path, source) => Error::Read {
                place,
                path,
                source,
            },
            Problem::Output(source) => Error::Output { place, source },
            Problem::Elsewhere(error) => error,
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Origin::Line(file, line) => write!(out, "{}:{line}", escaped(&file.to_string_lossy())),
            Origin::Flag(name) => out.write_str(name),
        }
    }
}

/// An [`Error`] that lacks its place.
#[derive(Debug)]
pub(crate) enum Problem {
    Mistake(String),
    Read(PathBuf, io::Error),
    Output(io::Error),
    /// It is in another file, and has its place there.
    Elsewhere(Error),
}

impl Problem {
    pub(crate) fn reading<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> Self {
        move |source| Self::Read(path.to_owned(), source.into())
    }
}

impl From<String> for Problem {
    fn from(message: String) -> Self {
        Self::Mistake(message)
    }
}

impl From<&str> for Problem {
    fn from(message: &str) -> Self {
        Self::Mistake(message.into())
    }
}

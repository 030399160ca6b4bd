//! Why changes could not be written.

use std::io;
use std::path::PathBuf;

use crate::limits::PATCH_BYTES;
use crate::path::quote;

/// Why changes could not be written. Messages quote the guest's names, so they are safe to print.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// [`Trees::changes`](crate::Trees::changes) failed.
    #[error("cannot list the workspace's changes")]
    List(#[source] io::Error),

    /// A file could not be read.
    #[error("cannot read {} in the workspace", quote(path))]
    Read {
        /// The file.
        path: Vec<u8>,
        /// The cause.
        source: io::Error,
    },

    /// A file was missing, was listed twice, was not of its stated size, or differed between reads.
    #[error(
        "{} changed while it was being read; stop whatever writes to it, and try again",
        quote(path)
    )]
    Unstable {
        /// The file.
        path: Vec<u8>,
    },

    /// One file is over the limit.
    #[error(
        "{} has {size} bytes, over the limit of {} MiB; remove it or add it to .gitignore",
        quote(path), limit >> 20
    )]
    FileTooLarge {
        /// The file.
        path: Vec<u8>,
        /// Its size in bytes.
        size: u64,
        /// The limit in bytes.
        limit: u64,
    },

    /// The candidates together are over the limit.
    #[error(
        "the changed files are over the limit of {} MiB in all, and the largest is {}; remove some \
         or add them to .gitignore",
        limit >> 20, quote(path)
    )]
    TotalTooLarge {
        /// The largest file.
        path: Vec<u8>,
        /// The limit in bytes.
        limit: u64,
    },

    /// The patch would be too large for `git apply`.
    #[error(
        "at {} the patch reaches {} MiB, which git cannot apply; write the files to a directory \
         instead",
        quote(path), PATCH_BYTES >> 20
    )]
    PatchTooLarge {
        /// The file that was being written.
        path: Vec<u8>,
    },

    /// Ignore files are too large, or their rules take too long to match.
    #[error(
        "the ignore rules are too many or too complex at {}; shorten them, or include ignored files",
        quote(path)
    )]
    IgnoreRules {
        /// The ignore file at which a limit was reached.
        path: Vec<u8>,
    },

    /// The patch's destination failed.
    #[error("cannot write the patch")]
    Output(#[source] io::Error),

    /// The output directory could not be made or opened.
    #[error("cannot open the output directory {}", directory.display())]
    Directory {
        /// The directory.
        directory: PathBuf,
        /// The cause.
        source: io::Error,
    },

    /// The output directory has something that writing a file would have to follow or delete.
    #[error(
        "{} in the output directory is {found}, and is in the way; remove it, or use an empty \
         directory",
        quote(path)
    )]
    InTheWay {
        /// The obstacle.
        path: Vec<u8>,
        /// What it is.
        found: &'static str,
    },

    /// A file could not be written to the output directory.
    #[error("cannot write {} in the output directory", quote(path))]
    Write {
        /// The file.
        path: Vec<u8>,
        /// The cause.
        source: io::Error,
    },
}

//! A hash-chained log that many processes write at once.
//!
//! The directory may be on a share where locks do not work, so writers share no file. Each claims
//! a numbered segment by creating it, and starts its chain from the end of the segment before.
//!
//! `record` is a line's format, and `segment` is the directory's. A [`Log`] appends through a
//! `writer`. `docs/audit.md` is the manual, and says what [`verify()`] can and cannot show.

#![forbid(unsafe_code)]

mod digest;
mod error;
mod job;
mod log;
mod origin;
mod read;
mod record;
mod retention;
mod segment;
mod verify;
mod writer;

pub use digest::{Digest, Excerpt};
pub use error::{Error, Result};
pub use job::{Digests, job_start};
pub use log::Log;
pub use origin::{network, sandbox_start};
pub use read::{Filter, read};
pub use record::{MAX_RECORD_BYTES, OWN_KIND, Record, Scope};
pub use verify::{Report, verify};

//! A workspace's changes as a git patch, or as files.
//!
//! This runs in the trusted process on trees that a hostile guest wrote, so it starts no program,
//! checks every path again, and bounds its work by [`limits`]. Both outputs start from the same
//! selection, which reads every candidate once before anything is written. `docs/patches.md` is
//! the manual.

#![forbid(unsafe_code)]

mod blob;
mod diff;
mod error;
mod files;
mod ignore;
pub mod limits;
mod path;
mod selection;
mod trees;

pub use diff::write_patch;
pub use error::Error;
pub use files::write_files;
pub use path::quote;
pub use selection::{Options, Summary};
pub use trees::{Change, Kind, Side, Trees};

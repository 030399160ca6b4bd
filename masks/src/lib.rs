//! Which of a workspace's files hold secrets, and what a guest sees in their place.
//!
//! [`Masks`] chooses files by name, [`Format::mask`] rewrites their content, and [`is_staged`]
//! tells whether git shows that content anyway.
//!
//! The file server calls all of this under seccomp, on names that a guest chose. So nothing here
//! makes a system call other than to allocate, panics, or takes more than linear time.

#![forbid(unsafe_code)]

mod format;
mod index;
mod list;
mod pattern;
mod rewrite;
mod secret;
mod stock;

pub use format::{Format, MAX_FILE_BYTES, STAND_IN};
pub use index::{MAX_INDEX_BYTES, is_staged};
pub use list::{MAX_PATTERNS, Masks, Rule};
pub use pattern::{Error, MAX_PATTERN_BYTES, MAX_PATTERN_DEPTH};

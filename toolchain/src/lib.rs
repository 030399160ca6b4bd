//! Runs the system's build tools and caches what they make.
//!
//! The guest kernel and the root images are built by programs that keiki does not own, and take
//! minutes. This crate holds what such builds share:
//!
//! - a [`Job`] reports progress and carries the request to cancel;
//! - a [`Tool`] is a program that runs for a job and never outlives it;
//! - [`cache::get_or_build`] makes a directory once, whole or not at all;
//! - [`debian`] fetches packages without root and without the host's package lists.

#![forbid(unsafe_code)]

pub mod cache;
pub mod debian;
mod digest;
mod error;
mod job;
mod process_group;
mod tool;

pub use digest::{fingerprint, sha256_file};
pub use error::{Error, IoContext};
pub use job::{Job, Progress};
pub use tool::{Call, Tool};

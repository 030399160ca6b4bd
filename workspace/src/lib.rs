//! The FUSE server behind a sandbox's workspace.
//!
//! A [`Server`] answers a guest's virtio-fs requests from one directory of the host. It runs on
//! one thread, needs no `/proc`, and treats every request as hostile.
//!
//! A request passes through these modules in turn:
//!
//! - `fuse` decodes it, checks what the guest sent, and encodes the reply.
//! - `tree` is what the guest sees: the `layer`, if it has anything, over the `host` directory.
//! - `write` changes that tree, in one way for each writable [`Mode`].
//!
//! All that is remembered between requests is plain data (`inodes`, `handles`, `layer`), apart
//! from a bounded set of `descriptors`. The tables are B-trees, which a guest cannot flood with
//! colliding keys and which need no random seed.

#![forbid(unsafe_code)]

mod attributes;
mod binding;
mod descriptors;
mod error;
mod fuse;
mod handles;
mod host;
mod inodes;
mod layer;
mod limits;
mod name;
mod server;
mod state;
mod transport;
mod tree;
mod write;

pub use binding::{Binding, Mode, Owner};
pub use error::Error;
pub use limits::Limits;
pub use server::{SYSCALLS, Server};
pub use state::State;
pub use transport::{Reply, Request};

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
//! The layer's bytes are in `data`, and `secrets` decides which of the host's are masked. A
//! [`State`] is a saved server, from which the owner makes packs and a [`Review`].
//!
//! All that is remembered between requests is plain data (`inodes`, `handles`, `layer`), apart
//! from a bounded set of `descriptors`. Tables whose keys a guest chooses are B-trees, which it
//! cannot flood with collisions.

#![forbid(unsafe_code)]

mod attributes;
mod binding;
mod data;
mod descriptors;
mod error;
mod fuse;
mod handles;
mod host;
mod inodes;
mod layer;
mod limits;
mod name;
mod paths;
mod review;
mod secrets;
mod server;
mod state;
mod transport;
mod tree;
mod volume;
mod write;
mod xattrs;

pub use binding::{Binding, Mode, Owner, Quota};
pub use data::{MAX_PACKS, choose_packs, write_pack};
pub use error::Error;
pub use keiki_masks::Masks;
pub use limits::Limits;
pub use review::{Change, Kind, Review, Side};
pub use secrets::{Masked, Treatment};
pub use server::{SYSCALLS, Server};
pub use state::State;
pub use transport::{Reply, Request};
pub use volume::{MAX_MOUNTS, mount_name};

//! The stored form of a machine.
//!
//! A snapshot is a directory that appears whole or not at all; `docs/snapshots.md` lists its files.
//! The large ones never change, so a snapshot of a clone shares its parent's by hard link and adds
//! to them. One that is only to be forked or rolled back to has the same parts without names.
//!
//! Nothing here calls KVM.

#![forbid(unsafe_code)]

mod disk;
mod draft;
mod error;
mod layer;
mod manifest;
mod memory_map;
mod pages;
mod part;
mod snapshot;
mod stack;
mod working_set;

pub use disk::LiveDisk;
pub use draft::Draft;
pub use error::{Error, Result};
pub use layer::Layer;
pub use manifest::FORMAT_VERSION;
pub use memory_map::{Extent, MAX_LAYERS, MemoryMap};
pub use pages::{PAGE_SIZE, PageSet, byte_range};
pub use part::Part;
pub use snapshot::{Contents, Snapshot};
pub use stack::Stack;
pub use working_set::WorkingSet;

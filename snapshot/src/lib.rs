//! The stored form of a machine.
//!
//! A snapshot is a directory that appears whole or not at all:
//!
//! | File | Holds |
//! |---|---|
//! | `manifest.json` | the format's version, and the size and checksum of every other file |
//! | `state` | the CPUs and devices, as the monitor encodes them |
//! | `metadata` | what the snapshot's owner needs to resume it, as the owner encodes it |
//! | `memory-map` | which pages each layer holds, and which it makes zero |
//! | `memory-N` | layer N: a sparse file with each page at its offset in RAM |
//! | `working-set` | the pages that a fresh clone is expected to touch |
//!
//! Layers never change, so a snapshot of a clone shares its parent's by hard link and adds one.
//! Nothing here calls KVM.

#![forbid(unsafe_code)]

mod draft;
mod error;
mod layer;
mod manifest;
mod memory_map;
mod pages;
mod snapshot;
mod working_set;

pub use draft::Draft;
pub use error::{Error, Result};
pub use layer::Layer;
pub use manifest::FORMAT_VERSION;
pub use memory_map::{Extent, MAX_LAYERS, MemoryMap};
pub use pages::{PAGE_SIZE, PageSet, byte_range};
pub use snapshot::Snapshot;
pub use working_set::WorkingSet;

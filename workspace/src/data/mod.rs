//! The bytes of the layer's files: loose in the scratch directory, or sealed in packs.

mod pack;
mod packing;
mod source;
mod store;

pub use pack::MAX_PACKS;
pub use packing::{choose_packs, write_pack};
pub(crate) use source::{Piece, Source};
pub(crate) use store::{DataId, Footprint, Store};

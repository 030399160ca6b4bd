//! The image store: tar layers in, EROFS out, without root and in bounded memory.
//!
//! A **layer** is a tar archive taken apart into `data`, where each file's contents start on a
//! page, and an `index` of everything else. An **image** is a list of layers and a small generated
//! **head**, which holds the merged tree's metadata. The head followed by the layers' data is one
//! uncompressed EROFS. A monitor maps those pieces side by side and a guest maps its files with
//! DAX, so images share their common layers on disk and in the host's page cache.
//!
//! | Module | Job |
//! |---|---|
//! | `store` | The directory, and how things appear in it whole; `prune` removes them |
//! | `tar`, `directory` | Read a layer's entries; `tar` also writes them back |
//! | `entry`, `layer`, `piece` | A layer's form on disk |
//! | `merge`, `tree`, `erofs` | Layers to a tree, and the tree to a head |
//! | `image`, `extract` | What is done with an image |
//! | `stock` | Debian roots, from recipes that are compiled in |
//!
//! Archives may be hostile, so everything about them has one of the [`Limits`].

#![forbid(unsafe_code)]

mod directory;
mod entry;
mod erofs;
mod error;
mod extract;
mod id;
mod image;
mod layer;
mod limits;
mod merge;
mod piece;
mod prune;
mod stock;
mod store;
mod tar;
mod tree;

pub use error::{Error, Result};
pub use id::{ImageId, LayerId};
pub use image::Image;
pub use limits::{Limits, MAX_LAYERS};
pub use prune::Freed;
pub use stock::{STOCK, SUITE, Stock, build_debian, build_stock, stock_key};
pub use store::{Hold, Memo, Store};
pub use tree::{Kind, Tree};

//! Finds OCI images and moves them. It unpacks nothing: a layer leaves as a stream of bytes.
//!
//! A [`Source`] names an image in a registry, a layout or an archive. Opening it reads the
//! manifest and the config for linux/amd64, and [`Image::read`] then streams each layer. [`push`]
//! goes the other way. Whatever has a digest is checked against it, wherever it came from.
//!
//! Calls block, hold little in memory, and end soon after their job is cancelled. Each takes its
//! [`Settings`] from the environment, and has a twin that is given them.

#![forbid(unsafe_code)]

mod digest;
mod error;
mod image;
mod local;
mod manifest;
mod platform;
mod push;
mod reference;
mod registry;
mod settings;
mod source;
mod store;
mod stream;

pub use error::{Error, Result};
pub use image::{Image, Layer, MAX_LAYERS};
pub use manifest::Config;
pub use push::{WriteLayer, push, push_with};
pub use reference::Reference;
pub use settings::Settings;
pub use source::{ArchiveFormat, Source};

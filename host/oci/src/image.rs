//! An image that has been found, and whose layers are still where they were.

use std::fmt;
use std::io::Read;

use flate2::read::MultiGzDecoder;
use keiki_toolchain::Job;

use crate::Config;
use crate::digest::Digest;
use crate::error::{Error, Result, heed, shown};
use crate::manifest::{ConfigFile, Descriptor};
use crate::store::{Reader, Store};
use crate::stream::{Span, Verified, Watched};

/// The most layers that an image may have, which is a few more than Docker stacks.
pub const MAX_LAYERS: usize = 127;

/// An image for linux/amd64. Threads may read its layers side by side.
pub struct Image {
    /// The digest of its manifest, or of its config where it has no manifest.
    pub digest: String,
    /// How it wants to be run.
    pub config: Config,
    /// Its layers, lowest first.
    pub layers: Vec<Layer>,
    store: Store,
}

/// One tar file of changes, perhaps compressed.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The digest of what [`Image::read`] gives: `sha256:` or `sha512:`, and hexadecimal digits.
    pub digest: String,
    /// Its size as stored.
    pub bytes: u64,
    place: Place,
}

#[derive(Clone, Debug)]
pub(crate) enum Place {
    /// In the store, under its digest.
    Blob,
    /// In an archive that has no manifest.
    File(Span),
    /// Likewise, but compressed, while the only digest on record is that of the tar file inside.
    GzippedFile(Span),
}

impl Layer {
    pub(crate) fn new(digest: &Digest, bytes: u64, place: Place) -> Self {
        Self {
            digest: digest.to_string(),
            bytes,
            place,
        }
    }

    pub(crate) fn described(entry: &Descriptor) -> Result<Self> {
        let digest = Digest::parse(&entry.digest)?;
        if !entry.is_layer() {
            return Err(Error::Invalid(format!(
                "the layer {digest} has the type '{}', which keiki cannot unpack",
                shown(&entry.media_type)
            )));
        }
        Ok(Self::new(&digest, entry.size, Place::Blob))
    }
}

impl Image {
    pub(crate) fn new(digest: &Digest, config: Config, layers: Vec<Layer>, store: Store) -> Self {
        Self {
            digest: digest.to_string(),
            config,
            layers,
            store,
        }
    }

    /// Streams a layer as it is stored, and reports the bytes as progress. Only a gzipped layer
    /// of a legacy archive comes unpacked, because its digest is that of the unpacked bytes.
    ///
    /// If the digest or the size is wrong, the stream fails in place of ending. So read it to its
    /// end, past that of the tar file, before believing any of it. [`Error::from`] recovers this
    /// crate's errors from the stream's.
    pub fn read<'a>(
        &'a self,
        layer: &Layer,
        job: &'a Job<'a>,
    ) -> Result<impl Read + Send + use<'a>> {
        heed(job)?;
        let digest = Digest::parse(&layer.digest)?;
        let stored: Reader = match &layer.place {
            Place::Blob => self.store.blob(&digest, layer.bytes, job)?,
            Place::File(span) | Place::GzippedFile(span) => Box::new(span.clone()),
        };
        let stored = Watched::new(stored, job, self.step(layer), layer.bytes);
        let (content, bytes): (Reader, _) = match layer.place {
            Place::GzippedFile(_) => (Box::new(MultiGzDecoder::new(stored)), None),
            _ => (Box::new(stored), Some(layer.bytes)),
        };
        Ok(Verified::new(content, &digest, bytes))
    }

    fn step(&self, layer: &Layer) -> String {
        let verb = match self.store {
            Store::Registry(_) => "pulling",
            Store::Files(_) => "reading",
        };
        match self.layers.iter().position(|l| l.digest == layer.digest) {
            Some(index) => format!("{verb} layer {} of {}", index + 1, self.layers.len()),
            None => format!("{verb} a layer"),
        }
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image")
            .field("digest", &self.digest)
            .field("config", &self.config)
            .field("layers", &self.layers)
            .finish_non_exhaustive()
    }
}

pub(crate) fn check_layer_limit(count: usize) -> Result<()> {
    if count > MAX_LAYERS {
        return Err(Error::limit("the image", MAX_LAYERS as u64, "layers"));
    }
    Ok(())
}

/// Fails unless a manifest's number of layers is allowed, and is its config's too.
pub(crate) fn check_layers(count: usize, config: &ConfigFile) -> Result<()> {
    check_layer_limit(count)?;
    match config.rootfs.diff_ids.len() {
        same if same == count => Ok(()),
        other => Err(Error::Invalid(format!(
            "its manifest lists {count} layers, and its config {other}"
        ))),
    }
}

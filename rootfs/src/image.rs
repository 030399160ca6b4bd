//! An image: the directory `images/ID`, with its `head` and a `manifest`.
//!
//! The manifest names the layers and has the length and digest of every piece, so that opening an
//! image reads no other file. The id is a hash of the layers' ids and the head's version, so that
//! composing it again reads no index.

use std::fs::TryLockError;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use keiki_toolchain::{IoContext, Job};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::limits::within;
use crate::merge::merge;
use crate::piece::{self, Piece, PieceWriter, Seal};
use crate::{Error, ImageId, LayerId, MAX_LAYERS, Result, Store, Tree, erofs, layer, store};

const HEAD: &str = "head";
const MANIFEST: &str = "manifest";
const FLAT: &str = "flat";
pub(crate) const PINNED: &str = "pinned";

/// Linux adds device memory in units of this many bytes.
const PMEM_ALIGNMENT: u64 = 2 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Manifest {
    version: u32,
    layers: Vec<LayerId>,
    head: Seal,
    /// What follows the head: each layer that has any data, once.
    data: Vec<(LayerId, Seal)>,
}

fn id_of(version: u32, layers: &[LayerId]) -> ImageId {
    let hasher = Sha256::new_with_prefix(format!("keiki image {version}\n"));
    let hasher = layers.iter().fold(hasher, |it, id| it.chain_update(id.0));
    ImageId(hasher.finalize().into())
}

/// A root file system in a [`Store`].
#[derive(Clone, Debug)]
pub struct Image {
    pub(crate) store: Store,
    id: ImageId,
    manifest: Manifest,
}

impl Store {
    /// The image of `layers`, the lowest first. It is made unless it is there and sound.
    pub fn compose(&self, layers: &[LayerId], job: &Job<'_>) -> Result<Image> {
        within(
            "the image",
            layers.len() as u64,
            MAX_LAYERS as u64,
            "layers",
        )?;
        let id = id_of(erofs::VERSION, layers);
        let sound = || self.image(&id).ok().filter(|image| image.open().is_ok());
        if let Some(image) = sound() {
            return Ok(image);
        }

        let staging = self.stage()?;
        let (tree, distinct) = merge(self, layers, job)?;
        let mut head = PieceWriter::create(staging.path().join(HEAD))?;
        erofs::write_head(&tree, &id, &mut head, job)?;
        let data = distinct.into_iter().zip(tree.data.iter().map(|it| it.seal));
        let manifest = Manifest {
            version: erofs::VERSION,
            layers: layers.to_vec(),
            head: head.finish()?,
            data: data.filter(|(_, seal)| seal.bytes > 0).collect(),
        };
        staging.write_json(MANIFEST, &manifest)?;
        let place = self.image_directory(&id);
        staging.commit(&place, &[HEAD, MANIFEST], || sound().is_some())?;
        Ok(Image {
            store: self.clone(),
            id,
            manifest,
        })
    }

    /// An image that has been composed. This reads one small file.
    pub fn image(&self, id: &ImageId) -> Result<Image> {
        let directory = self.image_directory(id);
        let path = directory.join(MANIFEST);
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && !directory.exists() => {
                return Err(Error::UnknownImage(id.clone()));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.cannot("read", &path)?,
        };
        match serde_json::from_slice::<Manifest>(&text) {
            Ok(manifest) if id_of(manifest.version, &manifest.layers) == *id => Ok(Image {
                store: self.clone(),
                id: id.clone(),
                manifest,
            }),
            _ => Err(Error::Damaged { path }),
        }
    }
}

impl Image {
    /// Its name in the store.
    pub fn id(&self) -> &ImageId {
        &self.id
    }

    /// Its layers, the lowest first.
    pub fn layers(&self) -> &[LayerId] {
        &self.manifest.layers
    }

    /// The length of all its pieces.
    pub fn bytes(&self) -> u64 {
        self.pieces().map(|(_, seal)| seal.bytes).sum()
    }

    /// Opens the pieces that make up its EROFS, in order. Each is whole pages, and none is empty.
    ///
    /// A piece that has been touched is hashed again, and is [`Error::Damaged`] if it differs.
    pub fn open(&self) -> Result<Vec<File>> {
        let pieces = self.pieces().map(|(path, seal)| seal.open(&path));
        let pieces = pieces.collect::<Result<Vec<_>>>()?;
        // The lock lasts as long as any descriptor or mapping of the head, and tells a prune that
        // the image is in use. A file system may have no locks.
        let _ = pieces.first().map(File::try_lock_shared);
        Ok(pieces)
    }

    pub(crate) fn is_open(directory: &Path) -> bool {
        File::open(directory.join(HEAD))
            .is_ok_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock)))
    }

    /// The files that [`Store::image`] and [`open`](Self::open) read: the manifest, then the pieces.
    pub fn files(&self) -> Vec<PathBuf> {
        let pieces = self.pieces().map(|(path, _)| path);
        [self.path(MANIFEST)].into_iter().chain(pieces).collect()
    }

    /// Has [`Store::prune`] keep it for good.
    pub fn pin(&self) -> Result<()> {
        let path = self.path(PINNED);
        if !path.exists() {
            let _hold = self.store.hold()?;
            let directory = self.store.image_directory(&self.id);
            (File::create(&path).and_then(|_| store::sync(&directory))).cannot("create", &path)?;
        }
        Ok(())
    }

    /// The image as one file, whose length is a multiple of 2 MiB as virtio-pmem needs. It is made
    /// unless it is there and untouched, and is pruned with the image.
    pub fn flat(&self, job: &Job<'_>) -> Result<PathBuf> {
        let (place, bytes) = (self.path(FLAT), self.bytes());
        let padded = bytes.next_multiple_of(PMEM_ALIGNMENT);
        if (place.metadata()).is_ok_and(|it| it.len() == padded && piece::is_stamped(&it)) {
            return Ok(place);
        }
        let staging = self.store.stage()?;
        let file = File::create_new(staging.path().join(FLAT)).cannot("create", &place)?;
        let mut start = 0;
        for (path, seal) in self.pieces() {
            Piece::open(path, seal)?.stream(0, seal.bytes, job, |done, chunk| {
                job.count("writing the image as one file", start + done, bytes);
                Ok(piece::write_sparse(&file, start + done, chunk).cannot("write", &place)?)
            })?;
            start += seal.bytes;
        }
        (file.set_len(padded).and_then(|()| piece::stamp(&file))).cannot("write", &place)?;
        staging.commit_file(FLAT, &place)?;
        Ok(place)
    }

    /// Its files. This reads every layer's index.
    pub fn tree(&self) -> Result<Tree> {
        merge(&self.store, self.layers(), &Job::unattended()).map(|(tree, _)| tree)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.store.image_directory(&self.id).join(name)
    }

    fn pieces(&self) -> impl Iterator<Item = (PathBuf, Seal)> {
        let data = self.manifest.data.iter();
        let data = data.map(|(id, seal)| (self.store.layer_directory(id).join(layer::DATA), *seal));
        std::iter::once((self.path(HEAD), self.manifest.head)).chain(data)
    }
}

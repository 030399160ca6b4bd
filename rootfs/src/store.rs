//! The store's directory.
//!
//! ```text
//! layers/ID/{data,index}
//! images/ID/{head,manifest}   and, once asked for, pinned, flat and tree-HASH/root
//! memos/HASH
//! tmp/                        what is being made or removed
//! ```
//!
//! Everything is made in `tmp/` under a random name, synced, and renamed into place. Names follow
//! from contents, so whoever loses a race finds the same thing already there. That needs no lock
//! and no more than a plain `rename`, which is all that a 9p share offers. `flock` only keeps a
//! prune away from builds.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use keiki_toolchain::IoContext;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::id::hex;
use crate::layer::Layer;
use crate::{Error, ImageId, LayerId, Limits, Result};

pub(crate) const LAYERS: &str = "layers";
pub(crate) const IMAGES: &str = "images";
pub(crate) const MEMOS: &str = "memos";
pub(crate) const TEMPORARY: &str = "tmp";

/// A directory of layers and images, which any number of processes may use at once.
#[derive(Clone, Debug)]
pub struct Store {
    directory: PathBuf,
    limits: Limits,
}

/// What some work came to, so that it need not be done again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memo {
    /// The layers that it made. A memo does not keep them from being pruned.
    pub layers: Vec<LayerId>,
    /// Anything else.
    pub note: String,
}

/// Keeps [`Store::prune`] away until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Hold(File);

impl Hold {
    /// Locks `file` against everybody else, unless somebody has it locked.
    pub(crate) fn alone(file: File) -> io::Result<Option<Self>> {
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Closing would not do, while a child of another thread has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

impl Store {
    /// The store in `directory`, which is made when something is first written.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            limits: Limits::default(),
        }
    }

    /// The same store under other limits.
    #[must_use]
    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// The limits that imports and merges are under.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Where the store is.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Keeps prunes away, after waiting for one that has begun. A build holds this from its first
    /// layer until it has recorded its image, since nothing else keeps those.
    pub fn hold(&self) -> Result<Hold> {
        let lock = self.open_lock()?;
        lock.lock_shared().cannot("lock", &self.directory)?;
        Ok(Hold(lock))
    }

    pub(crate) fn hold_alone(&self) -> Result<Hold> {
        let hold = Hold::alone(self.open_lock()?).cannot("lock", &self.directory)?;
        hold.ok_or_else(|| Error::Busy(self.directory.clone()))
    }

    fn open_lock(&self) -> Result<File> {
        fs::create_dir_all(&self.directory).cannot("create", &self.directory)?;
        Ok(File::open(&self.directory).cannot("open", &self.directory)?)
    }

    /// Keeps `memo` under `key`, which may be any text, in place of what was there.
    pub fn remember(&self, key: &str, memo: &Memo) -> Result<()> {
        let staging = self.stage()?;
        staging.write_json("memo", memo)?;
        staging.commit_file("memo", &self.memo_path(key))
    }

    /// The memo under `key`, unless it or one of its layers has gone or is damaged.
    pub fn recall(&self, key: &str) -> Option<Memo> {
        let memo = read_memo(&self.memo_path(key))?;
        let is_sound = |id| Layer::open(self, id).is_ok();
        memo.layers.iter().all(is_sound).then_some(memo)
    }

    fn memo_path(&self, key: &str) -> PathBuf {
        self.directory.join(MEMOS).join(name_for(key.as_bytes()))
    }

    pub(crate) fn layer_directory(&self, id: &LayerId) -> PathBuf {
        self.directory.join(LAYERS).join(id.to_string())
    }

    pub(crate) fn image_directory(&self, id: &ImageId) -> PathBuf {
        self.directory.join(IMAGES).join(id.to_string())
    }

    pub(crate) fn temporary_directory(&self) -> Result<TempDir> {
        let parent = self.directory.join(TEMPORARY);
        let made = fs::create_dir_all(&parent).and_then(|()| TempDir::with_prefix_in("", &parent));
        Ok(made.cannot("write to", &parent)?)
    }

    pub(crate) fn stage(&self) -> Result<Staging> {
        Ok(Staging {
            _hold: self.hold()?,
            directory: self.temporary_directory()?,
        })
    }
}

/// A file's name that stands for any bytes.
pub(crate) fn name_for(key: &[u8]) -> String {
    hex(&Sha256::digest(key).into())
}

pub(crate) fn read_memo(path: &Path) -> Option<Memo> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// A directory to make something in. What is not committed is removed.
pub(crate) struct Staging {
    directory: TempDir,
    _hold: Hold,
}

impl Staging {
    pub(crate) fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Keeps other users out, for files whose modes come from an image.
    pub(crate) fn make_private(&self) -> Result<()> {
        let closed = rustix::fs::chmod(self.path(), rustix::fs::Mode::RWXU);
        Ok((closed.map_err(io::Error::from)).cannot("protect", self.path())?)
    }

    pub(crate) fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let path = self.path().join(name);
        let write = || {
            let mut file = File::create_new(&path)?;
            file.write_all(&serde_json::to_vec(value)?)?;
            file.sync_all()
        };
        Ok(write().cannot("write", &path)?)
    }

    /// Makes this the directory `place`. If that exists it stays, since others have its pages in
    /// the cache; unless it `is_sound`, `files` are replaced in it.
    pub(crate) fn commit(
        mut self,
        place: &Path,
        files: &[&str],
        is_sound: impl FnOnce() -> bool,
    ) -> Result<()> {
        sync(self.path()).cannot("write", place)?;
        match rename(self.path(), place) {
            Ok(()) => self.directory.disable_cleanup(true),
            Err(_) if place.is_dir() && self.path().is_dir() => {
                for name in if is_sound() { &[] } else { files } {
                    self.commit_file(name, &place.join(name))?;
                }
            }
            Err(error) => Err(error).cannot("write", place)?,
        }
        Ok(())
    }

    /// Makes the synced file `name` the file `place`.
    pub(crate) fn commit_file(&self, name: &str, place: &Path) -> Result<()> {
        Ok(rename(&self.path().join(name), place).cannot("write", place)?)
    }
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let parent = to.parent().unwrap_or(to);
    match fs::create_dir(parent) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => fs::rename(from, to)?,
    }
    sync(parent)
}

pub(crate) fn sync(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

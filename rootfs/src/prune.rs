//! Frees what nothing uses.
//!
//! Each thing is renamed out of sight before it is removed, and images go before layers, so a prune
//! that is killed leaves nothing half there.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use keiki_toolchain::IoContext;

use crate::image::PINNED;
use crate::store::{IMAGES, LAYERS, MEMOS, TEMPORARY, read_memo};
use crate::{Image, ImageId, LayerId, Memo, Result, Store};

/// The unit of `st_blocks`.
const SECTOR_BYTES: u64 = 512;

/// What a prune removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Freed {
    /// How many images.
    pub images: usize,
    /// How many layers.
    pub layers: usize,
    /// The space that those, dead memos and leftovers took on the disk.
    pub bytes: u64,
}

impl Store {
    /// Removes the images that are not in `keep`, pinned or [open](Image::open), the layers that only they use, the
    /// memos of those layers, and what killed builds left.
    ///
    /// Removes nothing if the store is [held](Self::hold), or if it cannot tell which layers a kept
    /// image needs.
    pub fn prune(&self, keep: &[ImageId]) -> Result<Freed> {
        self.prune_with(|| Ok(keep.to_vec()))
    }

    /// As [`prune`](Self::prune), but asks what to keep once no build can add to that.
    pub fn prune_with<E: From<crate::Error>>(
        &self,
        keep: impl FnOnce() -> Result<Vec<ImageId>, E>,
    ) -> Result<Freed, E> {
        let _alone = self.hold_alone()?;
        Ok(self.sweep(&keep()?)?)
    }

    fn sweep(&self, keep: &[ImageId]) -> Result<Freed> {
        let (mut images, mut used) = (Vec::new(), HashSet::new());
        for path in self.list(IMAGES)? {
            let Some(id) = id_of(&path) else { continue };
            if keep.contains(&id)
                || Image::is_open(&path)
                || path.join(PINNED).try_exists().cannot("read", &path)?
            {
                used.extend(self.image(&id)?.layers().iter().cloned());
            } else {
                images.push(path);
            }
        }
        let mut layers = self.list(LAYERS)?;
        layers.retain(|path| id_of::<LayerId>(path).is_some_and(|id| !used.contains(&id)));
        let mut memos = self.list(MEMOS)?;
        let is_live = |memo: Memo| memo.layers.iter().all(|id| used.contains(id));
        memos.retain(|path| !read_memo(path).is_some_and(is_live));
        let leftovers = self.list(TEMPORARY)?;

        let mut bytes = 0;
        let trash = self.temporary_directory()?;
        let doomed = [&leftovers, &memos, &images, &layers].into_iter().flatten();
        for (number, path) in doomed.enumerate() {
            bytes += disk_usage(path);
            fs::rename(path, trash.path().join(number.to_string())).cannot("remove", path)?;
        }
        let path = trash.path().to_owned();
        trash.close().cannot("remove", path)?;
        Ok(Freed {
            images: images.len(),
            layers: layers.len(),
            bytes,
        })
    }

    fn list(&self, name: &str) -> Result<Vec<PathBuf>> {
        let directory = self.directory().join(name);
        let listed =
            fs::read_dir(&directory).and_then(|all| all.map(|it| Ok(it?.path())).collect());
        match listed {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            listed => Ok(listed.cannot("read", &directory)?),
        }
    }
}

fn id_of<T: FromStr>(path: &Path) -> Option<T> {
    path.file_name()?.to_str()?.parse().ok()
}

/// It is only for a report, so what cannot be read counts for nothing.
fn disk_usage(path: &Path) -> u64 {
    let (mut pending, mut linked, mut bytes) = (vec![path.to_owned()], HashSet::new(), 0);
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else {
            continue;
        };
        if metadata.is_dir() {
            let children = fs::read_dir(&path).into_iter().flatten().flatten();
            pending.extend(children.map(|child| child.path()));
        } else if metadata.nlink() > 1 && !linked.insert(metadata.ino()) {
            continue;
        }
        bytes += metadata.blocks() * SECTOR_BYTES;
    }
    bytes
}

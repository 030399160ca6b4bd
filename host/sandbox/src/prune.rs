//! Freeing the disk: what nothing uses, and warm snapshots beyond their budget.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use keiki_rootfs::ImageId;

use crate::catalog::all_metadata;
use crate::home::{names_in, remove_tree};
use crate::{Error, Home, Result, Snapshot, Template};

/// What [`Home::prune`] has removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pruned {
    /// How many layers.
    pub layers: usize,
    /// How many kernels.
    pub kernels: usize,
    /// How many warm snapshots.
    pub warm_snapshots: usize,
    /// The space that all of it took.
    pub bytes: u64,
}

impl Home {
    /// Removes the images, layers, kernels and warm snapshots that no template, snapshot or running
    /// sandbox uses.
    ///
    /// This fails while a build runs, and if it cannot tell what a template or a snapshot needs.
    pub fn prune(&self) -> Result<Pruned> {
        let mut pruned = Pruned::default();
        // No build runs meanwhile.
        let freed = self.images().prune_with(|| {
            let each = Template::list(self)?
                .into_iter()
                .map(|it| Template::open(self, &it));
            let (templates, mut images) = (
                each.collect::<Result<Vec<_>>>()?,
                images_of_snapshots(self)?,
            );
            pruned = self.prune_for(&templates)?;
            images.extend(templates.into_iter().map(|it| it.manifest.root.image));
            Ok::<_, Error>(images)
        })?;
        (pruned.layers, pruned.bytes) = (freed.layers, pruned.bytes + freed.bytes);
        Ok(pruned)
    }

    /// Removes the warm snapshots and the kernels that are not those of `templates`.
    fn prune_for(&self, templates: &[Template]) -> Result<Pruned> {
        let mut pruned = Pruned::default();
        for path in warm_snapshots(self) {
            if !templates.iter().any(|it| it.may_use(&path)) {
                pruned.warm_snapshots += 1;
                pruned.bytes += evict(&path)?;
            }
        }
        // keiki's own takes minutes to build again, and the next template will want it.
        let mut kernels = BTreeSet::from([self
            .cache()
            .join(format!("kernel-{}", keiki_kernel::fingerprint()))]);
        kernels.extend(
            templates
                .iter()
                .filter_map(|it| Some(it.kernel().parent()?.to_owned())),
        );
        for name in names_in(&self.cache(), "")? {
            let path = self.cache().join(&name);
            if name.starts_with("kernel-") && !name.contains('.') && !kernels.contains(&path) {
                pruned.kernels += 1;
                pruned.bytes += size_of(&path);
                remove_tree(&path)?;
            }
        }
        Ok(pruned)
    }

    /// Removes the warm snapshots that were used longest ago, but never the `newest`, until the
    /// rest are within the budget. Their running clones go on.
    pub(crate) fn keep_warm_budget(&self, newest: &Path) {
        let describe = |it: PathBuf| Some((it.metadata().ok()?.modified().ok()?, size_of(&it), it));
        let mut all = Vec::from_iter(warm_snapshots(self).filter_map(describe));
        all.sort();
        let mut total: u64 = all.iter().map(|it| it.1).sum();
        for (_, bytes, path) in all {
            if total > self.warm_budget() && path != newest && evict(&path).is_ok() {
                total -= bytes;
            }
        }
    }
}

fn images_of_snapshots(home: &Home) -> Result<Vec<ImageId>> {
    let snapshots = all_metadata(home)?;
    let is_read = |name: &String| snapshots.iter().any(|it| it.0 == *name);
    match Snapshot::list(home)?.into_iter().find(|it| !is_read(it)) {
        None => Ok(snapshots.into_iter().map(|it| it.1.root.image).collect()),
        Some(name) => Err(Error::Invalid(format!(
            "cannot tell which image the snapshot {name:?} needs; see `keiki snapshot verify`"
        ))),
    }
}

/// Puts a warm snapshot last in line for eviction.
pub(crate) fn note_use(snapshot: &Path) {
    // In a home that may only be read, nothing is evicted either.
    let _ = File::open(snapshot).and_then(|it| it.set_modified(SystemTime::now()));
}

fn entries(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

/// The whole ones, of every template.
fn warm_snapshots(home: &Home) -> impl Iterator<Item = PathBuf> + use<> {
    let all = entries(&home.warm()).flat_map(|it| entries(&it.path()));
    let whole = all.filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"."));
    whole.map(|it| it.path())
}

fn size_of(directory: &Path) -> u64 {
    let blocks = entries(directory).filter_map(|it| Some(it.metadata().ok()?.blocks()));
    blocks.sum::<u64>() * 512
}

/// It vanishes in one step, so that nobody finds half of it. Returns its size.
fn evict(snapshot: &Path) -> Result<u64> {
    let hidden = snapshot.with_file_name(format!(".{}", crate::sandbox::new_id()?));
    fs::rename(snapshot, &hidden).map_err(Error::file("remove", snapshot))?;
    let bytes = size_of(&hidden);
    remove_tree(&hidden).map(|()| bytes)
}

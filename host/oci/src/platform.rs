//! Follows indexes down to the one image that keiki can run.

use std::collections::BTreeSet;

use keiki_toolchain::Job;

use crate::digest::Digest;
use crate::error::{Error, Result, heed, shown};
use crate::image::{Layer, check_layers};
use crate::manifest::{ConfigFile, Descriptor, Kind, Manifest, is_image_config};
use crate::store::Store;
use crate::{Config, Image};

const MAX_NESTED_INDEXES: u64 = 8;
/// Entries that name no platform have to be read to find it out.
const MAX_MANIFESTS_READ: u64 = 64;

/// The image that a verified manifest or index leads to.
pub(crate) fn from_manifest(store: Store, digest: Digest, json: &[u8], job: &Job) -> Result<Image> {
    run(store, job, |search| search.manifest(digest, json, 0))
}

/// The image that one of an index's entries leads to.
pub(crate) fn from_entries(store: Store, entries: Vec<Descriptor>, job: &Job) -> Result<Image> {
    run(store, job, |search| search.index(entries, 1))
}

type Found = Option<(Digest, Config, Vec<Layer>)>;

fn run(store: Store, job: &Job, start: impl FnOnce(&mut Search) -> Result<Found>) -> Result<Image> {
    let mut search = Search {
        store: &store,
        job: *job,
        manifests_read: 0,
        offered: BTreeSet::new(),
    };
    match start(&mut search)? {
        Some((digest, config, layers)) => Ok(Image::new(&digest, config, layers, store)),
        None if search.offered.is_empty() => Err(Error::Invalid("it lists no image".into())),
        None => Err(Error::Platform {
            offered: shown(&Vec::from_iter(search.offered).join(", ")),
        }),
    }
}

struct Search<'a> {
    store: &'a Store,
    job: Job<'a>,
    manifests_read: u64,
    /// The platforms that were passed over.
    offered: BTreeSet<String>,
}

impl Search<'_> {
    fn manifest(&mut self, digest: Digest, json: &[u8], depth: u64) -> Result<Found> {
        let manifest: Manifest = Kind::MANIFEST.parse(json)?;
        if manifest.schema_version == 1 {
            return Err(Error::Invalid(
                "its manifest has Docker's retired schema 1: convert it with `skopeo copy`".into(),
            ));
        }
        let Some(config) = manifest.config else {
            return self.index(manifest.manifests, depth + 1);
        };
        if !is_image_config(&config.media_type) {
            return Err(Error::Invalid(format!(
                "it is no image, but an artifact of the type {}",
                shown(&config.media_type)
            )));
        }
        let file = self.store.document(Kind::CONFIG, &config, &self.job)?;
        let file: ConfigFile = Kind::CONFIG.parse(&file)?;
        if !file.platform.fits() {
            self.offered.insert(file.platform.to_string());
            return Ok(None);
        }
        check_layers(manifest.layers.len(), &file)?;
        let layers = manifest.layers.iter().map(Layer::described);
        Ok(Some((digest, file.config, layers.collect::<Result<_>>()?)))
    }

    fn index(&mut self, mut entries: Vec<Descriptor>, depth: u64) -> Result<Found> {
        if depth > MAX_NESTED_INDEXES {
            return Err(Error::limit("nesting", MAX_NESTED_INDEXES, "indexes"));
        }
        entries.retain(Descriptor::may_be_image);
        // The lowest level of amd64 runs on every processor. Unnamed platforms are a last resort.
        entries.sort_by_cached_key(|entry| {
            let level = entry.platform.as_ref().map(|p| p.variant.clone());
            (level.is_none(), level)
        });
        for entry in entries {
            if let Some(other) = entry.platform.as_ref().filter(|p| !p.fits()) {
                self.offered.insert(other.to_string());
                continue;
            }
            heed(&self.job)?;
            self.manifests_read += 1;
            if self.manifests_read > MAX_MANIFESTS_READ {
                let what = "the search for linux/amd64";
                return Err(Error::limit(what, MAX_MANIFESTS_READ, "manifests"));
            }
            let json = self.store.manifest(&entry, &self.job)?;
            if let Some(found) = self.manifest(Digest::parse(&entry.digest)?, &json, depth)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

//! The `manifest.json` of `docker save`. It gives file names and no digests, so layers are held to
//! the `diff_ids` in the config, and the config to the digest in its name.

use std::io::Read;

use serde::Deserialize;

use super::{Files, choose, load};
use crate::Image;
use crate::digest::Digest;
use crate::error::{Error, Result, shown};
use crate::image::{Layer, Place, check_layers};
use crate::manifest::{ConfigFile, Kind, nullable};
use crate::store::Store;
use crate::stream::{GZIP_MAGIC, Span, ZSTD_MAGIC};

const LIST: Kind = Kind::new("manifest.json", 4);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    #[serde(default, deserialize_with = "nullable")]
    repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "nullable")]
    layers: Vec<String>,
}

pub(super) fn open(files: Files, list: Span, name: Option<&str>) -> Result<Image> {
    let list: Vec<Saved> = LIST.parse(&load(LIST, list)?)?;
    let chosen = choose(list, name, |saved| {
        let id = digest_in(&saved.config).map_or(saved.config.clone(), |id| id.to_string());
        let names = saved.repo_tags.iter().cloned().chain([id.clone()]);
        (names.collect(), id)
    })?;
    let Some(saved) = chosen.first() else {
        return Err(Error::Invalid("its manifest.json lists no image".into()));
    };
    let json = load(Kind::CONFIG, files.get(&saved.config)?)?;
    let digest = digest_in(&saved.config).unwrap_or_else(|| Digest::of(&json));
    digest.verify(&json)?;
    let file: ConfigFile = Kind::CONFIG.parse(&json)?;
    if !file.platform.fits() {
        let offered = shown(&file.platform.to_string());
        return Err(Error::Platform { offered });
    }
    check_layers(saved.layers.len(), &file)?;
    let layers = saved.layers.iter().zip(&file.rootfs.diff_ids);
    let layers = layers.map(|(name, diff_id)| layer(&files, name, diff_id));
    let layers = layers.collect::<Result<_>>()?;
    Ok(Image::new(
        &digest,
        file.config,
        layers,
        Store::Files(files),
    ))
}

fn layer(files: &Files, name: &str, diff_id: &str) -> Result<Layer> {
    let span = files.get(name)?;
    let bytes = span.bytes;
    let mut magic = Vec::new();
    span.clone().take(4).read_to_end(&mut magic)?;
    let diff_id = Digest::parse(diff_id)?;
    Ok(match digest_in(name) {
        // Nothing here unpacks zstd, and the tools that write it name a layer for its digest.
        Some(digest) if magic == ZSTD_MAGIC => Layer::new(&digest, bytes, Place::File(span)),
        _ if magic.starts_with(GZIP_MAGIC) => Layer::new(&diff_id, bytes, Place::GzippedFile(span)),
        _ => Layer::new(&diff_id, bytes, Place::File(span)),
    })
}

/// The digest in `HEX.json`, `HEX.tar.gz`, `sha256:HEX` or `blobs/sha256/HEX`.
fn digest_in(name: &str) -> Option<Digest> {
    let digits = name.rsplit(['/', ':']).next()?.split('.').next()?;
    Digest::parse(&format!("sha256:{digits}")).ok()
}

//! Images in files: an OCI layout, or what `docker save` writes.
//!
//! Since version 25, `docker save` writes a layout with the older `manifest.json` beside it. So
//! whatever the source was called, `index.json` is read if it lists anything, and `manifest.json`
//! otherwise.

mod archive;
mod legacy;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use keiki_toolchain::Job;

use self::archive::Archive;
use crate::error::{Error, Result, cannot, shown};
use crate::manifest::{Descriptor, Kind, Manifest};
use crate::store::Store;
use crate::stream::Span;
use crate::{Image, Reference, platform};

const INDEX: Kind = Kind::new("index.json", 4);
/// Docker puts the full name in the first, and only the tag in the second.
const NAME_ANNOTATIONS: [&str; 2] = [
    "io.containerd.image.name",
    "org.opencontainers.image.ref.name",
];

/// Files by name.
pub(crate) enum Files {
    Directory(PathBuf),
    Archive(Archive),
}

impl Files {
    pub(crate) fn directory(path: &Path) -> Result<Self> {
        if !fs::metadata(path).map_err(cannot("read", path))?.is_dir() {
            let advice = "it is no directory: for a tar file, write oci-archive: in place of oci:";
            return Err(Error::Invalid(advice.into()));
        }
        Ok(Self::Directory(path.to_owned()))
    }

    pub(crate) fn archive(path: &Path, scratch: &Path, job: &Job) -> Result<Self> {
        Archive::open(path, scratch, job).map(Self::Archive)
    }

    fn find(&self, name: &str) -> Result<Option<Span>> {
        let path = match self {
            Self::Archive(archive) => return Ok(archive.find(name)),
            Self::Directory(directory) => match inside(name) {
                Some(name) => directory.join(name),
                None => return Ok(None),
            },
        };
        // Opening a FIFO would wait for ever.
        let span = match fs::metadata(&path) {
            Ok(metadata) if metadata.is_file() => File::open(&path).and_then(Span::whole),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => return Ok(None),
        };
        span.map(Some).map_err(cannot("read", &path))
    }

    pub(crate) fn get(&self, name: &str) -> Result<Span> {
        self.find(name)?.ok_or_else(|| {
            Error::Invalid(format!(
                "the file '{}' is missing: save the image again, for linux/amd64",
                shown(name)
            ))
        })
    }
}

/// Opens the image called `name`, or the only one.
pub(crate) fn open(files: Files, name: Option<&str>, job: &Job) -> Result<Image> {
    let mut entries = match files.find("index.json")? {
        Some(index) => INDEX.parse::<Manifest>(&load(INDEX, index)?)?.manifests,
        None => Vec::new(),
    };
    entries.retain(Descriptor::may_be_image);
    if entries.is_empty() {
        // Its names are anybody's choice, and only an archive keeps a link from leading out.
        return match (&files, files.find("manifest.json")?) {
            (Files::Archive(_), Some(list)) => legacy::open(files, list, name),
            _ => Err(Error::Invalid(
                "it has no index.json that lists an image, and is no archive from `docker save`"
                    .into(),
            )),
        };
    }
    let entries = choose(entries, name, |entry| {
        let names = NAME_ANNOTATIONS.map(|key| entry.annotations.get(key).cloned());
        let mut names: Vec<_> = names.into_iter().flatten().collect();
        // Entries with a platform and no name are one image's.
        if names.is_empty() && entry.platform.is_some() {
            names.push(String::new());
        }
        names.push(entry.digest.clone());
        (names, entry.digest.clone())
    })?;
    platform::from_entries(Store::Files(files), entries, job)
}

/// The entries that make up the wanted image. `describe` gives an entry's names, best first, and
/// something that is the same for the same content.
fn choose<T>(
    mut entries: Vec<T>,
    wanted: Option<&str>,
    describe: impl Fn(&T) -> (Vec<String>, String),
) -> Result<Vec<T>> {
    let best_names = |entries: &[T]| -> BTreeSet<_> {
        let best = |entry| describe(entry).0.into_iter().next();
        entries.iter().filter_map(best).collect()
    };
    let all = shown(&Vec::from_iter(best_names(&entries)).join(", "));
    if let Some(wanted) = wanted {
        let full = wanted.parse::<Reference>().ok();
        let matches =
            |name: &String| name == wanted || (full.is_some() && name.parse().ok() == full);
        entries.retain(|entry| describe(entry).0.iter().any(matches));
        if entries.is_empty() {
            return Err(Error::Invalid(format!(
                "it holds no image named '{}', only: {all}",
                shown(wanted)
            )));
        }
    }
    let contents: BTreeSet<_> = entries.iter().map(|entry| describe(entry).1).collect();
    if contents.len() > 1 && best_names(&entries).len() > 1 {
        return Err(Error::Invalid(format!(
            "it holds several images; put a colon and one of these after its path: {all}"
        )));
    }
    Ok(entries)
}

fn load(kind: Kind, mut file: Span) -> Result<Vec<u8>> {
    kind.check(file.bytes)?;
    let mut content = Vec::new();
    file.read_to_end(&mut content)?;
    Ok(content)
}

/// `path` with no `.`, `..` or spare slash, unless it leads out of where it starts.
fn inside(path: &str) -> Option<String> {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop()?,
            _ => parts.push(part),
        }
    }
    Some(parts.join("/"))
}

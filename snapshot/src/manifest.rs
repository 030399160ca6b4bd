//! The list of a snapshot's files, and the checks of a file against it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::part::Span;
use crate::{Error, Layer, Part, Result};

/// The version of the format that this release writes.
pub const FORMAT_VERSION: u32 = 1;

pub(crate) const MANIFEST: &str = "manifest.json";
pub(crate) const STATE: &str = "state";
pub(crate) const METADATA: &str = "metadata";
pub(crate) const WORKING_SET: &str = "working-set";
pub(crate) const WORKSPACE: &str = "workspace";

const MAX_MANIFEST_BYTES: u64 = 64 << 10;
/// The limit on each file that is read whole: all but the layers and packs.
pub(crate) const MAX_SMALL_FILE_BYTES: u64 = 256 << 20;

/// What a stack of layers holds, which gives its files their names.
#[derive(Clone, Copy)]
pub(crate) struct Medium(&'static str);

pub(crate) const MEMORY: Medium = Medium("memory");
pub(crate) const DISK: Medium = Medium("disk");

impl Medium {
    pub(crate) fn map_name(self) -> String {
        format!("{}-map", self.0)
    }

    pub(crate) fn layer_name(self, index: usize) -> String {
        format!("{}-{index}", self.0)
    }
}

pub(crate) fn pack_name(index: usize) -> String {
    format!("files-{index}")
}

/// When a large file is read in order to check it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Check {
    /// If it has lost its [seal](Entry::seal).
    IfTouched,
    Always,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) version: u32,
    pub(crate) files: BTreeMap<String, Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) size: u64,
    /// XXH3 of the file or, for a layer, of its data pages in order.
    pub(crate) xxh3: u64,
}

impl Entry {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self {
            size: bytes.len() as u64,
            xxh3: xxh3_64(bytes),
        }
    }

    /// The modification time of a large file that is known to match its checksum.
    ///
    /// Reading a whole layer takes longer than a hundred clones. Any write or plain copy changes
    /// a file's time, so only a layer that has lost this one needs to be read.
    pub(crate) fn seal(self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.xxh3 % (1 << 30))
    }
}

impl Manifest {
    pub(crate) fn read(directory: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let path = directory.join(MANIFEST);
        if !directory.is_dir() {
            return Err(Error::NotFound(directory.to_owned()));
        }
        let mut text = Vec::with_capacity(1024);
        let mut file = open(&path)?.take(MAX_MANIFEST_BYTES);
        file.read_to_end(&mut text)
            .map_err(Error::io("read", &path))?;
        let invalid = |error| Error::damaged(&path, format!("is not a manifest: {error}"));
        match serde_json::from_slice(&text).map_err(invalid)? {
            Versioned { version: 0 } => Err(Error::damaged(&path, "has no valid version")),
            Versioned { version } if version > FORMAT_VERSION => {
                Err(Error::Newer { path, version })
            }
            Versioned { .. } => serde_json::from_slice(&text).map_err(invalid),
        }
    }

    /// Reads the whole of a small file and checks it.
    pub(crate) fn read_file(&self, directory: &Path, name: &str) -> Result<Vec<u8>> {
        let path = directory.join(name);
        let (mut file, entry, _) = self.open_sized(directory, name)?;
        if entry.size > MAX_SMALL_FILE_BYTES {
            return Err(Error::damaged(&path, "is too large"));
        }
        let mut bytes = vec![0; entry.size as usize];
        file.read_exact(&mut bytes)
            .map_err(Error::io("read", &path))?;
        check_sum(&path, xxh3_64(&bytes), entry)?;
        Ok(bytes)
    }

    /// Opens and checks the file of a `layer`, or else a pack.
    pub(crate) fn open_part(
        &self,
        directory: &Path,
        name: &str,
        layer: Option<&Layer>,
        check: Check,
    ) -> Result<Part> {
        let path = directory.join(name);
        let (file, entry, modified) = self.open_sized(directory, name)?;
        let span = layer.map_or_else(|| Span::whole(entry.size), Layer::span);
        if entry.size < span.end() {
            return Err(Error::damaged(&path, "is shorter than its pages"));
        }
        if check == Check::Always || modified != entry.seal() {
            let sum = span.checksum(&file).map_err(Error::io("read", &path))?;
            check_sum(&path, sum, entry)?;
            // On a read-only store this fails, and the file is read again next time.
            let _ = file.set_modified(entry.seal());
        }
        Ok(Part::stored(file, path, entry))
    }

    fn open_sized(&self, directory: &Path, name: &str) -> Result<(File, Entry, SystemTime)> {
        let path = directory.join(name);
        let Some(&entry) = self.files.get(name) else {
            return Err(Error::damaged(&path, "is not in the manifest"));
        };
        let file = open(&path)?;
        let (size, modified) = file
            .metadata()
            .and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
            .map_err(Error::io("examine", &path))?;
        if size != entry.size {
            let problem = format!("has {size} bytes instead of {}", entry.size);
            return Err(Error::damaged(&path, problem));
        }
        Ok((file, entry, modified))
    }
}

fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::damaged(path, "is missing"),
        _ => Error::io("open", path)(error),
    })
}

fn check_sum(path: &Path, actual: u64, entry: Entry) -> Result<()> {
    if actual == entry.xxh3 {
        Ok(())
    } else {
        Err(Error::damaged(path, "does not match its checksum"))
    }
}

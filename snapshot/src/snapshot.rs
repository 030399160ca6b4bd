//! A snapshot in memory, and opening one that is stored.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::manifest::{
    Check, DISK, MEMORY, METADATA, Manifest, Medium, STATE, WORKING_SET, WORKSPACE, pack_name,
};
use crate::{Error, MemoryMap, Part, Result, Stack, WorkingSet};

/// A snapshot's small files.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// The CPUs and devices, as the monitor encoded them.
    pub state: Vec<u8>,
    /// What the snapshot's owner needs to resume it.
    pub metadata: Vec<u8>,
    /// What the owner has recorded of the host's directories. It may be empty.
    pub workspace: Vec<u8>,
    /// The pages that a fresh clone is expected to touch.
    pub working_set: WorkingSet,
}

/// A snapshot that has been checked. It stays usable if its directory is removed.
#[derive(Debug)]
pub struct Snapshot {
    /// Where it is stored, if it is.
    pub directory: Option<PathBuf>,
    /// Its small files.
    pub contents: Contents,
    /// Its RAM.
    pub memory: Stack,
    /// Its scratch disk, if it has one.
    pub disk: Option<Stack>,
    /// The files that its guest had written to the workspace.
    pub packs: Vec<Part>,
}

impl Snapshot {
    /// Opens the snapshot in `directory`, refusing one that is truncated, altered or newer.
    pub fn open(directory: &Path) -> Result<Self> {
        Self::read(directory, Check::IfTouched)
    }

    /// As [`open`](Self::open), but reads every byte, and so finds what a failing disk has changed.
    pub fn verify(directory: &Path) -> Result<Self> {
        Self::read(directory, Check::Always)
    }

    /// Only the metadata, which may be whole when the rest is not.
    pub fn metadata(directory: &Path) -> Result<Vec<u8>> {
        Manifest::read(directory)?.read_file(directory, METADATA)
    }

    fn read(directory: &Path, check: Check) -> Result<Self> {
        let manifest = Manifest::read(directory)?;
        let stack = |medium| open_stack(&manifest, directory, medium, check);
        let memory = stack(MEMORY)?;
        let has_disk = manifest.files.contains_key(&DISK.map_name());
        let disk = has_disk.then(|| stack(DISK)).transpose()?;
        let packs = ((0..).map(pack_name))
            .take_while(|name| manifest.files.contains_key(name))
            .map(|name| manifest.open_part(directory, &name, None, check))
            .collect::<Result<_>>()?;
        let workspace = (manifest.files.contains_key(WORKSPACE))
            .then(|| manifest.read_file(directory, WORKSPACE))
            .transpose()?;
        Ok(Self {
            directory: Some(directory.to_owned()),
            contents: Contents {
                state: manifest.read_file(directory, STATE)?,
                metadata: manifest.read_file(directory, METADATA)?,
                workspace: workspace.unwrap_or_default(),
                working_set: decode(&manifest, directory, WORKING_SET)?,
            },
            memory,
            disk,
            packs,
        })
    }
}

fn open_stack(
    manifest: &Manifest,
    directory: &Path,
    medium: Medium,
    check: Check,
) -> Result<Stack> {
    let name = medium.map_name();
    let map: MemoryMap = decode(manifest, directory, &name)?;
    (map.check()).map_err(|problem| Error::damaged(&directory.join(name), problem))?;
    let parts = (map.layers.iter().enumerate())
        .map(|(index, it)| {
            manifest.open_part(directory, &medium.layer_name(index), Some(it), check)
        })
        .collect::<Result<_>>()?;
    Ok(Stack { map, parts })
}

fn decode<T: DeserializeOwned>(manifest: &Manifest, directory: &Path, name: &str) -> Result<T> {
    postcard::from_bytes(&manifest.read_file(directory, name)?)
        .map_err(|error| Error::damaged(&directory.join(name), format!("is malformed: {error}")))
}

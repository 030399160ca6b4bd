//! Opening a stored snapshot.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::manifest::{Entry, MEMORY_MAP, METADATA, Manifest, STATE, WORKING_SET};
use crate::{Error, MemoryMap, Result, WorkingSet};

/// A snapshot that has been opened and checked. It stays usable if its directory is removed.
#[derive(Debug)]
pub struct Snapshot {
    directory: PathBuf,
    state: Vec<u8>,
    metadata: Vec<u8>,
    memory_map: MemoryMap,
    working_set: WorkingSet,
    pub(crate) layers: Vec<(File, Entry)>,
}

impl Snapshot {
    /// Opens the snapshot in `directory`, refusing one that is truncated, altered or newer.
    pub fn open(directory: &Path) -> Result<Self> {
        let manifest = Manifest::read(directory)?;
        let memory_map: MemoryMap = decode(&manifest, directory, MEMORY_MAP)?;
        memory_map
            .check()
            .map_err(|problem| Error::damaged(&directory.join(MEMORY_MAP), problem))?;
        let layers = (memory_map.layers.iter().enumerate())
            .map(|(index, layer)| manifest.open_layer(directory, index, layer))
            .collect::<Result<_>>()?;
        Ok(Self {
            directory: directory.to_owned(),
            state: manifest.read_file(directory, STATE)?,
            metadata: manifest.read_file(directory, METADATA)?,
            working_set: decode(&manifest, directory, WORKING_SET)?,
            memory_map,
            layers,
        })
    }

    /// Where the snapshot was opened.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The CPUs and devices, as the monitor encoded them.
    pub fn state(&self) -> &[u8] {
        &self.state
    }

    /// What the snapshot's owner stored with it.
    pub fn metadata(&self) -> &[u8] {
        &self.metadata
    }

    /// How the layers make up RAM.
    pub fn memory_map(&self) -> &MemoryMap {
        &self.memory_map
    }

    /// The layers' files, lowest first.
    pub fn layer_files(&self) -> impl Iterator<Item = &File> {
        self.layers.iter().map(|(file, _)| file)
    }

    /// The pages that a fresh clone is expected to touch.
    pub fn working_set(&self) -> &WorkingSet {
        &self.working_set
    }
}

fn decode<T: DeserializeOwned>(manifest: &Manifest, directory: &Path, name: &str) -> Result<T> {
    postcard::from_bytes(&manifest.read_file(directory, name)?)
        .map_err(|error| Error::damaged(&directory.join(name), format!("is malformed: {error}")))
}

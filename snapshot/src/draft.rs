//! Writing a snapshot: in a temporary directory, which is synced and then renamed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::TempDir;

use crate::manifest::{
    Entry, MANIFEST, MEMORY_MAP, METADATA, Manifest, STATE, WORKING_SET, layer_name,
};
use crate::{Error, FORMAT_VERSION, Layer, MemoryMap, Result, Snapshot, WorkingSet};

/// A snapshot being written. Dropping it removes what was written.
#[derive(Debug)]
pub struct Draft {
    staging: TempDir,
    destination: PathBuf,
    files: BTreeMap<String, Entry>,
    memory_map: MemoryMap,
}

impl Draft {
    /// Starts a snapshot of `pages` pages of RAM, to appear at `destination`.
    pub fn new(destination: &Path, pages: usize) -> Result<Self> {
        if destination.symlink_metadata().is_ok() {
            return Err(Error::Exists(destination.to_owned()));
        }
        let parent = parent_of(destination);
        let staging = tempfile::Builder::new()
            .prefix(".draft-")
            .tempdir_in(parent)
            .map_err(Error::io("create a directory in", parent))?;
        Ok(Self {
            staging,
            destination: destination.to_owned(),
            files: BTreeMap::new(),
            memory_map: MemoryMap {
                pages,
                layers: Vec::new(),
            },
        })
    }

    /// Takes over the layers of `parent`: by hard link where that is possible, or else by copy.
    pub fn inherit(&mut self, parent: &Snapshot) -> Result<()> {
        let layers = parent.memory_map().layers.iter().zip(&parent.layers);
        for (index, (layer, (file, entry))) in layers.enumerate() {
            let path = self.next_layer_path();
            if link(&parent.directory().join(layer_name(index)), file, &path) {
                self.record_layer(layer.clone(), *entry);
            } else {
                let copy = self.create_layer()?;
                layer.copy(file, &copy).map_err(Error::io("write", &path))?;
                self.add_layer(&copy, layer.clone())?;
            }
        }
        Ok(())
    }

    /// Moves the layers of `source`, which is on the same file system, and of no use afterwards.
    pub fn take_layers(&mut self, source: Snapshot) -> Result<()> {
        let layers = source.memory_map().layers.iter().zip(&source.layers);
        for (index, (layer, (_, entry))) in layers.enumerate() {
            let path = self.next_layer_path();
            fs::rename(source.directory().join(layer_name(index)), &path)
                .map_err(Error::io("create", &path))?;
            self.record_layer(layer.clone(), *entry);
        }
        Ok(())
    }

    /// Creates the next layer's file, for [`Layer::write`] to fill.
    pub fn create_layer(&self) -> Result<File> {
        let path = self.next_layer_path();
        File::create_new(&path).map_err(Error::io("create", &path))
    }

    /// Adds the layer that was written to the file from [`Self::create_layer`].
    pub fn add_layer(&mut self, file: &File, layer: Layer) -> Result<()> {
        let path = self.next_layer_path();
        layer
            .check(self.memory_map.pages)
            .map_err(|problem| Error::damaged(&path, problem))?;
        let entry = seal(file, &layer).map_err(Error::io("write", &path))?;
        self.record_layer(layer, entry);
        Ok(())
    }

    /// Writes the remaining files and moves the snapshot into place.
    pub fn commit(mut self, state: &[u8], metadata: &[u8], working_set: &WorkingSet) -> Result<()> {
        (self.memory_map.check()).map_err(|problem| Error::damaged(&self.destination, problem))?;
        self.write(STATE, state)?;
        self.write(METADATA, metadata)?;
        self.write_encoded(WORKING_SET, working_set)?;
        self.write_encoded(MEMORY_MAP, &self.memory_map.clone())?;
        let manifest = Manifest {
            version: FORMAT_VERSION,
            files: std::mem::take(&mut self.files),
        };
        let text = serde_json::to_vec_pretty(&manifest)
            .map_err(|error| Error::io("encode", &self.destination)(error.into()))?;
        self.write(MANIFEST, &text)?;

        sync_directory(self.staging.path())?;
        fs::rename(self.staging.path(), &self.destination).map_err(|error| match error.kind() {
            io::ErrorKind::DirectoryNotEmpty => Error::Exists(self.destination.clone()),
            _ => Error::io("create", &self.destination)(error),
        })?;
        self.staging.disable_cleanup(true);
        sync_directory(parent_of(&self.destination))
    }

    fn next_layer_path(&self) -> PathBuf {
        let name = layer_name(self.memory_map.layers.len());
        self.staging.path().join(name)
    }

    fn record_layer(&mut self, layer: Layer, entry: Entry) {
        let name = layer_name(self.memory_map.layers.len());
        self.files.insert(name, entry);
        self.memory_map.layers.push(layer);
    }

    fn write_encoded(&mut self, name: &str, value: &impl Serialize) -> Result<()> {
        let bytes = postcard::to_stdvec(value)
            .map_err(|error| Error::io("encode", &self.destination)(io::Error::other(error)))?;
        self.write(name, &bytes)
    }

    fn write(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.staging.path().join(name);
        File::create_new(&path)
            .and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()))
            .map_err(Error::io("write", &path))?;
        self.files.insert(name.to_owned(), Entry::of(bytes));
        Ok(())
    }
}

fn seal(file: &File, layer: &Layer) -> io::Result<Entry> {
    file.set_len(layer.file_size())?;
    // The time is set after the data has landed, or a network file system would set it again.
    file.sync_all()?;
    let entry = Entry {
        size: layer.file_size(),
        xxh3: layer.checksum(file)?,
    };
    file.set_modified(entry.seal())?;
    Ok(entry)
}

/// Links `source` at `path`, if `source` still names the file that is `open`.
fn link(source: &Path, open: &File, path: &Path) -> bool {
    if fs::hard_link(source, path).is_err() {
        return false;
    }
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    let same = matches!(
        (open.metadata().map(identity), path.metadata().map(identity)),
        (Ok(open), Ok(linked)) if open == linked
    );
    if !same {
        // If it stays, creating the copy fails and says so.
        let _ = fs::remove_file(path);
    }
    same
}

fn parent_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

fn sync_directory(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|directory| directory.sync_all())
        .map_err(Error::io("sync", path))
}

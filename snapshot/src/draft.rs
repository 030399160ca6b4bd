//! Writing a snapshot: in a temporary directory, which is synced and then renamed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::TempDir;

use crate::manifest::{
    DISK, Entry, MANIFEST, MAX_SMALL_FILE_BYTES, MEMORY, METADATA, Manifest, STATE, WORKING_SET,
    WORKSPACE, pack_name,
};
use crate::part::Span;
use crate::{Contents, Error, FORMAT_VERSION, Layer, LiveDisk, MemoryMap, Part, Result, Stack};

/// A snapshot being written. Dropping it removes what was written.
#[derive(Debug)]
pub struct Draft {
    staging: TempDir,
    destination: PathBuf,
    files: BTreeMap<String, Entry>,
    memory_map: MemoryMap,
    packs: usize,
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
            // A guest's memory holds whatever it has been given.
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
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
            packs: 0,
        })
    }

    /// Takes over the layers of `parent`: by hard link where that is possible, or else by copy.
    pub fn inherit(&mut self, parent: &Stack) -> Result<()> {
        for (layer, part) in parent.layers() {
            self.share(&self.next_layer(), part, &layer.span())?;
            self.memory_map.layers.push(layer.clone());
        }
        Ok(())
    }

    /// Moves the layers of `source`, which is on the same file system, and of no use afterwards.
    pub fn take_layers(&mut self, source: Stack) -> Result<()> {
        for (layer, part) in source.layers() {
            self.take(self.next_layer(), part)?;
            self.memory_map.layers.push(layer.clone());
        }
        Ok(())
    }

    /// Moves a disk, if there is one, as [`take_layers`](Self::take_layers) does memory.
    pub fn take_disk(&mut self, source: Option<Stack>) -> Result<()> {
        let Some(source) = source else { return Ok(()) };
        for (index, part) in source.parts.iter().enumerate() {
            self.take(DISK.layer_name(index), part)?;
        }
        self.write_encoded(&DISK.map_name(), &source.map)
    }

    /// Adds a `disk`: the layers that it can share with other snapshots, and a copy of the rest.
    pub fn write_disk(&mut self, disk: &LiveDisk<'_>) -> Result<()> {
        let (foundation, needs_more) = disk.foundation(true);
        for (index, (layer, part)) in foundation.layers().enumerate() {
            self.share(&DISK.layer_name(index), part, &layer.span())?;
        }
        let mut map = foundation.map.clone();
        if needs_more {
            let name = DISK.layer_name(map.layers.len());
            let (file, path) = (self.create(&name)?, self.staging.path().join(&name));
            let layer =
                (disk.write_layer(&foundation, &file)).map_err(Error::io("write", &path))?;
            self.seal(&name, &file, &layer.span())?;
            map.layers.push(layer);
        }
        self.write_encoded(&DISK.map_name(), &map)
    }

    /// Creates the next layer's file, for [`Layer::write`] to fill.
    pub fn create_layer(&self) -> Result<File> {
        self.create(&self.next_layer())
    }

    /// Adds the layer that was written to the file from [`Self::create_layer`].
    pub fn add_layer(&mut self, file: &File, layer: Layer) -> Result<()> {
        let name = self.next_layer();
        (layer.check(self.memory_map.pages))
            .map_err(|problem| Error::damaged(&self.staging.path().join(&name), problem))?;
        self.seal(&name, file, &layer.span())?;
        self.memory_map.layers.push(layer);
        Ok(())
    }

    /// Takes over a pack, as [`inherit`](Self::inherit) does a layer.
    pub fn inherit_pack(&mut self, pack: &Part) -> Result<()> {
        self.share(&pack_name(self.packs), pack, &self.whole(pack.file())?)?;
        self.packs += 1;
        Ok(())
    }

    /// Has `fill` write the next pack, which is kept if it says that there is one.
    pub fn write_pack<E: From<Error>>(
        &mut self,
        fill: impl FnOnce(&File) -> std::result::Result<bool, E>,
    ) -> std::result::Result<(), E> {
        let name = pack_name(self.packs);
        let (file, path) = (self.create(&name)?, self.staging.path().join(&name));
        if !fill(&file)? {
            drop(file);
            return Ok(fs::remove_file(&path).map_err(Error::io("remove", &path))?);
        }
        self.seal(&name, &file, &self.whole(&file)?)?;
        self.packs += 1;
        Ok(())
    }

    /// Writes the remaining files and moves the snapshot into place.
    pub fn commit(mut self, contents: &Contents) -> Result<()> {
        (self.memory_map.check()).map_err(|problem| Error::damaged(&self.destination, problem))?;
        self.write(STATE, &contents.state)?;
        self.write(METADATA, &contents.metadata)?;
        if !contents.workspace.is_empty() {
            self.write(WORKSPACE, &contents.workspace)?;
        }
        self.write_encoded(WORKING_SET, &contents.working_set)?;
        self.write_encoded(&MEMORY.map_name(), &self.memory_map.clone())?;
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

    fn next_layer(&self) -> String {
        MEMORY.layer_name(self.memory_map.layers.len())
    }

    fn take(&mut self, name: String, part: &Part) -> Result<()> {
        let path = self.staging.path().join(&name);
        let (old, entry) = (part.stored.as_ref()).ok_or(Error::NotFound(path.clone()))?;
        fs::rename(old, &path).map_err(Error::io("create", &path))?;
        self.files.insert(name, *entry);
        Ok(())
    }

    fn create(&self, name: &str) -> Result<File> {
        let path = self.staging.path().join(name);
        File::create_new(&path).map_err(Error::io("create", &path))
    }

    fn whole(&self, pack: &File) -> Result<Span> {
        let metadata = pack.metadata();
        let metadata = metadata.map_err(Error::io("examine a pack of", &self.destination))?;
        Ok(Span::whole(metadata.len()))
    }

    fn share(&mut self, name: &str, part: &Part, span: &Span) -> Result<()> {
        let path = self.staging.path().join(name);
        if let Some(entry) = part.link(&path) {
            self.files.insert(name.to_owned(), entry);
            return Ok(());
        }
        let copy = self.create(name)?;
        (span.copy(part.file(), &copy)).map_err(Error::io("write", &path))?;
        self.seal(name, &copy, span)
    }

    fn seal(&mut self, name: &str, file: &File, span: &Span) -> Result<()> {
        let path = self.staging.path().join(name);
        let entry = seal(file, span).map_err(Error::io("write", &path))?;
        self.files.insert(name.to_owned(), entry);
        Ok(())
    }

    fn write_encoded(&mut self, name: &str, value: &impl Serialize) -> Result<()> {
        let bytes = postcard::to_stdvec(value)
            .map_err(|error| Error::io("encode", &self.destination)(io::Error::other(error)))?;
        self.write(name, &bytes)
    }

    fn write(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.staging.path().join(name);
        if bytes.len() as u64 > MAX_SMALL_FILE_BYTES {
            return Err(Error::io("write", &path)(
                io::ErrorKind::FileTooLarge.into(),
            ));
        }
        File::create_new(&path)
            .and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()))
            .map_err(Error::io("write", &path))?;
        self.files.insert(name.to_owned(), Entry::of(bytes));
        Ok(())
    }
}

fn seal(file: &File, span: &Span) -> io::Result<Entry> {
    file.set_len(span.end())?;
    span.reserve_in_memory(file)?;
    // The time is set after the data has landed, or a network file system would set it again.
    file.sync_all()?;
    let entry = Entry {
        size: span.end(),
        xxh3: span.checksum(file)?,
    };
    file.set_modified(entry.seal())?;
    Ok(entry)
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

//! A snapshot's large files, which never change and so are shared with its descendants.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3Default;

use crate::manifest::Entry;

const CHUNK_BYTES: usize = 1 << 20;

/// A layer's file, or a pack of a workspace's files. It stays usable if its name is removed.
#[derive(Clone, Debug)]
pub struct Part {
    file: Arc<File>,
    pub(crate) stored: Option<(PathBuf, Entry)>,
}

impl Part {
    /// A file that has no name, and that nobody can write to any more.
    pub fn unnamed(file: File) -> Self {
        Self {
            file: Arc::new(file),
            stored: None,
        }
    }

    pub(crate) fn stored(file: File, path: PathBuf, entry: Entry) -> Self {
        Self {
            file: Arc::new(file),
            stored: Some((path, entry)),
        }
    }

    /// The open file.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Whether it belongs to a snapshot on disk.
    pub fn is_stored(&self) -> bool {
        self.stored.is_some()
    }

    /// Whether the two are known to hold the same bytes.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file)
            || matches!((&self.stored, &other.stored), (Some((_, a)), Some((_, b))) if a == b)
    }

    /// Links the file at `path`, if its old name still leads to it.
    pub(crate) fn link(&self, path: &Path) -> Option<Entry> {
        let (source, entry) = self.stored.as_ref()?;
        fs::hard_link(source, path).ok()?;
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        let same = matches!(
            (self.file.metadata().map(identity), path.metadata().map(identity)),
            (Ok(open), Ok(linked)) if open == linked
        );
        if !same {
            // If it stays, creating the copy fails and says so.
            let _ = fs::remove_file(path);
        }
        same.then_some(*entry)
    }
}

/// The ranges of a file that count: a layer's data pages, or all of a pack.
pub(crate) struct Span(pub(crate) Vec<std::ops::Range<usize>>);

impl Span {
    pub(crate) fn whole(size: u64) -> Self {
        Self(std::iter::once(0..size as usize).collect())
    }

    pub(crate) fn end(&self) -> u64 {
        self.0.last().map_or(0, |bytes| bytes.end as u64)
    }

    /// On a tmpfs even reading a hole through a mapping takes a page. If there were none left, KVM
    /// would retry the guest's fault for ever.
    pub(crate) fn reserve_in_memory(&self, file: &File) -> io::Result<()> {
        if rustix::fs::fstatfs(file)?.f_type != libc::TMPFS_MAGIC {
            return Ok(());
        }
        for bytes in self.0.iter().filter(|it| !it.is_empty()) {
            let (mode, start) = (rustix::fs::FallocateFlags::empty(), bytes.start as u64);
            let allocate = || rustix::fs::fallocate(file, mode, start, bytes.len() as u64);
            rustix::io::retry_on_intr(allocate)?;
        }
        Ok(())
    }

    pub(crate) fn checksum(&self, file: &File) -> io::Result<u64> {
        let mut hasher = Xxh3Default::new();
        self.read_chunks(file, |_, chunk| {
            hasher.update(chunk);
            Ok(())
        })?;
        Ok(hasher.digest())
    }

    pub(crate) fn copy(&self, from: &File, to: &File) -> io::Result<()> {
        self.read_chunks(from, |offset, chunk| to.write_all_at(chunk, offset))
    }

    pub(crate) fn read_chunks(
        &self,
        file: &File,
        mut each: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut chunk = Vec::new();
        for bytes in &self.0 {
            for offset in bytes.clone().step_by(CHUNK_BYTES) {
                chunk.resize(CHUNK_BYTES.min(bytes.end - offset), 0);
                file.read_exact_at(&mut chunk, offset as u64)?;
                each(offset as u64, &chunk)?;
            }
        }
        Ok(())
    }
}

//! A copy's files as the plan found them.
//!
//! They are read later, once for the cache key and once for the image. A file that changed in
//! between would be cached under the wrong key, so every read checks that it has not.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use crate::error::Problem;
use crate::text::quoted_path;

/// One thing that a copy names. Paths start at the context.
#[derive(Debug)]
pub(crate) enum Source {
    /// `name` is what it was called, which may have been a link's name.
    File {
        root: Arc<Root>,
        name: OsString,
        entry: Entry,
    },
    Directory {
        root: Arc<Root>,
        path: PathBuf,
        entries: Vec<Entry>,
    },
    Archive {
        root: Arc<Root>,
        path: PathBuf,
        stamp: Stamp,
    },
    /// A heredoc.
    Text { name: String, content: String },
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub(super) path: PathBuf,
    pub(super) content: Content,
    pub(super) mode: u32,
    pub(super) mtime: u64,
}

#[derive(Debug)]
pub(super) enum Content {
    File(Stamp),
    Directory,
    Link(PathBuf),
}

/// What tells one state of a file from another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp {
    pub(super) size: u64,
    inode: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub(super) fn of(metadata: &Metadata) -> Self {
        Self {
            size: metadata.len(),
            inode: metadata.ino(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }
}

/// The context's directory.
#[derive(Debug)]
pub(crate) struct Root {
    /// Absolute, and free of links.
    pub(super) path: PathBuf,
    pub(super) directory: File,
}

impl Root {
    /// Opens a file that was listed. The kernel refuses any link that has appeared on its path.
    pub(super) fn open(&self, path: &Path, stamp: Stamp) -> Result<File, Problem> {
        // Not blocking, in case a pipe has taken its place.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let file = match openat2(&self.directory, path, flags, Mode::empty(), resolve) {
            Ok(file) => File::from(file),
            Err(Errno::LOOP | Errno::NOENT | Errno::NOTDIR) => return Err(changed(path)),
            Err(error) => return Err(Problem::Read(self.path.join(path), error.into())),
        };
        check(&file, path, stamp)?;
        Ok(file)
    }

    /// Lends `read` a file, which must be as it was listed both before and after.
    pub(super) fn read(
        &self,
        path: &Path,
        stamp: Stamp,
        read: impl FnOnce(&File) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let file = self.open(path, stamp)?;
        let result = read(&file);
        check(&file, path, stamp).and(result)
    }
}

fn check(file: &File, path: &Path, stamp: Stamp) -> Result<(), Problem> {
    let metadata = file.metadata().map_err(Problem::reading(path))?;
    if metadata.is_file() && Stamp::of(&metadata) == stamp {
        Ok(())
    } else {
        Err(changed(path))
    }
}

fn changed(path: &Path) -> Problem {
    let path = quoted_path(path);
    format!("{path} changed during the build; build again, or list it in .dockerignore").into()
}

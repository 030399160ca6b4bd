//! The changed files themselves, written beneath a directory.
//!
//! Every step is relative to an open directory and follows no link. A file is made under a
//! temporary name and renamed into place, so that nothing is written through what was there
//! before: a symbolic link, a hard link or a FIFO.

use std::fs::{DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::blob::{Blob, ObjectFormat, Reader};
use crate::limits::FILES_INPUT_BYTES;
use crate::path::{ancestors, parts};
use crate::selection::{SizeLimits, select};
use crate::{Error, Kind, Options, Side, Summary, Trees};

const FILE_MODE: u32 = 0o644;
const EXECUTABLE_MODE: u32 = 0o755;
const DIRECTORY_MODE: u32 = 0o755;
const DIRECTORY_FLAGS: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const ZERO_BLOCK: [u8; 4096] = [0; 4096];

/// Writes the After version of each changed file beneath `directory`, which is made if it is
/// missing. Files and links of the same names are replaced, and nothing is deleted.
///
/// After an error, each file is either whole or as it was.
pub fn write_files(
    trees: &mut dyn Trees,
    options: &Options,
    directory: &Path,
) -> Result<Summary, Error> {
    let mut reader = Reader {
        trees,
        format: ObjectFormat::Sha1,
    };
    let limits = SizeLimits {
        file: FILES_INPUT_BYTES,
        total: FILES_INPUT_BYTES,
    };
    let (entries, summary) = select(&mut reader, options, &limits)?;
    let root = open_root(directory).map_err(|source| Error::Directory {
        directory: directory.to_owned(),
        source,
    })?;
    // Random, so that the guest cannot give one of its files this name.
    let temporary = format!(".keiki-{:016x}", RandomState::new().hash_one(()));
    for entry in &entries {
        let Some(blob) = &entry.after else { continue };
        let parent = open_parent(&root, &entry.path)?;
        let target = Target {
            parent: parent.as_ref().unwrap_or(&root),
            temporary: &temporary,
            path: &entry.path,
        };
        target
            .replace(&mut reader, blob)
            .inspect_err(|_| target.discard())?;
    }
    Ok(summary)
}

fn open_root(directory: &Path) -> io::Result<OwnedFd> {
    DirBuilder::new()
        .recursive(true)
        .mode(DIRECTORY_MODE)
        .create(directory)?;
    Ok(fs::open(directory, DIRECTORY_FLAGS, Mode::empty())?)
}

/// Opens the directory that holds `path`, making what is missing. `None` stands for the root.
fn open_parent(root: &OwnedFd, path: &[u8]) -> Result<Option<OwnedFd>, Error> {
    let mut parent = None;
    for (above, name) in ancestors(path).zip(parts(path)) {
        let at = parent.as_ref().unwrap_or(root);
        let open = || fs::openat(at, name, DIRECTORY_FLAGS | OFlags::NOFOLLOW, Mode::empty());
        let opened = match open() {
            Err(Errno::NOENT) => match fs::mkdirat(at, name, DIRECTORY_MODE.into()) {
                Ok(()) | Err(Errno::EXIST) => open(),
                Err(errno) => Err(errno),
            },
            opened => opened,
        };
        parent = Some(opened.map_err(|errno| match errno {
            Errno::NOTDIR | Errno::LOOP => in_the_way(above, "a file or a symbolic link"),
            _ => unwritable(above, errno),
        })?);
    }
    Ok(parent)
}

/// Where one file goes.
struct Target<'a> {
    parent: &'a OwnedFd,
    temporary: &'a str,
    path: &'a [u8],
}

impl Target<'_> {
    fn replace(&self, reader: &mut Reader, blob: &Blob) -> Result<(), Error> {
        match blob.kind {
            Kind::File => self.make_file(reader, blob, FILE_MODE)?,
            Kind::Executable => self.make_file(reader, blob, EXECUTABLE_MODE)?,
            Kind::Link => {
                let target = reader.load(Side::After, self.path, blob)?;
                fs::symlinkat(target, self.parent, self.temporary)
                    .map_err(|errno| unwritable(self.path, errno))?;
            }
        }
        let name = parts(self.path).last().unwrap_or(self.path);
        fs::renameat(self.parent, self.temporary, self.parent, name).map_err(|errno| match errno {
            Errno::ISDIR | Errno::NOTEMPTY | Errno::EXIST => in_the_way(self.path, "a directory"),
            _ => unwritable(self.path, errno),
        })
    }

    fn make_file(&self, reader: &mut Reader, blob: &Blob, mode: u32) -> Result<(), Error> {
        let create = || -> io::Result<File> {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = fs::openat(self.parent, self.temporary, flags, mode.into())?;
            fs::fchmod(&file, mode.into())?;
            fs::ftruncate(&file, blob.size)?;
            Ok(file.into())
        };
        let file = create().map_err(|error| unwritable(self.path, error))?;
        let mut offset = 0;
        reader.stream(Side::After, self.path, blob, &mut |chunk| {
            write_sparse(&file, chunk, offset).map_err(|error| unwritable(self.path, error))?;
            offset += chunk.len() as u64;
            Ok(())
        })
    }

    fn discard(&self) {
        // There may be nothing to remove, and the error that led here is the one to report.
        let _ = fs::unlinkat(self.parent, self.temporary, AtFlags::empty());
    }
}

/// Skips blocks of zeros, and writes each run of other blocks with one call.
fn write_sparse(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    let is_hole = |block: &[u8]| ZERO_BLOCK.starts_with(block);
    while let Some(hole) = bytes.chunks(ZERO_BLOCK.len()).next().map(is_hole) {
        let alike = bytes
            .chunks(ZERO_BLOCK.len())
            .take_while(|block| is_hole(block) == hole);
        let (run, rest) = bytes.split_at(alike.map(<[u8]>::len).sum());
        if !hole {
            file.write_all_at(run, offset)?;
        }
        offset += run.len() as u64;
        bytes = rest;
    }
    Ok(())
}

fn in_the_way(path: &[u8], found: &'static str) -> Error {
    Error::InTheWay {
        path: path.to_vec(),
        found,
    }
}

fn unwritable(path: &[u8], source: impl Into<io::Error>) -> Error {
    Error::Write {
        path: path.to_vec(),
        source: source.into(),
    }
}

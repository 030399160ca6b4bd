//! Imports a directory of the host as a layer.
//!
//! Each file is opened from its directory's descriptor without following links, so a tree that
//! changes meanwhile cannot lead the import elsewhere. Names are sorted, so the same tree gives the
//! same layer.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use keiki_toolchain::{IoContext, Job};
use rustix::fs::{self as at, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::entry::{Attributes, Change, Content, Device, Entry, Time, join, kept_xattrs};
use crate::layer::LayerWriter;
use crate::limits::within;
use crate::{Error, LayerId, Result, Store};

/// Linux's limit on a list of attributes' names, and on a value.
const XATTR_BUFFER_BYTES: usize = 64 << 10;

impl Store {
    /// Makes a layer of everything in the directory `root`, but for sockets. No link beneath it is
    /// followed. Owners, hard links and the extended attributes that the caller can read are kept.
    pub fn import_directory(&self, root: &Path, job: &Job<'_>) -> Result<LayerId> {
        job.step("importing a directory");
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let top = at::open(root, flags, Mode::empty()).map_err(io::Error::from);
        let top = File::from(top.cannot("read", root)?);
        let mut import = Import {
            root,
            layer: LayerWriter::new(self, job)?,
            max_entries: self.limits().entries,
            first_names: HashMap::new(),
            buffer: vec![0; XATTR_BUFFER_BYTES],
        };
        import.add(Vec::new(), top)?;
        import.layer.commit()
    }
}

struct Import<'a> {
    root: &'a Path,
    layer: LayerWriter<'a>,
    max_entries: u64,
    /// Of the files with several names, by device and inode.
    first_names: HashMap<(u64, u64), Vec<u8>>,
    buffer: Vec<u8>,
}

impl Import<'_> {
    fn add(&mut self, path: Vec<u8>, mut file: File) -> Result<()> {
        let root = self.root;
        let metadata = read(root, &path, file.metadata())?;
        let device = Device {
            major: at::major(metadata.rdev()),
            minor: at::minor(metadata.rdev()),
        };
        let content = match FileType::from_raw_mode(metadata.mode()) {
            FileType::RegularFile => self.layer.next_file(metadata.len()),
            FileType::Directory => Content::Directory,
            FileType::Symlink => {
                Content::Symlink(read(root, &path, at::readlinkat(&file, "", []))?.into_bytes())
            }
            FileType::CharacterDevice => Content::Character(device),
            FileType::BlockDevice => Content::Block(device),
            FileType::Fifo => Content::Fifo,
            FileType::Socket | FileType::Unknown => return Ok(()),
        };
        let attributes = read(root, &path, self.attributes(&path, &file, &metadata))?;
        let mut change = Change::Add(attributes.clone(), content);
        if metadata.nlink() > 1 && !metadata.is_dir() {
            let first = self.first_names.entry((metadata.dev(), metadata.ino()));
            let first = first.or_insert_with(|| path.clone());
            if *first != path {
                change = Change::HardLink(attributes, first.clone());
            }
        }
        // This refuses a path that is too deep, which bounds the recursion.
        let entry = Entry { path, change };
        self.layer.add(&entry)?;
        match entry.change {
            Change::Add(_, Content::Directory) => self.add_children(&entry.path, &file),
            Change::Add(_, Content::File { size, .. }) => {
                let fill = |chunk: &mut [u8]| read(root, &entry.path, file.read_exact(chunk));
                self.layer.copy(size, fill)
            }
            _ => Ok(()),
        }
    }

    fn add_children(&mut self, path: &[u8], directory: &File) -> Result<()> {
        let mut names = Vec::new();
        for child in read(self.root, path, Dir::read_from(directory))? {
            let child = read(self.root, path, child)?;
            let name = child.file_name().to_bytes();
            if !matches!(name, b"." | b"..") {
                names.push(name.to_vec());
            }
            within("the layer", names.len() as u64, self.max_entries, "entries")?;
        }
        names.sort_unstable();
        for name in names {
            let path = join(path, &name);
            let file = read(self.root, &path, open_child(directory, &name))?;
            self.add(path, file)?;
        }
        Ok(())
    }

    fn attributes(&mut self, path: &[u8], file: &File, of: &Metadata) -> io::Result<Attributes> {
        // The others are open only as paths, which Linux reads no attributes through.
        let is_open = of.is_file() || of.is_dir();
        let path = self.root.join(OsStr::from_bytes(path));
        let listed = match is_open {
            true => at::flistxattr(file, &mut *self.buffer),
            false => at::llistxattr(&path, &mut *self.buffer),
        };
        let names = match listed {
            Err(Errno::NOTSUP) => Vec::new(),
            listed => self.buffer.get(..listed?).unwrap_or_default().to_vec(),
        };
        let mut xattrs = BTreeMap::new();
        for name in names.split(|&byte| byte == 0).filter(|it| !it.is_empty()) {
            let bytes = match is_open {
                true => at::fgetxattr(file, name, &mut *self.buffer)?,
                false => at::lgetxattr(&path, name, &mut *self.buffer)?,
            };
            let value = self.buffer.get(..bytes).unwrap_or_default();
            xattrs.insert(name.to_vec(), value.to_vec());
        }
        Ok(Attributes {
            mode: (of.mode() & 0o7777) as u16,
            uid: of.uid(),
            gid: of.gid(),
            mtime: Time {
                seconds: of.mtime(),
                nanoseconds: of.mtime_nsec() as u32,
            },
            xattrs: kept_xattrs(xattrs),
        })
    }
}

/// Opens a file or a directory for reading, and anything else only as a path: opening a device
/// could have effects.
fn open_child(directory: &File, name: &[u8]) -> io::Result<File> {
    let open = |flags| {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        at::openat(directory, name, flags, Mode::empty()).map(File::from)
    };
    let path = open(OFlags::PATH)?;
    match path.metadata()? {
        it if it.is_file() || it.is_dir() => Ok(open(OFlags::NONBLOCK | OFlags::NOCTTY)?),
        _ => Ok(path),
    }
}

fn read<T>(root: &Path, path: &[u8], result: Result<T, impl Into<io::Error>>) -> Result<T> {
    let shown = || root.join(String::from_utf8_lossy(path).escape_debug().to_string());
    result.or_else(|error| {
        Err(error.into())
            .cannot("read", shown())
            .map_err(Error::from)
    })
}

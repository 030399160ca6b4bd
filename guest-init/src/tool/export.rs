//! Writes an overlay's upper directory as an OCI layer.
//!
//! The overlay marks a deleted name with a character device 0:0, and a directory that hides the
//! one beneath with an attribute. A layer has names that begin with `.wh.` for both.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{lgetxattr, llistxattr, major, minor};
use tar::{Builder, EntryType, Header};

use super::files::children;
use crate::boot::places::HOSTS;
use crate::network::{RESOLV_CONF, trust};

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
const OVERLAYS_OWN: &str = "trusted.overlay.";
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

/// A key and a value of a PAX header.
type Record = (String, Vec<u8>);

struct Exporter<'a, W: Write> {
    root: &'a Path,
    archive: Builder<W>,
    /// The first name of each inode that has several.
    linked: BTreeMap<u64, PathBuf>,
    buffer: Vec<u8>,
}

pub(super) fn main(root: &Path, output: impl Write) -> io::Result<()> {
    let mut exporter = Exporter {
        root,
        archive: Builder::new(BufWriter::with_capacity(super::COPY_BYTES, output)),
        linked: BTreeMap::new(),
        buffer: vec![0; MAX_ATTRIBUTE_BYTES],
    };
    let mut pending = children(root)?;
    pending.reverse();
    while let Some(path) = pending.pop() {
        let name = path.strip_prefix(root).unwrap_or(&path);
        let failure = |error| io::Error::other(format!("cannot keep /{}: {error}", name.display()));
        if exporter.add(name).map_err(failure)? {
            pending.extend(children(&path).map_err(failure)?.into_iter().rev());
        }
    }
    exporter.archive.into_inner()?.flush()
}

impl<W: Write> Exporter<'_, W> {
    /// Returns whether it is a directory.
    fn add(&mut self, name: &Path) -> io::Result<bool> {
        let (path, last) = (self.root.join(name), name.file_name().unwrap_or_default());
        let status = path.symlink_metadata()?;
        let kind = status.file_type();
        if last.as_bytes().starts_with(WHITEOUT.as_bytes()) {
            return Err(io::Error::other(
                "in a layer, such a name stands for a deletion",
            ));
        } else if kind.is_socket() || is_inits_own(name, &path, &status) {
            return Ok(false);
        } else if kind.is_char_device() && status.rdev() == 0 {
            let mark = OsString::from_iter([WHITEOUT.as_ref(), last]);
            return self.mark(&name.with_file_name(mark)).map(|()| false);
        }

        let mut header = header_of(&status)?;
        if !kind.is_dir() && status.nlink() > 1 {
            let first = (self.linked.entry(status.ino())).or_insert_with(|| name.into());
            if first != name {
                header.set_entry_type(EntryType::Link);
                return (self.archive.append_link(&mut header, name, first)).map(|()| false);
            }
        }
        let (mut records, is_opaque) = self.attributes(&path)?;
        if kind.is_symlink() {
            // The library would tidy the target, as it does a name.
            let target = fs::read_link(&path)?;
            records.push(("linkpath".into(), target.as_os_str().as_bytes().into()));
        }
        let records = records.iter().map(|(key, value)| (&**key, &**value));
        self.archive.append_pax_extensions(records)?;
        if let Some(text) = trust::original(name, &path).filter(|_| kind.is_file()) {
            header.set_size(text.len() as u64);
            self.archive
                .append_data(&mut header, name, text.as_bytes())?;
        } else if kind.is_file() {
            header.set_size(status.size());
            let contents = File::open(&path)?.chain(io::repeat(0)).take(status.size());
            self.archive.append_data(&mut header, name, contents)?;
        } else {
            self.archive.append_data(&mut header, name, io::empty())?;
        }
        if is_opaque {
            self.mark(&name.join(OPAQUE))?;
        }
        Ok(kind.is_dir())
    }

    fn mark(&mut self, name: &Path) -> io::Result<()> {
        self.archive
            .append_data(&mut blank_header(), name, io::empty())
    }

    /// A file's own attributes as PAX records, and whether the overlay has made it opaque.
    fn attributes(&mut self, path: &Path) -> io::Result<(Vec<Record>, bool)> {
        let length = llistxattr(path, &mut self.buffer[..])?;
        let names = String::from_utf8_lossy(self.buffer.split_at(length).0).into_owned();
        let (mut records, mut is_opaque) = (Vec::new(), false);
        for name in names.split_terminator('\0') {
            let length = lgetxattr(path, name, &mut self.buffer[..])?;
            let value = self.buffer.split_at(length).0;
            match name.strip_prefix(OVERLAYS_OWN) {
                Some(mark) => is_opaque |= mark == "opaque" && value == b"y",
                None => records.push((format!("SCHILY.xattr.{name}"), value.into())),
            }
        }
        Ok((records, is_opaque))
    }
}

/// Init makes these at every boot that needs them.
fn is_inits_own(name: &Path, path: &Path, status: &Metadata) -> bool {
    let holds = |text: &str| {
        status.size() == text.len() as u64 && fs::read(path).is_ok_and(|it| it == text.as_bytes())
    };
    (name == "etc/hosts" && holds(HOSTS))
        || (name == "etc/resolv.conf" && holds(RESOLV_CONF))
        || Path::new("/").join(name) == Path::new(trust::DIRECTORY)
}

fn blank_header() -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Regular);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    header
}

fn header_of(status: &Metadata) -> io::Result<Header> {
    let mut header = blank_header();
    header.set_entry_type(match status.mode() & libc::S_IFMT {
        libc::S_IFDIR => EntryType::Directory,
        libc::S_IFLNK => EntryType::Symlink,
        libc::S_IFCHR => EntryType::Char,
        libc::S_IFBLK => EntryType::Block,
        libc::S_IFIFO => EntryType::Fifo,
        _ => EntryType::Regular,
    });
    header.set_mode(status.mode() & 0o7777);
    header.set_uid(status.uid().into());
    header.set_gid(status.gid().into());
    header.set_mtime(status.mtime().try_into().unwrap_or(0));
    header.set_device_major(major(status.rdev()))?;
    header.set_device_minor(minor(status.rdev()))?;
    Ok(header)
}

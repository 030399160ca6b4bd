//! The archives that `ADD` unpacks. Nothing is unpacked on the host: each member is renamed into
//! the destination and passed on.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use tar::{EntryType, Header};

use super::mode::PERMISSIONS;
use super::writer::{BLOCK_BYTES, Writer, header};
use crate::error::Problem;
use crate::limits::{ARCHIVE_HEADER_BYTES, Budget};
use crate::text::{escaped, quoted, quoted_path};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b\x08";

/// What Docker unpacks and keiki does not. Copying these as they are would hide the difference.
const OTHER_MAGICS: [(&[u8], &str); 3] = [
    (b"\xfd7zXZ\0", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"1AY&SY", "bzip2"),
];

fn decompressed<'a>(file: impl Read + 'a, name: &Path) -> Result<Box<dyn Read + 'a>, Problem> {
    let mut file = BufReader::new(file);
    let start = file.fill_buf().map_err(Problem::reading(name))?;
    if start.starts_with(GZIP_MAGIC) {
        return Ok(Box::new(MultiGzDecoder::new(file)));
    }
    // bzip2's own three letters could begin a text, so it is known by its first block's magic.
    let start = start
        .strip_prefix(b"BZh")
        .and_then(|rest| rest.get(1..))
        .unwrap_or(start);
    match OTHER_MAGICS
        .iter()
        .find(|(magic, _)| start.starts_with(magic))
    {
        Some((_, format)) => Err(Problem::Mistake(format!(
            "{} is compressed with {format}, and ADD unpacks only tar and tar.gz; COPY it, and \
             unpack it with RUN",
            quoted_path(name)
        ))),
        None => Ok(Box::new(file)),
    }
}

/// Whether a file begins with a tar header. As in Docker, its name does not matter.
pub(super) fn is_archive(file: impl Read, name: &Path) -> Result<bool, Problem> {
    let mut block = [0; BLOCK_BYTES];
    if decompressed(file, name)?.read_exact(&mut block).is_err() {
        return Ok(false);
    }
    let mut header = Header::from_byte_slice(&block).clone();
    let stated = header.cksum().ok();
    header.set_cksum();
    Ok(stated == header.cksum().ok())
}

/// Bounds what the tar crate reads between two members, all of which it holds in memory.
struct Rationed<'a> {
    inner: Box<dyn Read + 'a>,
    left: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.left.get().checked_sub(count as u64).ok_or_else(|| {
            io::Error::other(format!(
                "a header is over {} MiB",
                ARCHIVE_HEADER_BYTES >> 20
            ))
        })?;
        self.left.set(left);
        Ok(count)
    }
}

/// Writes every member of an archive, beneath `destination`.
pub(crate) fn unpack(
    file: impl Read,
    name: &Path,
    destination: &Path,
    out: &mut Writer<'_>,
) -> Result<(), Problem> {
    let damaged = |error: io::Error| {
        let (name, cause) = (quoted_path(name), escaped(&error.to_string()));
        Problem::Mistake(format!(
            "cannot unpack {name}: {cause}; make the archive again"
        ))
    };
    let fix = "use a smaller archive";
    let (entries, bytes) = (Budget::entries(fix), Budget::bytes(fix));
    let left = Cell::new(ARCHIVE_HEADER_BYTES);
    let mut archive = tar::Archive::new(Rationed {
        inner: decompressed(file, name)?,
        left: &left,
    });
    for member in archive.entries().map_err(damaged)? {
        let mut member = member.map_err(damaged)?;
        entries.spend(1)?;
        bytes.spend(
            member
                .size()
                .saturating_add(ARCHIVE_HEADER_BYTES - left.get()),
        )?;
        left.set(u64::MAX);
        if let Some(renamed) = rename(&mut member, destination).map_err(damaged)? {
            if !renamed.xattrs.is_empty() {
                out.extension(EntryType::XHeader, &renamed.xattrs)?;
            }
            let size = renamed.header.size().map_err(damaged)?;
            out.begin(renamed.header, &renamed.path, &renamed.link)?;
            out.content(&mut member, size, damaged)?;
        }
        io::copy(&mut member, &mut io::sink()).map_err(damaged)?;
        left.set(ARCHIVE_HEADER_BYTES);
    }
    // gzip's checksum comes after the archive's padding.
    let mut rest = archive.into_inner().inner.take(ARCHIVE_HEADER_BYTES);
    io::copy(&mut rest, &mut io::sink())
        .map(drop)
        .map_err(damaged)
}

struct Renamed {
    header: Header,
    path: PathBuf,
    link: PathBuf,
    /// Records in the pax format.
    xattrs: Vec<u8>,
}

/// `None` for what stands for no file, or for the destination itself.
fn rename(
    member: &mut tar::Entry<'_, impl Read>,
    destination: &Path,
) -> io::Result<Option<Renamed>> {
    let old = member.header().clone();
    let name = member.path_bytes().into_owned();
    let kind = match old.entry_type() {
        // Before there were types, a final slash marked a directory.
        EntryType::Regular if name.ends_with(b"/") => EntryType::Directory,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => EntryType::Regular,
        kind @ (EntryType::Directory
        | EntryType::Symlink
        | EntryType::Link
        | EntryType::Char
        | EntryType::Block
        | EntryType::Fifo) => kind,
        EntryType::XGlobalHeader => return Ok(None),
        _ => return Err(refusal(&name, "is of an unknown type")),
    };
    let path = beneath(destination, &name)?;
    if path == destination {
        return Ok(None);
    }
    let target = member.link_name_bytes().unwrap_or_default();
    let link = match kind {
        EntryType::Link => beneath(
            destination.strip_prefix("/").unwrap_or(destination),
            &target,
        )?,
        EntryType::Symlink => OsStr::from_bytes(&target).into(),
        _ => PathBuf::new(),
    };
    let size = if kind == EntryType::Regular {
        member.size()
    } else {
        0
    };
    // Some programs leave these fields blank.
    let mut header = header(
        kind,
        old.mode()? & PERMISSIONS,
        old.mtime().unwrap_or(0),
        size,
    );
    header.set_uid(old.uid().unwrap_or(0));
    header.set_gid(old.gid().unwrap_or(0));
    if matches!(kind, EntryType::Char | EntryType::Block) {
        header.set_device_major(old.device_major()?.unwrap_or(0))?;
        header.set_device_minor(old.device_minor()?.unwrap_or(0))?;
    }

    let mut xattrs = Vec::new();
    // The tar crate cannot read a value with a line feed in it, which costs only that attribute.
    for record in member.pax_extensions()?.into_iter().flatten().flatten() {
        if record.key_bytes().starts_with(b"GNU.sparse.") {
            return Err(refusal(&name, "is a sparse file in the pax format"));
        } else if record.key_bytes().starts_with(b"SCHILY.xattr.") {
            let text = [b" ", record.key_bytes(), b"=", record.value_bytes(), b"\n"].concat();
            // A record's length counts its own digits.
            let with_digits = |length: usize| text.len() + length.to_string().len();
            xattrs.extend(
                with_digits(with_digits(text.len()))
                    .to_string()
                    .bytes()
                    .chain(text),
            );
        }
    }
    Ok(Some(Renamed {
        header,
        path,
        link,
        xattrs,
    }))
}

fn beneath(directory: &Path, name: &[u8]) -> io::Result<PathBuf> {
    let mut path = directory.to_owned();
    for component in Path::new(OsStr::from_bytes(name)).components() {
        match component {
            Component::ParentDir => return Err(refusal(name, "has .. in its path")),
            Component::Normal(part) => path.push(part),
            _ => {}
        }
    }
    Ok(path)
}

fn refusal(name: &[u8], why: &str) -> io::Error {
    io::Error::other(format!("{} {why}", quoted(&String::from_utf8_lossy(name))))
}

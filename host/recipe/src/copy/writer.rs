//! Writes a tar stream in GNU's format.
//!
//! `tar::Builder` rewrites a link's target, reports a failed read and a failed write alike, and
//! ends the archive even after an error, so that half of one would look whole. This uses its
//! headers only.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tar::{EntryType, Header};

use crate::error::Problem;

pub(super) const BLOCK_BYTES: usize = 512;
const BUFFER_BYTES: usize = 64 << 10;

/// A header that lacks only its names and checksum, owned by root.
pub(super) fn header(kind: EntryType, mode: u32, mtime: u64, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(mtime);
    header.set_size(size);
    header
}

pub(crate) struct Writer<'a> {
    out: &'a mut dyn Write,
    buffer: Vec<u8>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(out: &'a mut dyn Write) -> Self {
        Self {
            out,
            buffer: vec![0; BUFFER_BYTES],
        }
    }

    fn bytes(&mut self, bytes: &[u8]) -> Result<(), Problem> {
        self.out.write_all(bytes).map_err(Problem::Output)
    }

    fn pad(&mut self, size: u64) -> Result<(), Problem> {
        let missing = size.wrapping_neg() as usize % BLOCK_BYTES;
        self.bytes([0; BLOCK_BYTES].split_at(missing).0)
    }

    /// Begins a member. `link` is empty unless it is one.
    pub(super) fn begin(
        &mut self,
        mut header: Header,
        path: &Path,
        link: &Path,
    ) -> Result<(), Problem> {
        let fields = header.as_old_mut();
        for (kind, field, text) in [
            (
                EntryType::GNULongName,
                &mut fields.name,
                path.strip_prefix("/").unwrap_or(path),
            ),
            (EntryType::GNULongLink, &mut fields.linkname, link),
        ] {
            let text = text.as_os_str().as_bytes();
            field
                .iter_mut()
                .zip(text)
                .for_each(|(to, from)| *to = *from);
            if text.len() > field.len() {
                self.extension(kind, &[text, b"\0"].concat())?;
            }
        }
        header.set_cksum();
        self.bytes(header.as_bytes())
    }

    /// A record that says more about the next member.
    pub(super) fn extension(&mut self, kind: EntryType, data: &[u8]) -> Result<(), Problem> {
        let size = data.len() as u64;
        self.begin(
            header(kind, 0o644, 0, size),
            Path::new("././@LongLink"),
            Path::new(""),
        )?;
        self.bytes(data)?;
        self.pad(size)
    }

    /// A member's content, which is exactly `size` bytes of `from`.
    pub(super) fn content(
        &mut self,
        mut from: impl Read,
        size: u64,
        failed: impl Fn(io::Error) -> Problem,
    ) -> Result<(), Problem> {
        let mut left = size;
        while left > 0 {
            let chunk = self
                .buffer
                .split_at_mut(left.min(BUFFER_BYTES as u64) as usize)
                .0;
            from.read_exact(chunk).map_err(&failed)?;
            self.out.write_all(chunk).map_err(Problem::Output)?;
            left -= chunk.len() as u64;
        }
        self.pad(size)
    }

    pub(super) fn finish(mut self) -> Result<(), Problem> {
        self.bytes(&[0; 2 * BLOCK_BYTES])?;
        self.out.flush().map_err(Problem::Output)
    }
}

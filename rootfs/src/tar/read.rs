//! Reads a plain archive into a layer. Each size is checked before anything is read on its word.

use std::io::{self, ErrorKind, Read};

use zerocopy::{FromZeros, IntoBytes};

use super::header::{BLOCK, BLOCK_BYTES, Header, kind, number, text};
use super::pax::Extended;
use super::{Ending, OPAQUE, WHITEOUT, sparse};
use crate::entry::{self, Attributes, Change, Content, Device, Entry, Time};
use crate::layer::LayerWriter;
use crate::limits::{EXTENSION_BYTES, EXTENSIONS, TRAILING_BYTES, within};
use crate::{Error, Result};

/// Starts the names of AUFS's own files, which old images have.
const AUFS: &[u8] = b".wh..wh.";

pub(super) struct Input<'a> {
    plain: &'a mut dyn Read,
    ending: Ending,
}

/// An error of the caller's reader is put back in place of this by `decompress`.
pub(super) fn decoding(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => Error::Truncated,
        _ => Error::Malformed(error.to_string()),
    }
}

impl Input<'_> {
    pub(super) fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.plain.read_exact(buffer).map_err(decoding)
    }

    /// Returns how many of `bytes` there were.
    fn discard(&mut self, bytes: u64) -> Result<u64> {
        io::copy(&mut self.plain.take(bytes), &mut io::sink()).map_err(decoding)
    }

    /// Skips to the block after `stored` bytes. If the archive ends here, the next header says so.
    fn end_block(&mut self, stored: u64) -> Result<()> {
        self.discard(stored.wrapping_neg() % BLOCK).map(drop)
    }

    /// The next header, or nothing at the archive's end.
    fn header(&mut self) -> Result<Option<Header>> {
        let mut header = Header::new_zeroed();
        let (first, rest) = header.as_mut_bytes().split_at_mut(1);
        match self.plain.read(first).map_err(decoding)? {
            0 if self.ending == Ending::Vouched => return Ok(None),
            0 => return Err(Error::Truncated),
            _ => self.fill(rest)?,
        }
        if header.as_bytes() == [0; BLOCK_BYTES] {
            return self.finish().map(|()| None);
        }
        if !header.is_sound() {
            return Err(Error::malformed("a header has the wrong checksum"));
        }
        Ok(Some(header))
    }

    /// Reads what follows a block of zeros: another, and any padding.
    fn finish(&mut self) -> Result<()> {
        let mut second = Vec::new();
        (self.plain.take(BLOCK).read_to_end(&mut second)).map_err(decoding)?;
        if second.iter().any(|&byte| byte != 0) {
            return Err(Error::malformed("a header is blank"));
        }
        if second.len() < BLOCK_BYTES && self.ending == Ending::Marked {
            return Err(Error::Truncated);
        }
        let padding = self.discard(TRAILING_BYTES + 1)?;
        let what = "the padding after the archive";
        within(what, padding, TRAILING_BYTES, "bytes")
    }
}

pub(super) fn unpack(
    plain: &mut dyn Read,
    ending: Ending,
    layer: &mut LayerWriter<'_>,
) -> Result<()> {
    let mut input = Input { plain, ending };
    while let Some((header, extended)) = next_entry(&mut input, layer)? {
        unpack_entry(&header, extended, &mut input, layer)?;
    }
    Ok(())
}

fn next_entry(
    input: &mut Input<'_>,
    layer: &mut LayerWriter<'_>,
) -> Result<Option<(Header, Extended)>> {
    let (mut extended, mut is_promised) = (Extended::default(), false);
    for _ in 0..=EXTENSIONS {
        let Some(header) = input.header()? else {
            return if is_promised {
                Err(Error::Truncated)
            } else {
                Ok(None)
            };
        };
        let is_for_entry = matches!(header.kind, kind::PAX | kind::LONG_NAME | kind::LONG_LINK);
        // Like other runtimes, keiki takes nothing from a global header.
        if !is_for_entry && !matches!(header.kind, kind::PAX_GLOBAL | kind::LABEL) {
            return Ok(Some((header, extended)));
        }
        is_promised |= is_for_entry;
        let size = number(&header.size)?;
        within(
            "a PAX header or a long name",
            size,
            EXTENSION_BYTES,
            "bytes",
        )?;
        layer.budget.spend_bytes(size)?;
        let mut body = vec![0; size as usize];
        input.fill(&mut body)?;
        input.end_block(size)?;
        match header.kind {
            kind::PAX => extended.parse(&body)?,
            kind::LONG_NAME => extended.path = Some(text(&body).to_vec()),
            kind::LONG_LINK => extended.link = Some(text(&body).to_vec()),
            _ => {}
        }
    }
    Err(Error::malformed("an entry has too many extension headers"))
}

/// A number from a PAX record, or else from the header.
fn either<T: TryFrom<i128>>(extended: Option<T>, field: &[u8]) -> Result<T> {
    extended.map_or_else(|| number(field), Ok)
}

fn unpack_entry(
    header: &Header,
    mut extended: Extended,
    input: &mut Input<'_>,
    layer: &mut LayerWriter<'_>,
) -> Result<()> {
    let name = extended.sparse_path.take().or(extended.path.take());
    let name = name.unwrap_or_else(|| header.path());
    let path = entry::clamp(&name);
    let has_data = matches!(
        header.kind,
        kind::OLD_FILE | kind::FILE | kind::CONTIGUOUS | kind::SPARSE
    );
    // Whatever size the others state, nothing follows them.
    let mut stored = match has_data {
        true => either(extended.size, &header.size)?,
        false => 0,
    };
    let (map, size) = match (header.kind, extended.sparse_size) {
        (kind::SPARSE, _) => sparse::read_old(header, input)?,
        (_, Some(size)) if has_data && extended.has_map_in_data => {
            (sparse::read_from_data(input, &mut stored)?, size)
        }
        (_, Some(size)) if has_data => (std::mem::take(&mut extended.sparse_map), size),
        _ => (vec![0, stored], stored),
    };
    let extents = sparse::extents(&map, size, stored)?;
    if extents.len() > 1 {
        layer.budget.spend_bytes(size_of_val(extents) as u64)?;
    }

    let is_aufs = entry::names(&path).any(|name| name.starts_with(AUFS) && name != OPAQUE);
    if is_aufs || entry::split(&path).1.starts_with(WHITEOUT) {
        match is_aufs {
            true => layer.budget.spend_entry(0)?,
            false => layer.add(&mark(&path)?)?,
        }
        layer.budget.spend_bytes(stored)?;
        if input.discard(stored)? < stored {
            return Err(Error::Truncated);
        }
        return input.end_block(stored);
    }

    // Before there was a type for directories, a slash said so.
    let is_file = has_data && !(size == 0 && name.ends_with(b"/"));
    let file = is_file.then(|| layer.next_file(size));
    let change = change(header, extended, file, &path)?;
    layer.add(&Entry { path, change })?;
    let start = layer.data.position();
    for &[offset, length] in extents {
        layer.data.skip_to(start + offset)?;
        layer.copy(length, |chunk| input.fill(chunk))?;
    }
    layer.data.skip_to(start + size)?;
    input.end_block(stored)
}

/// The entry that a name with [`WHITEOUT`] before it stands for.
fn mark(path: &[u8]) -> Result<Entry> {
    let (directory, name) = entry::split(path);
    let (path, change) = match name.strip_prefix(WHITEOUT).unwrap_or_default() {
        _ if name == OPAQUE => (directory.to_vec(), Change::Opaque),
        b"" | b"." | b".." => return Err(Error::entry(path, "it is a whiteout of no name")),
        name => (entry::join(directory, name), Change::Whiteout),
    };
    Ok(Entry { path, change })
}

fn change(
    header: &Header,
    extended: Extended,
    file: Option<Content>,
    path: &[u8],
) -> Result<Change> {
    let whole = |seconds| Time {
        seconds,
        nanoseconds: 0,
    };
    let mut attributes = Attributes {
        mode: (number::<u32>(&header.mode)? & 0o7777) as u16,
        uid: either(extended.uid, &header.uid)?,
        gid: either(extended.gid, &header.gid)?,
        mtime: (extended.mtime).map_or_else(|| number(&header.mtime).map(whole), Ok)?,
        xattrs: entry::kept_xattrs(extended.xattrs),
    };
    let link = (extended.link).unwrap_or_else(|| text(&header.link).to_vec());
    let device = || -> Result<Device> {
        Ok(Device {
            major: either(extended.major, &header.major)?,
            minor: either(extended.minor, &header.minor)?,
        })
    };
    let content = match header.kind {
        kind::OLD_FILE | kind::FILE | kind::CONTIGUOUS | kind::SPARSE | kind::DIRECTORY => {
            file.unwrap_or(Content::Directory)
        }
        kind::HARD_LINK => return Ok(Change::HardLink(attributes, entry::clamp(&link))),
        kind::SYMLINK => {
            // Linux knows no other mode for one.
            attributes.mode = 0o777;
            Content::Symlink(link)
        }
        kind::CHARACTER => Content::Character(device()?),
        kind::BLOCK => Content::Block(device()?),
        kind::FIFO => Content::Fifo,
        other => {
            let problem = format!("its type in the archive, {:?}, is unknown", other as char);
            return Err(Error::entry(path, problem));
        }
    };
    Ok(Change::Add(attributes, content))
}

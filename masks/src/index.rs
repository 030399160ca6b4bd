//! Reads git's index, as gitformat-index(5) describes it, to see whether git holds a file's
//! present content. A yes lifts a mask, so every doubt is a no.

use sha1::Sha1;
use sha2::{Digest, Sha256};

/// The size of the largest index that is read: some 600,000 files. A larger one stages nothing.
pub const MAX_INDEX_BYTES: usize = 64 << 20;

const TIMES_DEVICE_AND_INODE_BYTES: usize = 24;
const OWNERS_AND_SIZE_BYTES: usize = 12;
const ENTRY_ALIGNMENT_BYTES: usize = 8;
const MODE_TYPE: u32 = 0o170_000;
const MODE_REGULAR: u32 = 0o100_000;
const FLAG_EXTENDED: u16 = 0x4000;
const FLAG_STAGE: u16 = 0x3000;
const FLAG_NAME_LENGTH: u16 = 0x0fff;
const EXTENDED_SKIP_WORKTREE: u16 = 0x4000;
const EXTENDED_INTENT_TO_ADD: u16 = 0x2000;

/// Whether the git index file `index` has `path`, from the repository's root, with exactly this
/// `content`, or with this content after CRLF is turned to LF.
///
/// Versions 2 to 4 are read, with SHA-1 or SHA-256. Entries that are in conflict or only intended
/// to be added do not count, and neither does a split, malformed or oversized index.
pub fn is_staged(index: &[u8], path: &[u8], content: &[u8]) -> bool {
    // The index does not name its hash, but it is well formed under only one.
    index.len() <= MAX_INDEX_BYTES
        && (is_staged_by::<Sha1>(index, path, content)
            || is_staged_by::<Sha256>(index, path, content))
}

fn is_staged_by<H: Digest>(index: &[u8], path: &[u8], content: &[u8]) -> bool {
    let id_bytes = <H as Digest>::output_size();
    let (body, checksum) = index.split_at(index.len().saturating_sub(id_bytes));
    let Some(id) = find(Reader(body), id_bytes, path) else {
        return false;
    };
    // `index.skipHash` leaves the checksum zero.
    (is_blob::<H>(id, content) || is_blob::<H>(id, &with_unix_line_ends(content)))
        && (checksum.iter().all(|&byte| byte == 0) || *H::digest(body) == *checksum)
}

fn is_blob<H: Digest>(id: &[u8], content: &[u8]) -> bool {
    let header = format!("blob {}\0", content.len());
    *H::new_with_prefix(header).chain_update(content).finalize() == *id
}

fn with_unix_line_ends(content: &[u8]) -> Vec<u8> {
    let mut converted = Vec::with_capacity(content.len());
    for line in content.split_inclusive(|&byte| byte == b'\n') {
        match line.strip_suffix(b"\r\n") {
            Some(text) => converted.extend(text.iter().chain(b"\n")),
            None => converted.extend(line),
        }
    }
    converted
}

/// The object id of the regular file at `path`, if the whole index is well formed.
fn find<'a>(mut reader: Reader<'a>, id_bytes: usize, path: &[u8]) -> Option<&'a [u8]> {
    let (signature, version, entries) = (reader.take(4)?, reader.u32()?, reader.u32()?);
    require(signature == b"DIRC" && (2..=4).contains(&version))?;
    let mut found = None;
    // Of each name, only its length and how much of it agrees with `path` are needed.
    let (mut length, mut agreed) = (0_usize, 0);
    for _ in 0..entries {
        let before = reader.0.len();
        reader.take(TIMES_DEVICE_AND_INODE_BYTES)?;
        let mode = reader.u32()?;
        reader.take(OWNERS_AND_SIZE_BYTES)?;
        let (id, flags) = (reader.take(id_bytes)?, reader.u16()?);
        let extended = match flags & FLAG_EXTENDED {
            0 => 0,
            _ => require(version > 2).and(reader.u16())?,
        };
        require(extended & !(EXTENDED_SKIP_WORKTREE | EXTENDED_INTENT_TO_ADD) == 0)?;

        let kept = match version {
            4 => length.checked_sub(reader.offset()?)?,
            _ => 0,
        };
        let suffix = reader.until_nul()?;
        length = kept + suffix.len();
        if agreed >= kept {
            let pairs = path.get(kept..)?.iter().zip(suffix);
            agreed = kept + pairs.take_while(|(a, b)| a == b).count();
        }
        require(usize::from(flags & FLAG_NAME_LENGTH) == length.min(FLAG_NAME_LENGTH.into()))?;
        if version < 4 {
            let used = before - reader.0.len();
            reader.take(used.next_multiple_of(ENTRY_ALIGNMENT_BYTES) - used)?;
        }

        let counts = mode & MODE_TYPE == MODE_REGULAR
            && flags & FLAG_STAGE == 0
            && extended & EXTENDED_INTENT_TO_ADD == 0;
        if counts && length == path.len() && agreed == length {
            found = Some(id);
        }
    }
    // An extension without a capital changes what the entries mean. That of a sparse index only
    // says that some of them are directories.
    while !reader.0.is_empty() {
        require(matches!(reader.take(4)?, [b'A'..=b'Z', ..] | b"sdir"))?;
        let size = reader.u32()?;
        reader.take(size.try_into().ok()?)?;
    }
    found
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn u16(&mut self) -> Option<u16> {
        self.take(2)?.try_into().ok().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take(4)?.try_into().ok().map(u32::from_be_bytes)
    }

    fn until_nul(&mut self) -> Option<&'a [u8]> {
        let text = self.take(self.0.iter().position(|&byte| byte == 0)?);
        self.take(1).and(text)
    }

    /// The "offset encoding" of gitformat-pack(5).
    fn offset(&mut self) -> Option<usize> {
        let mut value = 0_usize;
        loop {
            let byte = *self.0.split_off_first()?;
            value |= usize::from(byte & 0x7f);
            if byte < 0x80 {
                return Some(value);
            }
            value = value.checked_add(1)?.checked_mul(0x80)?;
        }
    }
}

//! The files that an image is put together from: a head, or a layer's data.
//!
//! A piece is whole pages. Pages of zeros are holes and are left out of its digest, which covers
//! every other page and its offset, so a sparse file costs neither space nor time.
//!
//! Hashing takes too long to do on each use. So a finished file is given one fixed modification
//! time, which any write changes, and only a file with another time is hashed again.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use keiki_toolchain::{IoContext, Job};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::id::Sum;
use crate::{Error, Result};

pub(crate) const PAGE_BYTES: usize = 4096;
pub(crate) const PAGE: u64 = PAGE_BYTES as u64;
/// How much is read or written at once.
pub(crate) const CHUNK_BYTES: usize = 64 * PAGE_BYTES;

static ZEROS: [u8; PAGE_BYTES] = [0; PAGE_BYTES];

fn stamp_time() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000)
}

/// Makes a finished file durable, and marks it as untouched.
pub(crate) fn stamp(file: &File) -> io::Result<()> {
    // A network file system may set the time when it writes the data back.
    file.sync_all()?;
    file.set_modified(stamp_time())
}

pub(crate) fn is_stamped(metadata: &std::fs::Metadata) -> bool {
    metadata.modified().is_ok_and(|time| time == stamp_time())
}

/// Opens a stamped file, if it has the `bytes` expected. One that has been touched since must
/// also satisfy `is_sound`.
pub(crate) fn open_stamped(
    path: &Path,
    bytes: Option<u64>,
    is_sound: impl FnOnce(&File) -> io::Result<bool>,
) -> Result<File> {
    let damaged = || Error::Damaged { path: path.into() };
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Err(damaged()),
        opened => opened.cannot("open", path)?,
    };
    let metadata = file.metadata().cannot("read", path)?;
    if bytes.is_some_and(|bytes| bytes != metadata.len()) {
        return Err(damaged());
    }
    if !is_stamped(&metadata) {
        if !is_sound(&file).cannot("read", path)? {
            return Err(damaged());
        }
        // It was only copied. If this fails, the next use hashes it too.
        let _ = file.set_modified(stamp_time());
    }
    Ok(file)
}

/// What tells a sound piece from a damaged one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Seal {
    pub(crate) bytes: u64,
    pub(crate) sum: Sum,
}

impl Seal {
    pub(crate) fn open(&self, path: &Path) -> Result<File> {
        open_stamped(path, Some(self.bytes), |file| {
            let (mut hasher, mut buffer) = (Sha256::new(), vec![0; CHUNK_BYTES]);
            for at in (0..self.bytes).step_by(CHUNK_BYTES) {
                let chunk = start_of(&mut buffer, self.bytes - at);
                file.read_exact_at(chunk, at)?;
                hash_pages(&mut hasher, at, chunk);
            }
            Ok(Sum::from(hasher.finalize()) == self.sum)
        })
    }
}

/// The first `bytes` of `buffer`, or all of it.
pub(crate) fn start_of(buffer: &mut [u8], bytes: u64) -> &mut [u8] {
    let bytes = bytes.min(buffer.len() as u64);
    buffer.split_at_mut(bytes as usize).0
}

fn hash_pages(hasher: &mut Sha256, at: u64, pages: &[u8]) {
    for (at, page) in (at..).step_by(PAGE_BYTES).zip(pages.chunks(PAGE_BYTES)) {
        if page != ZEROS {
            hasher.update(at.to_le_bytes());
            hasher.update(page);
        }
    }
}

/// Writes `bytes` to a part of `file` that is still a hole, and leaves it one where it can.
pub(crate) fn write_sparse(file: &File, mut at: u64, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let pages = bytes.chunks(PAGE_BYTES);
        let filled = pages.take_while(|page| **page != ZEROS).map(<[u8]>::len);
        let (data, rest) = bytes.split_at(filled.sum());
        file.write_all_at(data, at)?;
        at += data.len() as u64 + PAGE;
        bytes = rest.get(PAGE_BYTES..).unwrap_or_default();
    }
    Ok(())
}

/// An open piece.
#[derive(Debug)]
pub(crate) struct Piece {
    pub(crate) path: PathBuf,
    pub(crate) seal: Seal,
    pub(crate) file: File,
}

impl Piece {
    pub(crate) fn open(path: PathBuf, seal: Seal) -> Result<Self> {
        let file = seal.open(&path)?;
        Ok(Self { path, seal, file })
    }

    /// Gives `take` the `size` bytes at `offset` in chunks, each with its distance from the first.
    pub(crate) fn stream(
        &self,
        offset: u64,
        size: u64,
        job: &Job<'_>,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = vec![0; size.min(CHUNK_BYTES as u64) as usize];
        for done in (0..size).step_by(CHUNK_BYTES) {
            job.check()?;
            let chunk = start_of(&mut buffer, size - done);
            (self.file.read_exact_at(chunk, offset + done)).cannot("read", &self.path)?;
            take(done, chunk)?;
        }
        Ok(())
    }
}

/// Writes a piece from its start to its end.
pub(crate) struct PieceWriter {
    path: PathBuf,
    file: File,
    hasher: Sha256,
    /// Where `pending` belongs: a multiple of a page.
    flushed: u64,
    pending: Vec<u8>,
}

impl PieceWriter {
    pub(crate) fn create(path: PathBuf) -> Result<Self> {
        Ok(Self {
            file: File::create_new(&path).cannot("create", &path)?,
            path,
            hasher: Sha256::new(),
            flushed: 0,
            pending: Vec::new(),
        })
    }

    pub(crate) fn position(&self) -> u64 {
        self.flushed + self.pending.len() as u64
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.pending.extend_from_slice(bytes);
        if self.pending.len() >= CHUNK_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    /// Writes zeros up to `position`.
    pub(crate) fn skip_to(&mut self, position: u64) -> Result<()> {
        let page = position - position % PAGE;
        let boundary = self.position().next_multiple_of(PAGE);
        if page > boundary {
            self.fill_to(boundary)?;
            self.flush()?;
            self.flushed = page;
        }
        self.fill_to(position)
    }

    pub(crate) fn end_page(&mut self) -> Result<()> {
        self.fill_to(self.position().next_multiple_of(PAGE))
    }

    fn fill_to(&mut self, position: u64) -> Result<()> {
        while self.position() < position {
            let bytes = (position - self.position()).min(PAGE);
            self.write(ZEROS.split_at(bytes as usize).0)?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let whole = self.pending.len() - self.pending.len() % PAGE_BYTES;
        let pages = self.pending.split_at(whole).0;
        hash_pages(&mut self.hasher, self.flushed, pages);
        write_sparse(&self.file, self.flushed, pages).cannot("write", &self.path)?;
        self.flushed += whole as u64;
        self.pending = self.pending.split_off(whole);
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<Seal> {
        self.end_page()?;
        self.flush()?;
        (self.file.set_len(self.flushed))
            .and_then(|()| stamp(&self.file))
            .cannot("write", &self.path)?;
        Ok(Seal {
            bytes: self.flushed,
            sum: self.hasher.finalize().into(),
        })
    }
}

//! The readers that a blob passes through on its way out.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use keiki_toolchain::Job;

use crate::digest::{Digest, Hasher};
use crate::error::heed;

/// Small reads would otherwise redraw a progress bar thousands of times a second.
const BYTES_PER_REPORT: u64 = 256 << 10;

pub(crate) const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
pub(crate) const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

/// A stretch of a file. It has its own position, so many can share the file.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub(crate) file: Arc<File>,
    pub(crate) offset: u64,
    /// How much is left to read.
    pub(crate) bytes: u64,
}

impl Span {
    pub(crate) fn whole(file: File) -> io::Result<Self> {
        Ok(Self {
            bytes: file.metadata()?.len(),
            file: Arc::new(file),
            offset: 0,
        })
    }
}

impl Read for Span {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.bytes.min(buffer.len() as u64) as usize;
        let count = self
            .file
            .read_at(buffer.split_at_mut(wanted).0, self.offset)?;
        self.offset += count as u64;
        self.bytes -= count as u64;
        Ok(count)
    }
}

/// Reports progress, and stops when the job is cancelled.
pub(crate) struct Watched<'a, R> {
    inner: R,
    job: Job<'a>,
    step: String,
    done: u64,
    total: u64,
}

impl<'a, R> Watched<'a, R> {
    pub(crate) fn new(inner: R, job: &Job<'a>, step: String, total: u64) -> Self {
        job.count(&step, 0, total);
        Self {
            inner,
            job: *job,
            step,
            done: 0,
            total,
        }
    }
}

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        heed(&self.job)?;
        let count = self.inner.read(buffer)?;
        let before = self.done;
        self.done += count as u64;
        let is_last = count > 0 && self.done == self.total;
        if is_last || before / BYTES_PER_REPORT != self.done / BYTES_PER_REPORT {
            self.job.count(&self.step, self.done, self.total);
        }
        Ok(count)
    }
}

/// Never reports an end unless the content was what it was promised to be.
pub(crate) struct Verified<R> {
    inner: R,
    digest: Digest,
    bytes: Option<u64>,
    hasher: Hasher,
    done: u64,
}

impl<R> Verified<R> {
    pub(crate) fn new(inner: R, digest: &Digest, bytes: Option<u64>) -> Self {
        Self {
            inner,
            digest: digest.clone(),
            bytes,
            hasher: digest.hasher(),
            done: 0,
        }
    }
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        let count = self.inner.read(buffer)?;
        self.hasher.update(buffer.split_at(count).0);
        self.done += count as u64;
        if let Some(bytes) = self.bytes
            && (self.done > bytes || (count == 0 && self.done < bytes))
        {
            return Err(self.digest.wrong_size(bytes).into());
        }
        // A decompressor may never ask for more than the last byte, so that is withheld too.
        if count == 0 || self.bytes == Some(self.done) {
            self.digest.verify_hashed(&self.hasher)?;
        }
        Ok(count)
    }
}

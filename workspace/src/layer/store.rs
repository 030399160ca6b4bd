//! The layer's data files, named by id in the scratch directory.
//!
//! Ids only grow, so sealing is a matter of remembering the next one: no file below it is ever
//! written or removed again, and any number of forks can share those.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, Mode, OFlags, SeekFrom, Stat};
use rustix::io::{Errno, Result};

use crate::descriptors::Access;
use crate::host::open_beneath;

/// The most that one system call is asked to copy.
const COPY_STEP_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DataId(u64);

impl DataId {
    fn file_name(self) -> Vec<u8> {
        self.0.to_string().into_bytes()
    }
}

#[derive(Debug)]
pub(crate) struct Store {
    scratch: OwnedFd,
    next: DataId,
    first_unsealed: DataId,
}

impl Store {
    pub(crate) fn new(scratch: OwnedFd) -> Self {
        Self {
            scratch,
            next: DataId(0),
            first_unsealed: DataId(0),
        }
    }

    pub(crate) fn directory(&self) -> BorrowedFd<'_> {
        self.scratch.as_fd()
    }

    /// Makes an empty file, open for writing.
    pub(crate) fn create(&mut self) -> Result<(DataId, OwnedFd)> {
        let id = self.next;
        self.next = DataId(id.0.checked_add(1).ok_or(Errno::NOSPC)?);
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        let file = open_beneath(
            &self.scratch,
            &id.file_name(),
            flags,
            Mode::RUSR | Mode::WUSR,
        )?;
        Ok((id, file))
    }

    /// Makes a file with at most the first `max_bytes` of `source`, open for writing.
    pub(crate) fn copy(&mut self, source: impl AsFd, max_bytes: u64) -> Result<(DataId, OwnedFd)> {
        let (id, file) = self.create()?;
        copy_sparsely(source.as_fd(), file.as_fd(), max_bytes).inspect_err(|_| self.discard(id))?;
        Ok((id, file))
    }

    pub(crate) fn open(&self, id: DataId, access: Access) -> Result<OwnedFd> {
        open_beneath(
            &self.scratch,
            &id.file_name(),
            access.flags(),
            Mode::empty(),
        )
    }

    pub(crate) fn stat(&self, id: DataId) -> Result<Stat> {
        fs::statat(&self.scratch, id.file_name(), AtFlags::SYMLINK_NOFOLLOW)
    }

    /// Removes a file that the layer no longer needs, unless it is sealed.
    pub(crate) fn discard(&self, id: DataId) {
        if !self.is_sealed(id) {
            // A file that will not go now goes with the scratch directory.
            let _ = fs::unlinkat(&self.scratch, id.file_name(), AtFlags::empty());
        }
    }

    pub(crate) fn seal(&mut self) {
        self.first_unsealed = self.next;
    }

    pub(crate) fn is_sealed(&self, id: DataId) -> bool {
        id < self.first_unsealed
    }
}

/// Copies within the kernel, and leaves holes as holes.
fn copy_sparsely(source: BorrowedFd<'_>, target: BorrowedFd<'_>, max_bytes: u64) -> Result<()> {
    let size = fs::statat(source, c"", AtFlags::EMPTY_PATH)?.st_size;
    let size = u64::try_from(size).unwrap_or(0).min(max_bytes);
    let mut position = 0;
    while position < size {
        let start = match fs::seek(source, SeekFrom::Data(position)) {
            Err(Errno::NXIO) => break,
            other => other?,
        };
        let end = fs::seek(source, SeekFrom::Hole(start))?.min(size);
        let len = end.saturating_sub(start).min(COPY_STEP_BYTES) as usize;
        match copy_range(source, target, start, len)? {
            0 => break,
            copied => position = start + copied as u64,
        }
    }
    fs::ftruncate(target, size)
}

/// `copy_file_range` shares blocks where it can, but may refuse to cross file systems.
fn copy_range(
    source: BorrowedFd<'_>,
    target: BorrowedFd<'_>,
    start: u64,
    len: usize,
) -> Result<usize> {
    let (mut from, mut to) = (start, start);
    match fs::copy_file_range(source, Some(&mut from), target, Some(&mut to), len) {
        Err(Errno::XDEV | Errno::INVAL | Errno::OPNOTSUPP | Errno::NOSYS) => {
            fs::seek(target, SeekFrom::Start(start))?;
            fs::sendfile(target, source, Some(&mut from), len)
        }
        other => other,
    }
}

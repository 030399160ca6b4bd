//! Reading a regular file's bytes, wherever they are.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::fs::{self, SeekFrom};
use rustix::io::{Errno, Result, pread, pwrite};

use super::Footprint;
use super::pack::Packed;
use crate::descriptors::File;

/// The most that one system call is asked to copy.
const COPY_STEP_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// A whole file of the host or of the scratch directory.
    File(File),
    Packed(Packed),
    /// What stands in for a masked file.
    Memory(Arc<[u8]>),
}

/// A run of a file's bytes that lie in one place.
pub(crate) enum Piece<'a> {
    /// At most `len` bytes from `position` on. The file may end sooner.
    File {
        file: BorrowedFd<'a>,
        position: u64,
        len: u64,
    },
    Zeros(u64),
    Bytes(&'a [u8]),
    End,
}

impl Source {
    pub(crate) fn piece(&self, offset: u64) -> Piece<'_> {
        match self {
            Self::File(file) => Piece::File {
                file: file.as_fd(),
                position: offset,
                len: u64::MAX,
            },
            Self::Packed(packed) => packed.piece(offset),
            Self::Memory(bytes) => match bytes.get(offset as usize..) {
                None | Some([]) => Piece::End,
                Some(rest) => Piece::Bytes(rest),
            },
        }
    }

    pub(crate) fn footprint(&self) -> Result<Footprint> {
        match self {
            Self::File(file) => Footprint::of(file),
            Self::Packed(packed) => Ok(packed.footprint()),
            Self::Memory(bytes) => Ok(Footprint::dense(bytes.len() as u64)),
        }
    }

    /// The first run of data at or after `offset`. There is none if only a hole is left.
    pub(crate) fn next_data(&self, offset: u64) -> Result<Option<Range<u64>>> {
        let run = match self {
            Self::File(file) => {
                let run = fs::seek(file, SeekFrom::Data(offset))
                    .and_then(|start| Ok(start..fs::seek(file, SeekFrom::Hole(start))?));
                match run {
                    Err(Errno::NXIO) => None,
                    other => Some(other?),
                }
            }
            Self::Packed(packed) => packed.next_data(offset),
            Self::Memory(bytes) => Some(offset..bytes.len() as u64),
        };
        Ok(run.filter(|run| !run.is_empty()))
    }

    /// Copies the first `size` bytes to the empty file `target`, and leaves holes as holes.
    pub(crate) fn copy_to(&self, target: BorrowedFd<'_>, size: u64) -> Result<()> {
        let mut position = 0;
        while position < size
            && let Some(run) = self.next_data(position)?
        {
            position = run.end;
            self.copy_run(run.start..run.end.min(size), target, run.start)?;
        }
        fs::ftruncate(target, size)
    }

    /// Copies a run of data to `position` in `target`, within the kernel. Returns how many bytes
    /// there were, which is fewer if the file has shrunk.
    pub(super) fn copy_run(
        &self,
        run: Range<u64>,
        target: BorrowedFd<'_>,
        position: u64,
    ) -> Result<u64> {
        let mut done = 0;
        while run.start + done < run.end {
            let step = (run.end - run.start - done).min(COPY_STEP_BYTES);
            let to = position + done;
            let copied = match self.piece(run.start + done) {
                Piece::File {
                    file,
                    position,
                    len,
                } => copy_range(file, position, target, to, len.min(step) as usize)?,
                Piece::Bytes(bytes) => {
                    pwrite(target, bytes.get(..step as usize).unwrap_or(bytes), to)?
                }
                Piece::Zeros(_) | Piece::End => 0,
            };
            if copied == 0 {
                break;
            }
            done += copied as u64;
        }
        Ok(done)
    }

    /// Reads exactly `size` bytes from the start, or fails.
    pub(crate) fn into_reader(self, size: u64) -> impl io::Read {
        Reader {
            source: self,
            unread: 0..size,
        }
    }
}

struct Reader {
    source: Source,
    unread: Range<u64>,
}

impl io::Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.unread.end - self.unread.start).min(buffer.len() as u64);
        if wanted == 0 {
            return Ok(0);
        }
        let (buffer, _) = buffer.split_at_mut(wanted as usize);
        let read = match self.source.piece(self.unread.start) {
            Piece::File {
                file,
                position,
                len,
            } => pread(
                file,
                buffer.split_at_mut(len.min(wanted) as usize).0,
                position,
            )?,
            Piece::Zeros(len) => io::repeat(0).take(len).read(buffer)?,
            Piece::Bytes(mut bytes) => bytes.read(buffer)?,
            Piece::End => 0,
        };
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.unread.start += read as u64;
        Ok(read)
    }
}

/// `copy_file_range` shares blocks where it can, but may refuse to cross file systems.
fn copy_range(
    source: BorrowedFd<'_>,
    mut from: u64,
    target: BorrowedFd<'_>,
    mut to: u64,
    len: usize,
) -> Result<usize> {
    match fs::copy_file_range(source, Some(&mut from), target, Some(&mut to), len) {
        Err(Errno::XDEV | Errno::INVAL | Errno::OPNOTSUPP | Errno::NOSYS) => {
            fs::seek(target, SeekFrom::Start(to))?;
            fs::sendfile(target, source, Some(&mut from), len)
        }
        other => other,
    }
}

//! One direction of a descriptor chain, seen as a single run of bytes.
//!
//! Data moves between these buffers and host descriptors by vectored system calls, with no copy in
//! between. The guest can change its memory at any moment, so no Rust reference ever points there.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use smallvec::SmallVec;
use vm_memory::VolatileSlice;

use super::Violation;
use crate::memory::Ram;

/// Linux's `IOV_MAX`, and no fewer than any of our queues has descriptors.
pub(super) const MAX_SEGMENTS: usize = 1024;
const SOCKET_FLAGS: libc::c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

#[derive(Default)]
pub(crate) struct Buffers {
    /// Most chains have one or two, which then cost no allocation.
    segments: SmallVec<[VolatileSlice<'static>; 2]>,
    len: usize,
}

#[expect(unsafe_code, reason = "holds raw pointers")]
// SAFETY: the slices lie in guest RAM, which belongs to no thread.
unsafe impl Send for Buffers {}

impl Buffers {
    pub(super) fn push(&mut self, segment: VolatileSlice<'static>) -> Result<(), Violation> {
        if self.segments.len() == MAX_SEGMENTS {
            return Err(Violation::Chain);
        }
        self.len += segment.len();
        self.segments.push(segment);
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn segments(&self) -> &[VolatileSlice<'static>] {
        &self.segments
    }

    /// Notes that the device may have written to any of them.
    pub(super) fn note_write(&self, ram: &Ram) {
        self.segments
            .iter()
            .for_each(|segment| ram.note_write(segment));
    }

    /// The pieces of guest memory that hold `bytes`, as far as there are any.
    fn pieces(&self, bytes: Range<usize>) -> impl Iterator<Item = VolatileSlice<'static>> {
        let mut position = 0;
        self.segments.iter().filter_map(move |segment| {
            let start = bytes.start.saturating_sub(position);
            let end = bytes.end.saturating_sub(position).min(segment.len());
            position += segment.len();
            (start < end).then(|| segment.subslice(start, end - start).ok())?
        })
    }

    fn within(&self, position: usize, len: usize) -> Result<Range<usize>, Violation> {
        let end = position.checked_add(len).filter(|end| *end <= self.len);
        Ok(position..end.ok_or(Violation::ShortBuffer)?)
    }

    pub(super) fn read_at(&self, position: usize, bytes: &mut [u8]) -> Result<(), Violation> {
        let mut done = 0;
        for piece in self.pieces(self.within(position, bytes.len())?) {
            done += piece.copy_to(bytes.get_mut(done..).unwrap_or_default());
        }
        Ok(())
    }

    pub(super) fn write_at(&self, position: usize, bytes: &[u8]) -> Result<(), Violation> {
        let mut done = 0;
        for piece in self.pieces(self.within(position, bytes.len())?) {
            piece.copy_from(bytes.get(done..).unwrap_or_default());
            done += piece.len();
        }
        Ok(())
    }

    /// Adds `bytes` of these buffers to a list for a vectored call.
    pub(super) fn gather(&self, bytes: Range<usize>, vectors: &mut Vectors) {
        match bytes == (0..self.len) {
            true => self.segments.iter().for_each(|whole| vectors.push(whole)),
            false => self.pieces(bytes).for_each(|piece| vectors.push(&piece)),
        }
    }

    /// Makes one system call that moves up to `bytes` of these buffers, and returns its count.
    pub(super) fn transfer(
        &self,
        bytes: Range<usize>,
        other: BorrowedFd<'_>,
        how: Transfer,
    ) -> io::Result<usize> {
        let mut vectors = Vectors(Vec::with_capacity(self.segments.len()));
        self.gather(bytes, &mut vectors);
        vectors.transfer(other, how)
    }
}

/// Pieces of guest RAM, as the kernel takes them.
#[derive(Default)]
pub(super) struct Vectors(Vec<libc::iovec>);

#[expect(unsafe_code, reason = "holds raw pointers")]
// SAFETY: the pointers lead into guest RAM, which belongs to no thread.
unsafe impl Send for Vectors {}

impl Vectors {
    fn push(&mut self, piece: &VolatileSlice<'static>) {
        self.0.push(libc::iovec {
            iov_base: piece.ptr_guard_mut().as_ptr().cast(),
            iov_len: piece.len(),
        });
    }

    pub(super) fn as_slice(&self) -> &[libc::iovec] {
        &self.0
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// Makes one system call on as many of the pieces as it takes, and returns its count.
    #[expect(unsafe_code, reason = "hands guest memory to the kernel")]
    pub(super) fn transfer(&mut self, other: BorrowedFd<'_>, how: Transfer) -> io::Result<usize> {
        let (fd, list) = (other.as_raw_fd(), self.0.as_mut_ptr());
        let count = self.0.len().min(MAX_SEGMENTS);
        // SAFETY: a `msghdr` of zeros names no address and no control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (list, count);
        loop {
            // SAFETY: every vector lies in guest RAM, which stays mapped and writable for the life
            // of the process and is only ever accessed as volatile memory.
            let moved = unsafe {
                match how {
                    Transfer::FromFile(at) => libc::preadv(fd, list, count as i32, at as i64),
                    Transfer::ToFile(at) => libc::pwritev(fd, list, count as i32, at as i64),
                    Transfer::FromSocket => libc::recvmsg(fd, &mut message, SOCKET_FLAGS),
                    Transfer::ToSocket => libc::sendmsg(fd, &message, SOCKET_FLAGS),
                    Transfer::FromTap => libc::readv(fd, list, count as i32),
                    Transfer::ToTap => libc::writev(fd, list, count as i32),
                }
            };
            match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}

/// A direction, with the offset for a file. Sockets and TAPs never block.
#[derive(Clone, Copy)]
pub(super) enum Transfer {
    FromFile(u64),
    ToFile(u64),
    FromSocket,
    ToSocket,
    FromTap,
    ToTap,
}

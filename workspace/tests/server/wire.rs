//! FUSE's bytes, laid out by hand so that a mistake in the server's structures shows.

use std::io::{self, Read};
use std::os::fd::BorrowedFd;

use keiki_workspace::{Reply, Request, Server};

pub(crate) const LOOKUP: u32 = 1;
pub(crate) const FORGET: u32 = 2;
pub(crate) const GETATTR: u32 = 3;
pub(crate) const SETATTR: u32 = 4;
pub(crate) const READLINK: u32 = 5;
pub(crate) const SYMLINK: u32 = 6;
pub(crate) const MKNOD: u32 = 8;
pub(crate) const MKDIR: u32 = 9;
pub(crate) const UNLINK: u32 = 10;
pub(crate) const RMDIR: u32 = 11;
pub(crate) const LINK: u32 = 13;
pub(crate) const OPEN: u32 = 14;
pub(crate) const READ: u32 = 15;
pub(crate) const WRITE: u32 = 16;
pub(crate) const STATFS: u32 = 17;
pub(crate) const RELEASE: u32 = 18;
pub(crate) const FSYNC: u32 = 20;
pub(crate) const SETXATTR: u32 = 21;
pub(crate) const GETXATTR: u32 = 22;
pub(crate) const LISTXATTR: u32 = 23;
pub(crate) const REMOVEXATTR: u32 = 24;
pub(crate) const INIT: u32 = 26;
pub(crate) const OPENDIR: u32 = 27;
pub(crate) const READDIR: u32 = 28;
pub(crate) const CREATE: u32 = 35;
pub(crate) const DESTROY: u32 = 38;
pub(crate) const BATCH_FORGET: u32 = 42;
pub(crate) const FALLOCATE: u32 = 43;
pub(crate) const READDIRPLUS: u32 = 44;
pub(crate) const RENAME2: u32 = 45;
pub(crate) const LSEEK: u32 = 46;
pub(crate) const TMPFILE: u32 = 51;

pub(crate) const IN_HEADER_BYTES: usize = 40;
pub(crate) const OUT_HEADER_BYTES: usize = 16;
pub(crate) const ENTRY_BYTES: usize = 128;
pub(crate) const UNIQUE: u64 = 0x0123_4567_89ab_cdef;

/// A request's arguments.
#[derive(Clone, Debug, Default)]
pub(crate) struct Body(Vec<u8>);

pub(crate) fn body() -> Body {
    Body::default()
}

impl Body {
    pub(crate) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub(crate) fn u32(self, value: u32) -> Self {
        self.bytes(&value.to_ne_bytes())
    }

    pub(crate) fn u64(self, value: u64) -> Self {
        self.bytes(&value.to_ne_bytes())
    }

    pub(crate) fn zeros(self, len: usize) -> Self {
        self.bytes(&vec![0; len])
    }

    pub(crate) fn string(self, text: impl AsRef<[u8]>) -> Self {
        self.bytes(text.as_ref()).zeros(1)
    }

    pub(crate) fn into_request(self, opcode: u32, node: u64) -> Vec<u8> {
        let len = (IN_HEADER_BYTES + self.0.len()) as u32;
        let header = body().u32(len).u32(opcode).u64(UNIQUE).u64(node).zeros(16);
        header.bytes(&self.0).0
    }
}

pub(crate) fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(bytes[at..at + 4].try_into().unwrap())
}

pub(crate) fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_ne_bytes(bytes[at..at + 8].try_into().unwrap())
}

/// Gives the server one request and `capacity` bytes of room, and returns the reply.
pub(crate) fn exchange(server: &mut Server, request: &[u8], capacity: usize) -> Vec<u8> {
    let mut room = Room(vec![0; capacity]);
    let len = server.handle(&mut Unread(request), &mut room);
    room.0[..len].to_vec()
}

/// Transfers are cut short at this size, as a device's may be at the end of a descriptor.
const SEGMENT_BYTES: usize = 100_000;

struct Unread<'a>(&'a [u8]);

impl Read for Unread<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Request for Unread<'_> {
    fn remaining(&self) -> usize {
        self.0.len()
    }

    fn write_to_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let written = rustix::io::pwrite(file, &self.0[..len.min(SEGMENT_BYTES)], offset)?;
        self.0 = &self.0[written..];
        Ok(written)
    }
}

/// Panics if the server writes outside it.
struct Room(Vec<u8>);

impl Reply for Room {
    fn capacity(&self) -> usize {
        self.0.len()
    }

    fn write_at(&mut self, position: usize, bytes: &[u8]) -> io::Result<()> {
        self.0[position..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read_from_file(
        &mut self,
        position: usize,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let segment = &mut self.0[position..][..len.min(SEGMENT_BYTES)];
        Ok(rustix::io::pread(file, segment, offset)?)
    }
}

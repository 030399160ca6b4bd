//! The two halves of one FUSE exchange, as the device presents them.
//!
//! They are traits so that this crate knows nothing of guest memory, and they take descriptors
//! so that file data moves between the host's file and the guest with no copy in between.

use std::io;
use std::os::fd::BorrowedFd;

/// The bytes of one request, read from front to back.
pub trait Request: io::Read {
    /// How many bytes have not been read yet.
    fn remaining(&self) -> usize;

    /// Writes up to `len` of the next bytes to `file` at `offset`, and returns how many it wrote.
    fn write_to_file(&mut self, file: BorrowedFd<'_>, offset: u64, len: usize)
    -> io::Result<usize>;
}

/// The room that the guest has left for one reply.
pub trait Reply {
    /// The size of that room in bytes.
    fn capacity(&self) -> usize;

    /// Puts all of `bytes` at `position`.
    fn write_at(&mut self, position: usize, bytes: &[u8]) -> io::Result<()>;

    /// Puts up to `len` bytes of `file`, starting at `offset`, at `position`. Returns how many
    /// it read, which is zero at the end of the file.
    fn read_from_file(
        &mut self,
        position: usize,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize>;
}

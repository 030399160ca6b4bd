//! A layer's file, mapped for a moment so that pages can be copied without a system call each.

#![expect(unsafe_code, reason = "maps a file")]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

pub(super) struct Window {
    address: usize,
    len: usize,
}

impl Window {
    /// The first `len` bytes of `file`. If it is `writable`, writes change the file.
    pub(super) fn new(file: &File, len: usize, writable: bool) -> io::Result<Self> {
        let (protection, flags) = match writable {
            true => (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED),
            false => (ProtFlags::READ, MapFlags::PRIVATE),
        };
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, protection, flags, file, 0) }?;
        let address = start.expose_provenance();
        Ok(Self { address, len })
    }

    /// Where `bytes` start, if they lie inside.
    pub(super) fn pointer(&self, bytes: &Range<usize>) -> io::Result<*mut c_void> {
        if bytes.start > bytes.end || bytes.end > self.len {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok(ptr::with_exposed_provenance_mut(self.address + bytes.start))
    }

    /// Maps `bytes` for writing now. A kernel before 5.14 leaves that to the first write.
    pub(super) fn populate(&self, bytes: &Range<usize>) {
        if let Ok(start) = self.pointer(bytes) {
            // SAFETY: the range lies inside this mapping, and its contents stay.
            let _ = unsafe { mm::madvise(start, bytes.len(), Advice::LinuxPopulateWrite) };
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no pointer into it outlives its use.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}

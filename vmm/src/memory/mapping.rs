//! A range of the monitor's address space that a guest can reach.
//!
//! A process serves one machine and then exits, so a mapping is never unmapped. That is what lets
//! KVM and vm-memory keep pointers into it.

#![expect(unsafe_code, reason = "this is where guest memory is mapped")]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr;

use keiki_snapshot::{PAGE_SIZE, PageSet};
use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use rustix::mm::{self, MapFlags, ProtFlags};
use vm_memory::{GuestAddress, GuestRegionMmap, MmapRegion};

use crate::x86::layout::RamRegion;

/// KVM can use a huge page only where the host's address is aligned as the guest's is.
pub(super) const HUGE_PAGE_BYTES: usize = 2 << 20;
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Advice that changes how pages are mapped, and never what they hold.
#[derive(Clone, Copy)]
pub(super) enum Hint {
    SmallPages,
    PopulateRead,
    PopulateWrite,
    /// Needs Linux 6.1, and works whatever the host's settings for huge pages, short of `deny`.
    Collapse,
}

pub(super) struct Mapping {
    address: usize,
    len: usize,
    protection: ProtFlags,
}

impl Mapping {
    pub(super) fn zeroed(len: usize) -> io::Result<Self> {
        Self::reserve(len, READ_WRITE)
    }

    /// From the host's reserve of 2 MiB pages, which are taken only as they are touched.
    pub(super) fn huge(len: usize) -> io::Result<Self> {
        let flags = PRIVATE | MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?;
        Ok(Self {
            address: start.expose_provenance(),
            len,
            protection: READ_WRITE,
        })
    }

    /// The first `file_len` bytes of `file`, and zeros up to `len`. Writes change the file.
    pub(super) fn of_file(
        file: &File,
        file_len: usize,
        len: usize,
        writable: bool,
    ) -> io::Result<Self> {
        let (protection, sharing) = match writable {
            true => (READ_WRITE, MapFlags::SHARED),
            false => (ProtFlags::READ, PRIVATE),
        };
        let mapping = Self::reserve(len, protection)?;
        // SAFETY: the mapping is new, so no slice of it is borrowed.
        unsafe { mapping.map(file, 0..file_len, sharing) }?;
        Ok(mapping)
    }

    /// Files of these lengths one after the other, read-only, and zeros up to `len`.
    pub(super) fn of_pieces(pieces: &[(&File, usize)], len: usize) -> io::Result<Self> {
        let (mapping, mut end) = (Self::reserve(len, ProtFlags::READ)?, 0);
        for &(file, bytes) in pieces.iter().filter(|(_, bytes)| *bytes > 0) {
            let (start, flags) = (
                mapping.pointer(&(end..end + bytes))?,
                PRIVATE | MapFlags::FIXED,
            );
            // SAFETY: the range lies inside the mapping, which is new, so no slice of it is borrowed.
            unsafe { mm::mmap(start, bytes, ProtFlags::READ, flags, file, 0) }?;
            end += bytes;
        }
        Ok(mapping)
    }

    fn reserve(len: usize, protection: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len + HUGE_PAGE_BYTES, protection, PRIVATE)
        }?;
        Ok(Self {
            address: start.expose_provenance().next_multiple_of(HUGE_PAGE_BYTES),
            len,
            protection,
        })
    }

    pub(super) fn address(&self) -> usize {
        self.address
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn pointer(&self, bytes: &Range<usize>) -> io::Result<*mut c_void> {
        if bytes.start > bytes.end || bytes.end > self.len {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok(ptr::with_exposed_provenance_mut(self.address + bytes.start))
    }

    /// Replaces `bytes` with a private mapping of the same bytes of `file`.
    pub(super) fn overlay(&mut self, file: &File, bytes: Range<usize>) -> io::Result<()> {
        // SAFETY: no slice of this mapping is borrowed.
        unsafe { self.map(file, bytes, PRIVATE) }
    }

    /// Replaces `bytes` with a private mapping of the same bytes of `file`, or else with zeros.
    ///
    /// # Safety
    ///
    /// No borrowed slice may see `bytes` change.
    pub(super) unsafe fn replace(
        &self,
        file: Option<&File>,
        bytes: Range<usize>,
    ) -> io::Result<()> {
        let (start, flags) = (self.pointer(&bytes)?, PRIVATE | MapFlags::FIXED);
        // SAFETY: the range lies inside this mapping, and the caller promises the rest.
        unsafe {
            match file {
                Some(file) => self.map(file, bytes, PRIVATE),
                None => {
                    Ok(mm::mmap_anonymous(start, bytes.len(), self.protection, flags).map(drop)?)
                }
            }
        }
    }

    /// Copies `bytes` to the same place in `file`, and maps them from there.
    ///
    /// # Safety
    ///
    /// Nothing may write to the mapping meanwhile.
    pub(super) unsafe fn move_to(&self, file: &File, bytes: Range<usize>) -> io::Result<()> {
        // SAFETY: by the caller's promise.
        let contents = unsafe { self.as_slice() }.get(bytes.clone());
        file.write_all_at(
            contents.ok_or(io::ErrorKind::InvalidInput)?,
            bytes.start as u64,
        )?;
        // SAFETY: the contents stay the same.
        unsafe { self.map(file, bytes, PRIVATE) }
    }

    /// # Safety
    ///
    /// No borrowed slice may see `bytes` change.
    unsafe fn map(&self, file: &File, bytes: Range<usize>, sharing: MapFlags) -> io::Result<()> {
        let (start, offset) = (self.pointer(&bytes)?, bytes.start as u64);
        let flags = sharing | MapFlags::FIXED;
        // SAFETY: the range lies inside this mapping, and the caller promises the rest.
        unsafe { mm::mmap(start, bytes.len(), self.protection, flags, file, offset) }?;
        Ok(())
    }

    pub(super) fn advise(&self, bytes: Range<usize>, hint: Hint) -> io::Result<()> {
        let advice = match hint {
            Hint::SmallPages => libc::MADV_NOHUGEPAGE,
            Hint::PopulateRead => libc::MADV_POPULATE_READ,
            Hint::PopulateWrite => libc::MADV_POPULATE_WRITE,
            Hint::Collapse => libc::MADV_COLLAPSE,
        };
        // SAFETY: the range lies inside this mapping, and no hint changes its contents.
        match unsafe { libc::madvise(self.pointer(&bytes)?, bytes.len(), advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Drops the private pages, so that the files' show again.
    ///
    /// # Safety
    ///
    /// No borrowed slice may see the contents change.
    pub(super) unsafe fn revert(&self) {
        // SAFETY: by the caller's promise.
        unsafe { self.drop_pages(0..self.len) };
    }

    /// Drops those of `bytes`. On failure they stay.
    ///
    /// # Safety
    ///
    /// No borrowed slice may see the contents change.
    pub(super) unsafe fn drop_pages(&self, bytes: Range<usize>) {
        // SAFETY: by the caller's promise.
        let _ = unsafe { self.try_drop_pages(bytes) };
    }

    /// # Safety
    ///
    /// No borrowed slice may see the contents change.
    pub(super) unsafe fn try_drop_pages(&self, bytes: Range<usize>) -> io::Result<()> {
        let start = self.pointer(&bytes)?;
        // SAFETY: the range lies inside this mapping, and the caller promises the rest.
        Ok(unsafe { mm::madvise(start, bytes.len(), mm::Advice::LinuxDontNeed) }?)
    }

    /// The pages that are in the host's memory.
    pub(super) fn resident(&self) -> io::Result<PageSet> {
        let mut states = vec![0u8; self.len.div_ceil(PAGE_SIZE)];
        // SAFETY: the range is this mapping, and `states` has a byte for each of its pages.
        if unsafe { libc::mincore(self.pointer(&(0..self.len))?, self.len, states.as_mut_ptr()) }
            != 0
        {
            return Err(io::Error::last_os_error());
        }
        let mut pages = PageSet::default();
        for (page, _) in states
            .iter()
            .enumerate()
            .filter(|(_, state)| *state & 1 != 0)
        {
            pages.push(page..page + 1);
        }
        Ok(pages)
    }

    /// Part of a writable mapping, for vm-memory.
    pub(super) fn guest_region(&self, region: &RamRegion) -> io::Result<GuestRegionMmap> {
        let start = self.pointer(&region.bytes)?.cast();
        let (protection, flags) = (self.protection.bits() as i32, PRIVATE.bits() as i32);
        // SAFETY: the range lies inside this mapping, which is never unmapped.
        let raw = unsafe { MmapRegion::build_raw(start, region.bytes.len(), protection, flags) };
        GuestRegionMmap::new(raw.map_err(io::Error::other)?, region.start)
            .ok_or_else(|| io::ErrorKind::InvalidInput.into())
    }

    /// Shows `bytes` to the guest at `start`, in a slot with these further `flags`.
    pub(super) fn install(
        &self,
        vm: &VmFd,
        slot: u32,
        start: GuestAddress,
        bytes: Range<usize>,
        flags: u32,
    ) -> io::Result<()> {
        let writable = self.protection.contains(ProtFlags::WRITE);
        let region = kvm_userspace_memory_region {
            slot,
            flags: flags | if writable { 0 } else { KVM_MEM_READONLY },
            guest_phys_addr: start.0,
            memory_size: bytes.len() as u64,
            userspace_addr: self.pointer(&bytes)?.addr() as u64,
        };
        // SAFETY: the range lies inside this mapping, which is never unmapped.
        Ok(unsafe { vm.set_user_memory_region(region) }?)
    }

    /// # Safety
    ///
    /// Nothing may write to the mapping while the slice lives.
    pub(super) unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the whole mapping is readable, and the caller rules out writes.
        unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.len) }
    }
}

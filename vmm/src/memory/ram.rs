//! A guest's RAM, and the record of what the monitor itself has written to it.

use std::io;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use keiki_snapshot::PAGE_SIZE;
use kvm_bindings::KVM_MEM_LOG_DIRTY_PAGES;
use kvm_ioctls::VmFd;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileSlice};

use super::dropped::Dropped;
use super::mapping::{HUGE_PAGE_BYTES, Mapping};
use crate::error::{Context, Result};
use crate::threads::lock;
use crate::x86::layout::{self, RamRegion};

/// KVM's slots for RAM, on both sides of the hole. Those of images follow.
pub(super) const RAM_SLOTS: u32 = 2;
pub(super) const PAGES_PER_WORD: usize = u64::BITS as usize;

pub(crate) struct Ram {
    pub(super) mapping: Mapping,
    guest: GuestMemoryMmap,
    /// The size of the host's pages.
    pub(super) page_bytes: usize,
    /// If changes are tracked, a bit for each page. KVM keeps those of the vCPUs' writes.
    pub(super) dirty: Option<Box<[AtomicU64]>>,
    pub(super) dropped: Mutex<Dropped>,
}

impl Ram {
    /// With `huge_pages` it comes from the host's reserve of 2 MiB pages.
    pub(crate) fn zeroed(bytes: usize, huge_pages: bool) -> Result<Self> {
        let (mapping, page_bytes) = match huge_pages {
            true => (Mapping::huge(bytes), HUGE_PAGE_BYTES),
            false => (Mapping::zeroed(bytes), PAGE_SIZE),
        };
        let mapping = mapping.context("reserve the guest's RAM")?;
        let regions = layout::ram_regions(0..bytes)
            .map(|region| mapping.guest_region(&region))
            .collect::<io::Result<_>>()
            .context("describe the guest's RAM")?;
        Ok(Self {
            guest: GuestMemoryMmap::from_regions(regions).context("describe the guest's RAM")?,
            mapping,
            page_bytes,
            dirty: None,
            dropped: Mutex::default(),
        })
    }

    /// Records which pages change, from when it is installed.
    pub(crate) fn track_changes(&mut self) {
        let words = (self.len() / PAGE_SIZE).div_ceil(PAGES_PER_WORD);
        self.dirty = Some(
            std::iter::repeat_with(AtomicU64::default)
                .take(words)
                .collect(),
        );
    }

    /// By guest address. Images are left out, so that no device can be pointed at one.
    pub(crate) fn guest(&self) -> &GuestMemoryMmap {
        &self.guest
    }

    pub(crate) fn len(&self) -> usize {
        self.mapping.len()
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = (u32, RamRegion)> {
        (0..RAM_SLOTS).zip(layout::ram_regions(0..self.len()))
    }

    pub(crate) fn install(&self, vm: &VmFd) -> Result<()> {
        let flags = if self.dirty.is_some() {
            KVM_MEM_LOG_DIRTY_PAGES
        } else {
            0
        };
        self.slots()
            .try_for_each(|(slot, it)| self.mapping.install(vm, slot, it.start, it.bytes, flags))
            .context("give KVM the guest's RAM")
    }

    fn bytes_of(&self, slice: &VolatileSlice<'_>) -> Range<usize> {
        let start = slice.ptr_guard().as_ptr().addr() - self.mapping.address();
        start..start + slice.len()
    }

    /// Notes that the monitor has written to this part of [`Self::guest`].
    #[inline]
    pub(crate) fn note_write(&self, slice: &VolatileSlice<'_>) {
        let Some(dirty) = &self.dirty else { return };
        let bytes = self.bytes_of(slice);
        for page in bytes.start / PAGE_SIZE..bytes.end.div_ceil(PAGE_SIZE) {
            if let Some(word) = dirty.get(page / PAGES_PER_WORD) {
                word.fetch_or(1 << (page % PAGES_PER_WORD), Ordering::Relaxed);
            }
        }
    }

    pub(crate) fn note_write_at(&self, start: GuestAddress, len: usize) {
        (self.guest.get_slices(start, len).map_while(|it| it.ok()))
            .for_each(|it| self.note_write(&it));
    }

    /// Gives the whole pages of this part back to the host. What they then hold is arbitrary.
    #[expect(unsafe_code, reason = "drops pages of guest memory")]
    pub(crate) fn discard(&self, slice: &VolatileSlice<'_>) {
        let bytes = self.bytes_of(slice);
        let whole =
            bytes.start.next_multiple_of(self.page_bytes)..bytes.end - bytes.end % self.page_bytes;
        lock(&self.dropped).note(&whole);
        // SAFETY: RAM is borrowed as plain bytes only while the devices are paused.
        unsafe { self.mapping.drop_pages(whole) };
    }

    /// Gives all the pages back, of RAM whose machine could not be built.
    pub(crate) fn discard_all(&self) {
        for (_, region) in self.slots() {
            let slice = self.guest.get_slice(region.start, region.bytes.len());
            slice.iter().for_each(|slice| self.discard(slice));
        }
    }
}

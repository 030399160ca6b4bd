//! A machine's RAM and images in the monitor's address space.
//!
//! A sandbox's RAM is anonymous memory with a snapshot's layers mapped privately over it, so clones share
//! every page that they have not written. The launcher makes the mappings once and never writes to
//! them, and each monitor gets its own copy by `fork`.

mod capture;
mod dropped;
mod flat;
mod hot;
mod image;
mod mapping;
mod pagemap;
mod prefetch;
mod ram;
mod rewind;
mod userfault;
mod window;

use std::fs::File;

use keiki_snapshot::{Layer, MemoryMap, PAGE_SIZE, PageSet, WorkingSet, byte_range};

pub(crate) use self::capture::Stage;
pub(crate) use self::image::Image;
pub(crate) use self::pagemap::PAGEMAP_SCAN;
use self::pagemap::Pages;
pub(crate) use self::prefetch::Recording;
pub(crate) use self::ram::Ram;
pub(crate) use self::rewind::Target;
pub use self::userfault::FaultRegion;
use crate::error::{Context, Error, Result};
use crate::threads::lock;
use crate::x86::layout;

/// The least RAM that a machine can have.
pub const MIN_MEMORY_BYTES: usize = 32 << 20;
/// The most RAM that a machine can have.
pub const MAX_MEMORY_BYTES: usize = 1 << 40;
/// A sandbox's guest should report free memory in pieces of 2 to the power of this many pages.
pub const REPORTING_ORDER: u32 = 7;

/// Up to this many pages, 32 MiB, are cheaper to copy than to map anew and fault in again.
const FEW_PAGES: usize = 8192;

/// A sandbox's RAM and root image.
pub(crate) struct Memory {
    pub(crate) ram: Ram,
    pub(crate) image: Image,
    /// The pages that came from a snapshot's layers at the start.
    inherited: PageSet,
}

impl Memory {
    /// Zeroed RAM, and the pieces of the root `image`.
    pub(crate) fn new(ram_bytes: usize, image: &[File]) -> Result<Self> {
        let in_range = (MIN_MEMORY_BYTES..=MAX_MEMORY_BYTES).contains(&ram_bytes);
        if !in_range || !ram_bytes.is_multiple_of(PAGE_SIZE) {
            return Err(Error::Config(format!(
                "a machine's RAM must be whole pages, from {} MiB to {} GiB",
                MIN_MEMORY_BYTES >> 20,
                MAX_MEMORY_BYTES >> 30
            )));
        }
        Ok(Self {
            ram: Ram::zeroed(ram_bytes, false)?,
            image: Image::of_pieces(image, layout::image_start(ram_bytes))?,
            inherited: PageSet::default(),
        })
    }

    /// RAM as a snapshot left it, from the `layers` that `map` describes.
    pub(crate) fn layered(map: &MemoryMap, layers: &[File], image: &[File]) -> Result<Self> {
        let mut memory = Self::new(map.pages.saturating_mul(PAGE_SIZE), image)?;
        let extents = map.extents();
        for extent in &extents {
            let file = (layers.get(extent.layer))
                .ok_or_else(|| Error::InvalidState("a memory layer is missing".into()))?;
            (memory.ram.mapping.overlay(file, byte_range(&extent.pages)))
                .context("map a memory layer")?;
        }
        memory.inherited = extents.into_iter().map(|extent| extent.pages).collect();
        Ok(memory)
    }

    pub(crate) fn private_pages(&self, pagemap: &File) -> Result<usize> {
        Ok(Pages::of(&self.ram.mapping, pagemap)?.exclusive.len())
    }

    /// The pages that may differ from the layers beneath.
    ///
    /// The process's page map tells which those are: the private ones. Unlike KVM's dirty log it
    /// sees the devices' writes too, and costs nothing until it is asked.
    pub(crate) fn changed(&self, pagemap: &File) -> Result<PageSet> {
        pagemap::private(&self.ram.mapping, pagemap)
    }

    /// Pages that the guest has given back, and has not written to since.
    pub(crate) fn free(&self, pagemap: &File) -> Result<PageSet> {
        match lock(&self.ram.dropped).lately() {
            none if none.is_empty() => Ok(none),
            dropped => Ok(dropped.difference(&self.changed(pagemap)?)),
        }
    }

    /// Writes the pages that have changed, and `also` these.
    ///
    /// # Safety
    ///
    /// No vCPU or device may be running.
    #[expect(unsafe_code, reason = "reads guest memory as plain bytes")]
    pub(crate) unsafe fn write_layer(
        &self,
        file: &File,
        pagemap: &File,
        also: &PageSet,
    ) -> Result<Layer> {
        let changed = self.changed(pagemap)?.union(also);
        // SAFETY: by the caller's promise, nothing writes to RAM while the slice lives.
        let bytes = unsafe { self.ram.mapping.as_slice() };
        Layer::write(file, bytes, &changed).context("write the guest's memory")
    }

    /// The pages that have been touched since `recording` began.
    pub(crate) fn working_set(&self, recording: &Recording, pagemap: &File) -> Result<WorkingSet> {
        let ram = Pages::of(&self.ram.mapping, pagemap)?;
        let mut set = WorkingSet::default();
        if recording.is_exact() {
            set.read = ram.present.difference(&ram.exclusive);
            set.image = Pages::of(&self.image.mapping, pagemap)?.present;
        }
        set.written = ram.exclusive;
        Ok(set)
    }
}

#[cfg(test)]
mod tests;

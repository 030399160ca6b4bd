//! A machine's RAM and images in the monitor's address space.
//!
//! A sandbox's RAM is anonymous memory with a snapshot's layers mapped privately over it, so clones share
//! every page that they have not written. The launcher makes the mappings once and never writes to
//! them, and each monitor gets its own copy by `fork`.

mod flat;
mod hot;
mod image;
mod mapping;
mod pagemap;
mod prefetch;
mod ram;
mod userfault;

use std::fs::File;

use keiki_snapshot::{Layer, MemoryMap, PAGE_SIZE, PageSet, WorkingSet, byte_range};

pub(crate) use self::image::Image;
use self::image::UNIT_BYTES;
use self::pagemap::Pages;
pub(crate) use self::prefetch::Recording;
pub(crate) use self::ram::Ram;
pub use self::userfault::FaultRegion;
use crate::error::{Context, Error, Result};
use crate::x86::layout;

/// The least RAM that a machine can have.
pub const MIN_MEMORY_BYTES: usize = 32 << 20;
/// The most RAM that a machine can have.
pub const MAX_MEMORY_BYTES: usize = 1 << 40;

/// A sandbox's RAM and root image.
pub(crate) struct Memory {
    pub(crate) ram: Ram,
    pub(crate) image: Image,
    /// The pages that come from a snapshot's layers.
    inherited: PageSet,
}

impl Memory {
    /// Zeroed RAM, and the root `image`.
    pub(crate) fn new(ram_bytes: usize, image: &File) -> Result<Self> {
        let in_range = (MIN_MEMORY_BYTES..=MAX_MEMORY_BYTES).contains(&ram_bytes);
        if !in_range || !ram_bytes.is_multiple_of(PAGE_SIZE) {
            return Err(Error::Config(format!(
                "a machine's RAM must be whole pages, from {} MiB to {} GiB",
                MIN_MEMORY_BYTES >> 20,
                MAX_MEMORY_BYTES >> 30
            )));
        }
        let image_bytes = image.metadata().context("examine the root image")?.len() as usize;
        if image_bytes == 0 || !image_bytes.is_multiple_of(UNIT_BYTES) {
            return Err(Error::Config(format!(
                "the root image has {image_bytes} bytes, which is not a multiple of 2 MiB"
            )));
        }
        Ok(Self {
            ram: Ram::zeroed(ram_bytes, false)?,
            image: Image::new(image, false, layout::image_start(ram_bytes))?,
            inherited: PageSet::default(),
        })
    }

    /// RAM as a snapshot left it, from the `layers` that `map` describes.
    pub(crate) fn layered(map: &MemoryMap, layers: &[File], image: &File) -> Result<Self> {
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

    /// Writes the pages that differ from the layers beneath or, if `whole`, all of them.
    ///
    /// The process's page map tells which those are: the private ones. Unlike KVM's dirty log it
    /// sees the devices' writes too, and costs nothing until it is asked.
    ///
    /// # Safety
    ///
    /// No vCPU or device may be running.
    #[expect(unsafe_code, reason = "reads guest memory as plain bytes")]
    pub(crate) unsafe fn write_layer(
        &self,
        file: &File,
        pagemap: &File,
        whole: bool,
    ) -> Result<Layer> {
        let mut changed = Pages::of(&self.ram.mapping, pagemap)?.private;
        if whole {
            changed = changed.union(&self.inherited);
        }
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
mod tests {
    use std::os::unix::fs::FileExt;

    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    #[expect(unsafe_code, reason = "no guest runs in this test")]
    fn save(memory: &Memory, whole: bool) -> (Layer, File) {
        let pagemap = File::open("/proc/self/pagemap").unwrap();
        let file = tempfile::tempfile().unwrap();
        // SAFETY: only this thread uses the memory.
        let layer = unsafe { memory.write_layer(&file, &pagemap, whole) };
        (layer.unwrap(), file)
    }

    #[test]
    fn layers_come_back_on_both_sides_of_the_hole() {
        let image = tempfile::tempfile().unwrap();
        image.set_len(UNIT_BYTES as u64).unwrap();
        let pages = 4 * layout::GIB / PAGE_SIZE;
        let places = [0x5000, 0xbfff_f000, 0x1_0000_0000, 0x1_3fff_f000].map(GuestAddress);
        let values =
            |memory: &Memory| places.map(|at| memory.ram.guest().read_obj::<u8>(at).unwrap());
        let restore = |layers: &[&(Layer, File)]| {
            let files: Vec<_> = layers.iter().map(|l| l.1.try_clone().unwrap()).collect();
            let layers = layers.iter().map(|l| l.0.clone()).collect();
            Memory::layered(&MemoryMap { pages, layers }, &files, &image).unwrap()
        };

        let booted = Memory::new(pages * PAGE_SIZE, &image).unwrap();
        for (at, value) in places.iter().zip(1u8..) {
            booted.ram.guest().write_obj(value, *at).unwrap();
        }
        let base = save(&booted, true);

        let clone = restore(&[&base]);
        assert_eq!(values(&clone), [1, 2, 3, 4]);
        clone.ram.guest().write_obj(0u8, places[0]).unwrap();
        clone.ram.guest().write_obj(9u8, places[3]).unwrap();
        let diff = save(&clone, false);
        assert_eq!((diff.0.data.len(), diff.0.zero.len()), (1, 1));

        assert_eq!(values(&restore(&[&base, &diff])), [0, 2, 3, 9]);
        assert_eq!(values(&restore(&[&save(&clone, true)])), [0, 2, 3, 9]);
        let mut stored = [0];
        base.1.read_exact_at(&mut stored, places[0].0).unwrap();
        assert_eq!(stored, [1], "a clone's writes are its own");
    }
}

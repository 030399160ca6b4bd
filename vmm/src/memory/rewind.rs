//! Putting a paused sandbox's RAM back as a snapshot has it.
//!
//! A few pages are overwritten where they are, so that they stay mapped and the guest goes on
//! without a fault. Many are dropped instead, and the snapshot's layers are mapped in their place.

#![expect(unsafe_code, reason = "overwrites guest memory")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::slice;

use keiki_snapshot::{MemoryMap, PAGE_SIZE, PageSet, byte_range};

use super::window::Window;
use super::{FEW_PAGES, Memory};
use crate::error::{Context, Result};
use crate::threads::lock;

/// Up to here, reading pages that are private already costs less than mapping their file to compare.
const MAX_READ_PAGES: usize = 1024;
/// Most changed pages differ in a few places, and only pieces of this size around them are written.
const PIECE_BYTES: usize = 128;

/// The RAM to go back to.
pub(crate) struct Target<'a> {
    pub(crate) map: &'a MemoryMap,
    pub(crate) files: &'a [File],
    /// The pages in which it may differ from the layers that are mapped now.
    pub(crate) differences: &'a PageSet,
    /// Whether it was captured from this RAM, on those layers. Then every page that does differ is
    /// still among the changed ones, unless it has been dropped.
    pub(crate) is_recent: bool,
}

impl Target<'_> {
    /// Sorts `pages` by the layer that shows there, and returns those that are zero too.
    fn sources(&self, pages: &PageSet) -> (Vec<(&File, PageSet)>, PageSet) {
        let (mut sources, mut rest) = (Vec::new(), pages.clone());
        let mut zero = PageSet::default();
        for (layer, file) in self.map.layers.iter().zip(self.files).rev() {
            sources.push((file, rest.intersection(&layer.data)));
            zero = zero.union(&rest.intersection(&layer.zero));
            rest = rest.difference(&layer.data).difference(&layer.zero);
        }
        sources.retain(|(_, pages)| !pages.is_empty());
        (sources, zero.union(&rest))
    }
}

impl Memory {
    /// Returns whether the target's layers are now the ones that are mapped. After a failure, RAM
    /// is of no more use.
    ///
    /// # Safety
    ///
    /// No vCPU or device may be running.
    pub(crate) unsafe fn rewind(&self, target: &Target<'_>, pagemap: &File) -> Result<bool> {
        let changed = self.changed(pagemap)?;
        let mut dropped = lock(&self.ram.dropped);
        dropped.start_afresh();
        let remaps = changed.len().max(target.differences.len()) > FEW_PAGES;
        // SAFETY: by the caller's promise.
        let done = unsafe {
            match remaps {
                true => self.remap(target, &changed),
                false if target.is_recent => {
                    let lost = target.differences.intersection(&dropped.ever());
                    self.overwrite(target, &changed.union(&lost))
                }
                false => self.overwrite(target, &changed.union(target.differences)),
            }
        };
        done.map(|()| remaps).context("restore the guest's memory")
    }

    /// # Safety
    ///
    /// As for [`Self::rewind`].
    unsafe fn remap(&self, target: &Target<'_>, changed: &PageSet) -> io::Result<()> {
        let mapping = &self.ram.mapping;
        let (sources, zero) = target.sources(target.differences);
        let sources = sources.iter().map(|(file, pages)| (Some(*file), pages));
        for (file, pages) in sources.chain([(None, &zero)]) {
            for run in pages.runs() {
                // SAFETY: by the caller's promise, no slice of RAM is borrowed.
                unsafe { mapping.replace(file, byte_range(run)) }?;
            }
        }
        let rest = keiki_snapshot::Layer::cover(&changed.difference(target.differences));
        // SAFETY: as above.
        (rest.runs().iter()).try_for_each(|run| unsafe { mapping.try_drop_pages(byte_range(run)) })
    }

    /// # Safety
    ///
    /// As for [`Self::rewind`].
    unsafe fn overwrite(&self, target: &Target<'_>, pages: &PageSet) -> io::Result<()> {
        let each_page = |pages: &PageSet| {
            let numbers = pages.runs().to_vec().into_iter().flatten();
            numbers.map(|page| byte_range(&(page..page + 1)))
        };
        let (sources, zero) = target.sources(pages);
        for (file, pages) in sources {
            if target.is_recent && pages.len() <= MAX_READ_PAGES {
                for bytes in pages.runs().iter().map(byte_range) {
                    // SAFETY: by the caller's promise.
                    file.read_exact_at(unsafe { self.bytes_mut(&bytes) }?, bytes.start as u64)?;
                }
                continue;
            }
            let window = Window::new(file, pages.end() * PAGE_SIZE, false)?;
            for bytes in each_page(&pages) {
                // SAFETY: the page lies inside the window, whose file never changes, and the
                // caller promises the rest.
                unsafe {
                    let saved = slice::from_raw_parts(window.pointer(&bytes)?.cast(), PAGE_SIZE);
                    self.put_page(&bytes, saved)?;
                }
            }
        }
        // SAFETY: by the caller's promise.
        each_page(&zero).try_for_each(|bytes| unsafe { self.put_page(&bytes, &[0; PAGE_SIZE]) })
    }

    /// # Safety
    ///
    /// As for [`Self::rewind`], and no other slice of these bytes may be in use.
    #[expect(clippy::mut_from_ref, reason = "RAM belongs to no thread")]
    unsafe fn bytes_mut(&self, bytes: &Range<usize>) -> io::Result<&mut [u8]> {
        let start = self.ram.mapping.pointer(bytes)?;
        // SAFETY: the range lies inside RAM, which by the caller's promise nothing else is using.
        Ok(unsafe { slice::from_raw_parts_mut(start.cast(), bytes.len()) })
    }

    /// Writes only if it must, since the page may still be shared.
    ///
    /// # Safety
    ///
    /// As for [`Self::rewind`], and `saved` must be as long as `bytes`.
    unsafe fn put_page(&self, bytes: &Range<usize>, saved: &[u8]) -> io::Result<()> {
        // SAFETY: by the caller's promise.
        let page = unsafe { self.bytes_mut(bytes) }?;
        if page != saved {
            let pieces = page.as_chunks_mut::<PIECE_BYTES>().0.iter_mut();
            (pieces.zip(saved.as_chunks().0)).for_each(|(piece, saved)| {
                if piece != saved {
                    *piece = *saved;
                }
            });
        }
        Ok(())
    }
}

//! Serving the much-used parts of a snapshot from huge pages.
//!
//! The page cache of most file systems has small pages, and every clone must map each one that it
//! reads, twice: for the monitor and for the guest. A huge page is mapped once for all that is in it,
//! and a write still copies only 4 KiB.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;

use keiki_snapshot::{PAGE_SIZE, PageSet, WorkingSet, byte_range};
use rustix::fs::{MemfdFlags, memfd_create};

use super::Memory;
use super::mapping::{HUGE_PAGE_BYTES, Hint, Mapping};
use super::pagemap::shows_as_a_files;

const HUGE_PAGE: usize = HUGE_PAGE_BYTES / PAGE_SIZE;
/// A huge page of which a clone uses fewer pages than this is not worth its memory.
const MIN_USED_PAGES: usize = 4;
/// The most huge pages for each of RAM and the image: 128 MiB.
const MAX_HUGE_PAGES: usize = 64;

impl Memory {
    /// Moves the parts in which `set` is dense to huge pages, as far as the host provides them.
    /// Returns what is then left to prefetch.
    ///
    /// # Safety
    ///
    /// No machine may have been built on this memory in this process.
    #[expect(unsafe_code, reason = "replaces the pages of a mapping")]
    pub(crate) unsafe fn keep_hot(&self, set: &WorkingSet, pagemap: &File) -> WorkingSet {
        // SAFETY: by the caller's promise, nothing writes to either mapping.
        let (ram, image) = unsafe {
            (
                move_to_huge_pages(&self.ram.mapping, &set.written.union(&set.read), pagemap),
                move_to_huge_pages(&self.image.mapping, &set.image, pagemap),
            )
        };
        let is_written = |part: &Range<usize>| {
            let part = PageSet::from_iter([part.clone()]);
            !set.written.intersection(&part).is_empty()
        };
        let unwritten = Vec::from_iter(ram.into_iter().filter(|part| !is_written(part)));
        WorkingSet {
            written: set.written.clone(),
            read: one_page_for_each(&unwritten, &set.read),
            image: one_page_for_each(&image, &set.image),
        }
    }
}

/// Returns the parts that are now huge pages.
///
/// # Safety
///
/// Nothing may have written to `mapping`, or write to it meanwhile.
#[expect(unsafe_code, reason = "reads guest memory as plain bytes")]
unsafe fn move_to_huge_pages(
    mapping: &Mapping,
    used: &PageSet,
    pagemap: &File,
) -> Vec<Range<usize>> {
    let Ok(file) = memfd_create("keiki-hot", MemfdFlags::CLOEXEC).map(File::from) else {
        return Vec::new();
    };
    let move_part = |part: &Range<usize>| -> io::Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { mapping.move_to(&file, byte_range(part)) }?;
        let bytes = byte_range(part);
        mapping.advise(bytes.clone(), Hint::Collapse)?;
        mapping.advise(bytes.clone(), Hint::PopulateRead)?;
        let is_sound = shows_as_a_files(mapping.address() + bytes.start, pagemap).unwrap_or(false);
        // SAFETY: nothing has written to the mapping, so its contents stay.
        unsafe { mapping.revert() };
        if is_sound {
            return Ok(());
        }
        // Some kernels before 6.11 show a huge page so that every save would take it for changed.
        mapping.advise(bytes, Hint::SmallPages)?;
        Err(io::ErrorKind::Unsupported.into())
    };
    let parts = dense_parts(used, mapping.len() / PAGE_SIZE).into_iter();
    parts.take_while(|part| move_part(part).is_ok()).collect()
}

/// The whole huge pages below `end` that hold most of `used`, the fullest first.
fn dense_parts(used: &PageSet, end: usize) -> Vec<Range<usize>> {
    let mut counts = BTreeMap::<usize, usize>::new();
    for page in used.runs().iter().cloned().flatten() {
        *counts.entry(page - page % HUGE_PAGE).or_default() += 1;
    }
    let mut parts = Vec::from_iter(counts);
    parts.retain(|(start, count)| *count >= MIN_USED_PAGES && start + HUGE_PAGE <= end);
    parts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let fullest = parts.into_iter().take(MAX_HUGE_PAGES);
    fullest.map(|(start, _)| start..start + HUGE_PAGE).collect()
}

/// Mapping one page of a huge page maps them all.
fn one_page_for_each(huge: &[Range<usize>], pages: &PageSet) -> PageSet {
    let firsts = huge.iter().map(|part| part.start..part.start + 1).collect();
    pages
        .difference(&huge.iter().cloned().collect())
        .union(&firsts)
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    #[test]
    fn only_dense_and_whole_huge_pages_are_chosen() {
        let used = PageSet::from_iter([0..3, 508..520, 1024..1100]);
        assert_eq!(dense_parts(&used, 1500), [512..1024, 0..512]);
    }

    #[test]
    #[expect(unsafe_code, reason = "no guest runs in this test")]
    fn moved_memory_reads_the_same_and_counts_as_unchanged() {
        let (image, layer) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        image.set_len(HUGE_PAGE_BYTES as u64).unwrap();
        let (image, pagemap) = ([image], File::open("/proc/self/pagemap").unwrap());
        let (pages, at) = (16 * HUGE_PAGE, GuestAddress(0x20_3000));
        let booted = Memory::new(pages * PAGE_SIZE, &image).unwrap();
        booted.ram.guest().write_obj(7u8, at).unwrap();
        // SAFETY: only this thread uses the memory.
        let layers =
            vec![unsafe { booted.write_layer(&layer, &pagemap, &PageSet::default()) }.unwrap()];

        let map = keiki_snapshot::MemoryMap { pages, layers };
        let memory = Memory::layered(&map, &[layer], &image).unwrap();
        let read = PageSet::from_iter(std::iter::once(HUGE_PAGE..HUGE_PAGE + 8));
        // SAFETY: no machine is built.
        unsafe {
            memory.keep_hot(
                &WorkingSet {
                    read,
                    ..WorkingSet::default()
                },
                &pagemap,
            )
        };
        assert_eq!(memory.ram.guest().read_obj::<u8>(at).unwrap(), 7);
        assert_eq!(memory.private_pages(&pagemap).unwrap(), 0);
        memory.ram.guest().write_obj(8u8, at).unwrap();
        assert_eq!(memory.private_pages(&pagemap).unwrap(), 1);
    }
}

//! Which pages of a mapping are there, by `/proc/PID/pagemap`
//! (`Documentation/admin-guide/mm/pagemap.rst`).

use std::fs::File;
use std::os::unix::fs::FileExt;

use keiki_snapshot::{PAGE_SIZE, PageSet};
use zerocopy::IntoBytes;

use super::mapping::Mapping;
use crate::error::{Context, Result};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;
const ENTRIES_PER_READ: usize = 8192;

#[derive(Default)]
pub(super) struct Pages {
    /// Mapped or swapped out.
    pub(super) present: PageSet,
    /// Those of `present` that are not a file's: all that may have been written.
    pub(super) private: PageSet,
    /// Those of `private` that are not the kernel's shared page of zeros.
    pub(super) exclusive: PageSet,
}

/// Whether the mapped page at `address` of this process shows as a file's.
pub(super) fn shows_as_a_files(address: usize, pagemap: &File) -> std::io::Result<bool> {
    let (mut entry, offset) = (0u64, address / PAGE_SIZE * size_of::<u64>());
    pagemap.read_exact_at(entry.as_mut_bytes(), offset as u64)?;
    Ok(entry & FROM_FILE != 0)
}

impl Pages {
    pub(super) fn of(mapping: &Mapping, pagemap: &File) -> Result<Self> {
        let (base, count) = (mapping.address() / PAGE_SIZE, mapping.len() / PAGE_SIZE);
        let mut pages = Self::default();
        let mut entries: Vec<u64> = Vec::new();
        for first in (0..count).step_by(ENTRIES_PER_READ) {
            entries.resize(ENTRIES_PER_READ.min(count - first), 0);
            let offset = (base + first) * size_of::<u64>();
            (pagemap.read_exact_at(entries.as_mut_bytes(), offset as u64))
                .context("read the page map")?;
            for (page, entry) in (first..).zip(&entries) {
                if entry & (PRESENT | SWAPPED) == 0 {
                    continue;
                }
                pages.present.push(page..page + 1);
                if entry & FROM_FILE == 0 {
                    pages.private.push(page..page + 1);
                    if entry & EXCLUSIVE != 0 {
                        pages.exclusive.push(page..page + 1);
                    }
                }
            }
        }
        Ok(pages)
    }
}

//! Which pages of a mapping are there, by `/proc/PID/pagemap`
//! (`Documentation/admin-guide/mm/pagemap.rst`).

use std::fs::File;
use std::os::unix::fs::FileExt;

use keiki_snapshot::{PAGE_SIZE, PageSet};
use vmm_sys_util::ioctl::{_IOC_READ, _IOC_WRITE, ioctl_expr, ioctl_with_mut_ref};
use zerocopy::IntoBytes;

use super::mapping::Mapping;
use crate::error::{Context, Result};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;
const ENTRIES_PER_READ: usize = 8192;

pub(crate) const PAGEMAP_SCAN: u64 = ioctl_expr(
    _IOC_READ | _IOC_WRITE,
    b'f' as u32,
    16,
    size_of::<Scan>() as u32,
);
const IS_FILE: u64 = 1 << 2;
const IS_PRESENT: u64 = 1 << 3;
const IS_SWAPPED: u64 = 1 << 4;
const REGIONS_PER_SCAN: usize = 512;

/// `struct pm_scan_arg`.
#[derive(Default)]
#[repr(C)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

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

/// [`Pages::private`]. From Linux 6.7 it takes no time for memory that was never touched.
pub(super) fn private(mapping: &Mapping, pagemap: &File) -> Result<PageSet> {
    match scan(mapping, pagemap) {
        Some(pages) => Ok(pages),
        None => Ok(Pages::of(mapping, pagemap)?.private),
    }
}

#[expect(unsafe_code, reason = "no dependency wraps the ioctl")]
fn scan(mapping: &Mapping, pagemap: &File) -> Option<PageSet> {
    let base = mapping.address() as u64;
    let page_at = |address: u64| (address - base) as usize / PAGE_SIZE;
    // Each is a `struct page_region`: its start, its end and its categories.
    let mut regions = vec![[0u64; 3]; REGIONS_PER_SCAN];
    let mut scan = Scan {
        size: size_of::<Scan>() as u64,
        start: base,
        end: base + mapping.len() as u64,
        vec_len: REGIONS_PER_SCAN as u64,
        category_inverted: IS_FILE,
        category_mask: IS_FILE,
        category_anyof_mask: IS_PRESENT | IS_SWAPPED,
        ..Scan::default()
    };
    let mut pages = PageSet::default();
    while scan.start < scan.end {
        scan.vec = regions.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the argument has the type that the request names, and `vec` has room for
        // `vec_len` regions.
        let count = unsafe { ioctl_with_mut_ref(pagemap, PAGEMAP_SCAN, &mut scan) };
        for [start, end, _] in regions.get(..usize::try_from(count).ok()?)? {
            pages.push(page_at(*start)..page_at(*end));
        }
        scan.start = scan.walk_end;
    }
    Some(pages)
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

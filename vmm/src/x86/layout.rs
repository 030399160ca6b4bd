//! The guest's physical address space, ports and interrupt lines.
//!
//! ```text
//! 0        boot structures, then the kernel from 1 MiB   RAM
//! 3 GiB    virtio registers, IO-APIC, local APIC         the hole
//! 4 GiB    the rest of RAM, if there is more than 3 GiB  RAM
//! above    pmem images, each on a GiB boundary           files
//! ```

use std::ops::Range;

use vm_memory::GuestAddress;

pub(crate) const GDT: GuestAddress = GuestAddress(0x500);
pub(crate) const BOOT_PARAMS: GuestAddress = GuestAddress(0x7000);
pub(crate) const BOOT_STACK: GuestAddress = GuestAddress(0x8ff0);
pub(crate) const PAGE_TABLES: GuestAddress = GuestAddress(0x9000);
pub(crate) const COMMAND_LINE: GuestAddress = GuestAddress(0x2_0000);
/// The last KiB of base memory, which is one of the places where Linux looks for the table.
pub(crate) const MP_TABLE: GuestAddress = GuestAddress(0x9_fc00);
/// Outside the memory map, and where no scan for option ROMs looks.
pub(crate) const GENERATION_ID: GuestAddress = GuestAddress(0xd_fff0);
/// Where a kernel that is not told looks for the root pointer.
pub(crate) const ACPI_TABLES: GuestAddress = GuestAddress(0xe_0000);
pub(crate) const HIGH_MEMORY: GuestAddress = GuestAddress(0x10_0000);

pub(crate) const GIB: usize = 1 << 30;
const HOLE: Range<usize> = 3 * GIB..4 * GIB;

/// Where Firecracker's guests expect it.
pub(crate) const BOOT_TIMER: u64 = 0xc000_0000;
pub(crate) const VIRTIO_BASE: u64 = 0xd000_0000;
pub(crate) const VIRTIO_STRIDE: u64 = 0x1000;
pub(crate) const IO_APIC: u32 = 0xfec0_0000;
pub(crate) const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel CPUs that cannot run real mode.
pub(crate) const KVM_TSS: usize = 0xfffb_d000;

pub(crate) const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub(crate) const KEYBOARD_IRQ: u32 = 1;
pub(crate) const SERIAL_IRQ: u32 = 4;
pub(crate) const VIRTIO_IRQS: Range<u32> = 5..23;
/// For ACPI's events.
pub(crate) const EVENT_IRQ: u32 = 23;

/// The address and the interrupt line of the virtio device number `index`.
pub(crate) fn virtio_slot(index: usize) -> (u64, u32) {
    (
        VIRTIO_BASE + index as u64 * VIRTIO_STRIDE,
        VIRTIO_IRQS.start + index as u32,
    )
}

/// A stretch of RAM that is contiguous in the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RamRegion {
    pub(crate) start: GuestAddress,
    /// Its bytes within all of RAM, counted as if there were no hole.
    pub(crate) bytes: Range<usize>,
}

/// Where the given bytes of RAM appear in the guest: in one region, or on both sides of the hole.
pub(crate) fn ram_regions(bytes: Range<usize>) -> impl Iterator<Item = RamRegion> {
    let low = bytes.start..bytes.end.min(HOLE.start);
    let high = bytes.start.max(HOLE.start)..bytes.end;
    [(low, 0), (high, HOLE.len())]
        .into_iter()
        .filter(|(bytes, _)| !bytes.is_empty())
        .map(|(bytes, shift)| RamRegion {
            start: GuestAddress((bytes.start + shift) as u64),
            bytes,
        })
}

/// The end of the RAM beneath the hole.
pub(crate) fn low_ram_end(ram_bytes: usize) -> u64 {
    ram_bytes.min(HOLE.start) as u64
}

pub(crate) fn image_start(ram_bytes: usize) -> GuestAddress {
    let ram_end = ram_bytes.max(HOLE.start) + HOLE.len();
    GuestAddress(ram_end.next_multiple_of(GIB) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_straddles_the_hole_and_the_image_clears_it() {
        let regions: Vec<_> = ram_regions(0..4 * GIB + 4096)
            .map(|region| (region.start.0 as usize, region.bytes.len()))
            .collect();
        assert_eq!(regions, [(0, 3 * GIB), (4 * GIB, GIB + 4096)]);
        assert_eq!(image_start(4 * GIB + 4096).0 as usize, 6 * GIB);
        assert_eq!(ram_regions(0..GIB).count(), 1);
        assert_eq!(image_start(GIB).0 as usize, 4 * GIB);
    }
}

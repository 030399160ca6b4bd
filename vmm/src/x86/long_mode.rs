//! Puts the boot CPU in the state that Linux's 64-bit boot protocol asks for
//! (`Documentation/arch/x86/boot.rst`): paging on, an identity map and flat segments.

use kvm_bindings::{kvm_regs, kvm_segment, kvm_sregs};
use kvm_ioctls::VcpuFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use zerocopy::IntoBytes;

use super::layout::{BOOT_PARAMS, BOOT_STACK, GDT, PAGE_TABLES};
use crate::error::{Context, Result};

pub(super) const CR0_PROTECTED: u64 = 1;
pub(super) const CR0_EXTENSION_TYPE: u64 = 1 << 4;
const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
pub(super) const RFLAGS_RESERVED: u64 = 2;

const PRESENT_WRITABLE: u64 = 0b11;
const HUGE_PAGE: u64 = 1 << 7;
const TABLE_BYTES: u64 = 4096;
const TABLE_ENTRIES: u64 = 512;
/// The identity map covers all the RAM beneath the hole.
const MAPPED_GIBS: u64 = 3;

/// The protocol fixes the selectors: 0x10 for code and 0x18 for data.
const DESCRIPTORS: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
const EXECUTE_READ: u8 = 0xb;
const READ_WRITE: u8 = 0x3;
/// VT-x enters a 64-bit guest only with a busy 64-bit task segment.
const BUSY_TASK: u8 = 0xb;

pub(super) fn enter(vcpu: &VcpuFd, memory: &GuestMemoryMmap, entry: GuestAddress) -> Result<()> {
    (memory.write_slice(DESCRIPTORS.as_bytes(), GDT))
        .and_then(|()| memory.write_slice(identity_map().as_bytes(), PAGE_TABLES))
        .context("write the boot page tables")?;

    let mut sregs = flat_segments(vcpu)?;
    sregs.gdt.base = GDT.0;
    sregs.gdt.limit = size_of_val(&DESCRIPTORS) as u16 - 1;
    sregs.idt.limit = 0;
    sregs.cr0 = CR0_PROTECTED | CR0_EXTENSION_TYPE | CR0_PAGING;
    sregs.cr3 = PAGE_TABLES.0;
    sregs.cr4 = CR4_PAE;
    sregs.efer = EFER_LONG_MODE;
    vcpu.set_sregs(&sregs)
        .context("set the special registers")?;

    let regs = kvm_regs {
        rip: entry.0,
        rsi: BOOT_PARAMS.0,
        rsp: BOOT_STACK.0,
        rflags: RFLAGS_RESERVED,
        ..kvm_regs::default()
    };
    vcpu.set_regs(&regs).context("set the registers")
}

/// The special registers of `vcpu`, with segments that span all memory, for 64-bit code.
pub(super) fn flat_segments(vcpu: &VcpuFd) -> Result<kvm_sregs> {
    let flat = kvm_segment {
        limit: u32::MAX,
        present: 1,
        s: 1,
        g: 1,
        ..kvm_segment::default()
    };
    let data = kvm_segment {
        selector: 0x18,
        type_: READ_WRITE,
        db: 1,
        ..flat
    };
    let mut sregs = vcpu.get_sregs().context("read the special registers")?;
    sregs.cs = kvm_segment {
        selector: 0x10,
        type_: EXECUTE_READ,
        l: 1,
        ..flat
    };
    (sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss) = (data, data, data, data, data);
    sregs.tr.type_ = BUSY_TASK;
    Ok(sregs)
}

/// The top table, the table of gibibytes, and the 2 MiB pages, one after another.
fn identity_map() -> Vec<u64> {
    let pointers = |tables: std::ops::Range<u64>| {
        tables
            .map(|index| (PAGE_TABLES.0 + index * TABLE_BYTES) | PRESENT_WRITABLE)
            .chain(std::iter::repeat(0))
            .take(TABLE_ENTRIES as usize)
    };
    let pages = (0..MAPPED_GIBS * TABLE_ENTRIES).map(|n| n << 21 | HUGE_PAGE | PRESENT_WRITABLE);
    pointers(1..2)
        .chain(pointers(2..2 + MAPPED_GIBS))
        .chain(pages)
        .collect()
}

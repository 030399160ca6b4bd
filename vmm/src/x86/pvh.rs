//! Starts an ELF kernel by Xen's PVH protocol (`docs/misc/pvh.pandoc` of Xen): in 32-bit protected
//! mode, with EBX pointing at a description of the machine.

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::boot::{E820_RAM, Handover};
use super::layout::{BOOT_PARAMS, COMMAND_LINE};
use super::long_mode::{CR0_EXTENSION_TYPE, CR0_PROTECTED, RFLAGS_RESERVED, flat_segments};
use crate::error::{Context, Result};

const MAGIC: u32 = 0x336e_c578;
/// The first with a memory map.
const VERSION: u32 = 1;
const MODULE: GuestAddress = GuestAddress(BOOT_PARAMS.0 + 0x100);
const MEMORY_MAP: GuestAddress = GuestAddress(BOOT_PARAMS.0 + 0x200);

pub(super) fn enter(
    vcpu: &VcpuFd,
    memory: &GuestMemoryMmap,
    entry: GuestAddress,
    handover: &Handover,
) -> Result<()> {
    let Handover {
        initramfs,
        usable,
        acpi,
    } = handover;
    let module = hvm_modlist_entry {
        paddr: initramfs.start,
        size: initramfs.end - initramfs.start,
        ..Default::default()
    };
    let info = hvm_start_info {
        magic: MAGIC,
        version: VERSION,
        nr_modules: (!initramfs.is_empty()).into(),
        modlist_paddr: MODULE.0,
        cmdline_paddr: COMMAND_LINE.0,
        rsdp_paddr: *acpi,
        memmap_paddr: MEMORY_MAP.0,
        memmap_entries: usable.len() as u32,
        ..Default::default()
    };
    let places = (MEMORY_MAP.0..).step_by(size_of::<hvm_memmap_table_entry>());
    (usable.iter().zip(places))
        .try_for_each(|(&(addr, size), at)| {
            let entry = hvm_memmap_table_entry {
                addr,
                size,
                type_: E820_RAM,
                reserved: 0,
            };
            memory.write_obj(entry, GuestAddress(at))
        })
        .and_then(|()| memory.write_obj(module, MODULE))
        .and_then(|()| memory.write_obj(info, BOOT_PARAMS))
        .context("write the boot parameters")?;

    let mut sregs = flat_segments(vcpu)?;
    sregs.cs = kvm_segment {
        l: 0,
        db: 1,
        ..sregs.cs
    };
    sregs.cr0 = CR0_PROTECTED | CR0_EXTENSION_TYPE;
    vcpu.set_sregs(&sregs)
        .context("set the special registers")?;
    let regs = kvm_regs {
        rip: entry.0,
        rbx: BOOT_PARAMS.0,
        rflags: RFLAGS_RESERVED,
        ..kvm_regs::default()
    };
    vcpu.set_regs(&regs).context("set the registers")
}

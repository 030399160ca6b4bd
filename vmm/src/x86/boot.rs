//! Direct kernel boot: loads an ELF or bzImage kernel and describes the machine to it.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use keiki_snapshot::PAGE_SIZE;
use kvm_ioctls::VcpuFd;
use linux_loader::bootparam::{XLF_KERNEL_64, boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::{BzImage, Elf, KernelLoader, PvhBootCapability};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::layout::{self, ACPI_TABLES, BOOT_PARAMS, COMMAND_LINE, HIGH_MEMORY, MP_TABLE};
use super::{long_mode, mptable, pvh};
use crate::error::{Context, Error, Result};
use crate::memory::Ram;

/// x86's `COMMAND_LINE_SIZE`, less the final NUL.
const MAX_COMMAND_LINE_BYTES: usize = 2047;
const BOOT_FLAG: u16 = 0xaa55;
const HEADER_MAGIC: &[u8; 4] = b"HdrS";
const HEADER_MAGIC_OFFSET: usize = 0x202;
const UNLISTED_LOADER: u8 = 0xff;
const BZIMAGE_ENTRY_OFFSET: u64 = 0x200;
pub(super) const E820_RAM: u32 = 1;

/// What to boot.
pub(crate) struct Boot<'a> {
    pub(crate) kernel: &'a File,
    pub(crate) initramfs: Option<&'a File>,
    pub(crate) command_line: &'a str,
    /// Empty for a machine that has only the MP table.
    pub(crate) acpi_tables: &'a [u8],
}

/// What either protocol tells the kernel.
pub(super) struct Handover {
    pub(super) initramfs: Range<u64>,
    /// The start and the size of each stretch of RAM that it may use.
    pub(super) usable: Vec<(u64, u64)>,
    /// The address of the root pointer, or zero.
    pub(super) acpi: u64,
}

struct Loaded {
    entry: GuestAddress,
    /// The end of the memory that the kernel needs before it reads the memory map.
    end: u64,
    /// For Linux's own protocol. Without one, `entry` is PVH's.
    header: Option<setup_header>,
}

/// Loads the kernel and the initramfs, and points `vcpu` at its first instruction.
pub(crate) fn load(ram: &Ram, vcpu: &VcpuFd, vcpus: u8, boot: &Boot<'_>) -> Result<()> {
    let (memory, command_line) = (ram.guest(), boot.command_line);
    if command_line.len() > MAX_COMMAND_LINE_BYTES || command_line.contains('\0') {
        return Err(Error::Config(format!(
            "the kernel's command line must be at most {MAX_COMMAND_LINE_BYTES} bytes, none of \
             them NUL, and it has {}",
            command_line.len()
        )));
    }
    let loaded = load_kernel(memory, &mut { boot.kernel })?;
    let above_base = layout::ram_regions(HIGH_MEMORY.0 as usize..ram.len())
        .map(|region| (region.start.0, region.bytes.len() as u64));
    let handover = Handover {
        initramfs: load_initramfs(ram, boot.initramfs, loaded.end)?,
        usable: std::iter::once((0, MP_TABLE.0)).chain(above_base).collect(),
        acpi: if boot.acpi_tables.is_empty() {
            0
        } else {
            ACPI_TABLES.0
        },
    };
    (memory.write_slice(&[command_line.as_bytes(), b"\0"].concat(), COMMAND_LINE))
        .and_then(|()| memory.write_slice(&mptable::build(vcpus), MP_TABLE))
        .and_then(|()| memory.write_slice(boot.acpi_tables, ACPI_TABLES))
        .context("write the boot parameters")?;
    ram.note_write_at(GuestAddress(0), loaded.end as usize);
    match loaded.header {
        None => pvh::enter(vcpu, memory, loaded.entry, &handover),
        Some(header) => {
            (memory.write_obj(parameters(header, &handover), BOOT_PARAMS))
                .context("write the boot parameters")?;
            long_mode::enter(vcpu, memory, loaded.entry)
        }
    }
}

/// Puts it as high as it can go, and returns where.
fn load_initramfs(ram: &Ram, archive: Option<&File>, kernel_end: u64) -> Result<Range<u64>> {
    let size = archive.map(|mut file| file.seek(SeekFrom::End(0)));
    let bytes = size
        .transpose()
        .context("examine the initramfs")?
        .unwrap_or(0);
    let start =
        layout::low_ram_end(ram.len()).saturating_sub(bytes.next_multiple_of(PAGE_SIZE as u64));
    if start < kernel_end {
        return Err(Error::Kernel(
            "with its initramfs, it does not fit in the guest's RAM".into(),
        ));
    }
    let Some(mut archive) = archive.filter(|_| bytes > 0) else {
        return Ok(0..0);
    };
    archive.rewind().context("read the initramfs")?;
    (ram.guest()
        .read_exact_volatile_from(GuestAddress(start), &mut archive, bytes as usize))
    .context("read the initramfs")?;
    ram.note_write_at(GuestAddress(start), bytes as usize);
    Ok(start..start + bytes)
}

fn parameters(header: setup_header, handover: &Handover) -> boot_params {
    let Handover {
        initramfs,
        usable,
        acpi,
    } = handover;
    let mut params = boot_params {
        hdr: setup_header {
            type_of_loader: UNLISTED_LOADER,
            cmd_line_ptr: COMMAND_LINE.0 as u32,
            ramdisk_image: initramfs.start as u32,
            ramdisk_size: (initramfs.end - initramfs.start) as u32,
            ..header
        },
        acpi_rsdp_addr: *acpi,
        e820_entries: usable.len() as u8,
        ..boot_params::default()
    };
    for (slot, &(addr, size)) in params.e820_table.iter_mut().zip(usable) {
        *slot = boot_e820_entry {
            addr,
            size,
            r#type: E820_RAM,
        };
    }
    params
}

fn load_kernel(memory: &GuestMemoryMmap, kernel: &mut &File) -> Result<Loaded> {
    let mut start = [0; HEADER_MAGIC_OFFSET + HEADER_MAGIC.len()];
    let long_enough = kernel.read_exact_at(&mut start, 0).is_ok();
    let unloadable = |error: linux_loader::loader::Error| {
        let cause = std::error::Error::source(&error).map_or(error.to_string(), |e| e.to_string());
        Error::Kernel(format!(
            "it is cut short, too large for the guest's RAM, or a program of another kind ({cause})"
        ))
    };
    if long_enough && start.starts_with(b"\x7fELF") {
        let elf = Elf::load(memory, None, kernel, Some(HIGH_MEMORY)).map_err(unloadable)?;
        let header = setup_header {
            boot_flag: BOOT_FLAG,
            header: u32::from_le_bytes(*HEADER_MAGIC),
            ..setup_header::default()
        };
        let (entry, header) = match elf.pvh_boot_cap {
            PvhBootCapability::PvhEntryPresent(entry) => (entry, None),
            _ => (elf.kernel_load, Some(header)),
        };
        Ok(Loaded {
            entry,
            end: elf.kernel_end,
            header,
        })
    } else if long_enough && start.ends_with(HEADER_MAGIC) {
        let image = BzImage::load(memory, None, kernel, Some(HIGH_MEMORY)).map_err(unloadable)?;
        let header = image.setup_header.unwrap_or_default();
        if header.xloadflags & XLF_KERNEL_64 == 0 {
            return Err(Error::Kernel("it is not a 64-bit kernel".into()));
        }
        let unpacked_end = header.pref_address.saturating_add(header.init_size.into());
        Ok(Loaded {
            entry: GuestAddress(image.kernel_load.0 + BZIMAGE_ENTRY_OFFSET),
            end: image.kernel_end.max(unpacked_end),
            header: Some(header),
        })
    } else {
        Err(Error::Kernel(
            "it is neither an ELF vmlinux nor a bzImage".into(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn files_that_are_no_kernel_are_refused() {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 4 << 20)]).unwrap();
        let mut elf = b"\x7fELF".to_vec();
        elf.resize(4096, 0);
        let mut old_bzimage = vec![0; 8192];
        old_bzimage[HEADER_MAGIC_OFFSET..][..4].copy_from_slice(HEADER_MAGIC);
        for bytes in [&b""[..], &[b'x'; 5000], &elf, &old_bzimage] {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(bytes).unwrap();
            let refused = load_kernel(&memory, &mut &file);
            assert!(matches!(refused, Err(Error::Kernel(_))));
        }
    }
}

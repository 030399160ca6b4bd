//! Direct kernel boot: loads an ELF or bzImage kernel and describes the machine to it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use keiki_snapshot::PAGE_SIZE;
use kvm_ioctls::VcpuFd;
use linux_loader::bootparam::{XLF_KERNEL_64, boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::layout::{self, BOOT_PARAMS, COMMAND_LINE, HIGH_MEMORY, MP_TABLE};
use super::{long_mode, mptable};
use crate::BootConfig;
use crate::error::{Context, Error, Result};

/// x86's `COMMAND_LINE_SIZE`, less the final NUL.
const MAX_COMMAND_LINE_BYTES: usize = 2047;
const BOOT_FLAG: u16 = 0xaa55;
const HEADER_MAGIC: &[u8; 4] = b"HdrS";
const HEADER_MAGIC_OFFSET: usize = 0x202;
const UNLISTED_LOADER: u8 = 0xff;
const BZIMAGE_ENTRY_OFFSET: u64 = 0x200;
const E820_RAM: u32 = 1;

struct Loaded {
    entry: GuestAddress,
    /// The end of the memory that the kernel needs before it reads the memory map.
    end: u64,
    header: setup_header,
}

/// Loads the kernel and the initramfs, and points `vcpu` at its first instruction.
pub(crate) fn load(
    memory: &GuestMemoryMmap,
    vcpu: &VcpuFd,
    config: &BootConfig,
    [mut kernel, mut archive]: [&File; 2],
    command_line: &str,
) -> Result<()> {
    if command_line.len() > MAX_COMMAND_LINE_BYTES || command_line.contains('\0') {
        return Err(Error::Config(format!(
            "the kernel's command line must be at most {MAX_COMMAND_LINE_BYTES} bytes, none of \
             them NUL, and it has {}",
            command_line.len()
        )));
    }
    let loaded = load_kernel(memory, &mut kernel)?;
    let archive_bytes = archive.metadata().context("examine the initramfs")?.len() as usize;
    let initramfs = layout::low_ram_end(config.memory_bytes)
        .saturating_sub(archive_bytes.next_multiple_of(PAGE_SIZE) as u64);
    if initramfs < loaded.end {
        return Err(Error::Kernel("it does not fit in the guest's RAM".into()));
    }

    let mut params = boot_params {
        hdr: setup_header {
            type_of_loader: UNLISTED_LOADER,
            cmd_line_ptr: COMMAND_LINE.0 as u32,
            ramdisk_image: initramfs as u32,
            ramdisk_size: archive_bytes as u32,
            ..loaded.header
        },
        ..boot_params::default()
    };
    let above_base = layout::ram_regions(HIGH_MEMORY.0 as usize..config.memory_bytes)
        .map(|region| (region.start.0, region.bytes.len() as u64));
    let usable = std::iter::once((0, MP_TABLE.0)).chain(above_base);
    for (slot, (addr, size)) in params.e820_table.iter_mut().zip(usable) {
        *slot = boot_e820_entry {
            addr,
            size,
            r#type: E820_RAM,
        };
        params.e820_entries += 1;
    }

    // Fresh memory is zero, which ends the command line.
    (memory.write_slice(command_line.as_bytes(), COMMAND_LINE))
        .and_then(|()| {
            memory.read_exact_volatile_from(GuestAddress(initramfs), &mut archive, archive_bytes)
        })
        .and_then(|()| memory.write_slice(&mptable::build(config.vcpus), MP_TABLE))
        .and_then(|()| memory.write_obj(params, BOOT_PARAMS))
        .context("write the boot parameters")?;
    long_mode::enter(vcpu, memory, loaded.entry)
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
        Ok(Loaded {
            entry: elf.kernel_load,
            end: elf.kernel_end,
            header: setup_header {
                boot_flag: BOOT_FLAG,
                header: u32::from_le_bytes(*HEADER_MAGIC),
                ..setup_header::default()
            },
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
            header,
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

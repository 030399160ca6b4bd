//! userfaultfd (`Documentation/admin-guide/mm/userfaultfd.rst`).

#![expect(unsafe_code, reason = "ioctls that no dependency wraps")]

use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use rustix::mm::{UserfaultfdFlags, userfaultfd};
use vmm_sys_util::ioctl::{ioctl_with_mut_ref, ioctl_with_val};

use super::Ram;
use super::mapping::Mapping;

const API: u64 = 0xaa;
const USER_MODE_ONLY: u32 = 1;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const FEATURE_WP_ASYNC: u64 = 1 << 15;
const MODE_MISSING: u64 = 1;
const MODE_WP: u64 = 1 << 1;

mod ioctl {
    use vmm_sys_util::{ioctl_io_nr, ioctl_iowr_nr};

    ioctl_io_nr!(USERFAULTFD_IOC_NEW, 0xaa, 0x00);
    ioctl_iowr_nr!(UFFDIO_API, 0xaa, 0x3f, [u64; 3]);
    ioctl_iowr_nr!(UFFDIO_REGISTER, 0xaa, 0x00, [u64; 4]);
}

/// A part of RAM whose page faults another process serves.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FaultRegion {
    /// Where it is in this process.
    pub address: usize,
    /// Its length.
    pub bytes: usize,
    /// Where its contents are in the memory file.
    pub offset: usize,
    /// The size of its pages.
    pub page_bytes: usize,
}

impl Ram {
    /// Makes each first touch of a page wait for whoever reads the descriptor, who also hears of
    /// the pages that a balloon removes.
    pub(crate) fn trap_faults(&self) -> io::Result<(OwnedFd, Vec<FaultRegion>)> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
        // SAFETY: guest RAM is volatile memory, whose contents Rust assumes nothing of.
        let uffd = from_device(flags).or_else(|_| unsafe { userfaultfd(flags) })?;
        register(&uffd, FEATURE_EVENT_REMOVE, &[&self.mapping], MODE_MISSING)?;
        let regions = self.slots().map(|(_, region)| FaultRegion {
            address: self.mapping.address() + region.bytes.start,
            bytes: region.bytes.len(),
            offset: region.bytes.start,
            page_bytes: self.page_bytes,
        });
        Ok((uffd, regions.collect()))
    }
}

/// From Linux 6.1, access to this device stands in for the privilege that the system call needs.
fn from_device(flags: UserfaultfdFlags) -> io::Result<OwnedFd> {
    let device = File::options()
        .read(true)
        .write(true)
        .open("/dev/userfaultfd")?;
    // SAFETY: the request takes an integer.
    match unsafe { ioctl_with_val(&device, ioctl::USERFAULTFD_IOC_NEW(), flags.bits().into()) } {
        // SAFETY: the descriptor is new, so nothing else owns it.
        fd @ 0.. => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        _ => Err(io::Error::last_os_error()),
    }
}

/// While the descriptor lives, a fault maps no page but its own. None is ever sent to it.
pub(super) fn stop_fault_around(mappings: &[&Mapping]) -> io::Result<OwnedFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY);
    // SAFETY: the descriptor is never used to change memory.
    let uffd = unsafe { userfaultfd(flags) }?;
    register(&uffd, FEATURE_WP_ASYNC, mappings, MODE_WP).map(|()| uffd)
}

fn register(uffd: &OwnedFd, features: u64, mappings: &[&Mapping], mode: u64) -> io::Result<()> {
    let mut api = [API, features, 0];
    // SAFETY: the argument is laid out as `struct uffdio_api`.
    let ok = unsafe { ioctl_with_mut_ref(uffd, ioctl::UFFDIO_API(), &mut api) } == 0
        && mappings.iter().all(|mapping| {
            let mut range = [mapping.address() as u64, mapping.len() as u64, mode, 0];
            // SAFETY: the argument is laid out as `struct uffdio_register`.
            unsafe { ioctl_with_mut_ref(uffd, ioctl::UFFDIO_REGISTER(), &mut range) == 0 }
        });
    if ok {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

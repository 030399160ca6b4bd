//! A TAP device of the host (`Documentation/networking/tuntap.rst`).

#![expect(unsafe_code, reason = "no dependency wraps these ioctls")]

use std::ffi::{CStr, c_int, c_uint};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use zerocopy::IntoBytes;

use super::HEADER_BYTES;

/// An open TAP device, whose frames have virtio's header.
#[derive(Debug)]
pub struct Tap {
    pub(in super::super) file: File,
    pub(in super::super) name: String,
}

fn checked(result: c_int) -> io::Result<()> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

impl Tap {
    /// Attaches to the device `name`, and creates it if there is none and the caller may.
    pub fn open(name: &str) -> io::Result<Self> {
        if name.len() >= libc::IFNAMSIZ || name.contains('\0') {
            return Err(io::Error::other(
                "an interface's name has at most 15 bytes, and no NUL",
            ));
        }
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun")?;
        // SAFETY: an `ifreq` of zeros is valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        (request.ifr_name.as_mut_bytes().iter_mut().zip(name.bytes()))
            .for_each(|(to, byte)| *to = byte);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as i16;
        // SAFETY: each argument has the type that its request names, and outlives the call.
        unsafe {
            checked(libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request))?;
            checked(libc::ioctl(
                file.as_raw_fd(),
                libc::TUNSETVNETHDRSZ,
                &(HEADER_BYTES as c_int),
            ))?;
        }
        let name =
            CStr::from_bytes_until_nul(request.ifr_name.as_bytes()).map_err(io::Error::other)?;
        Ok(Self {
            file,
            name: name.to_string_lossy().into(),
        })
    }

    /// Its name, with any `%d` filled in.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Says which of `TUN_F_*` the guest does for itself.
    pub(super) fn set_offloads(&self, offloads: c_uint) -> io::Result<()> {
        // SAFETY: the request takes an integer.
        checked(unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) })
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

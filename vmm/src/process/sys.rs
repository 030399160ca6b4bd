//! The launcher's calls into libc.

#![expect(unsafe_code, reason = "process-wide settings")]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};

fn checked<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    match result < T::default() {
        true => Err(io::Error::last_os_error()),
        false => Ok(result),
    }
}

/// Closes every descriptor but the standard three, and takes over standard input.
///
/// # Safety
///
/// Nothing in the process may be using a descriptor.
pub(super) unsafe fn take_standard_input() -> OwnedFd {
    // SAFETY: by the caller's promise, no descriptor has another owner.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        OwnedFd::from_raw_fd(libc::STDIN_FILENO)
    }
}

/// Undoes whatever signal mask was inherited, and returns a signalfd for children's exits.
pub(super) fn watch_children() -> io::Result<OwnedFd> {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set before the other calls read it, and the
    // descriptor is new.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), std::ptr::null_mut());
        let fd = checked(libc::signalfd(-1, set.as_ptr(), libc::SFD_CLOEXEC))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

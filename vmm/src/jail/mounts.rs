//! A workspace as a detached mount.
//!
//! From a plain descriptor for a directory, `..` leads out of any jail. From the root of a mount
//! that is attached nowhere, it leads nowhere.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};

use super::namespaces::unshare;

/// Clones the tree at `directory`, which takes CAP_SYS_ADMIN. With `id_map`, a user namespace, the
/// ids of its files are translated as that namespace's are.
#[expect(unsafe_code, reason = "no dependency wraps mount_setattr")]
pub(crate) fn detach(
    directory: BorrowedFd<'_>,
    read_only: bool,
    id_map: Option<BorrowedFd<'_>>,
) -> io::Result<OwnedFd> {
    let whole = OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE;
    let cloned = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = open_tree(directory, "", whole | cloned)?;
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_NOSUID
            | libc::MOUNT_ATTR_NODEV
            | libc::MOUNT_ATTR_NOEXEC
            | if read_only {
                libc::MOUNT_ATTR_RDONLY
            } else {
                0
            }
            | id_map.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: id_map.map_or(0, |namespace| namespace.as_raw_fd() as u64),
    };
    let (fd, path, size) = (mount.as_raw_fd(), c"".as_ptr(), size_of_val(&attributes));
    // SAFETY: the path and the attributes outlive the call, and `size` is the latter's.
    if unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            path,
            whole.bits(),
            &attributes,
            size,
        )
    } < 0
    {
        let error = io::Error::last_os_error();
        // Before Linux 5.12 it is left to the server alone to keep the mount read-only.
        if error.raw_os_error() != Some(libc::ENOSYS) || id_map.is_some() {
            return Err(error);
        }
    }
    Ok(mount)
}

/// As [`detach`], for an ordinary user. The calling process is of no other use afterwards.
pub(crate) fn detach_unprivileged(
    directory: BorrowedFd<'_>,
    read_only: bool,
) -> io::Result<OwnedFd> {
    // Only a mount of the caller's own namespace can be cloned. The working directory moves along
    // into the new one, and a descriptor does not.
    rustix::process::fchdir(directory)?;
    unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS)?;
    detach(CWD, read_only, None)
}

/// Moves the calling process into a new user namespace, for its owner to use as an id map.
pub(crate) fn enter_user_namespace() -> io::Result<()> {
    unshare(libc::CLONE_NEWUSER)
}

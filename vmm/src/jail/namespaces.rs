//! The launcher's empty root and network, and each monitor's own namespaces.
//!
//! Monitors share the network namespace, in which they can create no socket, because a new one
//! would cost a tenth of a clone. They copy a mount namespace that holds two mounts.

#![expect(unsafe_code, reason = "clone3 and unshare")]

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{env, fs, io, mem};

use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{self, Pid};

use super::{Gap, Layers};

const CLONE_INTO_CGROUP: u64 = 1 << 33;
const OWN: c_int = libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
const APPARMOR_SWITCH: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";

pub(crate) fn unshare(flags: c_int) -> io::Result<()> {
    // SAFETY: only CLONE_FILES could make this unsound, and no caller passes it.
    match unsafe { libc::unshare(flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(super) fn probe_user() -> Result<(), Gap> {
    match fs::read_to_string("/proc/sys/user/max_user_namespaces") {
        Ok(limit) if limit.trim() != "0" => Ok(()),
        _ => Err(Gap::new(
            "user namespaces, and an ordinary user's other namespaces",
            "they are turned off",
            "run `sudo sysctl user.max_user_namespaces=65536`",
        )),
    }
}

/// Leaves the process with no network and an empty root. Its working directory stays the same.
pub(super) fn shut_in(privileged: bool) -> Result<(), Gap> {
    let fix = match privileged {
        true => "give keiki CAP_SYS_ADMIN, and no seccomp or AppArmor profile that forbids mounts",
        false if fs::read(APPARMOR_SWITCH).is_ok_and(|value| value.starts_with(b"1")) => {
            "load the AppArmor profile `keiki-launcher`, as the manual's page on installing says"
        }
        false => "let ordinary users make user namespaces, or start keiki as root",
    };
    (enter_own(privileged).and_then(|()| empty_the_root()))
        .map_err(|error| Gap::new("namespaces and an empty root", error, fix))
}

fn enter_own(privileged: bool) -> io::Result<()> {
    if !privileged {
        let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
        unshare(libc::CLONE_NEWUSER)?;
        // A namespace can be made only by a user who has a name in the one above.
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    unshare(libc::CLONE_NEWNS | libc::CLONE_NEWNET)
}

/// Makes the working directory the only mount, and then covers it with an empty one. The launcher
/// stays in it, and a monitor that has left cannot find the way back.
fn empty_the_root() -> io::Result<()> {
    let scratch = env::current_dir()?;
    mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    mount::mount_bind(&scratch, &scratch)?;
    process::chdir(&scratch)?;
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;

    let covered = rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let inert = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount("empty", "/", "tmpfs", inert, c"mode=0555")?;
    // Only a step in the path crosses onto what is mounted over the root.
    process::chroot("/..")?;
    Ok(process::fchdir(covered)?)
}

/// Whether a child can be born in a cgroup. Containers and systemd units often forbid the call.
pub(super) fn has_clone3() -> bool {
    // SAFETY: with no arguments, the call fails before it does anything.
    unsafe { libc::syscall(libc::SYS_clone3, 0usize, 0usize) };
    io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
}

/// Like `fork`, with the child born in its namespaces and its `cgroup`: moving it there afterwards
/// would wait for RCU.
///
/// # Safety
///
/// The process must have one thread.
pub(super) unsafe fn fork(
    layers: &Layers,
    cgroup: Option<BorrowedFd<'_>>,
) -> io::Result<Option<(Pid, OwnedFd)>> {
    let mut flags = libc::CLONE_PIDFD;
    if layers.namespaces {
        // Root's monitors make their user namespace once they have changed their user.
        flags |= OWN
            | if layers.privileged {
                0
            } else {
                libc::CLONE_NEWUSER
            };
    }
    let mut pidfd: c_int = -1;
    // SAFETY: without CLONE_VM or a stack, both calls return twice as `fork` does. With one thread
    // no lock is held, and no handler is registered that glibc's own `fork` would have to run.
    let pid = unsafe {
        match cgroup {
            Some(cgroup) => {
                let arguments = libc::clone_args {
                    flags: flags as u64 | CLONE_INTO_CGROUP,
                    pidfd: (&raw mut pidfd).expose_provenance() as u64,
                    exit_signal: libc::SIGCHLD as u64,
                    cgroup: cgroup.as_raw_fd() as u64,
                    ..mem::zeroed()
                };
                libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments))
            }
            None => libc::syscall(
                libc::SYS_clone,
                flags | libc::SIGCHLD,
                0usize,
                &raw mut pidfd,
                0usize,
                0usize,
            ),
        }
    };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: in the parent, the kernel has just made this descriptor.
    Ok(Pid::from_raw(pid as i32).map(|pid| (pid, unsafe { OwnedFd::from_raw_fd(pidfd) })))
}

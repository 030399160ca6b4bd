//! The tree that the program sees: the outer machine's, under this kernel's /dev, /proc and /sys.

use std::ffi::{CStr, OsString};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use keiki_emulator_agent::{ROOT_TAG, facts, writable_tag};
use rustix::mount::{MountFlags, mount_bind_recursive, mount_move};

/// The private tmpfs. It is below /dev, since anywhere else it would hide the outer machine's files.
pub(crate) const TEMPORARY_DIRECTORY: &str = "/dev/tmp";

const SHARED_MEMORY: &str = "/dev/shm";

/// Where the outer tree is assembled before it becomes the root.
const STAGE: &str = "/outer";

/// The largest message that 9p's virtio transport takes, and the only cache mode that keeps a
/// file's pages after it is closed: without it, every clone would fetch its snapshot again.
const SHARE_OPTIONS: &CStr = c"trans=virtio,version=9p2000.L,msize=512000,cache=loose";

/// Makes /dev, without yet touching the outer machine.
pub(crate) fn mount_devices() -> Result<()> {
    mount_new("devtmpfs", "/dev", c"")?;
    mount_new("devpts", "/dev/pts", c"ptmxmode=666")?;
    mount_new("tmpfs", SHARED_MEMORY, c"")?;
    mount_new("tmpfs", TEMPORARY_DIRECTORY, c"huge=within_size,size=90%")?;
    fs::create_dir(facts::DIRECTORY)?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// Makes the outer machine's tree the root, read-only apart from `writable`.
pub(crate) fn enter_outer_tree(writable: &[OsString]) -> Result<()> {
    fs::create_dir(STAGE)?;
    mount_share(ROOT_TAG, Path::new("/"), MountFlags::RDONLY)?;
    for (index, directory) in writable.iter().enumerate() {
        mount_share(
            &writable_tag(index),
            directory.as_ref(),
            MountFlags::empty(),
        )?;
    }
    show_outer_shared_memory(writable)?;
    mount_move("/dev", staged("/dev")).context("cannot move /dev")?;

    // A bare chroot would forbid user namespaces, so the tree first covers the real root.
    env::set_current_dir(STAGE)?;
    mount_move(".", "/").context("cannot move the root")?;
    chroot(".")?;

    mount_new("proc", "/proc", c"")?;
    mount_new("sysfs", "/sys", c"")?;
    mount_new("cgroup2", "/sys/fs/cgroup", c"nsdelegate")?;
    let controllers = "/sys/fs/cgroup/cgroup.subtree_control";
    fs::write(controllers, "+cpu +memory +pids").context("cannot enable cgroup controllers")?;
    // KVM's counters are here.
    mount_new("debugfs", "/sys/kernel/debug", c"")?;
    fs::set_permissions("/dev/kvm", Permissions::from_mode(0o666)).context("KVM did not start")
}

/// Puts what the outer /dev/shm holds into ours, which stays writable around it.
fn show_outer_shared_memory(writable: &[OsString]) -> Result<()> {
    let (inner, outer) = (Path::new(SHARED_MEMORY), staged(SHARED_MEMORY));
    if writable
        .iter()
        .any(|directory| inner.starts_with(directory))
    {
        return mount_bind_recursive(&outer, inner).context("cannot share /dev/shm");
    }
    for entry in fs::read_dir(&outer).into_iter().flatten().flatten() {
        let shown = mirror(&entry, &inner.join(entry.file_name()));
        // Other programs' entries come and go as we look, so only ours must be there.
        let is_ours = |directory: &OsString| staged(directory).starts_with(entry.path());
        if writable.iter().any(is_ours) {
            shown.with_context(|| format!("cannot share {:?} of /dev/shm", entry.file_name()))?;
        }
    }
    Ok(())
}

fn mirror(entry: &fs::DirEntry, target: &Path) -> io::Result<()> {
    let kind = entry.file_type()?;
    if kind.is_symlink() {
        return symlink(fs::read_link(entry.path())?, target);
    }
    if kind.is_dir() {
        fs::create_dir(target)?;
    } else {
        File::create(target)?;
    }
    Ok(mount_bind_recursive(entry.path(), target)?)
}

fn mount_share(tag: &str, outer_path: &Path, flags: MountFlags) -> Result<()> {
    let flags = flags | MountFlags::NOATIME | MountFlags::NODEV;
    rustix::mount::mount(tag, staged(outer_path), "9p", flags, SHARE_OPTIONS)
        .with_context(|| format!("cannot share {outer_path:?}"))
}

fn mount_new(kind: &str, target: &str, options: &CStr) -> Result<()> {
    fs::create_dir_all(target)?;
    rustix::mount::mount(kind, target, kind, MountFlags::empty(), options)
        .with_context(|| format!("cannot mount {target}"))
}

fn staged(outer_path: impl AsRef<Path>) -> PathBuf {
    let path = outer_path.as_ref();
    Path::new(STAGE).join(path.strip_prefix("/").unwrap_or(path))
}

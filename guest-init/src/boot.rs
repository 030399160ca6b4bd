//! From an initramfs that holds only this program to a root that ordinary software can run in.

pub(crate) mod free_pages;
pub(crate) mod places;

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{self, Resource, Rlimit};
use rustix::system::{self, RebootCommand};

use crate::error::{Context, Fatal};
use crate::sys;

/// Where the host's files appear, and where jobs start.
pub(crate) const WORKSPACE: &str = "/workspace";

/// The user and group that own a workspace which the host does not supply.
const WORKSPACE_OWNER: u32 = 1000;

/// How long a root device that is probed in the background may take to appear.
const ROOT_DEVICE_WAIT: Duration = Duration::from_secs(3);

/// Once this exists a pmem disk is on its way, which takes seconds on a busy emulated host.
const PMEM_BUS: &str = "/dev/ndctl0";
const PMEM_WAIT: Duration = Duration::from_secs(30);

/// Enough for the pipes and cgroup files of every job.
const OPEN_FILES: u64 = 1 << 20;

const FIRST_PRIVATE_DESCRIPTOR: i32 = 8;

/// Deleted files give their space back to the host, and no thread prepares the unused tables.
const ON_DISK: &CStr = c"discard,noinit_itable,no_prefetch_block_bitmaps,errors=remount-ro";

const LAYERS: &CStr = c"lowerdir=/image,upperdir=/changes/upper,workdir=/changes/work";
/// The upper directory is to become an image's layer, so it must not refer to what is beneath.
const BUILD_LAYERS: &CStr =
    c"lowerdir=/image,upperdir=/changes/upper,workdir=/changes/work,redirect_dir=off,metacopy=off";

pub(crate) const DATA_ONLY: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const PSEUDO: MountFlags = DATA_ONLY.union(MountFlags::NOEXEC);

/// A type of file system, and the kernel options that provide it.
#[derive(Clone, Copy)]
struct FileSystem(&'static str, &'static str);

const CGROUP: FileSystem = FileSystem("cgroup2", "CONFIG_CGROUPS");
const DEVPTS: FileSystem = FileSystem("devpts", "CONFIG_UNIX98_PTYS");
const DEVTMPFS: FileSystem = FileSystem("devtmpfs", "CONFIG_DEVTMPFS");
const EROFS: FileSystem = FileSystem("erofs", "CONFIG_EROFS_FS");
const EXT4: FileSystem = FileSystem("ext4", "CONFIG_EXT4_FS");
const MQUEUE: FileSystem = FileSystem("mqueue", "CONFIG_POSIX_MQUEUE");
const OVERLAY: FileSystem = FileSystem("overlay", "CONFIG_OVERLAY_FS");
const PROC: FileSystem = FileSystem("proc", "CONFIG_PROC_FS");
const SYSFS: FileSystem = FileSystem("sysfs", "CONFIG_SYSFS");
const TMPFS: FileSystem = FileSystem("tmpfs", "CONFIG_TMPFS");
const VIRTIOFS: FileSystem = FileSystem("virtiofs", "CONFIG_VIRTIO_FS");

impl FileSystem {
    fn mount(self, target: &str, flags: MountFlags, options: &CStr) -> Result<(), Fatal> {
        self.mount_from(self.0, target, flags, options)
    }

    fn mount_from(
        self,
        source: &str,
        target: &str,
        flags: MountFlags,
        options: &CStr,
    ) -> Result<(), Fatal> {
        let Self(name, kernel_option) = self;
        make_directory(target)?;
        mount(source, target, name, flags, options).or_lacks(
            format_args!("mount {source} on {target} as {name}"),
            kernel_option,
        )
    }
}

/// What the kernel command line asks of init.
#[derive(Debug, PartialEq)]
struct Options<'a> {
    root: &'a str,
    workspace: Option<&'a str>,
    /// For what is written to the root.
    disk: Option<&'a str>,
    /// Whether that is to be kept as a layer of an image.
    is_build: bool,
}

impl<'a> Options<'a> {
    fn parse(command_line: &'a str) -> Result<Self, Fatal> {
        let last = |key| {
            command_line
                .split_ascii_whitespace()
                .rev()
                .find_map(|word| word.strip_prefix(key))
        };
        Ok(Self {
            root: last("keiki.root=").ok_or(Fatal::NoRoot)?,
            workspace: last("keiki.workspace="),
            disk: last("keiki.disk="),
            is_build: (command_line.split_ascii_whitespace()).any(|word| word == "keiki.build"),
        })
    }
}

/// Mounts everything, enters the new root and names the machine. Returns the overlay's upper
/// directory, which no path leads to any more.
pub(crate) fn boot() -> Result<OwnedFd, Fatal> {
    process::umask(Mode::from_raw_mode(0o022));
    DEVTMPFS.mount("/dev", MountFlags::NOSUID, c"mode=0755")?;
    fill_standard_descriptors().or_fatal("open /dev/null")?;
    PROC.mount("/proc", PSEUDO, c"")?;
    let command_line = fs::read("/proc/cmdline").or_fatal("read /proc/cmdline")?;
    let command_line = String::from_utf8_lossy(&command_line);
    let options = Options::parse(&command_line)?;

    mount_image(options.root)?;
    mount_changes(options.disk)?;
    let changes = enter_overlay(if options.is_build {
        BUILD_LAYERS
    } else {
        LAYERS
    })?;
    mount_system()?;
    let root = Path::new("/");
    places::make_directories(root).or_fatal("make /tmp and /run")?;
    if !options.is_build {
        mount_workspace(options.workspace)?;
    }
    // This fails if /etc leads to somewhere that takes no files, and jobs can run even so.
    let _ = places::make_hosts(root);
    free_pages::keep_few_at_hand();

    system::sethostname(b"keiki").or_fatal("set the host name")?;
    sys::raise_loopback().or_lacks("bring up loopback", "CONFIG_INET")?;
    let open_files = Rlimit {
        current: Some(OPEN_FILES),
        maximum: Some(OPEN_FILES),
    };
    process::setrlimit(Resource::Nofile, open_files).or_fatal("raise the limit on open files")?;
    Ok(changes)
}

/// Resets the machine, which ends its monitor.
pub(crate) fn reboot() {
    // If this fails, init goes on or exits, and the host's own deadline ends the machine.
    let _ = system::reboot(RebootCommand::Restart);
}

/// Without a console, descriptors 0 to 2 start closed, and a job's pipe could land on them.
fn fill_standard_descriptors() -> io::Result<()> {
    loop {
        let null = fs::File::options()
            .read(true)
            .write(true)
            .open("/dev/null")?;
        if null.as_raw_fd() > libc::STDERR_FILENO {
            return Ok(());
        }
        let _ = null.into_raw_fd();
    }
}

fn mount_image(device: &str) -> Result<(), Fatal> {
    let is_pmem = device.starts_with("/dev/pmem");
    let drivers = if is_pmem {
        "CONFIG_VIRTIO_PMEM, CONFIG_BLK_DEV_PMEM or CONFIG_VIRTIO_MMIO_CMDLINE_DEVICES"
    } else {
        "CONFIG_VIRTIO_BLK or CONFIG_VIRTIO_MMIO_CMDLINE_DEVICES"
    };
    wait_for(device).or_lacks(format_args!("find the root device {device}"), drivers)?;
    let mount = |options| EROFS.mount_from(device, "/image", MountFlags::RDONLY, options);
    if is_pmem && mount(c"dax=always").is_ok() {
        return Ok(());
    }
    mount(c"")
}

/// A device's node appears a moment before it can be opened, and a mount would fail in between.
fn wait_for(device: &str) -> rustix::io::Result<()> {
    let start = Instant::now();
    loop {
        let opened = rustix::fs::open(device, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        let patience = || {
            if fs::exists(PMEM_BUS).unwrap_or(false) {
                PMEM_WAIT
            } else {
                ROOT_DEVICE_WAIT
            }
        };
        match opened {
            Err(Errno::NOENT | Errno::NXIO) if start.elapsed() < patience() => {
                thread::sleep(Duration::from_millis(1));
            }
            result => return result.map(drop),
        }
    }
}

fn mount_changes(disk: Option<&str>) -> Result<(), Fatal> {
    match disk {
        None => {
            let options = CString::new(format!("mode=0755,size={}", room_in_ram()));
            TMPFS.mount(
                "/changes",
                MountFlags::empty(),
                &options.unwrap_or_default(),
            )?;
        }
        Some(disk) => {
            wait_for(disk).or_lacks(format_args!("find the disk {disk}"), "CONFIG_VIRTIO_BLK")?;
            EXT4.mount_from(disk, "/changes", MountFlags::NOATIME, ON_DISK)?;
        }
    }
    make_directory("/changes/upper")?;
    make_directory("/changes/work")?;
    // The overlay's root is the upper directory.
    let copy_owner_and_mode = |image: rustix::fs::Stat| {
        let (user, group) = (Uid::from_raw(image.st_uid), Gid::from_raw(image.st_gid));
        rustix::fs::chown("/changes/upper", Some(user), Some(group))?;
        rustix::fs::chmod("/changes/upper", Mode::from_raw_mode(image.st_mode))
    };
    (rustix::fs::stat("/image").and_then(copy_owner_and_mode))
        .or_fatal("give the root its owner and mode")
}

/// Half of RAM, in bytes. It is less if describing a large image has taken so much that a full root
/// would leave no room to run in.
fn room_in_ram() -> u64 {
    let ram = system::sysinfo();
    (ram.totalram / 2).min(ram.freeram / 4 * 3) * u64::from(ram.mem_unit)
}

fn enter_overlay(layers: &CStr) -> Result<OwnedFd, Fatal> {
    // A low number could be one that a job's descriptors are about to be moved to.
    let upper = fs::File::open("/changes/upper")
        .and_then(|upper| {
            Ok(rustix::io::fcntl_dupfd_cloexec(
                upper,
                FIRST_PRIVATE_DESCRIPTOR,
            )?)
        })
        .or_fatal("open /changes/upper")?;
    OVERLAY.mount("/merged", MountFlags::NOATIME, layers)?;
    for (old, new) in [("/dev", "/merged/dev"), ("/proc", "/merged/proc")] {
        make_directory(new)?;
        mount_move(old, new).or_fatal(format_args!("move {old} into the root"))?;
    }
    // An initramfs cannot be pivoted away from, and a bare chroot would forbid user namespaces.
    process::chdir("/merged")
        .and_then(|()| mount_move(".", "/"))
        .and_then(|()| process::chroot("."))
        .or_fatal("enter the root")?;
    Ok(upper)
}

fn mount_system() -> Result<(), Fatal> {
    SYSFS.mount("/sys", PSEUDO, c"")?;
    CGROUP.mount(crate::cgroup::ROOT, PSEUDO, c"")?;
    let terminals = c"gid=5,mode=0620,ptmxmode=0666";
    DEVPTS.mount(
        "/dev/pts",
        MountFlags::NOSUID | MountFlags::NOEXEC,
        terminals,
    )?;
    TMPFS.mount("/dev/shm", DATA_ONLY, c"mode=1777")?;
    // Few programs use message queues, so a kernel without them is still of use.
    let _ = MQUEUE.mount("/dev/mqueue", PSEUDO, c"");
    for (link, target) in [
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ] {
        rustix::fs::symlink(target, link).or_fatal(format_args!("make {link}"))?;
    }
    Ok(())
}

fn mount_workspace(tag: Option<&str>) -> Result<(), Fatal> {
    if let Some(tag) = tag {
        return VIRTIOFS.mount_from(tag, WORKSPACE, DATA_ONLY, c"");
    }
    make_directory(WORKSPACE)?;
    let (user, group) = (
        Uid::from_raw(WORKSPACE_OWNER),
        Gid::from_raw(WORKSPACE_OWNER),
    );
    rustix::fs::chown(WORKSPACE, Some(user), Some(group)).or_fatal("hand over /workspace")
}

fn make_directory(path: &str) -> Result<(), Fatal> {
    places::make_mount_point(path).or_fatal(format_args!("make {path}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_option_of_a_name_wins() {
        let options =
            Options::parse("keiki.root=/dev/vda quiet keiki.workspace=w keiki.root=/dev/pmem0\n");
        assert_eq!(
            options.unwrap(),
            Options {
                root: "/dev/pmem0",
                workspace: Some("w"),
                disk: None,
                is_build: false,
            }
        );
    }

    #[test]
    fn only_the_whole_word_asks_for_a_build() {
        let is_build = |line| Options::parse(line).unwrap().is_build;
        assert!(is_build("keiki.root=r keiki.build\n"));
        assert!(!is_build("keiki.root=r keiki.builder"));
    }

    #[test]
    fn a_missing_root_is_named() {
        let error = Options::parse("root=/dev/vda").unwrap_err();
        assert!(error.to_string().contains("keiki.root="));
    }
}

//! What a standalone machine is made of.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use keiki_workspace::Owner;

use super::{
    BalloonSpec, BootTimer, Cmdline, CpuTemplate, DriveSpec, Exchange, FaultRegion, InterfaceSpec,
    Limits, Rate, Seccomp,
};

/// A machine. The guest finds the devices of each kind in the order given.
pub struct Spec {
    /// From 1 to [`MAX_VCPUS`](crate::MAX_VCPUS).
    pub vcpus: u8,
    /// Whether they are two to a core.
    pub smt: bool,
    /// Changes to the CPU that they show.
    pub cpu_template: CpuTemplate,
    /// What their threads are called, before their numbers.
    pub thread_prefix: &'static str,
    /// The size of RAM, in whole pages.
    pub memory_bytes: usize,
    /// Whether RAM comes from the host's reserve of 2 MiB pages.
    pub huge_pages: bool,
    /// Whether to record which pages change, which keeps KVM from mapping huge ones.
    pub track_changes: bool,
    /// What confines its threads.
    pub seccomp: Seccomp,
    /// The serial port.
    pub console: ConsoleSpec,
    /// Without one, the machine has no boot timer.
    pub boot_timer: Option<BootTimer>,
    /// Its balloon.
    pub balloon: Option<BalloonSpec>,
    /// Its disks.
    pub drives: Vec<DriveSpec>,
    /// Its network interfaces.
    pub interfaces: Vec<InterfaceSpec>,
    /// Its persistent memory.
    pub pmem: Vec<PmemSpec>,
    /// The guest's vsock address, and where its connections go.
    pub vsock: Option<(u32, Arc<Exchange>)>,
    /// The limits of its entropy device.
    pub entropy: Option<Limits>,
    /// The directories that it can mount.
    pub shares: Vec<ShareSpec>,
}

/// A serial port's two ends.
pub struct ConsoleSpec {
    /// Gets what the guest writes. What it refuses is lost.
    pub output: File,
    /// Output beyond this is dropped.
    pub limit: Rate,
    /// A terminal, a pipe or a socket that the guest reads from.
    pub input: Option<OwnedFd>,
}

/// A file for a guest to map.
pub struct PmemSpec {
    /// The file.
    pub file: Arc<File>,
    /// Whether the guest's writes change it. If not, they are dropped.
    pub writable: bool,
    /// The limits on flushes, each of which counts as all of its bytes.
    pub limits: Limits,
}

/// A directory for a guest to mount by virtio-fs.
pub struct ShareSpec {
    /// The name that it is mounted by, of up to [`MAX_TAG_BYTES`](super::MAX_TAG_BYTES).
    pub tag: String,
    /// The directory.
    pub directory: OwnedFd,
    /// Whether the guest's writes fail.
    pub read_only: bool,
    /// Whom the guest sees as the owner of the files.
    pub owner: Owner,
}

/// What to boot.
pub struct Kernel<'a> {
    /// An ELF vmlinux, which is started by PVH if it can be, or a bzImage.
    pub image: &'a File,
    /// Its initramfs.
    pub initramfs: Option<&'a File>,
    /// Its parameters, to which those for the devices are added.
    pub command_line: Cmdline,
}

/// What to restore.
pub struct Saved<'a> {
    /// From [`Vm::state`](super::Vm::state).
    pub state: &'a [u8],
    /// Where its RAM comes from.
    pub memory: Backing<'a>,
    /// Whether kvm-clock skips the time that has passed since the save.
    pub catches_up: bool,
}

/// Passes a userfaultfd to the process that will serve the faults in these regions.
pub type FaultHandover<'a> = &'a dyn Fn(&OwnedFd, &[FaultRegion]) -> io::Result<()>;

/// Where a restored machine's RAM comes from.
#[derive(Clone, Copy)]
pub enum Backing<'a> {
    /// A private mapping of this file, which must not change while the machine lives.
    File(&'a File),
    /// Another process.
    Faults(FaultHandover<'a>),
}

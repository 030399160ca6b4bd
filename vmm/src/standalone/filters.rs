//! The system calls that a standalone machine's threads may make, beyond a sandbox's.
//!
//! Its main thread opens the files that its API names, and the Unix sockets of its vsock. No thread
//! can reach a network, start a process or a thread, or map executable memory.

use kvm_bindings::{kvm_dirty_log, kvm_pit_state2};
use libc::*;
use seccompiler::{BpfProgram, sock_filter};
use vmm_sys_util::ioctl::{_IOC_NONE, _IOC_READ, _IOC_WRITE};

use super::Result;
use crate::seccomp::Allow::{Any, OneOf};
use crate::seccomp::{Allow, Filters, Role, kvm};

const MAIN_IOCTLS: &[u64] = &[
    kvm::<kvm_dirty_log>(_IOC_WRITE, 0x42), // KVM_GET_DIRTY_LOG
    kvm::<kvm_pit_state2>(_IOC_READ, 0x9f), // KVM_GET_PIT2
    kvm::<()>(_IOC_NONE, 0xad),             // KVM_KVMCLOCK_CTRL
    TUNSETOFFLOAD,
    // Putting the terminal back as it was.
    TCSETS,
    TCSETS2,
];

const MAIN: &[Allow] = &[
    OneOf(SYS_ioctl, 1, MAIN_IOCTLS),
    // Drives, TAPs and the console.
    Any(SYS_fdatasync),
    Any(SYS_io_uring_enter),
    Any(SYS_ppoll),
    Any(SYS_preadv),
    Any(SYS_pwritev),
    Any(SYS_read),
    Any(SYS_readv),
    Any(SYS_writev),
    // vsock.
    Any(SYS_accept4),
    Any(SYS_connect),
    Any(SYS_recvfrom),
    Any(SYS_sendto),
    OneOf(SYS_socket, 0, &[AF_UNIX as u64]),
    // The entropy device and the balloon.
    Any(SYS_getrandom),
    OneOf(SYS_madvise, 2, &[MADV_DONTNEED as u64]),
    // Snapshots, and a drive's new file.
    Any(SYS_fstat),
    Any(SYS_fsync),
    Any(SYS_ftruncate),
    Any(SYS_lseek),
    Any(SYS_mincore),
    Any(SYS_newfstatat),
    Any(SYS_openat),
    Any(SYS_statx),
    // Channels, and the end of a signal's handler or of a stop.
    Any(SYS_restart_syscall),
    Any(SYS_rt_sigreturn),
    Any(SYS_sched_yield),
];

/// A driver's reset waits for a drive's requests.
const VCPU: &[Allow] = &[
    Any(SYS_clock_gettime),
    Any(SYS_io_uring_enter),
    Any(SYS_restart_syscall),
];

const API: &[Allow] = &[
    Any(SYS_accept4),
    Any(SYS_clock_gettime),
    Any(SYS_ppoll),
    Any(SYS_recvfrom),
    Any(SYS_restart_syscall),
    Any(SYS_sched_yield),
    Any(SYS_sendto),
    Any(SYS_shutdown),
];

/// A user's own filters, as instructions of classic BPF. An empty one allows everything.
#[derive(Clone, Debug)]
pub struct CustomFilters {
    /// For the thread that makes the machine and serves its devices.
    pub main: Vec<u64>,
    /// For the vCPUs.
    pub vcpu: Vec<u64>,
    /// For the thread that calls [`Seccomp::confine_api_thread`].
    pub api: Vec<u64>,
}

/// The filters for a machine's threads.
#[derive(Clone, Copy)]
pub struct Seccomp(pub(super) &'static Filters);

impl Seccomp {
    /// keiki's own.
    pub fn standard() -> Result<Self> {
        Ok(Self::of(standard()?))
    }

    /// None at all.
    pub fn off() -> Self {
        Self::of(Filters::default())
    }

    /// The threads of shared directories keep keiki's.
    pub fn custom(filters: &CustomFilters) -> Result<Self> {
        Ok(Self::of(Filters {
            main: program(&filters.main),
            vcpu: program(&filters.vcpu),
            api: program(&filters.api),
            fs: standard()?.fs,
        }))
    }

    fn of(filters: Filters) -> Self {
        Self(Box::leak(Box::new(filters)))
    }

    /// Leaves the calling thread able only to serve the clients of a socket that is listening.
    pub fn confine_api_thread(self) -> Result<()> {
        Ok(self.0.confine(Role::Api)?)
    }
}

fn standard() -> Result<Filters> {
    Ok(Filters::compile_with(more)?)
}

pub(crate) fn more(role: Role) -> &'static [Allow] {
    match role {
        Role::Main => MAIN,
        Role::Api => API,
        Role::Vcpu => VCPU,
        Role::Fs | Role::Disk => &[],
    }
}

fn program(instructions: &[u64]) -> BpfProgram {
    let unpack = |word: &u64| sock_filter {
        code: *word as u16,
        jt: (word >> 16) as u8,
        jf: (word >> 24) as u8,
        k: (word >> 32) as u32,
    };
    instructions.iter().map(unpack).collect()
}

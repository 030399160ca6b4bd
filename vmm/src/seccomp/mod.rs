//! The system calls that each kind of thread may make once the machine is built.
//!
//! In a sandbox's monitor none can open a socket, start a process or a thread, map executable memory or change a signal's
//! handler. Only the workspace's thread can open a file.

mod program;

use std::ffi::c_long;

use kvm_bindings::*;
use libc::*;
use seccompiler::BpfProgram;
use vmm_sys_util::ioctl::{_IOC_NONE, _IOC_READ, _IOC_WRITE, ioctl_expr};

use self::Allow::{Any, Clear, OneOf};
use crate::error::{Context, Result};
use crate::fatal;
use crate::jail::landlock;
use crate::memory::PAGEMAP_SCAN;
use crate::statistics::KVM_GET_STATS_FD;
use crate::vcpu::KICK_SIGNAL;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    /// Serves the owner, vsock and the root device, and saves the machine.
    Main,
    Vcpu,
    /// Serves the workspace.
    Fs,
    /// Serves a scratch disk.
    Disk,
    /// Serves the API of a standalone machine.
    Api,
}

/// A system call, and what is asked of one of its arguments, counted from 0.
#[derive(Clone, Copy)]
pub(crate) enum Allow {
    Any(c_long),
    OneOf(c_long, u8, &'static [u64]),
    Clear(c_long, u8, c_int),
}

impl Allow {
    fn call(&self) -> c_long {
        let (Any(call) | OneOf(call, ..) | Clear(call, ..)) = self;
        *call
    }
}

pub(crate) const fn kvm<T>(direction: u32, number: u32) -> u64 {
    ioctl_expr(direction, KVMIO, number, size_of::<T>() as u32)
}

const KVM_RUN: u64 = kvm::<()>(_IOC_NONE, 0x80);
const KVM_IRQ_LINE: u64 = kvm::<kvm_irq_level>(_IOC_WRITE, 0x61);

/// Raising an interrupt, and reading the machine's state.
const MAIN_IOCTLS: &[u64] = &[
    KVM_IRQ_LINE,
    KVM_GET_STATS_FD,
    kvm::<kvm_irqchip>(_IOC_READ | _IOC_WRITE, 0x62), // KVM_GET_IRQCHIP
    kvm::<kvm_clock_data>(_IOC_READ, 0x7c),           // KVM_GET_CLOCK
    kvm::<kvm_regs>(_IOC_READ, 0x81),                 // KVM_GET_REGS
    kvm::<kvm_sregs>(_IOC_READ, 0x83),                // KVM_GET_SREGS
    kvm::<kvm_msrs>(_IOC_READ | _IOC_WRITE, 0x88),    // KVM_GET_MSRS
    kvm::<kvm_lapic_state>(_IOC_READ, 0x8e),          // KVM_GET_LAPIC
    kvm::<kvm_mp_state>(_IOC_READ, 0x98),             // KVM_GET_MP_STATE
    kvm::<kvm_vcpu_events>(_IOC_READ, 0x9f),          // KVM_GET_VCPU_EVENTS
    kvm::<kvm_debugregs>(_IOC_READ, 0xa1),            // KVM_GET_DEBUGREGS
    kvm::<()>(_IOC_NONE, 0xa3),                       // KVM_GET_TSC_KHZ
    kvm::<kvm_xsave>(_IOC_READ, 0xa4),                // KVM_GET_XSAVE
    kvm::<kvm_xcrs>(_IOC_READ, 0xa6),                 // KVM_GET_XCRS
    kvm::<kvm_xsave>(_IOC_READ, 0xcf),                // KVM_GET_XSAVE2
];

/// Finding a sandbox's changed pages, and setting its state back. None changes a machine's shape.
const SANDBOX_IOCTLS: &[u64] = &[
    PAGEMAP_SCAN,
    kvm::<kvm_irqchip>(_IOC_READ, 0x63),      // KVM_SET_IRQCHIP
    kvm::<kvm_clock_data>(_IOC_WRITE, 0x7b),  // KVM_SET_CLOCK
    kvm::<kvm_regs>(_IOC_WRITE, 0x82),        // KVM_SET_REGS
    kvm::<kvm_sregs>(_IOC_WRITE, 0x84),       // KVM_SET_SREGS
    kvm::<kvm_msrs>(_IOC_WRITE, 0x89),        // KVM_SET_MSRS
    kvm::<kvm_lapic_state>(_IOC_WRITE, 0x8f), // KVM_SET_LAPIC
    kvm::<kvm_mp_state>(_IOC_WRITE, 0x99),    // KVM_SET_MP_STATE
    kvm::<kvm_vcpu_events>(_IOC_WRITE, 0xa0), // KVM_SET_VCPU_EVENTS
    kvm::<kvm_debugregs>(_IOC_WRITE, 0xa2),   // KVM_SET_DEBUGREGS
    kvm::<kvm_xsave>(_IOC_WRITE, 0xa5),       // KVM_SET_XSAVE
    kvm::<kvm_xcrs>(_IOC_WRITE, 0xa7),        // KVM_SET_XCRS
];

/// What a sandbox's main thread needs for forks and rollbacks.
const SANDBOX_MAIN: &[Allow] = &[
    OneOf(SYS_ioctl, 1, SANDBOX_IOCTLS),
    OneOf(
        SYS_madvise,
        2,
        &[MADV_DONTNEED as u64, MADV_POPULATE_WRITE as u64],
    ),
];

const EVERY_THREAD: &[Allow] = &[
    // The allocator, which has one arena and so never opens a file.
    Any(SYS_brk),
    Clear(SYS_mmap, 2, PROT_EXEC),
    Any(SYS_mremap),
    Any(SYS_munmap),
    // Locks, doorbells and last words.
    Any(SYS_futex),
    Any(SYS_write),
    Any(SYS_exit_group),
    // Dropping a descriptor, which a debug build checks first.
    Any(SYS_close),
    OneOf(SYS_fcntl, 1, &[F_GETFD as u64]),
];

const MAIN: &[Allow] = &[
    OneOf(SYS_ioctl, 1, MAIN_IOCTLS),
    Any(SYS_clock_gettime),
    Any(SYS_epoll_ctl),
    Any(SYS_epoll_pwait),
    Any(SYS_epoll_wait),
    Any(SYS_recvmsg),
    Any(SYS_sendmsg),
    Any(SYS_shutdown),
    Any(SYS_timerfd_settime),
    // Saving: stop the vCPUs, read the page map and write the layer.
    OneOf(SYS_tgkill, 2, &[KICK_SIGNAL as u64]),
    Any(SYS_pread64),
    Any(SYS_pwrite64),
];

const VCPU: &[Allow] = &[
    OneOf(SYS_ioctl, 1, &[KVM_RUN, KVM_IRQ_LINE]),
    Any(SYS_rt_sigreturn),
];

/// The workspace's server adds its own.
const FS: &[Allow] = &[
    OneOf(SYS_ioctl, 1, &[KVM_IRQ_LINE]),
    Any(SYS_fstat),
    Any(SYS_read),
    Any(SYS_preadv),
    Any(SYS_pwritev),
];

const DISK: &[Allow] = &[
    OneOf(SYS_ioctl, 1, &[KVM_IRQ_LINE]),
    Any(SYS_clock_gettime),
    Any(SYS_read),
    Any(SYS_preadv),
    Any(SYS_pwritev),
    OneOf(
        SYS_fallocate,
        1,
        &[(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE) as u64],
    ),
];

fn fs_calls() -> Vec<Allow> {
    let server = keiki_workspace::SYSCALLS.iter().chain(&landlock::SYSCALLS);
    FS.iter().copied().chain(server.copied().map(Any)).collect()
}

/// The compiled filters, which the launcher makes once. An empty one is not installed.
#[derive(Default)]
pub(crate) struct Filters {
    pub(crate) main: BpfProgram,
    pub(crate) vcpu: BpfProgram,
    pub(crate) fs: BpfProgram,
    pub(crate) api: BpfProgram,
}

impl Filters {
    pub(crate) fn compile() -> Result<Self> {
        Self::compile_with(|role| match role {
            Role::Main => SANDBOX_MAIN,
            _ => &[],
        })
    }

    /// The lists of every machine, each with `more`. The API's thread has no other.
    pub(crate) fn compile_with(more: fn(Role) -> &'static [Allow]) -> Result<Self> {
        // rustix finds the vDSO at its first use, with a call that no filter allows.
        let _ = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        let compile = |role, own: &[Allow]| match [own, more(role)].concat() {
            none if none.is_empty() => Ok(BpfProgram::new()),
            own => compile(&own),
        };
        Ok(Self {
            main: compile(Role::Main, MAIN)?,
            vcpu: compile(Role::Vcpu, VCPU)?,
            fs: compile(Role::Fs, &fs_calls())?,
            api: compile(Role::Api, &[])?,
        })
    }

    /// Confines the calling thread for good.
    pub(crate) fn confine(&self, role: Role) -> Result<()> {
        let disk;
        let (name, program) = match role {
            Role::Main => ("main", &self.main),
            Role::Vcpu => ("vCPU", &self.vcpu),
            Role::Fs => ("workspace", &self.fs),
            Role::Api => ("API", &self.api),
            // Few machines have the thread, so no launcher compiles its filter ahead.
            Role::Disk => {
                disk = compile(DISK)?;
                ("disk", &disk)
            }
        };
        fatal::name_thread(name);
        if program.is_empty() {
            return Ok(());
        }
        seccompiler::apply_filter(program).context("install a seccomp filter")
    }
}

fn compile(own: &[Allow]) -> Result<BpfProgram> {
    program::compile(&[EVERY_THREAD, own].concat())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    const CASE: &str = "KEIKI_SECCOMP_CASE";

    fn open_socket() {
        drop(std::os::unix::net::UnixDatagram::unbound());
    }

    fn open_file() {
        drop(std::fs::File::open("/"));
    }

    fn other_ioctl() {
        let _ = rustix::io::ioctl_fionread(std::io::stdin());
    }

    fn start_thread() {
        drop(std::thread::Builder::new().spawn(|| {}));
    }

    const CASES: [(Role, fn(), &str); 8] = [
        (
            Role::Disk,
            open_file,
            "disk thread made the forbidden system call 257",
        ),
        (
            Role::Main,
            open_file,
            "main thread made the forbidden system call 257",
        ),
        (
            Role::Main,
            other_ioctl,
            "main thread made the forbidden system call 16",
        ),
        (
            Role::Main,
            start_thread,
            "main thread made the forbidden system call",
        ),
        (
            Role::Vcpu,
            open_file,
            "vCPU thread made the forbidden system call 257",
        ),
        (
            Role::Vcpu,
            other_ioctl,
            "vCPU thread made the forbidden system call 16",
        ),
        (
            Role::Fs,
            open_socket,
            "workspace thread made the forbidden system call 41",
        ),
        (
            Role::Fs,
            other_ioctl,
            "workspace thread made the forbidden system call 16",
        ),
    ];

    /// Runs itself, with one arena from the start as a launcher has.
    #[test]
    fn neither_the_allocator_nor_a_panic_makes_a_forbidden_call() {
        if std::env::var(CASE).is_ok() {
            let say = |text: &str| _ = rustix::io::write(std::io::stderr(), text.as_bytes());
            crate::threads::use_one_arena();
            fatal::catch().unwrap();
            fatal::report_to(move |_, text| say(text));
            let thread = std::thread::spawn(|| {
                Filters::compile().unwrap().confine(Role::Vcpu).unwrap();
                for size in [100, 100_000, 10_000_000] {
                    let blocks = Vec::from_iter((0..10_000_000 / size).map(|_| vec![1u8; size]));
                    drop(std::hint::black_box(blocks));
                }
                panic!("on purpose");
            });
            let _ = thread.join();
        }
        let output = Command::new(std::env::current_exe().unwrap())
            .arg("neither_the_allocator_nor_a_panic")
            .envs([
                (CASE, ""),
                ("RUST_BACKTRACE", "full"),
                ("MALLOC_ARENA_MAX", "1"),
            ])
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && said.ends_with("on purpose"),
            "{said}"
        );
    }

    #[test]
    fn each_filter_gives_the_answers_that_seccompilers_would() {
        let sandbox = |role| match role {
            Role::Main => SANDBOX_MAIN,
            _ => &[],
        };
        for more in [sandbox, crate::standalone::filters::more] {
            for (role, own) in [
                (Role::Main, MAIN),
                (Role::Vcpu, VCPU),
                (Role::Fs, &fs_calls()),
                (Role::Disk, DISK),
                (Role::Api, &[]),
            ] {
                let list = [EVERY_THREAD, own, more(role)].concat();
                program::tests::assert_agrees_with_seccompiler(&list);
            }
        }
    }

    #[test]
    fn the_manual_lists_as_many_calls_as_each_thread_has() {
        let manual = include_str!("../../../docs/security.md");
        let row = |name| manual.lines().find(|it| it.starts_with(name)).unwrap();
        let listed = |name| row(name).matches('`').count() / 2;
        let fs = fs_calls();
        // The last column is Firecracker's count for its monitor and vCPU threads.
        for (name, own, peers) in [
            ("| Main |", [MAIN, SANDBOX_MAIN].concat(), 50),
            ("| Workspace |", fs, 50),
            ("| Disk, if there is one |", DISK.to_vec(), 50),
            ("| vCPU |", VCPU.to_vec(), 27),
        ] {
            let count = BTreeSet::from_iter(EVERY_THREAD.iter().chain(&own).map(Allow::call)).len();
            assert_eq!(listed("| Every one |") + listed(name), count, "{name}");
            assert!(row(name).contains(&format!("| {count} |")) && count < peers);
        }
    }

    /// Runs itself once for each case, and in that process makes the call.
    #[test]
    fn a_forbidden_call_kills_the_process_and_is_named() {
        if let Ok(case) = std::env::var(CASE) {
            let (role, call, _) = CASES[case.parse::<usize>().unwrap()];
            let say = |text: &str| _ = rustix::io::write(std::io::stderr(), text.as_bytes());
            rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)
                .unwrap();
            fatal::catch().unwrap();
            fatal::report_to(move |_, text| say(text));
            Filters::compile().unwrap().confine(role).unwrap();
            say("allowed; ");
            call();
            fatal::exit_now(0);
        }
        for (index, (_, _, message)) in CASES.iter().enumerate() {
            let output = Command::new(std::env::current_exe().unwrap())
                .arg("a_forbidden_call_kills_the_process_and_is_named")
                .env(CASE, index.to_string())
                .output()
                .unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.signal(), Some(SIGSYS), "case {index}: {said}");
            assert!(
                said.starts_with("allowed; ") && said.contains(message),
                "{said}"
            );
        }
    }
}

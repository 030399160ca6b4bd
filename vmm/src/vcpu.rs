//! A vCPU's thread: the KVM_RUN loop, and how it is paused.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, AtomicU8, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use kvm_ioctls::{VcpuExit, VcpuFd};
use vmm_sys_util::signal::register_signal_handler;

use crate::devices::Devices;
use crate::error::{Context, Result};
use crate::machine::Stop;
use crate::threads::lock;

/// Knocks a vCPU's thread out of KVM_RUN.
pub(crate) const KICK_SIGNAL: c_int = libc::SIGUSR1;

/// Makes the kick interrupt a system call and do nothing else.
pub(crate) fn catch_kicks() -> Result<()> {
    extern "C" fn ignore(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {}
    register_signal_handler(KICK_SIGNAL, ignore).context("install a signal handler")
}

pub(crate) struct Vcpu {
    /// Held by the vCPU's thread at all times but when it is paused.
    fd: Mutex<VcpuFd>,
    /// `kvm_run.immediate_exit`. While it is set, KVM_RUN finishes any I/O that is half done and
    /// returns EINTR, which closes the race with a kick that comes just before the call.
    paused: &'static AtomicU8,
    resumed: Condvar,
    process: libc::pid_t,
    thread: AtomicI32,
}

impl Vcpu {
    /// The vCPU is never dropped. If `held`, it starts as if asked to pause.
    #[expect(unsafe_code, reason = "shares one byte of kvm_run between threads")]
    pub(crate) fn new(mut fd: VcpuFd, held: bool) -> &'static Self {
        // SAFETY: the byte is in the mapping that `fd` owns, which is leaked with it below, and
        // apart from the kernel nothing reads or writes it but this atomic.
        let paused = unsafe { AtomicU8::from_ptr(&raw mut fd.get_kvm_run().immediate_exit) };
        paused.store(held.into(), Ordering::SeqCst);
        Box::leak(Box::new(Self {
            fd: Mutex::new(fd),
            paused,
            resumed: Condvar::new(),
            process: rustix::process::getpid().as_raw_pid(),
            thread: AtomicI32::new(0),
        }))
    }

    /// Notes the calling thread as the one that will [`run`](Self::run) this vCPU.
    pub(crate) fn claim(&self) {
        (self.thread).store(rustix::thread::gettid().as_raw_pid(), Ordering::SeqCst);
    }

    /// Runs the guest until it stops for good.
    pub(crate) fn run(&self, devices: &Devices) -> Stop {
        let mut fd = lock(&self.fd);
        loop {
            match fd.run() {
                Ok(VcpuExit::IoIn(port, data)) => devices.read_port(port, data),
                Ok(VcpuExit::IoOut(port, data)) => {
                    if let Err(stop) = devices.write_port(port, data) {
                        return stop;
                    }
                }
                Ok(VcpuExit::MmioRead(at, data)) => devices.read_memory(at, data),
                Ok(VcpuExit::MmioWrite(at, data)) => {
                    if let Err(stop) = devices.write_memory(at, data) {
                        return stop;
                    }
                }
                // A triple fault, which is how a guest with `reboot=t` asks to be reset.
                Ok(VcpuExit::Shutdown | VcpuExit::SystemEvent(..)) => return Stop::Reset,
                Ok(exit) => return Stop::Fault(format!("KVM stopped the guest: {exit:x?}")),
                Err(error) => match error.errno() {
                    libc::EINTR => {
                        let paused = |_: &mut VcpuFd| self.paused.load(Ordering::SeqCst) != 0;
                        fd = (self.resumed.wait_while(fd, paused))
                            .unwrap_or_else(PoisonError::into_inner);
                    }
                    // A CPU that was waiting to be started has been.
                    libc::EAGAIN => {}
                    libc::EFAULT => {
                        return Stop::Fault(
                            "the host cannot provide a page of the guest's memory: it is out of \
                             memory, or a file that it is mapped from was cut short"
                                .into(),
                        );
                    }
                    _ => return Stop::Fault(format!("KVM cannot run the guest: {error}")),
                },
            }
        }
    }

    /// Asks the vCPU to pause, without waiting for it.
    #[expect(unsafe_code, reason = "no dependency wraps tgkill")]
    pub(crate) fn request_pause(&self) {
        self.paused.store(1, Ordering::SeqCst);
        let thread = self.thread.load(Ordering::SeqCst);
        // SAFETY: the call takes only integers, and the signal has a handler that does nothing.
        unsafe { libc::syscall(libc::SYS_tgkill, self.process, thread, KICK_SIGNAL) };
    }

    /// Waits until the vCPU has paused. It stays so while the guard lives.
    pub(crate) fn hold(&self) -> MutexGuard<'_, VcpuFd> {
        lock(&self.fd)
    }

    pub(crate) fn resume(&self, held: MutexGuard<'_, VcpuFd>) {
        self.paused.store(0, Ordering::SeqCst);
        drop(held);
        self.resumed.notify_one();
    }
}

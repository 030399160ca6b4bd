//! A monitor's last words.
//!
//! A monitor has no standard error. When it panics, breaks its seccomp filter or finds a mapped
//! file cut short, it tells its owner why and exits. All of this runs in signal handlers too, so it
//! allocates nothing and takes no lock.

#![expect(unsafe_code, reason = "signal handlers")]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::fmt::Arguments;
use std::io::Write;
use std::sync::OnceLock;

use libc::siginfo_t;
use vmm_sys_util::signal::register_signal_handler;

use crate::error::{Context, Result};

/// The longest message.
pub(crate) const MAX_BYTES: usize = 512;
/// Where `siginfo_t` has `si_syscall`, after three integers, padding and the call's address.
const SYSCALL_OFFSET: usize = 24;

type Reporter = Box<dyn Fn(Option<c_int>, &str) + Send + Sync>;
static REPORTER: OnceLock<Reporter> = OnceLock::new();

thread_local! {
    static THREAD: Cell<&'static str> = const { Cell::new("main") };
}

/// Installs the handlers, which a forked monitor inherits.
pub(crate) fn catch() -> Result<()> {
    std::panic::set_hook(Box::new(|info| exit(format_args!("the monitor {info}"))));
    register_signal_handler(libc::SIGSYS, on_forbidden_call)
        .and_then(|()| register_signal_handler(libc::SIGBUS, on_missing_page))
        .context("install signal handlers")
}

/// Has these signals reported too, and end the process.
pub(crate) fn catch_also(signals: &[c_int]) -> Result<()> {
    (signals
        .iter()
        .try_for_each(|signal| register_signal_handler(*signal, on_signal)))
    .context("install signal handlers")
}

/// Sets where the last words go, with the signal that was their cause. `reporter` must be safe to
/// call in a signal handler.
pub(crate) fn report_to(reporter: impl Fn(Option<c_int>, &str) + Send + Sync + 'static) {
    REPORTER.get_or_init(|| Box::new(reporter));
}

/// Sets what the calling thread is called in a report.
pub(crate) fn name_thread(name: &'static str) {
    THREAD.set(name);
}

/// Reports `message` and ends the process.
pub(crate) fn exit(message: Arguments<'_>) -> ! {
    report(None, message);
    exit_now(1)
}

/// Ends the process, without the exit handlers that would need more system calls.
pub fn exit_now(status: c_int) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

fn report(signal: Option<c_int>, message: Arguments<'_>) {
    let mut buffer = [0; MAX_BYTES];
    let mut rest = buffer.as_mut_slice();
    // What does not fit is cut off.
    let _ = rest.write_fmt(message);
    let len = MAX_BYTES - rest.len();
    let text = buffer.split_at(len).0.utf8_chunks().next();
    if let Some((reporter, text)) = REPORTER.get().zip(text) {
        reporter(signal, text.valid());
    }
}

extern "C" fn on_forbidden_call(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a whole `siginfo_t`, which for SIGSYS has this field.
    let call = unsafe { info.byte_add(SYSCALL_OFFSET).cast::<c_int>().read() };
    report(
        Some(signal),
        format_args!(
            "seccomp killed the monitor: its {} thread made the forbidden system call {call}",
            THREAD.get()
        ),
    );
    // SIGSYS is blocked in its own handler, so at a second violation the kernel kills the process.
    let _ = rustix::process::getppid();
    exit_now(1)
}

extern "C" fn on_missing_page(signal: c_int, _: *mut siginfo_t, _: *mut c_void) {
    report(
        Some(signal),
        format_args!(
            "the snapshot's memory file was cut short or became unreadable while it was in use"
        ),
    );
    exit_now(1)
}

extern "C" fn on_signal(signal: c_int, _: *mut siginfo_t, _: *mut c_void) {
    report(
        Some(signal),
        format_args!("the monitor was ended by signal {signal}"),
    );
    exit_now(1)
}

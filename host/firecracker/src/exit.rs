//! How the process ends, and Firecracker's exit codes for that.

use std::ffi::c_int;

use keiki_vmm::standalone::exit_now;
use log::error;

use crate::{logger, metrics};

pub(crate) const FAILURE: u8 = 1;
pub(crate) const BAD_LOG_LEVEL: u8 = 152;
pub(crate) const BAD_ARGUMENTS: u8 = 153;

const SIGNAL_CODES: [(c_int, u8); 7] = [
    (libc::SIGSYS, 148),
    (libc::SIGBUS, 149),
    (libc::SIGSEGV, 150),
    (libc::SIGXFSZ, 151),
    (libc::SIGXCPU, 154),
    (libc::SIGHUP, 156),
    (libc::SIGILL, 157),
];

/// Those that a monitor does not catch unasked.
pub(crate) const FATAL_SIGNALS: [c_int; 5] = [
    libc::SIGSEGV,
    libc::SIGXFSZ,
    libc::SIGXCPU,
    libc::SIGHUP,
    libc::SIGILL,
];

/// Runs in a signal handler, or for a panic.
pub(crate) fn last_words(signal: Option<c_int>, reason: &str) {
    logger::stop_waiting();
    error!("{reason}");
    metrics::flush_dying(signal);
    let code = SIGNAL_CODES.iter().find(|(it, _)| Some(*it) == signal);
    exit(code.map_or(FAILURE, |(_, code)| *code))
}

/// Monitoring looks for `exit_code=` in the last line.
pub(crate) fn exit(code: u8) -> ! {
    let level = if code == 0 {
        log::Level::Info
    } else {
        log::Level::Error
    };
    log::log!(level, "keiki-vmm is exiting. exit_code={code}");
    exit_now(code.into())
}

//! What a program can learn about the outside while it runs in the emulated host.

use std::env;
use std::os::fd::AsFd;

use keiki_emulator_agent::{INSIDE_VARIABLE, TERMINALS_VARIABLE, file_identity};

pub(crate) const TSC_VARIABLE: &str = "KEIKI_EMULATED_TSC_KHZ";

/// Inside the emulated host, the rate of its time-stamp counter. Each clock has its own.
pub fn tsc_khz() -> Option<u64> {
    env::var(TSC_VARIABLE).ok()?.parse().ok()
}

/// Whether this process runs inside the emulated host.
pub fn is_inside() -> bool {
    env::var_os(INSIDE_VARIABLE).is_some()
}

/// Whether `fd` is a terminal, or the pipe that stands for one inside the emulated host.
///
/// The pipe itself is recognised, not its number, so a child with redirected streams is not misled.
pub fn is_terminal(fd: impl AsFd) -> bool {
    rustix::termios::isatty(&fd)
        || env::var(TERMINALS_VARIABLE).is_ok_and(|terminals| {
            file_identity(fd).is_ok_and(|file| terminals.split(',').any(|pipe| pipe == file))
        })
}

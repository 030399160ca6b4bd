//! What the two halves of the emulated host share.
//!
//! The outer half is `keiki-emulator`. The inner half, the agent, is this package's binary: PID 1
//! of the emulated host. They are built together and never stored, so nothing here has a version.
//!
//! They talk over virtio serial ports. Each standard stream has a port to itself, so that a slow
//! reader holds up its own stream and nothing else.

#![forbid(unsafe_code)]

pub mod control;
pub mod errands;
pub mod facts;
pub mod relay;
pub mod tunnel;

/// Set in the environment of a program that runs inside the emulated host.
pub const INSIDE_VARIABLE: &str = "KEIKI_EMULATED";

/// Has the rate of the emulated host's time-stamp counter, in kHz.
pub const TSC_VARIABLE: &str = "KEIKI_EMULATED_TSC_KHZ";

/// Inside the emulated host, the rate of its time-stamp counter. Each clock has its own.
pub fn tsc_khz() -> Option<u64> {
    std::env::var(TSC_VARIABLE).ok()?.parse().ok()
}

/// Whether this process runs inside the emulated host.
pub fn is_inside() -> bool {
    std::env::var_os(INSIDE_VARIABLE).is_some()
}

/// The directory of the initramfs whose kernel modules are loaded, in the order of their names.
pub const MODULES_DIRECTORY: &str = "modules";

/// The 9p tag of the outer machine's root directory.
pub const ROOT_TAG: &str = "root";

/// The 9p tag of one of [`control::Launch::writable`].
pub fn writable_tag(index: usize) -> String {
    format!("writable{index}")
}

/// A virtio serial port, by number. Port 0 is reserved for a console.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    /// Carries the messages of [`control`].
    Control = 1,
    /// Relays standard input.
    Stdin,
    /// Relays standard output.
    Stdout,
    /// Relays standard error.
    Stderr,
    /// Carries the [`tunnel`]. It exists only if there are listeners or errands.
    Tunnel,
}

/// Names the file behind a descriptor, alike for all of its descriptors in all processes.
pub fn file_identity(fd: impl std::os::fd::AsFd) -> std::io::Result<String> {
    let stat = rustix::fs::fstat(fd)?;
    Ok(format!("{}:{}", stat.st_dev, stat.st_ino))
}

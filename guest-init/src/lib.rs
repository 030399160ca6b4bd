//! PID 1 of a keiki guest: it mounts the root, reaps orphans and runs the host's jobs.
//!
//! A restored clone pays for every page that it touches, so this is one thread with no idle
//! timer, and whatever a cell needs is opened before the machine is saved.
//!
//! `boot` makes the file systems, and `server` turns requests into calls on the `workload`. A
//! `job` is the host's view of some work: credit, held output and an end. The work itself is a
//! `process` in a `cgroup`, or a cell that the `interpreter` hands to its `driver`.

mod account;
mod boot;
mod cgroup;
mod command;
mod connection;
mod driver;
mod error;
mod guest;
mod input;
mod interpreter;
mod job;
mod outbox;
mod poller;
mod process;
mod server;
mod sys;
mod workload;
mod workspace;

use std::convert::Infallible;
use std::io::{Write, stderr};

use error::Fatal;

/// Boots the guest and serves the host. Returns only if this is not PID 1, having done nothing.
pub fn run() {
    if !rustix::process::getpid().is_init() {
        return report(&"this is the init of a keiki guest, and runs only as PID 1");
    }
    let Err(fatal) = boot_and_serve();
    report(&fatal);
    // A reset would lose what the serial port has not yet sent.
    let _ = rustix::termios::tcdrain(stderr());
    boot::reboot();
}

fn boot_and_serve() -> Result<Infallible, Fatal> {
    let _changes = boot::boot()?;
    server::Server::new()?.serve()
}

/// Writes one line to the console, in one piece so that the kernel's messages do not split it.
fn report(message: &dyn std::fmt::Display) {
    let _ = stderr().write_all(format!("keiki-init: {message}\n").as_bytes());
}

//! PID 1 of a keiki guest: it mounts the root, reaps orphans and runs the host's jobs.
//!
//! A restored clone pays for every page that it touches, so this is one thread with no idle
//! timer, and whatever a cell needs is opened before the machine is saved.
//!
//! `boot` makes the file systems, and `server` turns requests into calls on the `workload`. A
//! `job` is the host's view of some work: credit, held output and an end. The work itself is a
//! `process` in a `cgroup`, or a cell that the `interpreter` of one of the `contexts` hands to its
//! `driver`. Work on files, ports and the `network` is left to a `tool`: this program again, as a job's process.

mod account;
mod boot;
mod cgroup;
mod command;
mod connection;
mod contexts;
mod driver;
mod error;
mod forwarding;
mod guest;
mod input;
mod interpreter;
mod job;
mod network;
mod outbox;
mod poller;
mod process;
mod server;
mod sources;
mod sys;
mod terminal;
mod tool;
mod workload;
mod workspace;

use std::convert::Infallible;
use std::io::{Write, stderr};

use error::Fatal;

/// Boots the guest and serves the host, or does the work of a tool. Returns an exit code.
pub fn run() -> i32 {
    if !rustix::process::getpid().is_init() {
        return tool::main().unwrap_or_else(|| {
            report(&"this is the init of a keiki guest, and runs only as PID 1");
            1
        });
    }
    let Err(fatal) = boot_and_serve();
    report(&fatal);
    // A reset would lose what the serial port has not yet sent.
    let _ = rustix::termios::tcdrain(stderr());
    boot::reboot();
    1
}

fn boot_and_serve() -> Result<Infallible, Fatal> {
    server::Server::new(boot::boot()?)?.serve()
}

/// Writes one line to the console, in one piece so that the kernel's messages do not split it.
fn report(message: &dyn std::fmt::Display) {
    let _ = stderr().write_all(format!("keiki-init: {message}\n").as_bytes());
}

//! Firecracker's command line and API, on keiki's [standalone machine](keiki_vmm::standalone).
//!
//! `process` starts two threads. The one in `api` turns HTTP into an `Action`, and can do little else.
//! The main one gives that to the `instance`, which collects `resources` until it is told to boot or
//! to load a `snapshot`, and from then on also serves the machine's devices. `docs/firecracker.md`
//! lists every route and flag.

mod api;
mod args;
mod config;
mod console;
mod control;
mod error;
mod exit;
mod http;
mod instance;
pub mod jailer;
mod logger;
mod metrics;
mod mmds;
mod process;
mod resources;
mod seccomp;
mod snapshot;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(feature = "fuzzing")]
pub use api::fuzzing;
pub use process::main;

/// The release of Firecracker whose interface this is. Clients choose their requests by it.
const VERSION: &str = "1.16.1";

/// The options of `keiki-vmm` and of `keiki-jailer`.
pub fn command_lines() -> [clap::Command; 2] {
    use clap::CommandFactory;
    [args::Args::command(), jailer::Args::command()]
}

/// A panic ends the process, so no thread ever meets a poisoned lock.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The microseconds on `clock`.
fn microseconds(clock: rustix::time::ClockId) -> u64 {
    let time = std::time::Duration::try_from(rustix::time::clock_gettime(clock));
    time.unwrap_or_default().as_micros() as u64
}

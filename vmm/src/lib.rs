//! keiki's microVM monitor.
//!
//! An *owner* starts a [`Launcher`], which holds one parsed snapshot or boot configuration and forks
//! a [`Monitor`] for each machine. To follow a clone from there to its first instruction, read
//! `process/launcher.rs`, `process/monitor.rs`, `process/assembly.rs`, `machine.rs` and `vcpu.rs`.
//!
//! The same machine with devices of the caller's choice, in the caller's process, is [`standalone`].
//!
//! Everything that comes from a guest is hostile, and the owner does not trust a monitor either.

mod devices;
mod error;
mod events;
mod fatal;
mod host;
mod jail;
mod machine;
mod memory;
mod process;
mod seccomp;
pub mod standalone;
mod state;
mod statistics;
mod threads;
mod vcpu;
mod x86;

#[cfg(feature = "fuzzing")]
pub use devices::fuzzing;
pub use devices::virtio::block::{MAX_DISK_BYTES, MIN_DISK_BYTES};
pub use devices::virtio::fs::WORKSPACE_TAG;
pub use devices::virtio::vsock::SWITCHBOARD_PORT;
pub use jail::Gap;
pub use machine::{MAX_VCPUS, Stop};
pub use memory::{MAX_MEMORY_BYTES, MIN_MEMORY_BYTES, REPORTING_ORDER};
pub use process::assembly::BootConfig;
pub use process::client::{Disk, Launcher, Source, SpawnOptions, Workspace};
pub use process::handle::Monitor;
pub use process::launcher::main as launcher_main;
pub use process::messages::{Failure, FailureKind, Place, Prefetch, Saved};
pub use state::{STATE_VERSION, workspace_state};
pub use statistics::{Phase, Statistics};

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 64,
        ..Default::default()
    }
}

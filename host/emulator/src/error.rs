//! What can go wrong in choosing, preparing or running the emulated host.

use std::io;
use std::path::PathBuf;

use crate::Kvm;
use crate::qemu::{MAX_WRITABLE, PROGRAM};

/// A failure of the host itself, as opposed to one of the program that it runs.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text names no [`Choice`](crate::Choice).
    #[error("{0:?} is no host: choose auto, kvm or emulated")]
    UnknownChoice(String),

    /// This machine's KVM is needed, and cannot be used.
    #[error(
        "{}: {}; or accept a much slower host with `--host emulated`",
        .0,
        .0.fix().unwrap_or_default()
    )]
    NoKvm(Kvm),

    /// QEMU is not installed.
    #[error(
        "the emulated host needs {PROGRAM}, which is not on PATH: install the package \
         qemu-system-x86 (Debian, Ubuntu, Fedora, Arch)"
    )]
    NoQemu,

    /// The emulated host's kernel could not be fetched or stored, or the job was cancelled.
    #[error("cannot prepare the emulated host")]
    Prepare(#[from] keiki_toolchain::Error),

    /// The cached files could not be read.
    #[error(
        "cannot read the emulated host in {}: remove that directory to have it made again",
        directory.display()
    )]
    Cache {
        /// The cache's entry.
        directory: PathBuf,
        /// What was wrong with it.
        source: io::Error,
    },

    /// The working directory, or a writable one, is not there.
    #[error("cannot share {} with the emulated host", path.display())]
    Directory {
        /// The directory, as it was given.
        path: PathBuf,
        /// What is wrong with it.
        source: io::Error,
    },

    /// The emulated machine has no room for this many shares.
    #[error(
        "the emulated host takes {MAX_WRITABLE} writable directories, not {0}: \
         name a common parent"
    )]
    TooManyWritable(usize),

    /// The instruction clock was asked of several processors.
    #[error("the instruction clock needs an emulated host with exactly one processor")]
    CountingNeedsOneCpu,

    /// This machine refused a process, thread or descriptor.
    #[error("cannot run {PROGRAM}")]
    Qemu(#[source] io::Error),

    /// The emulated host died or hung before the program started.
    #[error("the emulated host did not boot; its console ended with:\n{console}")]
    Boot {
        /// The last lines of the kernel and of QEMU, with control characters escaped.
        console: String,
    },

    /// The emulated host booted, but could not be set up for the program.
    #[error("in the emulated host: {0}")]
    Agent(String),

    /// The program could not be started.
    #[error("cannot execute {} in the emulated host", program.display())]
    Execute {
        /// The program, as it was given.
        program: PathBuf,
        /// The emulated kernel's answer.
        source: io::Error,
    },

    /// The emulated host died under the program, whose last writes may be lost.
    #[error("the emulated host crashed; its console ended with:\n{console}")]
    Crashed {
        /// The last lines of the kernel and of QEMU, with control characters escaped.
        console: String,
    },

    /// A listener could not be used, or its connections could not be carried.
    #[error("cannot carry connections into the emulated host")]
    Connections(#[source] io::Error),

    /// Some of the program's output was lost, though its reader had not gone.
    #[error("cannot write the program's output")]
    Output(#[source] io::Error),
}

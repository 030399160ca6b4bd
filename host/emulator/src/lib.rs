//! An emulated host with a working KVM, for machines that have none.
//!
//! [`choose`] decides whether a command can run on this machine's KVM. If not, an [`Emulator`]
//! runs it under Debian's kernel and the real `kvm_amd`, on a processor that QEMU emulates. The
//! command keeps its files, streams, signals, ports and exit status. See `docs/hosts.md`.
//!
//! ```no_run
//! use keiki_emulator::{Choice, Command, Emulator, Placement, choose};
//! use keiki_toolchain::Job;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! if let Placement::Emulate { .. } = choose(Choice::Auto)? {
//!     let emulator = Emulator::prepare("cache".as_ref(), &Job::unattended())?;
//!     let mut command = Command::new(std::env::current_exe()?);
//!     command.writable.push("results".into());
//!     std::process::exit(keiki_emulator::shell_status(emulator.run(&command)?).into());
//! }
//! # Ok(())
//! # }
//! ```

mod choice;
mod command;
mod console;
mod error;
mod image;
mod input;
mod inside;
pub mod kernel;
mod kvm;
mod qemu;
mod run;
mod signals;
mod tsc;

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

pub use keiki_emulator_agent::errands::{Errand, Outside};
pub use keiki_emulator_agent::tunnel::MAX_CONNECTIONS;
pub use keiki_emulator_agent::{is_inside, tsc_khz};
use keiki_toolchain::Job;

pub use crate::choice::{Choice, Placement, choose};
pub use crate::command::{Clock, Command};
pub use crate::error::Error;
use crate::image::Image;
pub use crate::inside::{has_outside, is_terminal, listener, run_errand, window_size};
pub use crate::kvm::{Extension, Flaw, Kvm, probe};
pub use crate::qemu::find_qemu;
pub use crate::tsc::INSTRUCTION_CLOCK_KHZ;

/// All that it takes to boot the emulated host.
#[derive(Debug)]
pub struct Emulator {
    qemu: PathBuf,
    image: Image,
    tsc_khz: u64,
}

impl Emulator {
    /// Finds QEMU, and the emulated host's kernel in `cache_dir`. Only the first call downloads it.
    pub fn prepare(cache_dir: &Path, job: &Job) -> Result<Self, Error> {
        Ok(Self {
            qemu: find_qemu()?,
            image: Image::get_or_build(cache_dir, job)?,
            tsc_khz: tsc::stable_khz(&cache_dir.join("emulator-tsc-khz")),
        })
    }

    /// Boots the emulated host, runs `command` in it as root, and returns how the program ended.
    ///
    /// The program has this process's standard streams. Its output, its files and what it wrote to
    /// connections are complete on return, and the processes that it left are gone.
    ///
    /// Until then this takes over the handlers of SIGHUP, SIGINT, SIGQUIT, SIGTERM and SIGWINCH,
    /// which some thread must leave unblocked. Any but the last that finds the program not running
    /// ends the run at once, with the status of a death by that signal.
    ///
    /// Several threads may call this at once. Each program then gets every signal, and they share
    /// the streams as child processes would.
    pub fn run(&self, command: &Command) -> Result<ExitStatus, Error> {
        let mut command = command.resolved()?;
        let boot = qemu::Boot {
            qemu: &self.qemu,
            kernel: &self.image.kernel(),
            initramfs: &self.image.initramfs()?,
            tsc_khz: match command.clock {
                Clock::Ordinary => self.tsc_khz,
                Clock::Instructions => tsc::INSTRUCTION_CLOCK_KHZ,
            },
        };
        let rate = boot.tsc_khz.to_string();
        command
            .env
            .push((keiki_emulator_agent::TSC_VARIABLE.into(), rate.into()));
        run::run(&boot, &command)
    }
}

/// The number that a shell would show for `status`: the exit code, or 128 plus the signal.
pub fn shell_status(status: ExitStatus) -> u8 {
    status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap_or_default()) as u8
}

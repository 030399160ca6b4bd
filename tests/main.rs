//! End-to-end tests on real guests.
//!
//! Where KVM is usable they run on it. Elsewhere this program boots the emulated host once and runs
//! itself there. They use the `python` template of the usual home, and build it if need be.

#![expect(
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used,
    reason = "this is how tests fail"
)]

mod bench;
mod budgets;
mod cells;
mod clones;
mod command_line;
mod conformance;
mod control;
mod disk;
mod exec;
mod exhaustion;
mod firecracker;
mod fixture;
mod forks;
mod intruder;
mod jail;
mod machines;
mod memory;
mod patches;
mod pool;
mod program;
mod project;
mod snapshots;
mod software;
mod vsock;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use keiki_emulator::{Choice, Command, Emulator, Placement, choose, shell_status};
use keiki_sandbox::Build;
use libtest_mimic::{Arguments, Trial};

/// Lists a module's tests. One that is left out is dead code, which the linter reports.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub(crate) const TESTS: &[(&str, fn())] =
            &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*];
    };
}
pub(crate) use tests;

fn main() -> ExitCode {
    let arguments = Arguments::from_args();
    if !arguments.list {
        // Building needs this machine's tools and network, so it comes first.
        fixture::python();
        if !keiki_emulator::is_inside() {
            firecracker::debian::files();
        }
        let choice = std::env::var("KEIKI_HOST").map_or(Choice::Auto, |it| it.parse().unwrap());
        if choose(choice).unwrap() != Placement::Here {
            return in_emulated_host(std::env::args_os().skip(1)).into();
        }
    }
    let modules = [
        bench::TESTS,
        budgets::TESTS,
        cells::TESTS,
        clones::TESTS,
        command_line::TESTS,
        conformance::TESTS,
        control::TESTS,
        disk::TESTS,
        exec::TESTS,
        exhaustion::TESTS,
        forks::TESTS,
        jail::TESTS,
        machines::TESTS,
        memory::TESTS,
        patches::TESTS,
        pool::TESTS,
        snapshots::TESTS,
        software::TESTS,
        vsock::TESTS,
        workspace::TESTS,
    ];
    let trials = modules.concat().into_iter().map(|(name, test)| {
        Trial::test(name.trim_start_matches("guests::"), move || {
            test();
            Ok(())
        })
    });
    libtest_mimic::run(&arguments, trials.chain(firecracker::trials()).collect()).exit_code()
}

/// Runs this program again in the emulated host, and returns its status.
fn in_emulated_host(args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let home = fixture::home();
    let command = Command {
        args: args.into_iter().map(Into::into).collect(),
        writable: vec![home.path().into()],
        memory_mib: 8192,
        ..Command::new(std::env::current_exe().unwrap())
    };
    let emulator = Emulator::prepare(&home.cache(), &Build::unattended()).unwrap();
    shell_status(emulator.run(&command).unwrap())
}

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

mod cells;
mod clones;
mod command_line;
mod confinement;
mod exec;
mod fixture;
mod machines;
mod software;
mod vsock;
mod workspace;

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
    if !arguments.list
        && let Some(status) = run_in_emulated_host()
    {
        return status.into();
    }
    let modules = [
        cells::TESTS,
        clones::TESTS,
        command_line::TESTS,
        confinement::TESTS,
        exec::TESTS,
        machines::TESTS,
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
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn run_in_emulated_host() -> Option<u8> {
    let choice = std::env::var("KEIKI_HOST").map_or(Choice::Auto, |it| it.parse().unwrap());
    // Building needs this machine's tools and network, so it comes first.
    fixture::python();
    if choose(choice).unwrap() == Placement::Here {
        return None;
    }
    let home = fixture::home();
    let command = Command {
        args: std::env::args_os().skip(1).collect(),
        writable: vec![home.path().into()],
        memory_mib: 8192,
        ..Command::new(std::env::current_exe().unwrap())
    };
    let emulator = Emulator::prepare(&home.cache(), &Build::unattended()).unwrap();
    Some(shell_status(emulator.run(&command).unwrap()))
}

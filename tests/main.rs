//! End-to-end tests on real guests.
//!
//! Where KVM is usable they run on it. Elsewhere this program runs itself in emulated hosts.
//! They use the stock templates of the usual home, and build them if need be.

#![expect(
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used,
    reason = "this is how tests fail"
)]

mod background;
mod bench;
mod budgets;
mod cells;
mod clones;
mod command_line;
mod conformance;
mod control;
mod disk;
mod examples;
mod exec;
mod exhaustion;
mod files;
mod firecracker;
mod fixture;
mod forks;
mod hosting;
mod intruder;
mod jail;
mod javascript;
mod machines;
mod manual;
mod memory;
mod network;
mod pages;
mod patches;
mod pool;
mod ports;
mod program;
mod project;
mod snapshots;
mod software;
mod templates;
mod terminals;
mod trail;
mod vsock;
mod workspace;

use std::process::ExitCode;

use keiki_emulator::{Choice, Placement, choose};
use keiki_sandbox::{Build, Template};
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
        if !keiki_emulator::is_inside() {
            build_what_is_needed(&arguments);
        }
        let choice = std::env::var("KEIKI_HOST").map_or(Choice::Auto, |it| it.parse().unwrap());
        if choose(choice).unwrap() != Placement::Here {
            return hosting::share_out(&arguments, &trials()).into();
        }
    }
    libtest_mimic::run(&arguments, trials()).exit_code()
}

/// This needs the machine's own tools and network.
fn build_what_is_needed(arguments: &Arguments) {
    fixture::flat_image();
    javascript::template();
    firecracker::debian::files();
    templates::images();
    if arguments.ignored || arguments.include_ignored {
        Template::open_or_build(&fixture::home(), "browser", &Build::unattended()).unwrap();
    }
}

fn trials() -> Vec<Trial> {
    let modules = [
        background::TESTS,
        bench::TESTS,
        budgets::TESTS,
        cells::TESTS,
        clones::TESTS,
        command_line::TESTS,
        conformance::TESTS,
        control::TESTS,
        disk::TESTS,
        examples::TESTS,
        exec::TESTS,
        exhaustion::TESTS,
        files::TESTS,
        forks::TESTS,
        jail::TESTS,
        javascript::TESTS,
        machines::TESTS,
        manual::TESTS,
        memory::TESTS,
        network::TESTS,
        network::tools::TESTS,
        patches::TESTS,
        pool::TESTS,
        ports::TESTS,
        snapshots::TESTS,
        software::TESTS,
        templates::TESTS,
        terminals::TESTS,
        trail::TESTS,
        vsock::TESTS,
        workspace::TESTS,
    ];
    let trials = modules.concat().into_iter().map(|(name, test)| {
        Trial::test(name.trim_start_matches("guests::"), move || {
            hosting::watched(name, test);
            Ok(())
        })
    });
    (trials.chain(firecracker::trials()).chain(heavy())).collect()
}

/// Those that only `make test-heavy` runs.
fn heavy() -> impl Iterator<Item = Trial> {
    let tests: [(_, fn()); 2] = [
        (
            "photograph",
            examples::chromium_photographs_a_page_that_its_guest_serves,
        ),
        (
            "network",
            network::tools::chromium_loads_an_admitted_page_without_its_unlisted_script,
        ),
    ];
    tests.into_iter().map(|(name, test)| {
        let trial = Trial::test(format!("heavy::browser_{name}"), move || {
            test();
            Ok(())
        });
        trial.with_ignored_flag(true)
    })
}

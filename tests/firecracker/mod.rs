//! `keiki-vmm` and `keiki-jailer`, as an orchestrator uses them.
//!
//! These tests make TAP devices and jails, so for an ordinary user they run in the emulated host.

mod booting;
pub(crate) mod debian;
mod devices;
mod differential;
mod fctools;
mod guest;
mod jailer;
mod monitor;
mod network;
mod snapshots;

use libtest_mimic::Trial;

pub(crate) fn trials() -> Vec<Trial> {
    let modules = [
        booting::TESTS,
        debian::TESTS,
        devices::TESTS,
        differential::TESTS,
        fctools::TESTS,
        jailer::TESTS,
        network::TESTS,
        snapshots::TESTS,
    ];
    let trial = |(path, test): (&'static str, fn())| {
        let name = path.trim_start_matches("guests::");
        // Reserving huge pages changes the whole machine, so that is never done to a real one.
        let can_run_here = keiki_emulator::is_inside()
            || (rustix::process::geteuid().is_root() && !name.contains("huge_pages"));
        let run = move || {
            match can_run_here {
                true => test(),
                false => assert_eq!(crate::hosting::in_emulated_host([name, "--exact"]), 0),
            }
            Ok(())
        };
        let lacks_its_peer = name.contains("differential") && differential::peer().is_none();
        let kind = if lacks_its_peer {
            "needs KEIKI_TEST_FIRECRACKER"
        } else {
            ""
        };
        Trial::test(name, run)
            .with_kind(kind)
            .with_ignored_flag(lacks_its_peer)
    };
    modules.concat().into_iter().map(trial).collect()
}

//! Sandboxes on other processors and kernels than the everyday ones: `make test-hosts`.
//!
//! Each test puts this program on a disc and boots an emulator from it. There the program finds
//! itself [`INSIDE`], and runs the [`checks`]. That takes minutes, so the tests are marked ignored.

#![expect(clippy::panic, clippy::unwrap_used, reason = "this is how tests fail")]

mod checks;
mod disc;
mod emulator;
#[expect(dead_code, reason = "shared with the tests on guests")]
#[path = "../fixture.rs"]
mod fixture;
#[expect(dead_code, reason = "shared with the tests on guests")]
#[path = "../project.rs"]
mod project;

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use libtest_mimic::{Arguments, Failed, Trial};

use crate::emulator::Emulator;

/// The variable that names the host on which this program is running.
const INSIDE: &str = "KEIKI_TEST_HOST";
/// What `init.sh` prints before the checks, and after them if all have passed.
const START: &str = "the checks begin";
const SUCCESS: &str = "the checks ended with status 0";

/// A version of Linux in Debian 12.
#[derive(Clone, Copy)]
struct Linux {
    version: &'static str,
    package: &'static str,
}

const LINUX_6_1: Linux = Linux {
    version: "6.1",
    package: "linux-image-amd64",
};
const LINUX_6_12: Linux = Linux {
    version: "6.12",
    package: "linux-image-6.12-amd64",
};

#[derive(Clone, Copy)]
struct Host {
    name: &'static str,
    emulator: Emulator,
    linux: Linux,
    /// Whether KVM may use EPT or NPT.
    has_nested_paging: bool,
}

const HOSTS: [Host; 3] = [
    Host {
        name: "amd_with_linux_6_1",
        emulator: Emulator::Qemu,
        linux: LINUX_6_1,
        has_nested_paging: true,
    },
    Host {
        name: "amd_without_nested_paging",
        emulator: Emulator::Qemu,
        linux: LINUX_6_12,
        has_nested_paging: false,
    },
    Host {
        name: "intel_with_linux_6_12",
        emulator: Emulator::Bochs,
        linux: LINUX_6_12,
        has_nested_paging: true,
    },
];

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(1);
    let inside = env::var(INSIDE).unwrap_or_default();
    let trials = match HOSTS.into_iter().find(|host| host.name == inside) {
        Some(host) => checks::trials(host),
        None => HOSTS
            .map(|host| Trial::test(host.name, move || visit(host)).with_ignored_flag(true))
            .into(),
    };
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn visit(host: Host) -> Result<(), Failed> {
    let logs = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let log = logs.join(format!("{}.log", host.name));
    fs::write(&log, "")?;
    let directory = tempfile::tempdir_in(logs)?;
    disc::make(host, directory.path());
    let ended = host.emulator.boot(directory.path(), &log);

    let console = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
    // While it boots, the kernel warns of the emulator's own flaws.
    let (_, checks) = console.split_once(START).unwrap_or_default();
    let problem = match ended {
        _ if checks.contains("Call Trace:") => "a kernel has crashed or warned".into(),
        _ if checks.contains("WRMSR(0x1d9)") => "restores fill the host's log".into(),
        _ if checks.contains(SUCCESS) => return Ok(()),
        Ok(()) => "the checks have failed".into(),
        Err(error) => format!("the checks have failed, or run out of time: {error}"),
    };
    Err(format!("{console}\n{problem}\nThe console is in {}", log.display()).into())
}

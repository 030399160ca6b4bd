//! The two emulators, each with a processor on which a real KVM runs.

use std::fs;
use std::path::Path;

use keiki_toolchain::{Error, Job, Tool};
use rustix::thread::sched_getcpu;

use crate::disc;

const MEMORY_MIB: u32 = 1024;
const TIME_LIMIT: &str = "30m";

#[derive(Clone, Copy)]
pub(crate) enum Emulator {
    /// AMD-V.
    Qemu,
    /// VT-x, as a Haswell has it.
    Bochs,
}

impl Emulator {
    pub(crate) fn kvm_module(self) -> &'static str {
        match self {
            Self::Qemu => "kvm_amd",
            Self::Bochs => "kvm_intel",
        }
    }

    pub(crate) fn kvm_options(self, nested_paging: bool) -> String {
        match self {
            Self::Qemu => format!("npt={}", u8::from(nested_paging)),
            Self::Bochs => format!("ept={}", u8::from(nested_paging)),
        }
    }

    /// Runs the disc in `directory` until it switches the machine off.
    pub(crate) fn boot(self, directory: &Path, console: &Path) -> Result<(), Error> {
        // Under this name, the path needs no quoting for either emulator.
        std::os::unix::fs::symlink(console, directory.join("console")).unwrap();
        let limited = Tool::new("timeout", "coreutils").call().dir(directory);
        let limited = limited.args(["--foreground", "--verbose", "--signal=KILL", TIME_LIMIT]);
        let call = match self {
            Self::Qemu => limited
                // Threads that run at once can lose an interrupt, and nothing would wake this host.
                .args(["taskset", "--cpu-list", &sched_getcpu().to_string()])
                .args(["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max"])
                .args(["-nodefaults", "-no-user-config", "-no-reboot"])
                .args(["-display", "none", "-serial", "file:console"])
                .args(["-m", &MEMORY_MIB.to_string(), "-cdrom", disc::FILE]),
            Self::Bochs => {
                fs::write(directory.join("bochsrc"), bochs_settings()).unwrap();
                // Debian's build starts in its debugger, and has no display that needs no terminal.
                fs::write(directory.join("debugger"), "continue\nquit\n").unwrap();
                let bochs = "exec bochs -f bochsrc -rc debugger";
                (limited.args(["script", "--quiet", "--command", bochs, "/dev/null"]))
                    .env("TERM", "vt100")
            }
        };
        call.run(&Job::unattended())
    }
}

/// Time is counted in instructions, so a run is the same however busy this machine is.
fn bochs_settings() -> String {
    format!(
        "cpu: model=corei7_haswell_4770, ips=200000000, ignore_bad_msrs=1, reset_on_triple_fault=0
clock: sync=none, time0=utc
memory: guest={MEMORY_MIB}, host={MEMORY_MIB}
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/vgabios/vgabios.bin
ata0-master: type=cdrom, path={}, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
sound: driver=dummy
speaker: enabled=0
info: action=ignore
error: action=ignore
panic: action=fatal
",
        disc::FILE
    )
}

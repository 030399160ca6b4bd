//! `keiki doctor`: what this host has and lacks, and how to mend it.

use std::env;
use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use keiki_emulator::{Choice, Placement, choose, find_qemu, probe};
use keiki_sandbox::{Home, Template, find_launcher};
use rustix::fs::{Access, access, statvfs};

use crate::units::show_size;

/// What building the kernel and the stock template takes at its peak.
const BUILD_BYTES: u64 = 4 << 30;
/// The programs and files that those builds need, and the Debian packages that hold them.
const BUILD_TOOLS: [(&str, &str); 14] = [
    ("gcc", "gcc"),
    ("make", "make"),
    ("flex", "flex"),
    ("bison", "bison"),
    ("bc", "bc"),
    ("lz4", "lz4"),
    ("xz", "xz-utils"),
    ("mmdebstrap", "mmdebstrap"),
    ("apt-get", "apt"),
    ("gpg", "gpg"),
    ("pip3", "python3-pip"),
    ("newuidmap", "uidmap"),
    ("/usr/include/gelf.h", "libelf-dev"),
    (
        "/usr/share/keyrings/debian-archive-keyring.gpg",
        "debian-archive-keyring",
    ),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Good,
    /// Sandboxes run, but something is slow or missing.
    Warning,
    /// No sandbox can run.
    Problem,
}

#[derive(Default)]
struct Report {
    text: String,
    has_problem: bool,
}

impl Report {
    fn add(&mut self, verdict: Verdict, subject: &str, finding: impl Display) {
        let mark = match verdict {
            Verdict::Good => "ok",
            Verdict::Warning => "warning",
            Verdict::Problem => "PROBLEM",
        };
        self.has_problem |= verdict == Verdict::Problem;
        self.text += &format!("{mark:8} {subject:14} {finding}\n");
    }

    fn fix(&mut self, fix: impl Display) {
        self.text += &format!("{:23} fix: {fix}\n", "");
    }

    fn require(&mut self, subject: &str, found: Result<impl Display, impl Display>) {
        match found {
            Ok(finding) => self.add(Verdict::Good, subject, finding),
            Err(error) => self.add(Verdict::Problem, subject, error),
        }
    }
}

/// The status is 1 if no sandbox can run here.
pub(crate) fn main(choice: Choice) -> Result<u8> {
    let mut report = Report::default();
    check_host(&mut report, choice);
    report.require(
        "launcher",
        find_launcher().map(|path| path.display().to_string()),
    );
    match Home::from_env() {
        Ok(home) => check_home(&mut report, &home),
        Err(error) => report.add(Verdict::Problem, "state", error),
    }
    check_tools(&mut report);
    io::stdout().write_all(report.text.as_bytes())?;
    Ok(report.has_problem.into())
}

fn check_host(report: &mut Report, choice: Choice) {
    let (kvm, placement) = (probe(), choose(choice));
    match (kvm.fix(), &placement) {
        (None, _) => report.add(Verdict::Good, "KVM", &kvm),
        (Some(fix), placement) => {
            let verdict = if placement.is_ok() {
                Verdict::Warning
            } else {
                Verdict::Problem
            };
            report.add(verdict, "KVM", &kvm);
            report.fix(fix);
        }
    }
    match placement {
        Ok(Placement::Here) => {
            check_kernel(report);
            check_jail(report);
        }
        Ok(Placement::Emulate { .. }) => {
            let usage = |qemu: std::path::PathBuf| {
                format!(
                    "sandboxes run under {}: slow, and no security boundary",
                    qemu.display()
                )
            };
            report.require("emulated host", find_qemu().map(usage));
        }
        Err(_) => {}
    }
}

fn check_kernel(report: &mut Report) {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|n| n.parse().unwrap_or(0));
    let version: (u32, u32) = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    let (verdict, finding) = match version {
        _ if version < (5, 10) => (Verdict::Problem, " is too old"),
        _ if version < (6, 11) => (
            Verdict::Warning,
            " cannot pre-fault, so clones start slower",
        ),
        _ => (Verdict::Good, ""),
    };
    report.add(
        verdict,
        "host kernel",
        format_args!("Linux {release}{finding}"),
    );
    if verdict != Verdict::Good {
        report.fix("upgrade to Linux 6.11 or later");
    }
}

fn check_jail(report: &mut Report) {
    match Home::from_env().and_then(|home| home.jail_gaps()) {
        Ok(gaps) if gaps.is_empty() => report.add(Verdict::Good, "jail", "every layer is there"),
        Ok(gaps) => {
            for gap in gaps {
                report.add(
                    Verdict::Warning,
                    "jail",
                    format_args!("no {}: {}", gap.layer, gap.reason),
                );
                report.fix(gap.fix);
            }
        }
        Err(error) => report.add(Verdict::Problem, "jail", error),
    }
}

fn check_home(report: &mut Report, home: &Home) {
    let path = home.path();
    let existing = path.ancestors().find(|it| it.exists()).unwrap_or(path);
    let free = access(existing, Access::WRITE_OK).and_then(|()| statvfs(existing));
    match free.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
        Ok(free) => {
            let verdict = if free < BUILD_BYTES {
                Verdict::Warning
            } else {
                Verdict::Good
            };
            report.add(
                verdict,
                "state",
                format_args!("{}, {} free", path.display(), show_size(free)),
            );
            if free < BUILD_BYTES {
                report.fix(format_args!(
                    "building a template takes {}",
                    show_size(BUILD_BYTES)
                ));
            }
        }
        Err(error) => {
            report.add(
                Verdict::Problem,
                "state",
                format_args!("cannot write in {existing:?}: {error}"),
            );
            report.fix("set KEIKI_HOME to a directory of your own");
        }
    }

    let names = Template::list(home).unwrap_or_default();
    if names.is_empty() {
        report.add(
            Verdict::Warning,
            "templates",
            "none is built, so the first run will be slow",
        );
        report.fix("run `keiki template build`");
    }
    for name in names {
        match Template::open(home, &name) {
            Ok(template) if template.image_bytes().is_ok() && template.kernel().is_file() => {
                report.add(Verdict::Good, "template", name);
            }
            Ok(_) => {
                report.add(
                    Verdict::Warning,
                    "template",
                    format_args!("{name} has lost its files"),
                );
                report.fix(format_args!("run `keiki template build {name}`"));
            }
            Err(error) => report.add(Verdict::Warning, "template", error),
        }
    }
}

fn check_tools(report: &mut Report) {
    let search = env::var_os("PATH").unwrap_or_default();
    let is_missing =
        |tool| !env::split_paths(&search).any(|directory| directory.join(tool).is_file());
    let missing = BUILD_TOOLS.iter().filter(|(tool, _)| is_missing(tool));
    let (tools, packages): (Vec<_>, Vec<_>) = missing.copied().unzip();
    if tools.is_empty() {
        return report.add(Verdict::Good, "build tools", "all are installed");
    }
    report.add(
        Verdict::Warning,
        "build tools",
        format_args!("missing: {}", tools.join(", ")),
    );
    report.fix(format_args!(
        "run `sudo apt-get install {}`",
        packages.join(" ")
    ));
}

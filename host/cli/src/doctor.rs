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
/// What `make` installs. Each line has a purpose, a program, file or <header>, and its Debian package.
const PACKAGES: &str = include_str!("../../../scripts/packages.txt");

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
        |tool: &str| !env::split_paths(&search).any(|directory| directory.join(tool).is_file());
    let missing = build_tools().filter(|(tool, _)| is_missing(tool));
    let (tools, packages): (Vec<_>, Vec<_>) = missing.unzip();
    if tools.is_empty() {
        return report.add(Verdict::Good, "build tools", "all are installed");
    }
    report.add(
        Verdict::Warning,
        "build tools",
        format_args!(
            "building a kernel, a stock template or a scratch disk needs {}",
            tools.join(", ")
        ),
    );
    report.fix(format_args!(
        "run `sudo apt-get install {}`",
        packages.join(" ")
    ));
}

/// Each program or file that keiki runs or reads as it builds, and the package that holds it.
fn build_tools() -> impl Iterator<Item = (String, &'static str)> {
    PACKAGES.lines().filter_map(|line| {
        let ["build", evidence, package, ..] = *Vec::from_iter(line.split_whitespace()) else {
            return None;
        };
        let tool = match evidence.strip_prefix('<') {
            Some(header) => format!("/usr/include/{}", header.trim_end_matches('>')),
            None => evidence.into(),
        };
        // A library is for compiling keiki itself, and QEMU has a line of its own in the report.
        (!tool.ends_with(".a") && !tool.starts_with("qemu")).then_some((tool, package))
    })
}

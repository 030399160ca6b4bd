//! Memory that a guest frees goes back to the host.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use keiki_sandbox::{Build, Sandbox, Snapshot};
use tempfile::TempDir;

use crate::fixture::{as_root, bare, save, sh, shell, spawn, succeeded};

crate::tests![
    what_a_job_has_freed_goes_back_in_a_clone_a_fork_and_after_a_rollback,
    a_rollback_brings_back_what_was_freed_since,
    freed_memory_is_in_no_snapshot,
    a_fresh_clone_reports_nothing,
];

const MIB: u64 = 1 << 20;
/// Takes 100 MiB, none of it zeros.
const HOG: &str = r#"perl -e '$x = "x"; $x x= 100 << 20'"#;
/// What is too little to start a report, what the CPUs keep at hand, and the kernel's caches.
const SLACK_MIB: u64 = 32;
const PATIENCE: Duration = Duration::from_secs(120);

fn booted() -> &'static Snapshot {
    static BOOTED: LazyLock<(TempDir, Snapshot)> = LazyLock::new(|| {
        let (_home, template) = bare();
        let mut machine = template.machine();
        machine.memory_bytes = 256 * MIB;
        let mut sandbox = template.boot(&machine, &Build::unattended()).unwrap();
        sh(&mut sandbox, "perl -e 1");
        report_now(&mut sandbox);
        save(&mut sandbox)
    });
    &BOOTED.1
}

fn report_now(sandbox: &mut Sandbox) {
    let flush = shell("echo 0 > /sys/module/page_reporting/parameters/flush");
    succeeded(sandbox.run(&as_root(flush)).unwrap());
}

fn private_mib(sandbox: &mut Sandbox) -> u64 {
    sandbox.statistics().unwrap().private_pages * 4096 / MIB
}

fn assert_gives_back(sandbox: &mut Sandbox) {
    let (before, deadline) = (private_mib(sandbox), Instant::now() + PATIENCE);
    sh(sandbox, HOG);
    loop {
        let after = private_mib(sandbox);
        if after <= before + SLACK_MIB {
            return println!("{before} MiB became {after}");
        }
        assert!(Instant::now() < deadline, "{before} MiB became {after}");
        // Each look pauses the machine, so some fall in the middle of a report.
        let soon = Instant::now() + Duration::from_millis(50);
        sandbox.next_event(Some(soon), &[]).unwrap();
    }
}

fn what_a_job_has_freed_goes_back_in_a_clone_a_fork_and_after_a_rollback() {
    let mut sandbox = spawn(booted());
    assert_gives_back(&mut sandbox);
    let snapshot = sandbox.snapshot().unwrap();
    assert_gives_back(&mut spawn(&snapshot));
    sandbox.rollback(&snapshot).unwrap();
    assert_gives_back(&mut sandbox);
}

/// The snapshot is too small for the sandbox to move onto it.
fn a_rollback_brings_back_what_was_freed_since() {
    let mut sandbox = spawn(booted());
    let sum = sh(
        &mut sandbox,
        "head -c 12M /dev/urandom | tee /tmp/data | cksum",
    );
    let snapshot = sandbox.snapshot().unwrap();
    for _ in 0..2 {
        let full = private_mib(&mut sandbox);
        sh(&mut sandbox, "rm /tmp/data");
        report_now(&mut sandbox);
        assert!(private_mib(&mut sandbox) + 6 < full);
        sandbox.rollback(&snapshot).unwrap();
        assert_eq!(sh(&mut sandbox, "cksum < /tmp/data"), sum);
    }
}

fn freed_memory_is_in_no_snapshot() {
    let mut sandbox = spawn(booted());
    sh(&mut sandbox, HOG);
    let (_directory, saved) = save(&mut sandbox);
    let layer = fs::metadata(saved.directory().join("memory-1")).unwrap();
    assert!(layer.blocks() * 512 < 50 * MIB, "{layer:?}");
    assert_gives_back(&mut spawn(&saved));
}

/// A report is an exit to a device, and would come two seconds after the pages were freed.
fn a_fresh_clone_reports_nothing() {
    let mut sandbox = spawn(booted());
    sh(&mut sandbox, "perl -e 'sleep 3'");
    let exits = sandbox.statistics().unwrap().device_exits;
    assert_eq!(exits.unwrap_or_default(), 0);
}

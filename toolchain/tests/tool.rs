//! Runs shell scripts as tools.

#![cfg(test)]

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use keiki_toolchain::{Call, Error, Job, Tool};

fn sh(script: &str) -> Call {
    Tool::new("sh", "dash").call().args(["-c", script])
}

/// Whether a process is gone, or is a zombie that waits for a slow PID 1.
fn has_ended(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn a_missing_tool_names_its_package() {
    let call = Tool::new("keiki-no-such-tool", "some-package").call();
    let message = call.run(&Job::unattended()).unwrap_err().to_string();
    assert!(message.starts_with("keiki-no-such-tool is missing: install the package some-package"));
}

#[test]
fn a_failure_shows_the_end_of_both_streams() {
    let error = sh("seq 1000; echo why >&2; exit 3").run(&Job::unattended());
    let message = error.unwrap_err().to_string();
    assert!(message.starts_with("sh failed (exit status: 3)"));
    assert!(message.ends_with("  999\n  1000\n  why"), "{message}");
    assert_eq!(message.lines().count(), 21);
}

#[test]
fn output_is_kept_apart_from_the_log() {
    let output = sh("echo data; echo noise >&2").output(&Job::unattended());
    assert_eq!(output.unwrap(), b"data\n");
}

#[test]
fn an_isolated_tool_sees_none_of_the_environment() {
    let call = sh("echo \"$ARCH,$CARGO\"").env("ARCH", "arm").isolated();
    assert_eq!(call.output(&Job::unattended()).unwrap(), b",\n");
}

#[test]
fn cancelling_ends_descendants_that_ignore_signals() {
    let cancel = AtomicBool::new(false);
    let mut pid = String::new();
    let script = sh("trap '' INT TERM HUP; sleep 600 & echo $!; wait");
    let result = script.watch(&Job::new(&cancel, &|_| {}), |line| {
        line.clone_into(&mut pid);
        cancel.store(true, Ordering::Relaxed);
    });
    assert!(matches!(result, Err(Error::Cancelled)));
    assert!(has_ended(&pid));
}

#[test]
fn a_process_left_in_the_background_ends_with_its_tool() {
    let output = sh("sleep 600 & printf $!").output(&Job::unattended());
    assert!(has_ended(str::from_utf8(&output.unwrap()).unwrap()));
}

//! A live monitor, seen from outside.

use std::fs;

use crate::fixture::{sandbox, sh};

crate::tests![every_thread_of_a_monitor_is_under_seccomp];

fn every_thread_of_a_monitor_is_under_seccomp() {
    let mut sandbox = sandbox();
    sh(&mut sandbox, "ls /workspace");
    let mut names = Vec::new();
    for thread in fs::read_dir(format!("/proc/{}/task", sandbox.pid())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let name = status.lines().next().unwrap().trim_start_matches("Name:\t");
        // KVM's own worker is listed among the threads, and never leaves the kernel.
        if !name.starts_with("kvm-") {
            assert!(
                status.contains("Seccomp:\t2") && status.contains("NoNewPrivs:\t1"),
                "{status}"
            );
            names.push(name.to_owned());
        }
    }
    assert_eq!(names, ["keiki-launcher", "vcpu0", "workspace"]);
}

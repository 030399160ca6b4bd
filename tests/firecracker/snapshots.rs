//! Snapshots in Firecracker's two files.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::{Value, json};

use super::guest::Guest;
use super::monitor::{Monitor, until};
use crate::fixture::{pattern, repository};

crate::tests![
    diffs_hold_what_the_guest_and_its_devices_wrote,
    a_machine_that_straddles_the_hole_comes_back,
    every_device_carries_on_in_a_copy,
    a_refused_load_leaves_the_monitor_ready_for_another,
    a_handler_serves_the_memory,
    a_handler_serves_huge_pages,
];

/// Pauses the machine, and leaves it so.
pub(super) fn save(monitor: &Monitor, kind: &str, memory: &str) {
    monitor.set_state("Paused");
    monitor.send(
        "PUT /snapshot/create",
        json!({"snapshot_type": kind, "snapshot_path": "state", "mem_file_path": memory}),
    );
}

fn load_body(source: &Monitor, memory: &str, more: Value) -> Value {
    let backend = json!({"backend_type": "File", "backend_path": source.path(memory)});
    let mut body =
        json!({"snapshot_path": source.path("state"), "mem_backend": backend, "resume_vm": true});
    body.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    body
}

pub(super) fn load(copy: &Monitor, source: &Monitor, memory: &str, more: Value) {
    copy.send("PUT /snapshot/load", load_body(source, memory, more));
}

fn stored_mib(monitor: &Monitor, name: &str) -> u64 {
    monitor.path(name).metadata().unwrap().blocks() >> 11
}

fn diffs_hold_what_the_guest_and_its_devices_wrote() {
    let monitor = Monitor::new();
    fs::write(monitor.path("disk"), pattern(2 << 20)).unwrap();
    monitor.send(
        "PUT /machine-config",
        json!({"vcpu_count": 1, "mem_size_mib": 96, "track_dirty_pages": true}),
    );
    monitor.send(
        "PUT /drives/a",
        json!({"drive_id": "a", "path_on_host": monitor.path("disk"), "is_root_device": false}),
    );
    let mut guest = Guest::boot(&monitor);
    // The huge pages of a tmpfs would hide a file's holes, and this one has none.
    let sparse = tempfile::tempdir_in("/dev/shm").unwrap();
    std::os::unix::fs::symlink(sparse.path().join("diff"), monitor.path("diff")).unwrap();
    monitor.assert_refuses(
        "PUT /snapshot/create",
        json!({"snapshot_path": "state", "mem_file_path": "merged"}),
        "paused",
    );

    for script in [
        "true",
        "exec 3</dev/vda; cat <&3 >/dev/null; sleep 999 &",
        "echo kept > /tmp/file",
    ] {
        monitor.set_state("Resumed");
        guest.sh(script);
        monitor.set_state("Paused");
        monitor.assert_refuses("PUT /snapshot/create", json!({"snapshot_type": "Diff", "snapshot_path": "state", "mem_file_path": "/dev/full"}), "memory file");
        save(&monitor, "Diff", "merged");
    }
    save(&monitor, "Full", "whole");
    assert!(fs::read(monitor.path("merged")).unwrap() == fs::read(monitor.path("whole")).unwrap());

    let copy = Monitor::new();
    load(
        &copy,
        &monitor,
        "merged",
        json!({"track_dirty_pages": true, "vsock_override": {"uds_path": "other"}}),
    );
    assert_eq!(Guest::at(&copy.path("other")).sh("cat /tmp/file"), "kept");
    save(&copy, "Diff", monitor.path("diff").to_str().unwrap());
    assert!(
        monitor.path("diff").metadata().unwrap().len() == 96 << 20
            && stored_mib(&monitor, "diff") < 16
    );

    monitor.set_state("Resumed");
    assert_eq!(guest.sh("echo the source goes on"), "the source goes on");
}

fn a_machine_that_straddles_the_hole_comes_back() {
    for tracks in [false, true] {
        let monitor = Monitor::new();
        monitor.send(
            "PUT /machine-config",
            json!({"vcpu_count": 2, "mem_size_mib": 3200, "track_dirty_pages": tracks}),
        );
        let sum = Guest::boot(&monitor).sh("head -c 1M /dev/urandom | tee /tmp/file | cksum");
        save(&monitor, "Diff", "memory");
        assert!(stored_mib(&monitor, "memory") < 400);
        let copy = Monitor::new();
        load(&copy, &monitor, "memory", json!({}));
        assert_eq!(Guest::at(&copy.path("vsock")).sh("cksum < /tmp/file"), sum);
    }
}

fn every_device_carries_on_in_a_copy() {
    let (monitor, copy) = (Monitor::new(), Monitor::new());
    for it in [&monitor, &copy] {
        fs::write(it.path("disk"), pattern(1 << 20)).unwrap();
        fs::create_dir_all(it.path("shared/logs")).unwrap();
    }
    monitor.send("PUT /drives/a", json!({"drive_id": "a", "path_on_host": "disk", "is_root_device": false, "io_engine": "Async"}));
    monitor.send(
        "PUT /balloon",
        json!({"amount_mib": 4, "deflate_on_oom": false, "stats_polling_interval_s": 1}),
    );
    monitor.send("PUT /entropy", json!({}));
    monitor.send(
        "PUT /fs/work",
        json!({"fs_id": "work", "path_on_host": "shared"}),
    );
    let mut guest = Guest::boot(&monitor);
    guest.mount("work", "/mnt");
    guest.sh(
        "cd /mnt/logs; exec 3>log; echo before >&3
         (until test -e /tmp/go; do dd if=/dev/vda of=/dev/null iflag=direct bs=64k; done; echo after >&3; ls . >/tmp/done) 2>/dev/null &",
    );
    save(&monitor, "Full", "memory");
    fs::copy(
        monitor.path("shared/logs/log"),
        copy.path("shared/logs/log"),
    )
    .unwrap();

    load(
        &copy,
        &monitor,
        "memory",
        json!({"resume_vm": false, "clock_realtime": true}),
    );
    assert_eq!(
        (&copy.get("/")["state"], copy.get("/vm/config")),
        (&json!("Paused"), monitor.get("/vm/config"))
    );
    copy.set_state("Resumed");
    let mut guest = Guest::at(&copy.path("vsock"));
    assert_eq!(guest.sh("touch /tmp/go; until test -s /tmp/done; do sleep 0.1; done; cat /tmp/done; head -c 999 /dev/hwrng | wc -c"), "log\n999");
    assert_eq!(
        [&monitor, &copy].map(|it| it.read("shared/logs/log")),
        ["before\n", "before\nafter\n"]
    );
    copy.send("PATCH /balloon", json!({"amount_mib": 8}));
    until(|| {
        (copy.get("/balloon/statistics")["actual_mib"] == 8
            && copy.metric("balloon", "stats_updates_count") > 1)
            .then_some(())
    });
}

fn a_refused_load_leaves_the_monitor_ready_for_another() {
    let (monitor, copy) = (Monitor::new(), Monitor::new());
    Guest::boot(&monitor).sh("true");
    save(&monitor, "Diff", "memory");
    fs::write(monitor.path("short"), [0; 4096]).unwrap();
    for (memory, more, complaint) in [
        ("short", json!({}), "has 4096 bytes"),
        ("absent", json!({}), "absent"),
        (
            "memory",
            json!({"snapshot_path": monitor.path("short")}),
            "not the state file",
        ),
        (
            "memory",
            json!({"network_overrides": [{"iface_id": "x", "host_dev_name": "y"}]}),
            "no network interface",
        ),
        (
            "memory",
            json!({"mem_backend": {"backend_type": "Uffd", "backend_path": "nobody"}}),
            "page-fault handler",
        ),
    ] {
        copy.assert_refuses(
            "PUT /snapshot/load",
            load_body(&monitor, memory, more),
            complaint,
        );
    }
    load(&copy, &monitor, "memory", json!({}));
    assert_eq!(
        Guest::at(&copy.path("vsock")).sh("echo restored"),
        "restored"
    );
}

/// `KEIKI_TEST_FAULT_HANDLER` names another handler that takes the same arguments.
fn restore_through_a_handler(huge_pages: &str) {
    let (monitor, copy) = (Monitor::new(), Monitor::new());
    monitor.send(
        "PUT /machine-config",
        json!({"vcpu_count": 1, "mem_size_mib": 96, "huge_pages": huge_pages}),
    );
    Guest::boot(&monitor).sh("echo kept > /tmp/file");
    save(&monitor, "Full", "memory");

    let mut handler = std::env::var_os("KEIKI_TEST_FAULT_HANDLER").map_or_else(
        || {
            let mut python = Command::new("/usr/bin/python3");
            python
                .arg("-S")
                .arg(repository().join("tests/firecracker/fault_handler.py"));
            python
        },
        Command::new,
    );
    let mut handler = handler
        .args([copy.path("handler"), monitor.path("memory")])
        .spawn()
        .unwrap();
    let body = load_body(
        &monitor,
        "memory",
        json!({"mem_backend": {"backend_type": "Uffd", "backend_path": "handler"}}),
    );
    until(|| {
        let answer = copy.call("PUT /snapshot/load", &body);
        assert!(
            answer.status == 204 || answer.body.contains("cannot reach the page-fault handler"),
            "{answer:?}"
        );
        (answer.status == 204).then_some(())
    });
    assert_eq!(Guest::at(&copy.path("vsock")).sh("cat /tmp/file"), "kept");
    let huge_kib =
        super::monitor::status(format!("/proc/{}/status", copy.child.id()), "HugetlbPages");
    assert_eq!(huge_kib != "0 kB", huge_pages == "2M");
    handler.kill().unwrap();
    handler.wait().unwrap();
}

fn a_handler_serves_the_memory() {
    restore_through_a_handler("None");
}

fn a_handler_serves_huge_pages() {
    assert!(keiki_emulator::is_inside());
    fs::write("/proc/sys/vm/nr_hugepages", "96").unwrap();
    restore_through_a_handler("2M");
}

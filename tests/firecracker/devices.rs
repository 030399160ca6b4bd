//! Drives, pmem, entropy, the balloon, vsock and shared directories, under a real guest's drivers.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;

use serde_json::json;

use super::guest::{Guest, dial};
use super::monitor::{Monitor, status, until};
use crate::fixture::pattern;

crate::tests![
    drives_are_written_flushed_and_resized_with_either_engine,
    a_limit_holds_a_drive_back_until_it_is_lifted,
    pmem_is_written_through_and_entropy_flows,
    the_balloon_gives_memory_back_and_reports,
    vsock_connects_both_ways,
    a_directory_is_shared_as_its_mode_says,
];

const MIB: usize = 1 << 20;

fn drives_are_written_flushed_and_resized_with_either_engine() {
    let (monitor, data) = (Monitor::new(), pattern(3 * MIB));
    fs::write(monitor.path("source"), &data).unwrap();
    for engine in ["Sync", "Async"] {
        fs::write(monitor.path(engine), vec![0; 3 * MIB]).unwrap();
        let drive = json!({"drive_id": engine, "path_on_host": engine, "is_root_device": false, "io_engine": engine, "cache_type": "Writeback"});
        monitor.send(&format!("PUT /drives/{engine}"), drive);
    }
    monitor.send("PUT /drives/root", json!({"drive_id": "root", "path_on_host": "source", "is_root_device": true, "is_read_only": true}));
    let mut guest = Guest::boot(&monitor);
    assert_ne!(guest.run("echo x > /dev/vda").outcome.status, 0);

    for (engine, disk) in [("Sync", "vdb"), ("Async", "vdc")] {
        guest.sh(&format!(
            "dd if=/dev/vda of=/dev/{disk} bs=1M conv=fsync; cmp /dev/vda /dev/{disk}"
        ));
        assert!(fs::read(monitor.path(engine)).unwrap() == data);
        let section = format!("block_{engine}");
        assert_eq!(monitor.metric(&section, "write_bytes"), 3 << 20);
        assert!(monitor.metric(&section, "flush_count") > 0);
        // More requests at once than the device takes.
        guest.sh(&format!(
            "echo 4 > /sys/block/{disk}/queue/max_sectors_kb; dd if=/dev/{disk} iflag=direct bs=3M | cmp - /dev/vda"
        ));

        fs::write(monitor.path("larger"), [&data[..], &[b'y'; MIB]].concat()).unwrap();
        monitor.send(
            &format!("PATCH /drives/{engine}"),
            json!({"drive_id": engine, "path_on_host": "larger"}),
        );
        until(|| (guest.sh(&format!("cat /sys/block/{disk}/size")) == "8192").then_some(()));
        assert_eq!(
            guest.sh(&format!(
                "dd if=/dev/{disk} iflag=direct skip=8191 | head -c 3"
            )),
            "yyy"
        );
    }
}

fn a_limit_holds_a_drive_back_until_it_is_lifted() {
    let monitor = Monitor::new();
    let limit = |size: u64, refill_time: u64| json!({"drive_id": "a", "rate_limiter": {"ops": {"size": size, "refill_time": refill_time}}});
    fs::write(monitor.path("disk"), pattern(MIB)).unwrap();
    monitor.send(
        "PUT /drives/a",
        json!({"drive_id": "a", "path_on_host": "disk", "is_root_device": false}),
    );
    let mut guest = Guest::boot(&monitor);
    monitor.send("PATCH /drives/a", limit(10, 1 << 40));
    guest.sh("dd if=/dev/vda of=/tmp/copy iflag=direct count=30 2>/dev/null &");
    until(|| (monitor.metric("block", "rate_limiter_throttled_events") > 0).then_some(()));
    assert_eq!(monitor.metric("block", "read_count"), 10);

    monitor.send("PATCH /drives/a", limit(1, 50));
    until(|| (monitor.metric("block", "read_count") == 30).then_some(()));
    monitor.send("PATCH /drives/a", limit(0, 0));
    assert!(monitor.get("/vm/config")["drives"][0]["rate_limiter"].is_null());
}

fn pmem_is_written_through_and_entropy_flows() {
    let monitor = Monitor::new();
    super::guest::configure(&monitor);
    fs::write(monitor.path("data"), [b'a'; 5000]).unwrap();
    monitor.send(
        "PUT /pmem/data",
        json!({"id": "data", "path_on_host": "data"}),
    );
    monitor.send(
        "PUT /entropy",
        json!({"rate_limiter": {"bandwidth": {"size": 1000, "refill_time": 10}}}),
    );
    let mut guest = Guest::boot(&monitor);
    until(|| (guest.run("test -b /dev/pmem1").outcome.status == 0).then_some(()));
    assert_eq!(
        guest.sh("printf hello | dd of=/dev/pmem1 conv=fsync; cat /sys/block/pmem1/size"),
        "4096"
    );
    assert_eq!(monitor.read("data"), format!("hello{}", "a".repeat(4995)));

    let draw = "head -c 2000 /dev/hwrng | sha256sum";
    assert_ne!(guest.sh(draw), guest.sh(draw));
    assert!(monitor.metric("entropy", "entropy_bytes") >= 4000);
}

fn the_balloon_gives_memory_back_and_reports() {
    let monitor = Monitor::new();
    let resident_mib = || {
        status(format!("/proc/{}/status", monitor.child.id()), "RssAnon")
            .trim_end_matches(" kB")
            .parse::<u64>()
            .unwrap()
            >> 10
    };
    monitor.send(
        "PUT /machine-config",
        json!({"vcpu_count": 1, "mem_size_mib": 256}),
    );
    monitor.send("PUT /balloon", json!({"amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 1, "free_page_reporting": true}));
    let mut guest = Guest::boot(&monitor);
    guest.sh("head -c 100M /dev/zero > /tmp/ballast");
    let full = resident_mib();
    guest.sh("rm /tmp/ballast");
    until(|| (resident_mib() + 50 < full).then_some(()));
    assert!(monitor.metric("balloon", "free_page_report_freed") > 0);

    for amount in [20, 0] {
        monitor.send("PATCH /balloon", json!({"amount_mib": amount}));
        until(|| (monitor.get("/balloon/statistics")["actual_mib"] == amount).then_some(()));
    }
    let faults = || {
        monitor.get("/balloon/statistics")["minor_faults"]
            .as_u64()
            .unwrap()
    };
    let before = faults();
    guest.sh("ls /");
    until(|| (faults() > before).then_some(()));
    monitor.assert_refuses("PATCH /balloon", json!({"amount_mib": 257}), "more than");
}

fn vsock_connects_both_ways() {
    let (monitor, data) = (Monitor::new(), pattern(MIB));
    let mut guest = Guest::boot(&monitor);
    assert!(dial(&monitor.path("vsock"), 99).is_none());

    let listener = UnixListener::bind(monitor.path("vsock_52")).unwrap();
    guest.python(
        "import os, socket
new = lambda: socket.socket(socket.AF_VSOCK)
assert new().connect_ex((2, 53)) != 0
first, second = new(), new()
first.connect((2, 52)), second.connect((2, 52))
assert first.getsockname()[0] in (7, socket.VMADDR_CID_ANY)
os.fork() or second.sendall(first.makefile('rb').read())",
    );
    let [mut first, mut second] = [(); 2].map(|()| listener.accept().unwrap().0);
    first.write_all(&data).unwrap();
    drop(first);
    let mut echoed = Vec::new();
    second.read_to_end(&mut echoed).unwrap();
    assert!(echoed == data);
}

fn a_directory_is_shared_as_its_mode_says() {
    let monitor = Monitor::new();
    fs::create_dir(monitor.path("shared")).unwrap();
    monitor.send(
        "PUT /fs/rw",
        json!({"fs_id": "rw", "path_on_host": "shared", "guest_uid": 1000}),
    );
    monitor.send(
        "PUT /fs/ro",
        json!({"fs_id": "ro", "path_on_host": "shared", "is_read_only": true}),
    );
    let mut guest = Guest::boot(&monitor);
    guest.mount("rw", "/mnt");
    guest.mount("ro", "/media");
    guest.sh("echo hello > /mnt/file");
    assert_eq!(monitor.read("shared/file"), "hello\n");
    assert_eq!(
        guest.sh("stat -c %u /mnt/file /media/file; cat /media/file"),
        "1000\n0\nhello"
    );
    assert!(
        guest
            .run("touch /media/other")
            .stderr
            .text()
            .contains("Read-only")
    );
}

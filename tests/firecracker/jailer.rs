//! The jail that `keiki-jailer` makes, seen from outside.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use super::monitor::{JAILER, VMM, request, status, until};
use super::network::with_tap;
use crate::program::Exits;

crate::tests![a_daemon_gets_its_own_root_user_cgroup_namespaces_and_limits];

/// `KEIKI_TEST_JAILER` names another jailer to run `keiki-vmm` under.
pub(super) fn program() -> String {
    std::env::var("KEIKI_TEST_JAILER").unwrap_or(JAILER.into())
}

fn a_daemon_gets_its_own_root_user_cgroup_namespaces_and_limits() {
    let (base, parent) = (
        tempfile::tempdir().unwrap(),
        format!("keiki-test-{}", std::process::id()),
    );
    let root = base.path().join("keiki-vmm/vm-1/root");
    let network = std::sync::Mutex::new(None);
    with_tap("tap0", || {
        *network.lock().unwrap() = fs::File::open("/proc/thread-self/ns/net").ok()
    });
    let network = network.into_inner().unwrap().unwrap();
    let namespace = format!(
        "/proc/{}/fd/{}",
        std::process::id(),
        std::os::fd::AsRawFd::as_raw_fd(&network)
    );

    let mut jailer = Command::new(program());
    jailer.args([
        "--id",
        "vm-1",
        "--exec-file",
        VMM,
        "--uid",
        "4242",
        "--gid",
        "4343",
        "--netns",
        &namespace,
    ]);
    jailer.args([
        "--cgroup-version",
        "2",
        "--cgroup",
        "pids.max=77",
        "--parent-cgroup",
        &parent,
    ]);
    jailer
        .args([
            "--resource-limit",
            "no-file=555",
            "--daemonize",
            "--new-pid-ns",
            "--chroot-base-dir",
        ])
        .arg(base.path());
    assert!(
        jailer
            .env("SECRET", "1")
            .args(["--", "--log-path", "log"])
            .status()
            .unwrap()
            .success()
    );
    let pid: i32 = until(|| {
        fs::read_to_string(root.join("keiki-vmm.pid"))
            .ok()?
            .parse()
            .ok()
    });
    let socket = root.join("run/firecracker.socket");
    until(|| UnixStream::connect(&socket).ok());

    let again = jailer.output().unwrap();
    assert!(!again.status.success() && !again.stderr.is_empty());

    let interface = r#"{"iface_id": "a", "host_dev_name": "tap0"}"#;
    assert_eq!(
        request(&socket, "PUT /network-interfaces/a", interface).body,
        ""
    );
    assert!(request(&socket, "GET /", "").body.contains("\"vm-1\""));
    let own = |name: &str| Path::new("/proc").join(pid.to_string()).join(name);
    let read = |name| fs::read_to_string(own(name)).unwrap();
    assert_eq!(
        ["Uid", "Gid", "Groups", "CapEff", "NSpid"].map(|it| status(own("status"), it)),
        [
            "4242\t4242\t4242\t4242",
            "4343\t4343\t4343\t4343",
            "",
            "0000000000000000",
            &format!("{pid}\t1")
        ]
    );
    assert_eq!(
        (read("environ"), read("mountinfo").lines().count()),
        (String::new(), 1)
    );
    assert!(
        read("limits").contains("555") && read("cgroup").ends_with(&format!("/{parent}/vm-1\n"))
    );
    assert_eq!(
        own("root").metadata().unwrap().ino(),
        root.metadata().unwrap().ino()
    );
    for device in
        ["dev/kvm", "dev/net/tun", "dev/urandom"].map(|it| root.join(it).metadata().unwrap())
    {
        assert!(device.file_type().is_char_device() && device.uid() == 4242);
    }

    let (pid, cgroup) = (
        Pid::from_raw(pid).unwrap(),
        Path::new("/sys/fs/cgroup").join(parent),
    );
    assert_eq!(
        fs::read_to_string(cgroup.join("vm-1/pids.max")).unwrap(),
        "77\n"
    );
    let exits = Exits::new([pid]);
    kill_process(pid, Signal::KILL).unwrap();
    exits.wait();
    until(|| fs::remove_dir(cgroup.join("vm-1")).ok());
    fs::remove_dir(cgroup).unwrap();
}

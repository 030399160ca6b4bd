//! A guest that was not built for keiki: Debian's cloud kernel, its initramfs, and an ext4 root.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use keiki_sandbox::Build;
use keiki_toolchain::debian::{self, Archive};
use keiki_toolchain::{Error, Tool, cache, fingerprint};
use serde_json::json;

use super::monitor::{Monitor, VMM};
use super::network::{serve, with_tap};
use super::snapshots::{load, save};
use crate::fixture::home;

crate::tests![the_cloud_kernel_finds_its_devices_and_leaves_a_clean_root];

const SCRIPT: &str = include_str!("debian.sh");
const SUITE: &str = "trixie";

/// The directory of its files. Making them needs the network, so the first call must be outside the
/// emulated host.
pub(crate) fn files() -> PathBuf {
    let (name, job) = (
        format!("test-debian-{}", fingerprint([SCRIPT, SUITE])),
        Build::unattended(),
    );
    let build = |shop: &cache::Workshop| -> Result<(), Error> {
        fs::write(
            shop.scratch.join("sources.list"),
            Archive::new(SUITE)?.sources_list(),
        )
        .unwrap();
        fs::write(
            shop.scratch.join("apt.conf"),
            debian::network_settings(&job)?,
        )
        .unwrap();
        let shell = Tool::new("sh", "dash").call().dir(&shop.scratch);
        shell
            .args(["-c", SCRIPT, "debian.sh"])
            .arg(&shop.output)
            .arg(SUITE)
            .run(&job)
    };
    cache::get_or_build(&home().cache(), &name, &job, build).unwrap()
}

/// What a line prints at the console's shell.
fn shell(monitor: &mut Monitor, line: &str) -> String {
    monitor.type_in(&format!("echo '<'out; {line}; echo out'>'\n"));
    monitor.expect("<out\n");
    monitor.expect("out>").trim().into()
}

fn the_cloud_kernel_finds_its_devices_and_leaves_a_clean_root() {
    let (files, disks) = (files(), tempfile::tempdir().unwrap());
    let root = disks.path().join("root.ext4");
    fs::copy(files.join("root.ext4"), &root).unwrap();
    with_tap("tap0", || {
        let (mut monitor, url) = (
            Monitor::run(VMM, &["--boot-timer"]),
            serve(b"from the host".into()),
        );
        let arguments = "console=ttyS0 quiet reboot=k panic=-1 init=/bin/sh net.ifnames=0 cryptomgr.notests nowatchdog";
        monitor.send("PUT /boot-source", json!({"kernel_image_path": files.join("vmlinuz"), "initrd_path": files.join("initrd.img"), "boot_args": arguments}));
        monitor.send(
            "PUT /machine-config",
            json!({"vcpu_count": 2, "mem_size_mib": 320}),
        );
        monitor.send("PUT /drives/root", json!({"drive_id": "root", "path_on_host": root, "is_root_device": true, "cache_type": "Writeback"}));
        monitor.send(
            "PUT /network-interfaces/eth0",
            json!({"iface_id": "eth0", "host_dev_name": "tap0"}),
        );
        monitor.send(
            "PUT /mmds/config",
            json!({"network_interfaces": ["eth0"], "ipv4_address": "169.254.7.9"}),
        );
        monitor.send("PUT /mmds", json!({"name": "from the metadata"}));
        monitor.act("InstanceStart");
        monitor.expect("\n# ");

        assert_eq!(shell(&mut monitor, "nproc"), "2");
        shell(
            &mut monitor,
            "busybox ip address add 169.254.7.2/16 dev eth0; busybox ip link set eth0 up",
        );
        shell(
            &mut monitor,
            &format!("busybox wget -qO /fetched {url}; cp -a /etc /copy; rm -r /copy/apt"),
        );
        assert_eq!(
            shell(&mut monitor, "busybox wget -qO- http://169.254.7.9/name"),
            "from the metadata"
        );
        shell(
            &mut monitor,
            "busybox devmem 0xc0000000 8 123; modprobe vmgenid",
        );
        assert!(monitor.read("log").contains("] Guest-boot-time = "));

        save(&monitor, "Diff", "memory");
        monitor.child.kill().unwrap();
        monitor.child.wait().unwrap();
        let mut copy = Monitor::new();
        load(&copy, &monitor, "memory", json!({}));
        let reseeded = shell(
            &mut copy,
            "until dmesg | grep 'virtual machine fork'; do :; done",
        );
        assert!(reseeded.contains("crng reseeded"), "{reseeded}");
        assert_eq!(shell(&mut copy, "mount -o remount,ro /"), "");
        copy.act("SendCtrlAltDel");
        assert_eq!(copy.exit_code(), Some(0));
    });
    let e2fsprogs = |program: &str, args: &[&str]| {
        Command::new(format!("/sbin/{program}"))
            .args(args)
            .arg(&root)
            .output()
            .unwrap()
    };
    let checked = e2fsprogs("e2fsck", &["-fn"]);
    assert!(
        checked.status.success(),
        "{}",
        String::from_utf8_lossy(&checked.stdout)
    );
    assert_eq!(
        e2fsprogs("debugfs", &["-R", "cat /fetched"]).stdout,
        b"from the host"
    );
}

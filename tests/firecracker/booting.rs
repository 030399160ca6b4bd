//! Kernels, CPUs, confinement, and how the process ends.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::guest::{Guest, boot_files, configure};
use super::monitor::{Monitor, VMM, until};
use crate::fixture::flat_image;
use crate::pages::block;
use crate::program::run;
use crate::project::on_host;
use crate::templates::images;

crate::tests![
    a_failed_start_can_be_mended_and_every_kind_of_kernel_boots,
    a_configuration_file_boots_without_an_api_and_outlives_its_parent,
    the_cpu_is_as_its_template_and_smt_say,
    every_thread_is_confined_and_a_hangup_has_its_exit_code,
    the_console_can_go_to_a_file_at_a_limited_rate,
    the_manuals_commands_boot_a_guest_that_shares_a_directory,
];

fn a_failed_start_can_be_mended_and_every_kind_of_kernel_boots() {
    let files = boot_files();
    let mut without_pvh = fs::read(&files.kernel).unwrap();
    let note = without_pvh
        .windows(8)
        .position(|it| it == b"\x12\0\0\0Xen\0")
        .unwrap();
    without_pvh[note] = 0x7f;
    for kernel in [
        without_pvh,
        fs::read(files.kernel.with_file_name("bzImage")).unwrap(),
    ] {
        let mut monitor = Monitor::new();
        configure(&monitor);
        let mut source = monitor.get("/vm/config")["boot-source"].take();
        source["kernel_image_path"] = "kernel".into();
        fs::write(monitor.path("kernel"), "no kernel").unwrap();
        monitor.send("PUT /boot-source", source);
        monitor.assert_refuses(
            "PUT /actions",
            json!({"action_type": "InstanceStart"}),
            "neither an ELF",
        );
        assert_eq!(monitor.get("/")["state"], "Not started");

        fs::write(monitor.path("kernel"), kernel).unwrap();
        monitor.act("InstanceStart");
        Guest::at(&monitor.path("vsock")).python("import ctypes, os, time\nos.fork() or time.sleep(0.5) or ctypes.CDLL(None).reboot(0x1234567)");
        assert_eq!(monitor.exit_code(), Some(0));
        assert!(monitor.read("log").ends_with("exit_code=0\n"));
    }
}

fn a_configuration_file_boots_without_an_api_and_outlives_its_parent() {
    let (directory, files) = (tempfile::tempdir().unwrap(), boot_files());
    let path = |name| directory.path().join(name);
    let config = json!({
        "boot-source": {"kernel_image_path": files.kernel, "initrd_path": "initramfs", "boot_args": files.command_line + " -- word"},
        "pmem": [{"id": "root", "path_on_host": flat_image(), "read_only": true, "root_device": true}],
        // firecracker-containerd leaves the address at zero.
        "vsock": {"guest_cid": 0, "uds_path": "vsock"},
        "balloon": null,
    });
    fs::write(
        path("config"),
        format!("\u{feff}{config:#}").replace('\n', "\r\n"),
    )
    .unwrap();
    fs::write(path("initramfs"), files.initramfs).unwrap();
    fs::copy(VMM, path("firecracker")).unwrap();
    let parent = "./firecracker --no-api --config-file config --enable-pci >log 2>&1 & echo $!";
    let output = Command::new("sh")
        .args(["-c", parent])
        .current_dir(&directory)
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let pid = Pid::from_raw(
        String::from_utf8(output.stdout)
            .unwrap()
            .trim()
            .parse()
            .unwrap(),
    )
    .unwrap();

    until(|| std::os::unix::net::UnixStream::connect(path("vsock")).ok());
    let line = Guest::at(&path("vsock")).sh("cat /proc/cmdline");
    kill_process(pid, Signal::KILL).unwrap();
    assert!(
        line.contains(" root=/dev/pmem0 ro virtio_mmio.device=") && line.ends_with("-- word"),
        "{line}"
    );
    assert!(
        fs::read_to_string(path("log"))
            .unwrap()
            .contains("--enable-pci has no effect")
    );
}

fn the_cpu_is_as_its_template_and_smt_say() {
    let monitor = Monitor::new();
    monitor.send(
        "PUT /machine-config",
        json!({"vcpu_count": 4, "mem_size_mib": 128, "smt": true}),
    );
    configure(&monitor);
    for (template, complaint) in [
        (json!({"kvm_capabilities": ["9999"]}), "capability 9999"),
        (
            json!({"msr_modifiers": [{"addr": "0x12345", "bitmap": "0b1"}]}),
            "MSR 0x12345",
        ),
        (
            json!({"cpuid_modifiers": [{"leaf": "0x999", "subleaf": "0x0", "flags": 0, "modifiers": []}]}),
            "CPUID 0x999.0",
        ),
    ] {
        monitor.send("PUT /cpu-config", template);
        monitor.assert_refuses(
            "PUT /actions",
            json!({"action_type": "InstanceStart"}),
            complaint,
        );
    }
    let brand =
        json!({"register": "eax", "bitmap": format!("0b{:032b}", u32::from_le_bytes(*b"Tiny"))});
    monitor.send(
        "PUT /cpu-config",
        json!({
            "kvm_capabilities": ["0", "!56"],
            "cpuid_modifiers": [{"leaf": "0x80000002", "subleaf": "0x0", "flags": 0, "modifiers": [brand]}],
            // The revision of the microcode, where AMD's and Intel's CPUs have it.
            "msr_modifiers": [{"addr": "0x8b", "bitmap": format!("0b{:064b}", 0x77_0000_0077_u64)}],
        }),
    );
    monitor.act("InstanceStart");
    let cpus = Guest::at(&monitor.path("vsock"))
        .sh("cat /proc/cpuinfo /sys/devices/system/cpu/cpu3/topology/thread_siblings_list");
    assert!(
        cpus.contains("model name\t: Tiny")
            && cpus.contains("microcode\t: 0x77")
            && cpus.ends_with("2-3"),
        "{cpus}"
    );
}

fn every_thread_is_confined_and_a_hangup_has_its_exit_code() {
    for (args, mode) in [(&[][..], "2"), (&["--no-seccomp"], "0")] {
        let mut monitor = Monitor::run(VMM, args);
        Guest::boot(&monitor);
        let own = monitor
            .threads()
            .into_iter()
            .filter(|(name, _)| !name.starts_with("kvm-"));
        assert_eq!(
            Vec::from_iter(own),
            ["fc_api", "fc_vcpu 0", "keiki-vmm"].map(|name| (name.into(), mode.into()))
        );

        // As a debugger, a freezer or a shell's job control does.
        let pid = Pid::from_child(&monitor.child);
        kill_process(pid, Signal::STOP).unwrap();
        rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::UNTRACED).unwrap();
        kill_process(pid, Signal::CONT).unwrap();
        assert_eq!(Guest::at(&monitor.path("vsock")).sh("echo alive"), "alive");

        kill_process(pid, Signal::HUP).unwrap();
        assert_eq!(monitor.exit_code(), Some(156));
        assert!(
            monitor
                .read("metrics")
                .lines()
                .last()
                .unwrap()
                .contains("\"sighup\":1")
        );
    }
}

fn the_console_can_go_to_a_file_at_a_limited_rate() {
    let monitor = Monitor::new();
    monitor.send("PUT /serial", json!({"serial_out_path": "console", "rate_limiter": {"size": 1000, "refill_time": 1u64 << 40}}));
    Guest::boot(&monitor).sh("head -c 1500 /dev/zero | tr '\\0' x > /dev/ttyS0");
    until(|| (monitor.metric("uart", "rate_limiter_dropped_bytes") >= 500).then_some(()));
    assert!(monitor.read("console").len() == 1000 && monitor.read("console").ends_with("xxx"));
}

fn the_manuals_commands_boot_a_guest_that_shares_a_directory() {
    let directory = tempfile::tempdir().unwrap();
    let (kernel, archive) = (boot_files().kernel, images().join("shell.tar.gz"));
    let prepare = format!(
        r"ln -s {kernel:?} vmlinux; mkdir -p root/dev root/mnt work; tar -xf {archive:?} -C root
        echo the guest is up >work/news
        printf '#!/bin/sh\nmount -t virtiofs work /mnt; cat /mnt/news >/dev/kmsg; reboot -f\n' >root/etc/init
        chmod +x root/etc/init; /sbin/mke2fs -q -t ext4 -d root root.ext4 16M"
    );
    on_host(directory.path(), &prepare);
    let [boot, share] =
        ["InstanceStart", "fs_id"].map(|it| block("docs/firecracker.md", it).script);
    let (configure, start) = boot.rsplit_once('\n').unwrap();
    let share = share.replace("/srv", directory.path().to_str().unwrap());
    let programs = Path::new(VMM).parent().unwrap().display();
    let script = format!("PATH={programs}:$PATH\n{configure}\n{share}\n{start}\nwait $!");
    let mut shell = Command::new("timeout");
    shell.args(["600", "bash", "-ec", &script]);
    let (status, console, stderr) = run(shell.current_dir(&directory).stdin(Stdio::null()));
    assert!(
        status == Some(0) && console.contains("the guest is up"),
        "{console}{stderr}"
    );
}

//! keiki's own kernel, image and init as a guest of a monitor with Firecracker's API.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::LazyLock;

use keiki_sandbox::{BootFiles, Job, Output, Peer, Template};
use serde_json::json;

use super::monitor::{Monitor, until};
use crate::fixture::{as_root, python, shell, succeeded};

static TEMPLATE: LazyLock<Template> = LazyLock::new(python);

pub(super) fn boot_files() -> BootFiles {
    TEMPLATE.boot_files(&TEMPLATE.machine()).unwrap()
}

/// Gives the monitor all that the guest needs.
pub(super) fn configure(monitor: &Monitor) {
    let files = boot_files();
    fs::write(monitor.path("initramfs"), files.initramfs).unwrap();
    monitor.send(
        "PUT /boot-source",
        json!({"kernel_image_path": files.kernel, "initrd_path": "initramfs", "boot_args": files.command_line}),
    );
    monitor.send(
        "PUT /pmem/root",
        json!({"id": "root", "path_on_host": crate::fixture::flat_image(), "read_only": true}),
    );
    monitor.send("PUT /vsock", json!({"guest_cid": 7, "uds_path": "vsock"}));
}

/// A stream to a port of the guest, if something listens there.
pub(super) fn dial(vsock: &Path, port: u32) -> Option<UnixStream> {
    let mut stream = UnixStream::connect(vsock).unwrap();
    stream
        .write_all(format!("CONNECT {port}\n").as_bytes())
        .unwrap();
    let (mut line, mut byte) = (Vec::new(), [0]);
    while byte != *b"\n" {
        stream.read_exact(&mut byte).ok()?;
        line.extend(byte);
    }
    assert!(line.starts_with(b"OK "));
    Some(stream)
}

/// A connection to its init.
pub(super) struct Guest(Peer<'static>);

impl Guest {
    /// Adds the guest to the monitor's other devices, and boots it.
    pub(super) fn boot(monitor: &Monitor) -> Self {
        configure(monitor);
        monitor.act("InstanceStart");
        Self::at(&monitor.path("vsock"))
    }

    pub(super) fn at(vsock: &Path) -> Self {
        Self(Peer::new(&TEMPLATE, until(|| dial(vsock, Peer::PORT))).unwrap())
    }

    pub(super) fn run(&mut self, script: &str) -> Output {
        self.0.run(&as_root(shell(script))).unwrap()
    }

    /// What a script prints, as root.
    #[track_caller]
    pub(super) fn sh(&mut self, script: &str) -> String {
        succeeded(self.run(&format!("set -e; {script}")))
            .stdout
            .text()
            .trim_end()
            .into()
    }

    /// The image has no `mount` program.
    pub(super) fn mount(&mut self, tag: &str, place: &str) {
        self.python(&format!("import ctypes; assert ctypes.CDLL(None).mount(b'{tag}', b'{place}', b'virtiofs', 0, None) == 0"));
    }

    #[track_caller]
    pub(super) fn python(&mut self, code: &str) -> String {
        let output = self
            .0
            .run(&as_root(Job::command(["python3", "-Sc", code])))
            .unwrap();
        succeeded(output).stdout.text().trim_end().into()
    }
}

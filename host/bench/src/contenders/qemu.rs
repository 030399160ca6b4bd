//! QEMU's microvm with every legacy device off, as a second peer for boot.
//!
//! It has no virtio-pmem without PCI, so its root is virtio-blk. Its vsock is the host kernel's,
//! which takes `/dev/vhost-vsock`.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use keiki_sandbox::Peer;
use socket2::{Domain, SockAddr, Socket, Type};
use tempfile::TempDir;

use super::process::{PeerGuest, Process, absolute, new_directory, stage};
use super::{Contender, Guest};
use crate::error::Context;
use crate::{Result, Settings};

const NAME: &str = "qemu";
const MACHINE: &str = "microvm,acpi=off,pit=off,pic=on,rtc=off,x-option-roms=on,ioapic2=off";
const ANY_CID: u32 = u32::MAX;

pub(super) struct Qemu<'a> {
    settings: &'a Settings,
    program: PathBuf,
    kernel: PathBuf,
    command_line: String,
    initramfs: (TempDir, PathBuf),
}

impl<'a> Qemu<'a> {
    pub(super) fn new(settings: &'a Settings, program: &Path) -> Result<Self> {
        let files = settings.template.boot_files(&settings.boot_machine)?;
        Ok(Self {
            settings,
            program: absolute(program)?,
            kernel: absolute(&files.kernel)?,
            command_line: files.command_line + " keiki.root=/dev/vda",
            initramfs: stage(&files.initramfs)?,
        })
    }
}

impl Contender for Qemu<'_> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn start(&self) -> Result<Box<dyn Guest + '_>> {
        let Settings {
            template,
            boot_machine: machine,
            ..
        } = self.settings;
        let ready = vsock()?;
        (ready
            .bind(&SockAddr::vsock(ANY_CID, Peer::READY_PORT))
            .and_then(|()| ready.listen(1)))
        .cannot("listen on vsock for QEMU's guest")?;
        // Addresses are the whole host's, and QEMU fails if this one is taken.
        let cid = (1 << 30) + std::process::id();
        let image = template.image().to_string_lossy().replace(',', ",,");
        let mut command = Command::new(&self.program);
        (command.args(["-machine", MACHINE, "-accel", "kvm", "-cpu", "host"]))
            .args([
                "-nodefaults",
                "-no-user-config",
                "-no-reboot",
                "-display",
                "none",
            ])
            .args([
                "-serial",
                "stdio",
                "-global",
                "virtio-mmio.force-legacy=false",
            ])
            .args(["-m", &format!("{}M", machine.memory_bytes >> 20)])
            .args([
                "-smp",
                &machine.cpus.to_string(),
                "-append",
                &self.command_line,
            ])
            .args([
                "-drive",
                &format!("id=root,if=none,format=raw,readonly=on,file.locking=off,file={image}"),
            ])
            .args(["-device", "virtio-blk-device,drive=root"])
            .args(["-device", &format!("vhost-vsock-device,guest-cid={cid}")])
            .arg("-kernel")
            .arg(&self.kernel)
            .arg("-initrd")
            .arg(&self.initramfs.1);
        let process = Process::spawn(NAME, &mut command, new_directory()?)?;
        process.wait_for(&ready)?;

        let dial = move |_: &Process, port| {
            let socket = vsock()?;
            socket
                .connect(&SockAddr::vsock(cid, port))
                .cannot("reach QEMU's guest")?;
            Ok(UnixStream::from(OwnedFd::from(socket)))
        };
        Ok(Box::new(PeerGuest {
            peer: Peer::new(template, dial(&process, Peer::PORT)?)?,
            process,
            dial: Box::new(dial),
            marks: Vec::new(),
        }))
    }

    fn files(&self) -> PathBuf {
        self.kernel.clone()
    }
}

fn vsock() -> Result<Socket> {
    Socket::new(Domain::VSOCK, Type::STREAM, None)
        .cannot("create a vsock socket; is vhost_vsock loaded?")
}

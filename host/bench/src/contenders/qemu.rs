//! QEMU's microvm with every legacy device off, as a second peer for boot and as virtiofsd's monitor.
//!
//! It has no virtio-pmem without PCI, so its root is virtio-blk. Its vsock is the host kernel's,
//! which takes `/dev/vhost-vsock`.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use keiki_sandbox::{Machine, Peer};
use socket2::{Domain, SockAddr, Socket, Type};
use tempfile::TempDir;

use super::process::{PeerGuest, Process, absolute, new_directory, stage};
use super::{Contender, Guest};
use crate::error::Context;
use crate::{Result, Settings};

const NAME: &str = "qemu";
const MACHINE: &str = "microvm,acpi=off,pit=off,pic=on,rtc=off,x-option-roms=on,ioapic2=off";
const SHARE_TAG: &str = "workspace";
const ANY_CID: u32 = u32::MAX;

pub(crate) struct Qemu<'a> {
    settings: &'a Settings,
    machine: &'a Machine,
    program: PathBuf,
    kernel: PathBuf,
    command_line: String,
    initramfs: (TempDir, PathBuf),
}

impl<'a> Qemu<'a> {
    pub(crate) fn new(
        settings: &'a Settings,
        program: &Path,
        machine: &'a Machine,
    ) -> Result<Self> {
        let files = settings.template.boot_files(machine)?;
        Ok(Self {
            settings,
            machine,
            program: absolute(program)?,
            kernel: absolute(&files.kernel)?,
            command_line: files.command_line + " keiki.root=/dev/vda",
            initramfs: stage(&files.initramfs)?,
        })
    }

    /// With the socket of a vhost-user file server, the guest mounts that as its workspace.
    pub(super) fn boot(&self, server: Option<&Path>) -> Result<PeerGuest<'a>> {
        let (template, machine) = (&self.settings.template, self.machine);
        let ready = vsock()?;
        (ready
            .bind(&SockAddr::vsock(ANY_CID, Peer::READY_PORT))
            .and_then(|()| ready.listen(1)))
        .cannot("listen on vsock for QEMU's guest")?;
        // Addresses are the whole host's, and QEMU fails if this one is taken.
        let cid = (1 << 30) + std::process::id();
        let image = option_value(&self.settings.flat_image);
        let memory = format!("{}M", machine.memory_bytes >> 20);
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
            .args(["-m", &memory, "-smp", &machine.cpus.to_string()])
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
        let mut command_line = self.command_line.clone();
        if let Some(socket) = server {
            command_line += &format!(" keiki.workspace={SHARE_TAG}");
            command
                .arg("-object")
                .arg(format!(
                    "memory-backend-memfd,id=ram,size={memory},share=on"
                ))
                .args(["-machine", "memory-backend=ram", "-chardev"])
                .arg(format!("socket,id=fs,path={}", option_value(socket)))
                .arg("-device")
                // The default queue is too short for a request of 1 MiB.
                .arg(format!(
                    "vhost-user-fs-device,chardev=fs,tag={SHARE_TAG},queue-size=1024"
                ));
        }
        command.args(["-append", &command_line]);
        let process = Process::spawn(NAME, &mut command, new_directory()?)?;
        process.wait_for(&ready)?;

        let dial = move |_: &Process, port| {
            let socket = vsock()?;
            socket
                .connect(&SockAddr::vsock(cid, port))
                .cannot("reach QEMU's guest")?;
            Ok(UnixStream::from(OwnedFd::from(socket)))
        };
        Ok(PeerGuest {
            peer: Peer::new(template, dial(&process, Peer::PORT)?)?,
            process,
            dial: Box::new(dial),
            marks: Vec::new(),
            server: None,
        })
    }
}

impl Contender for Qemu<'_> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn start(&self) -> Result<Box<dyn Guest + '_>> {
        Ok(Box::new(self.boot(None)?))
    }

    fn files(&self) -> PathBuf {
        self.kernel.clone()
    }
}

fn option_value(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

fn vsock() -> Result<Socket> {
    Socket::new(Domain::VSOCK, Type::STREAM, None)
        .cannot("create a vsock socket; is vhost_vsock loaded?")
}

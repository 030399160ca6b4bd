//! virtiofsd, serving a directory to QEMU's microvm. It has its default cache mode and sandbox.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use keiki_emulator::find_qemu;
use rustix::io::{FdFlags, fcntl_setfd};

use super::process::{Process, absolute, new_directory};
use super::{Guest, Qemu, VIRTIOFSD};
use crate::error::Context;
use crate::{Error, Result};

/// Where distributions keep it: the one in Rust, and then the one in C that came with QEMU.
const PLACES: [&str; 3] = [
    "/usr/libexec/virtiofsd",
    "/usr/lib/virtiofsd",
    "/usr/lib/qemu/virtiofsd",
];
const VSOCK_DEVICE: &str = "/dev/vhost-vsock";
const SOCKET: &str = "socket";

/// The peer of the fs suite.
#[derive(Clone, Debug)]
pub struct Virtiofsd {
    pub(crate) program: PathBuf,
    pub(crate) qemu: PathBuf,
    /// The size of its pool. With none, the thread that takes a request serves it.
    pub(crate) threads: u16,
}

impl Virtiofsd {
    /// `program`, or else the system's. Fails if this host cannot run it.
    pub fn find(program: Option<&Path>, threads: u16) -> Result<Self> {
        let lacks = |problem: String| Error::Peer {
            monitor: VIRTIOFSD,
            problem,
        };
        let installed = || PLACES.into_iter().map(Path::new).find(|it| it.is_file());
        let program = program.or_else(installed).ok_or_else(|| {
            lacks("is not installed; its package is virtiofsd or qemu-system-common".into())
        })?;
        let qemu = find_qemu().map_err(|error| lacks(format!("needs QEMU: {error}")))?;
        if !rustix::process::geteuid().is_root() {
            return Err(lacks("needs root".into()));
        }
        File::open(VSOCK_DEVICE)
            .map_err(|error| lacks(format!("needs {VSOCK_DEVICE}: {error}")))?;
        Ok(Self {
            program: absolute(program)?,
            qemu,
            threads,
        })
    }

    /// Boots a guest that has `directory` as its workspace.
    pub(crate) fn share<'a>(
        &self,
        qemu: &Qemu<'a>,
        directory: &Path,
    ) -> Result<Box<dyn Guest + 'a>> {
        // It is handed a socket that listens already, so that QEMU need not wait for it.
        let place = new_directory()?;
        let socket = place.path().join(SOCKET);
        let listener = UnixListener::bind(&socket).cannot("listen for virtiofsd")?;
        fcntl_setfd(&listener, FdFlags::empty()).cannot("hand virtiofsd its socket")?;
        let mut source = OsString::from("source=");
        source.push(directory);
        let mut command = Command::new(&self.program);
        command
            .arg(format!("--fd={}", listener.as_raw_fd()))
            .arg(format!("--thread-pool-size={}", self.threads))
            .arg("-o")
            .arg(source);
        let server = Process::spawn(VIRTIOFSD, &mut command, place)?;
        drop(listener);
        match qemu.boot(Some(&socket)) {
            Ok(mut guest) => {
                guest.server = Some(server);
                Ok(Box::new(guest))
            }
            Err(error) => Err(server.failure(&format!("has no guest, because {error}"))),
        }
    }
}

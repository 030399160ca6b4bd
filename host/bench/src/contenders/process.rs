//! A guest under a monitor that is a program of someone else's.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use keiki_sandbox::{Job, Output, Peer, printable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tempfile::TempDir;

use super::Guest;
use crate::error::Context;
use crate::sample::{Counts, Mark};
use crate::{Error, Result, host};

const LOG: &str = "log";
const PATIENCE: Timespec = Timespec {
    tv_sec: 300,
    tv_nsec: 0,
};

/// Unless a static program links this, `Command` forks to change directory, and the peer would be
/// charged for a copy of the benchmark's page tables.
#[used]
static SPAWN_IN_A_DIRECTORY: unsafe extern "C" fn(
    *mut libc::posix_spawn_file_actions_t,
    *const libc::c_char,
) -> libc::c_int = libc::posix_spawn_file_actions_addchdir_np;

/// A monitor's process, in a directory of its own. Dropping it kills the process.
pub(super) struct Process {
    monitor: &'static str,
    child: Child,
    exit: OwnedFd,
    directory: TempDir,
}

impl Process {
    pub(super) fn spawn(
        monitor: &'static str,
        command: &mut Command,
        directory: TempDir,
    ) -> Result<Self> {
        let log = File::create(directory.path().join(LOG)).cannot("create a peer's log")?;
        command.current_dir(directory.path()).stdin(Stdio::null());
        command
            .stdout(log.try_clone().cannot("share a peer's log")?)
            .stderr(log);
        let child = command.spawn().map_err(|error| Error::Peer {
            monitor,
            problem: format!("cannot be started as {:?}: {error}", command.get_program()),
        })?;
        let exit =
            pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).cannot("watch a peer")?;
        Ok(Self {
            monitor,
            child,
            exit,
            directory,
        })
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Waits until `source` is readable, unless the monitor exits first.
    pub(super) fn wait_for(&self, source: impl AsFd) -> Result<()> {
        let mut watched = [source.as_fd(), self.exit.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        poll(&mut watched, Some(&PATIENCE)).cannot("wait for a peer")?;
        match watched.map(|fd| !fd.revents().is_empty()) {
            [true, _] => Ok(()),
            [_, true] => Err(self.failure("exited")),
            _ => Err(self.failure("does not answer")),
        }
    }

    pub(super) fn failure(&self, what: &str) -> Error {
        let log = fs::read(self.path(LOG)).unwrap_or_default();
        let end = log.get(log.len().saturating_sub(800)..).unwrap_or_default();
        Error::Peer {
            monitor: self.monitor,
            problem: format!(
                "{what}; its output ended with: {}",
                printable(end.trim_ascii())
            ),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub(crate) fn new_directory() -> Result<TempDir> {
    tempfile::tempdir().cannot("create a temporary directory")
}

/// A directory that holds `initramfs`, and its path there.
pub(super) fn stage(initramfs: &[u8]) -> Result<(TempDir, PathBuf)> {
    let directory = new_directory()?;
    let path = directory.path().join("initramfs");
    fs::write(&path, initramfs).cannot("write the initramfs")?;
    Ok((directory, path))
}

pub(super) fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).cannot("find a peer's file")
}

/// Opens a stream to a vsock port of the guest.
pub(super) type Dial = Box<dyn Fn(&Process, u32) -> Result<UnixStream>>;

pub(crate) struct PeerGuest<'a> {
    pub(super) peer: Peer<'a>,
    pub(super) process: Process,
    pub(super) dial: Dial,
    pub(super) marks: Vec<Mark>,
    /// Serves its workspace, and ends after it.
    pub(super) server: Option<Process>,
}

impl Guest for PeerGuest<'_> {
    fn run(&mut self, job: &Job) -> Result<Output> {
        self.peer
            .run(job)
            .map_err(|error| self.process.failure(&format!("failed: {error}")))
    }

    fn connect(&mut self, port: u32) -> Result<UnixStream> {
        (self.dial)(&self.process, port)
    }

    fn pid(&self) -> i32 {
        self.process.child.id() as i32
    }

    fn account(&mut self) -> Result<(Vec<Mark>, Counts)> {
        Ok((self.marks.clone(), host::counts(self.pid())))
    }

    fn close(self: Box<Self>) {}
}

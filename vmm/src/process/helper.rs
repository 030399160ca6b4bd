//! A fresh process of the launcher's executable, which is told by its first message what to be.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::{Channel, Rights};
use super::messages::Failure;
use crate::error::Context;
use crate::threads::lock;

/// The process exits once this is dropped and its work is done.
#[derive(Debug)]
pub(super) struct Helper {
    channel: Mutex<Channel>,
    child: Option<Child>,
    has_gone: AtomicBool,
}

impl Helper {
    pub(super) fn start(program: &Path) -> Result<Self, Failure> {
        let (near, far) = UnixStream::pair().context("create a socket pair")?;
        let child = Command::new(program)
            .env_clear()
            .stdin(OwnedFd::from(far))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map_err(|error| Failure::other(format!("cannot start {program:?}: {error}")))?;
        Ok(Self {
            channel: Mutex::new(Channel(near)),
            child: Some(child),
            has_gone: AtomicBool::new(false),
        })
    }

    pub(super) fn pid(&self) -> u32 {
        self.child.as_ref().map_or(0, Child::id)
    }

    /// Whether it has failed to answer.
    pub(super) fn has_gone(&self) -> bool {
        self.has_gone.load(Ordering::Relaxed)
    }

    pub(super) fn ask<T: DeserializeOwned>(
        &self,
        message: &impl Serialize,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(T, Rights), Failure> {
        let channel = lock(&self.channel);
        // One that has failed may have said why before it went.
        let sent = channel.send(message, fds);
        if !sent.as_ref().is_err_and(is_closed) {
            sent.context("reach the launcher")?;
        }
        let received = channel.receive();
        self.has_gone.fetch_or(received.is_err(), Ordering::Relaxed);
        let (answer, rights): (Result<T, Failure>, _) = received.context("reach the launcher")?;
        Ok((answer?, rights))
    }
}

fn is_closed(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    matches!(error.kind(), BrokenPipe | ConnectionReset)
}

impl Drop for Helper {
    fn drop(&mut self) {
        // A launcher outlives its monitors' teardown, which is nothing for a caller to wait for.
        if let Some(mut child) = self.child.take() {
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}

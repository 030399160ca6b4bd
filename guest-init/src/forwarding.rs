//! Gives each connection that the host makes to the forwarding port a process to carry it.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use keiki_protocol::{FORWARD_PORT, Failure};
use rustix::net::{SocketFlags, accept_with};

use crate::account::Account;
use crate::command::Command;
use crate::error::{Context, Fatal};
use crate::guest::Guest;
use crate::poller::Poller;
use crate::{cgroup, sys, tool};

/// It needs no rights.
const NOBODY: &str = "65534:65534";

pub(crate) struct Forwarder {
    listener: OwnedFd,
}

impl Forwarder {
    pub(crate) fn new(poller: &mut Poller) -> Result<Self, Fatal> {
        let listener = sys::listen_on_vsock(FORWARD_PORT).or_fatal("listen on vsock")?;
        poller.watch(&listener).or_fatal("watch a descriptor")?;
        Ok(Self { listener })
    }

    pub(crate) fn accept(&self, guest: &mut Guest) {
        if guest.poller.take_input(&self.listener) {
            while let Ok(socket) = accept_with(&self.listener, SocketFlags::CLOEXEC) {
                // Without its process, the connection just closes.
                let _ = carry(&socket, guest);
            }
        }
    }
}

/// The process runs no user's code, so it stays in init's cgroup and is reaped as an orphan.
fn carry(socket: &OwnedFd, guest: &Guest) -> Result<(), Failure> {
    let command = Command::new(&tool::for_forwarding(), Account::find(NOBODY)?, None)?;
    let cgroup = File::open(cgroup::ROOT).or_fail("open init's cgroup")?;
    let descriptors = [socket.as_fd(), guest.null(), guest.null()];
    command.spawn(&descriptors, cgroup.as_fd()).map(drop)
}

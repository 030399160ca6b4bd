//! Gives each connection that the host makes to the forwarding port a process to carry it.

use std::os::fd::{AsFd, OwnedFd};

use keiki_protocol::FORWARD_PORT;
use rustix::net::{SocketFlags, accept_with};

use crate::error::{Context, Fatal};
use crate::guest::Guest;
use crate::poller::Poller;
use crate::{sys, tool};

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
                let _ = tool::start_service(
                    tool::FORWARD,
                    &[socket.as_fd(), guest.null(), guest.null()],
                );
            }
        }
    }
}

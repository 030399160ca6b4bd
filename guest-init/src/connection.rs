//! The control connection to the host.

use std::io;
use std::os::fd::OwnedFd;

use keiki_protocol::{Decoder, Event};
use rustix::net::{self, SendFlags, SocketFlags};

use crate::outbox::Outbox;
use crate::poller::{Poller, Received};

pub(crate) struct Connection {
    socket: OwnedFd,
    outbox: Outbox,
    /// The host has closed its sending side, and may still be waiting for answers.
    is_half_closed: bool,
    pub(crate) is_greeted: bool,
}

impl Connection {
    /// The newest connection that is waiting, if any. Older ones are closed.
    pub(crate) fn accept(listener: &OwnedFd, poller: &mut Poller) -> Option<Self> {
        if !poller.take_input(listener) {
            return None;
        }
        let accept =
            || net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).ok();
        let socket = std::iter::from_fn(accept).last()?;
        poller.watch(&socket).ok()?;
        Some(Self {
            socket,
            outbox: Outbox::default(),
            is_half_closed: false,
            is_greeted: false,
        })
    }

    /// Takes in what has arrived. Fails once the host can no longer be answered.
    pub(crate) fn receive(&mut self, decoder: &mut Decoder, poller: &mut Poller) -> io::Result<()> {
        self.is_half_closed =
            self.is_half_closed || poller.fill(&self.socket, decoder) == Received::End;
        if self.is_half_closed {
            // An empty write tells a host that has left from one that listens, before any job's
            // output or end is lost on it.
            net::send(&self.socket, &[], SendFlags::NOSIGNAL)?;
        }
        Ok(())
    }

    /// Queues a frame for the next flush.
    pub(crate) fn send(&mut self, event: &Event<'_>) {
        // Data is read a frame's worth at a time, and messages and lists of jobs are bounded.
        let _ = event.encode(self.outbox.backlog.tail());
    }

    pub(crate) fn flush(&mut self, poller: &mut Poller) -> io::Result<()> {
        self.outbox.flush(&self.socket, poller)
    }

    /// Whether the host is keeping up, so that more output may be queued.
    pub(crate) fn has_room(&self) -> bool {
        !self.outbox.is_blocked()
    }
}

#[cfg(test)]
impl Connection {
    /// A connection over a Unix socket, and the host's end of it.
    pub(crate) fn pair(poller: &mut Poller) -> (Self, std::os::unix::net::UnixStream) {
        let (socket, host) = std::os::unix::net::UnixStream::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        host.set_nonblocking(true).unwrap();
        poller.watch(&socket).unwrap();
        let outbox = Outbox::default();
        (
            Self {
                socket: socket.into(),
                outbox,
                is_half_closed: false,
                is_greeted: true,
            },
            host,
        )
    }
}

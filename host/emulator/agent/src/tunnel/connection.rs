//! One connection's socket at one end of the tunnel.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::mem;
use std::net::{Shutdown, TcpStream};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::set_socket_linger;

use super::wire::{Frame, Id, Wire};

/// The most that the tunnel holds of one direction of a connection.
const WINDOW_BYTES: usize = 64 << 10;

/// How far the direction from the other end to the socket has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    Flowing,
    /// Its end has arrived, and waits behind the pending bytes.
    Ending,
    Ended,
}

pub(super) struct Connection {
    id: Id,
    socket: TcpStream,
    /// The socket has had an event, so its handshake is over. A shutdown would abort that.
    established: bool,
    /// The socket at this end or the other has been reset.
    failed: bool,
    /// The bytes that we may still send.
    credit: usize,
    sent_end: bool,
    /// What has arrived, and the socket has yet to take.
    pending: VecDeque<u8>,
    /// The bytes that the socket has taken since we last gave credit.
    owed: usize,
    last_delivery: Instant,
    delivery: Delivery,
}

impl Connection {
    pub(super) fn new(id: Id, socket: TcpStream) -> Self {
        Self {
            id,
            socket,
            established: false,
            failed: false,
            credit: WINDOW_BYTES,
            sent_end: false,
            pending: VecDeque::new(),
            owed: 0,
            last_delivery: Instant::now(),
            delivery: Delivery::Flowing,
        }
    }

    pub(super) fn on_event(&mut self, is_error: bool) {
        self.established = true;
        self.failed |= is_error;
    }

    pub(super) fn on_data(&mut self, bytes: &[u8]) {
        self.pending.extend(bytes);
    }

    pub(super) fn on_credit(&mut self, bytes: usize) {
        self.credit = self.credit.saturating_add(bytes);
    }

    pub(super) fn on_end(&mut self) {
        self.delivery = Delivery::Ending;
    }

    pub(super) fn on_closed(&mut self) {
        self.failed |= !self.sent_end || self.delivery == Delivery::Flowing;
    }

    pub(super) fn has_delivered_all(&self) -> bool {
        self.delivery == Delivery::Ended
    }

    /// Whether bytes are waiting, and the socket has taken none for so long.
    pub(super) fn is_stalled(&self, time: Duration) -> bool {
        !self.pending.is_empty() && self.last_delivery.elapsed() >= time
    }

    /// Moves what can be moved in both directions, and breaks when the connection is over.
    pub(super) fn advance(&mut self, wire: &mut Wire) -> ControlFlow<()> {
        if self.collect(wire).is_err() {
            return ControlFlow::Break(());
        }
        if self.deliver(wire).is_err() {
            // A server may answer and close without reading. The write has used up the socket's
            // error, so what now looks like the end of its answer may be a reset.
            let _ = self.send_bytes(wire);
            return ControlFlow::Break(());
        }
        match self.failed || (self.sent_end && self.has_delivered_all()) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }

    fn collect(&mut self, wire: &mut Wire) -> Result<(), Errno> {
        if !self.sent_end && self.send_bytes(wire)? {
            self.sent_end = true;
            wire.send(self.id, Frame::End);
        }
        Ok(())
    }

    /// Sends what the socket has, as far as the credit goes. True means that it has ended.
    fn send_bytes(&mut self, wire: &mut Wire) -> Result<bool, Errno> {
        while self.credit > 0 {
            match wire.send_from(self.id, &self.socket, self.credit) {
                Ok(0) => return Ok(true),
                Ok(sent) => self.credit -= sent,
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    fn deliver(&mut self, wire: &mut Wire) -> io::Result<()> {
        while !self.pending.is_empty() {
            let written = match self.socket.write(self.pending.as_slices().0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                outcome => outcome?,
            };
            self.pending.drain(..written);
            self.owed += written;
            self.last_delivery = Instant::now();
        }
        if self.owed >= WINDOW_BYTES / 2 {
            wire.send(self.id, Frame::Credit(mem::take(&mut self.owed)));
        }
        if self.delivery == Delivery::Ending && self.pending.is_empty() && self.established {
            self.socket.shutdown(Shutdown::Write)?;
            self.delivery = Delivery::Ended;
        }
        Ok(())
    }
}

impl Drop for Connection {
    /// A stream that was cut short ends in a reset, so that its reader cannot take it for whole.
    fn drop(&mut self) {
        if !self.has_delivered_all() {
            let _ = set_socket_linger(&self.socket, Some(Duration::ZERO));
        }
    }
}

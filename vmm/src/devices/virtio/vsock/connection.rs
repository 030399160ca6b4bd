//! One connection: a guest's vsock stream on one side, and a host's Unix socket on the other.
//! Each direction closes by itself, and only after its last byte has been delivered.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, Shutdown, sendmsg, shutdown};
use serde::{Deserialize, Serialize};

use super::credit::{Credit, WINDOW_BYTES};
use super::exchange::welcome;
use super::packet::{
    HEADER_BYTES, Header, MAX_PAYLOAD_BYTES, NEITHER, NO_RECEIVE, NO_SEND, Ports, op,
};
use crate::devices::virtio::Violation;
use crate::devices::virtio::buffers::{Buffers, Transfer};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Phase {
    /// The request has yet to be sent.
    New,
    Requested,
    /// The guest has asked for it, and is owed a response.
    Accepted,
    Open,
    /// The guest is owed a reset.
    Refused,
    /// The guest's side is gone, and its last bytes may still be on their way to the host.
    Closed,
}

/// All of a connection but its socket.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Progress {
    pub(super) ports: Ports,
    phase: Phase,
    credit: Credit,
    /// The guest's bytes that the host's socket has not taken yet.
    backlog: VecDeque<u8>,
    guest_shutdown: u32,
    host_shutdown: u32,
    /// The part of `host_shutdown` that the guest has been told.
    announced_shutdown: u32,
    /// A packet that is due and carries nothing but credit.
    credit_op: Option<u16>,
}

pub(super) struct Connection {
    socket: OwnedFd,
    pub(super) progress: Progress,
    /// Whether the connection lives on in the copies of a saved machine.
    pub(super) kept: bool,
    readable: bool,
    /// What the host's end has shut, which is acted on once everything before it is read.
    hangup: EventFlags,
    /// Whether the host has been given the end of the guest's stream.
    ended: bool,
    watches_room: bool,
    /// Whether the host's end waits for a line that says that the guest has accepted.
    pub(super) expects_welcome: bool,
}

impl Progress {
    pub(super) fn new(ports: Ports) -> Self {
        Self {
            ports,
            phase: Phase::New,
            credit: Credit::default(),
            backlog: VecDeque::new(),
            guest_shutdown: 0,
            host_shutdown: 0,
            announced_shutdown: 0,
            credit_op: None,
        }
    }

    /// For a connection that the guest has asked for with `request`.
    pub(super) fn accepted(ports: Ports, request: &Header) -> Self {
        let mut progress = Self::new(ports);
        progress.phase = Phase::Accepted;
        progress.credit.learn(request);
        progress
    }

    /// Whether a device could have saved this.
    pub(super) fn is_sound(&self) -> bool {
        let shutdowns = self.guest_shutdown | self.host_shutdown | self.announced_shutdown;
        self.ports.host != Ports::ANY
            && self.backlog.len() <= WINDOW_BYTES as usize
            && shutdowns & !NEITHER == 0
            && matches!(
                self.credit_op,
                None | Some(op::CREDIT_UPDATE | op::CREDIT_REQUEST)
            )
    }
}

impl Connection {
    pub(super) const INTEREST: EventFlags = EventFlags::IN
        .union(EventFlags::RDHUP)
        .union(EventFlags::ET);

    pub(super) fn new(socket: OwnedFd, progress: Progress, kept: bool) -> Self {
        Self {
            socket,
            progress,
            kept,
            readable: false,
            hangup: EventFlags::empty(),
            ended: false,
            watches_room: false,
            expects_welcome: false,
        }
    }

    /// Whether the guest has yet to hear of this connection.
    pub(super) fn is_new(&self) -> bool {
        self.progress.phase == Phase::New
    }

    pub(super) fn is_finished(&self) -> bool {
        self.progress.phase == Phase::Closed && self.progress.backlog.is_empty()
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.has_input() && self.progress.credit.is_stalled_on_packets()
    }

    pub(super) fn ask_for_credit(&mut self) {
        self.progress.credit_op = Some(op::CREDIT_REQUEST);
    }

    /// Has `events` report room in the socket only while there is a backlog. Otherwise each of the
    /// host's reads would wake the monitor.
    pub(super) fn watch_for_room(&mut self, events: BorrowedFd<'_>) {
        let wanted = !self.progress.backlog.is_empty();
        if wanted != self.watches_room {
            let mut interest = Self::INTEREST;
            interest.set(EventFlags::OUT, wanted);
            let data = EventData::new_u64(self.progress.ports.key());
            self.watches_room ^= epoll::modify(events, &self.socket, data, interest).is_ok();
        }
    }

    /// Takes an edge-triggered event on the host's socket.
    pub(super) fn on_socket(&mut self, events: EventFlags) {
        self.hangup |= events & (EventFlags::RDHUP | EventFlags::HUP);
        self.readable |= events.contains(EventFlags::IN) || !self.hangup.is_empty();
        self.flush();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.progress.phase == Phase::Closed
    }

    /// Takes a packet from the guest, whose payload follows the header in `packet`.
    pub(super) fn on_packet(&mut self, header: &Header, packet: &Buffers) -> Result<(), Violation> {
        let progress = &mut self.progress;
        if header.op != op::RESET {
            progress.credit.learn(header);
        }
        match (progress.phase, header.op.get()) {
            (Phase::Closed, _) | (_, op::RESET) => progress.phase = Phase::Closed,
            (Phase::Requested, op::RESPONSE) => {
                let port = progress.ports.host;
                let is_deaf = self.expects_welcome && welcome(self.socket.as_fd(), port).is_err();
                progress.phase = if is_deaf { Phase::Refused } else { Phase::Open };
            }
            (Phase::Open, op::DATA) => return self.forward(packet, header.len.get() as usize),
            (Phase::Open, op::CREDIT_UPDATE) => {}
            (Phase::Open, op::CREDIT_REQUEST) => progress.credit_op = Some(op::CREDIT_UPDATE),
            (Phase::Open, op::SHUTDOWN) => {
                progress.guest_shutdown |= header.flags.get() & NEITHER;
                if progress.guest_shutdown == NEITHER {
                    // A reset is also the clean answer to a close.
                    progress.phase = Phase::Refused;
                }
                if progress.guest_shutdown & NO_RECEIVE != 0 {
                    let _ = shutdown(&self.socket, Shutdown::Read);
                }
                self.flush();
            }
            _ => progress.phase = Phase::Refused,
        }
        Ok(())
    }

    fn forward(&mut self, packet: &Buffers, len: usize) -> Result<(), Violation> {
        let progress = &mut self.progress;
        let end = HEADER_BYTES + len;
        if end > packet.len() {
            return Err(Violation::ShortBuffer);
        }
        let overdrawn = progress.backlog.len() + len > WINDOW_BYTES as usize;
        if overdrawn || progress.guest_shutdown & NO_SEND != 0 {
            progress.phase = Phase::Refused;
            return Ok(());
        }
        let mut taken = 0;
        if progress.backlog.is_empty() {
            match packet.transfer(HEADER_BYTES..end, self.socket.as_fd(), Transfer::ToSocket) {
                Ok(sent) => taken = sent,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => {
                    (taken, progress.host_shutdown) = (len, progress.host_shutdown | NO_RECEIVE)
                }
            }
        }
        progress.credit.forward(taken);
        let mut rest = vec![0; len - taken];
        packet.read_at(HEADER_BYTES + taken, &mut rest)?;
        progress.backlog.extend(rest);
        Ok(())
    }

    fn flush(&mut self) {
        let progress = &mut self.progress;
        while !progress.backlog.is_empty() {
            let (front, back) = progress.backlog.as_slices();
            let slices = [IoSlice::new(front), IoSlice::new(back)];
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let mut no_rights = SendAncillaryBuffer::default();
            let taken = match sendmsg(&self.socket, &slices, &mut no_rights, flags) {
                Ok(sent) => sent,
                Err(Errno::AGAIN) => return,
                Err(_) => {
                    progress.host_shutdown |= NO_RECEIVE;
                    progress.backlog.len()
                }
            };
            progress.backlog.drain(..taken);
            progress.credit.forward(taken);
        }
        // Shutting a socket down wakes its watchers, us included, so do it only once.
        if progress.guest_shutdown & NO_SEND != 0 && !std::mem::replace(&mut self.ended, true) {
            let _ = shutdown(&self.socket, Shutdown::Write);
        }
    }

    fn has_input(&self) -> bool {
        let progress = &self.progress;
        self.readable
            && progress.phase == Phase::Open
            && progress.host_shutdown & NO_SEND == 0
            && progress.guest_shutdown & NO_RECEIVE == 0
    }

    /// The kind of packet that the guest should get next.
    pub(super) fn next_op(&self) -> Option<u16> {
        let progress = &self.progress;
        match progress.phase {
            Phase::New => Some(op::REQUEST),
            Phase::Accepted => Some(op::RESPONSE),
            Phase::Refused => Some(op::RESET),
            Phase::Requested | Phase::Closed => None,
            Phase::Open if self.has_input() && progress.credit.available() > 0 => Some(op::DATA),
            Phase::Open if self.shutdown() != progress.announced_shutdown => Some(op::SHUTDOWN),
            Phase::Open if progress.credit_op.is_some() => progress.credit_op,
            Phase::Open => progress.credit.is_update_due().then_some(op::CREDIT_UPDATE),
        }
    }

    fn shutdown(&self) -> u32 {
        let progress = &self.progress;
        let drained =
            progress.host_shutdown & NO_SEND != 0 || progress.guest_shutdown & NO_RECEIVE != 0;
        match drained && self.hangup.contains(EventFlags::HUP) {
            true => NEITHER,
            false => progress.host_shutdown,
        }
    }

    /// Makes the next packet, with its payload in `buffer`. There may turn out to be none.
    pub(super) fn next_packet(&mut self, buffer: &Buffers) -> Option<Header> {
        let mut header = Header::to_guest(self.progress.ports, self.next_op()?);
        match header.op.get() {
            op::DATA => header.len = (self.read_input(buffer)? as u32).into(),
            op::REQUEST => self.progress.phase = Phase::Requested,
            op::RESPONSE => self.progress.phase = Phase::Open,
            op::RESET => self.progress.phase = Phase::Closed,
            op::SHUTDOWN => {
                header.flags = self.shutdown().into();
                self.progress.announced_shutdown = header.flags.get();
                if header.flags == NEITHER {
                    self.progress.phase = Phase::Closed;
                }
            }
            _ => self.progress.credit_op = None,
        }
        self.progress.credit.announce(&mut header);
        Some(header)
    }

    fn read_input(&mut self, buffer: &Buffers) -> Option<usize> {
        let room = (buffer.len().saturating_sub(HEADER_BYTES))
            .min(self.progress.credit.available())
            .min(MAX_PAYLOAD_BYTES);
        let bytes = HEADER_BYTES..HEADER_BYTES + room;
        match buffer.transfer(bytes, self.socket.as_fd(), Transfer::FromSocket) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Ok(0) | Err(_) => self.progress.host_shutdown |= NO_SEND,
            Ok(len) => {
                // A short read has emptied the socket, and more will bring another event.
                self.readable = len == room || !self.hangup.is_empty();
                self.progress.credit.spend(len);
                return Some(len);
            }
        }
        None
    }
}

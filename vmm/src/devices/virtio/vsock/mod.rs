//! virtio-vsock (virtio 1.2, section 5.10): streams between a guest's ports and host sockets.
//!
//! The host opens every connection, by handing the device one end of a socket pair, so a monitor
//! never creates a socket. One connection can be *kept*: a snapshot saves its ports and credit,
//! and each copy carries on with a socket of its own and no handshake. A copy resets the others.
//!
//! Nothing listens in a guest that is still booting, so connections wait for its first packet.

mod connection;
mod credit;
mod packet;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::IntoBytes;

use self::connection::{Connection, Progress};
use self::packet::{GUEST_CID, HEADER_BYTES, Header, Ports, STREAM, op};
use super::buffers::Buffers;
use super::{Device, Queue, Violation};
use crate::error::{Context, Error, Result};

/// The most connections that are open at once.
const MAX_CONNECTIONS: usize = 1024;
/// Resets pile up only when the guest takes no packets, and beyond this they are dropped.
const MAX_PENDING_RESETS: usize = 2 * MAX_CONNECTIONS;
const FIRST_HOST_PORT: u32 = 1 << 30;
/// The event data of the timer. That of a socket is its host port.
const TIMER: u64 = u64::MAX;
const NO_TIME: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 0,
};
/// How long a stalled connection waits before it asks the guest for its progress.
const STALL_POLL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 20_000_000,
};

pub(crate) struct Vsock {
    /// By host port.
    connections: BTreeMap<u32, Connection>,
    resets: VecDeque<Ports>,
    next_port: u32,
    /// The connection that was served last, so that they take turns.
    last_served: u32,
    /// Watches the sockets and the timer.
    events: OwnedFd,
    timer: OwnedFd,
    timer_armed: bool,
    guest_has_spoken: bool,
    /// The socket for the connection that a snapshot kept.
    heir: Option<OwnedFd>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct VsockState {
    kept: Option<Progress>,
    resets: Vec<Ports>,
    next_port: u32,
}

impl Vsock {
    pub(crate) fn new(heir: Option<OwnedFd>) -> io::Result<Self> {
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let expiry = EventFlags::IN | EventFlags::ET;
        epoll::add(&events, &timer, EventData::new_u64(TIMER), expiry)?;
        Ok(Self {
            connections: BTreeMap::new(),
            resets: VecDeque::new(),
            next_port: FIRST_HOST_PORT,
            last_served: 0,
            events,
            timer,
            timer_armed: false,
            guest_has_spoken: false,
            heir,
        })
    }

    /// Becomes readable when the host's side has work.
    pub(crate) fn events(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Connects `socket` to a `port` of the guest. If the guest refuses, the socket is closed.
    pub(crate) fn connect(&mut self, port: u32, socket: OwnedFd, keep: bool) -> io::Result<()> {
        if self.connections.len() >= MAX_CONNECTIONS {
            let limit = format!("a sandbox has at most {MAX_CONNECTIONS} connections");
            return Err(io::Error::other(limit));
        }
        let host = loop {
            let candidate = self.next_port;
            self.next_port = candidate.wrapping_add(1) % FIRST_HOST_PORT + FIRST_HOST_PORT;
            if !self.connections.contains_key(&candidate) {
                break candidate;
            }
        };
        if keep {
            (self.connections.values_mut()).for_each(|connection| connection.kept = false);
        }
        self.add(socket, Progress::new(Ports { host, guest: port }), keep)
    }

    fn add(&mut self, socket: OwnedFd, progress: Progress, kept: bool) -> io::Result<()> {
        let port = progress.ports.host;
        epoll::add(
            &self.events,
            &socket,
            EventData::new_u64(port.into()),
            Connection::INTEREST,
        )?;
        (self.connections).insert(port, Connection::new(socket, progress, kept));
        Ok(())
    }

    fn poll_host(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 32];
        while let Ok((events, spare)) = epoll::wait(&self.events, &mut buffer, Some(&NO_TIME)) {
            for event in events {
                if event.data.u64() == TIMER {
                    self.timer_armed = false;
                    let stalled = self.connections.values_mut().filter(|c| c.is_stalled());
                    stalled.for_each(Connection::ask_for_credit);
                } else if let Some(connection) =
                    self.connections.get_mut(&(event.data.u64() as u32))
                {
                    connection.on_socket(event.flags);
                }
            }
            if !spare.is_empty() {
                break;
            }
        }
    }

    fn take_from_guest(&mut self, packet: &Buffers) -> std::result::Result<(), Violation> {
        let mut header = Header::default();
        packet.read_at(0, header.as_mut_bytes())?;
        self.guest_has_spoken = true;
        let Some(ports) = header.ports() else {
            return Ok(());
        };
        match self.connections.get_mut(&ports.host) {
            Some(connection) if connection.progress.ports == ports && header.kind == STREAM => {
                connection.on_packet(&header, packet)?;
            }
            _ if header.op == op::RESET || self.resets.len() >= MAX_PENDING_RESETS => {}
            _ => self.resets.push_back(ports),
        }
        Ok(())
    }

    fn give_to_guest(&mut self, queue: &mut Queue) -> std::result::Result<(), Violation> {
        while !self.resets.is_empty() || self.next_sender().is_some() {
            let Some(chain) = queue.pop()? else { break };
            if chain.writable.len() <= HEADER_BYTES {
                return Err(Violation::ShortBuffer);
            }
            let header = match self.resets.pop_front() {
                Some(ports) => Some(Header::to_guest(ports, op::RESET)),
                None => self.next_sender().and_then(|port| {
                    self.last_served = port;
                    self.connections
                        .get_mut(&port)?
                        .next_packet(&chain.writable)
                }),
            };
            match header {
                Some(header) => {
                    chain.writable.write_at(0, header.as_bytes())?;
                    queue.complete(chain, HEADER_BYTES + header.len.get() as usize)?;
                }
                None => queue.put_back(chain),
            }
        }
        Ok(())
    }

    fn next_sender(&self) -> Option<u32> {
        let after = self.connections.range(self.last_served.saturating_add(1)..);
        let mut in_turn = after.chain(self.connections.range(..=self.last_served));
        in_turn.find_map(|(port, connection)| connection.next_op().map(|_| *port))
    }
}

impl Device for Vsock {
    const NAME: &'static str = "virtio-vsock";
    const ID: u32 = VIRTIO_ID_VSOCK;
    /// To the guest, from the guest, and for events, of which there are none.
    const QUEUE_SIZES: &'static [u16] = &[128, 128, 8];
    const STATE_VERSION: u16 = 1;

    type State = VsockState;

    fn config(&self) -> Vec<u8> {
        GUEST_CID.to_le_bytes().to_vec()
    }

    fn process(&mut self, queues: &mut [Queue]) -> std::result::Result<(), Violation> {
        let [to_guest, from_guest, ..] = queues else {
            return Err(Violation::Ring);
        };
        while let Some(chain) = from_guest.pop()? {
            self.take_from_guest(&chain.readable)?;
            from_guest.complete(chain, 0)?;
        }
        self.poll_host();
        if self.guest_has_spoken {
            self.give_to_guest(to_guest)?;
        }

        self.connections
            .retain(|_, connection| !connection.is_finished());
        for connection in self.connections.values_mut() {
            connection.watch_for_room(self.events.as_fd());
        }
        if !self.timer_armed && self.connections.values().any(Connection::is_stalled) {
            let once = Itimerspec {
                it_interval: NO_TIME,
                it_value: STALL_POLL,
            };
            self.timer_armed =
                timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).is_ok();
        }
        Ok(())
    }

    /// A driver resets the device as it starts, so connections that are waiting for one stay.
    fn reset(&mut self) {
        self.connections.retain(|_, connection| connection.is_new());
        self.resets.clear();
    }

    fn save(&self) -> Result<VsockState> {
        let kept = self.connections.values().find(|c| c.kept);
        let others = self.connections.values().filter(|c| !c.kept && !c.is_new());
        Ok(VsockState {
            kept: kept.map(|connection| connection.progress.clone()),
            resets: (self.resets.iter().copied())
                .chain(others.map(|connection| connection.progress.ports))
                .collect(),
            next_port: self.next_port,
        })
    }

    fn restore(&mut self, state: VsockState) -> Result<()> {
        if state.resets.len() > MAX_PENDING_RESETS + MAX_CONNECTIONS {
            return Err(Error::InvalidState("too many vsock connections".into()));
        }
        self.guest_has_spoken = true;
        self.resets = state.resets.into();
        self.next_port = state.next_port;
        match (state.kept, self.heir.take()) {
            (Some(progress), Some(socket)) => {
                (self.add(socket, progress, true)).context("resume the kept connection")?;
            }
            (Some(progress), None) => self.resets.push_back(progress.ports),
            (None, _) => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;

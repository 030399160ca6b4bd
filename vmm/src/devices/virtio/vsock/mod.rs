//! virtio-vsock (virtio 1.2, section 5.10): streams between a guest's ports and host sockets.
//!
//! A sandbox's owner hands the device one end of a socket pair for every connection, of its own or
//! at the `switchboard`, so its monitor never creates a socket. Other machines have an [`Exchange`] of Unix sockets.
//!
//! One connection can be *kept*: a snapshot saves its ports and credit,
//! and each copy carries on with a socket of its own and no handshake. A copy resets the others.
//!
//! Nothing listens in a sandbox that is still booting, so connections wait for its first packet.

mod connection;
mod credit;
mod exchange;
mod packet;
mod switchboard;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::IntoBytes;

use self::connection::{Connection, Progress};
pub use self::exchange::Exchange;
use self::exchange::Lobby;
use self::packet::{GUEST_CID, HEADER_BYTES, Header, Ports, STREAM, op};
pub use self::switchboard::SWITCHBOARD_PORT;
use self::switchboard::Switchboard;
use super::buffers::Buffers;
use super::{Device, Queue, Violation, Work};
use crate::devices::meter::Meter;
use crate::devices::timer::Timer;
use crate::error::{Context, Error, Result};

/// The most connections that are open at once.
const MAX_CONNECTIONS: usize = 1024;
/// Resets pile up only when the guest takes no packets, and beyond this they are dropped.
const MAX_PENDING_RESETS: usize = 2 * MAX_CONNECTIONS;
const FIRST_HOST_PORT: u32 = 1 << 30;
/// The event data of the timer, the lobby and the switchboard. That of a socket is the key of its ports.
const TIMER: u64 = Ports {
    host: Ports::ANY,
    guest: 0,
}
.key();
const LOBBY: u64 = TIMER + 1;
const SWITCHBOARD: u64 = TIMER + 2;
const NO_TIME: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 0,
};
/// How long a stalled connection waits before it asks the guest for its progress.
const STALL_POLL: Duration = Duration::from_millis(20);

pub(crate) struct Vsock {
    cid: u64,
    /// By the key of their ports.
    connections: BTreeMap<u64, Connection>,
    /// How many have been added since the last turn.
    opened: u64,
    resets: VecDeque<Ports>,
    next_port: u32,
    /// The connection that was served last, so that they take turns.
    last_served: u64,
    /// Watches the sockets and the timer.
    events: OwnedFd,
    timer: Timer,
    timer_armed: bool,
    guest_has_spoken: bool,
    /// The socket for the connection that a snapshot kept.
    heir: Option<OwnedFd>,
    lobby: Option<Lobby>,
    switchboard: Option<Switchboard>,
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
        let timer = Timer::new()?;
        let expiry = EventFlags::IN | EventFlags::ET;
        epoll::add(&events, &timer, EventData::new_u64(TIMER), expiry)?;
        Ok(Self {
            cid: GUEST_CID,
            connections: BTreeMap::new(),
            opened: 0,
            resets: VecDeque::new(),
            next_port: FIRST_HOST_PORT,
            last_served: 0,
            events,
            timer,
            timer_armed: false,
            guest_has_spoken: false,
            heir,
            lobby: None,
            switchboard: None,
        })
    }

    /// For the guest with the address `cid`, whose connections go through `exchange`.
    pub(crate) fn with_exchange(cid: u32, exchange: Arc<Exchange>) -> io::Result<Self> {
        let (device, lobby) = (Self::new(None)?, Lobby::new(exchange)?);
        epoll::add(
            &device.events,
            &lobby,
            EventData::new_u64(LOBBY),
            EventFlags::IN | EventFlags::ET,
        )?;
        Ok(Self {
            cid: cid.into(),
            guest_has_spoken: true,
            lobby: Some(lobby),
            ..device
        })
    }

    /// Has the guest's connections to [`SWITCHBOARD_PORT`] ask for their sockets on `socket`.
    pub(crate) fn with_switchboard(mut self, socket: Option<OwnedFd>) -> io::Result<Self> {
        if let Some(socket) = socket {
            epoll::add(
                &self.events,
                &socket,
                EventData::new_u64(SWITCHBOARD),
                Connection::INTEREST,
            )?;
            self.switchboard = Some(Switchboard::new(socket));
        }
        Ok(self)
    }

    /// Connects `socket` to a `port` of the guest. If the guest refuses, the socket is closed.
    pub(crate) fn connect(&mut self, port: u32, socket: OwnedFd, keep: bool) -> io::Result<()> {
        let ports = loop {
            let (host, guest) = (self.next_port % FIRST_HOST_PORT + FIRST_HOST_PORT, port);
            self.next_port = host + 1;
            if !self.connections.contains_key(&Ports { host, guest }.key()) {
                break Ports { host, guest };
            }
        };
        self.add(socket, Progress::new(ports), keep)
    }

    /// Drops every connection. `heir` takes over the one that the next state to be restored kept.
    pub(crate) fn expect_rollback(&mut self, heir: OwnedFd) {
        self.connections.clear();
        self.switchboard.iter_mut().for_each(Switchboard::clear);
        self.heir = Some(heir);
    }

    fn add(&mut self, socket: OwnedFd, progress: Progress, kept: bool) -> io::Result<()> {
        if self.connections.len() >= MAX_CONNECTIONS {
            let limit = format!("a sandbox has at most {MAX_CONNECTIONS} connections");
            return Err(io::Error::other(limit));
        }
        let key = progress.ports.key();
        epoll::add(
            &self.events,
            &socket,
            EventData::new_u64(key),
            Connection::INTEREST,
        )?;
        if kept {
            (self.connections.values_mut()).for_each(|connection| connection.kept = false);
        }
        let mut connection = Connection::new(socket, progress, kept);
        connection.expects_welcome = self.lobby.is_some();
        self.connections.insert(key, connection);
        self.opened += 1;
        Ok(())
    }

    fn connect_callers(&mut self) {
        for (port, socket) in self.lobby.as_mut().map(Lobby::callers).unwrap_or_default() {
            // If there is no room, the caller finds its socket closed.
            let _ = self.connect(port, socket, false);
        }
    }

    fn connect_to_owner(&mut self) {
        for (progress, socket) in self
            .switchboard
            .as_mut()
            .map(Switchboard::settle)
            .unwrap_or_default()
        {
            let ports = progress.ports;
            if socket.is_none_or(|it| self.add(it, progress, false).is_err()) {
                self.refuse(ports);
            }
        }
    }

    fn refuse(&mut self, ports: Ports) {
        if self.resets.len() < MAX_PENDING_RESETS {
            self.resets.push_back(ports);
        }
    }

    fn is_starved(&self) -> bool {
        self.lobby.as_ref().is_some_and(|lobby| lobby.is_starved)
    }

    fn poll_host(&mut self) {
        if self.is_starved() {
            self.connect_callers();
        }
        let mut buffer = [MaybeUninit::uninit(); 32];
        while let Ok((events, spare)) = epoll::wait(&self.events, &mut buffer, Some(&NO_TIME)) {
            for event in events {
                if event.data.u64() == TIMER {
                    self.timer_armed = false;
                    let stalled = self.connections.values_mut().filter(|c| c.is_stalled());
                    stalled.for_each(Connection::ask_for_credit);
                } else if event.data.u64() == LOBBY {
                    self.connect_callers();
                } else if let Some(connection) = self.connections.get_mut(&event.data.u64()) {
                    connection.on_socket(event.flags);
                }
            }
            if !spare.is_empty() {
                break;
            }
        }
    }

    fn take_from_guest(&mut self, packet: &Buffers, meter: &Meter) -> Work {
        let mut header = Header::default();
        packet.read_at(0, header.as_mut_bytes())?;
        self.guest_has_spoken = true;
        let Some(ports) = header.ports(self.cid) else {
            return Ok(());
        };
        meter.from_guest.count(Some(header.len.get() as usize));
        let is_taken = header.kind == STREAM
            && match self.connections.get_mut(&ports.key()) {
                // It may still be handing the host what it had taken before it closed.
                Some(connection) if connection.is_closed() && header.op == op::REQUEST => false,
                Some(connection) => connection.on_packet(&header, packet).map(|()| true)?,
                None => header.op == op::REQUEST && self.accept(ports, &header),
            };
        if !is_taken {
            self.switchboard
                .iter_mut()
                .for_each(|it| it.withdraw(ports));
            if header.op != op::RESET {
                self.refuse(ports);
            }
        }
        Ok(())
    }

    /// Connects the guest to whoever listens for that port on the host, if anybody does.
    fn accept(&mut self, ports: Ports, request: &Header) -> bool {
        let has_room = self.connections.len() < MAX_CONNECTIONS && ports.host != Ports::ANY;
        if let Some(switchboard) = &mut self.switchboard {
            return ports.host == SWITCHBOARD_PORT
                && switchboard.hold(Progress::accepted(ports, request));
        }
        let lobby = self.lobby.as_ref().filter(|_| has_room);
        let socket = lobby.and_then(|lobby| lobby.exchange.dial(ports.host).ok());
        socket.is_some_and(|it| {
            self.add(it, Progress::accepted(ports, request), false)
                .is_ok()
        })
    }

    fn give_to_guest(&mut self, queue: &mut Queue, meter: &Meter) -> Work {
        while !self.resets.is_empty() || self.next_sender().is_some() {
            let Some(chain) = queue.pop()? else { break };
            if chain.writable.len() <= HEADER_BYTES {
                return Err(Violation::ShortBuffer);
            }
            let header = match self.resets.pop_front() {
                Some(ports) => Some(Header::to_guest(ports, op::RESET)),
                None => self.next_sender().and_then(|key| {
                    self.last_served = key;
                    self.connections.get_mut(&key)?.next_packet(&chain.writable)
                }),
            };
            match header {
                Some(mut header) => {
                    header.dst_cid = self.cid.into();
                    meter.to_guest.count(Some(header.len.get() as usize));
                    chain.writable.write_at(0, header.as_bytes())?;
                    queue.complete(chain, HEADER_BYTES + header.len.get() as usize)?;
                }
                None => queue.put_back(chain),
            }
        }
        Ok(())
    }

    fn next_sender(&self) -> Option<u64> {
        let after = self.connections.range(self.last_served.saturating_add(1)..);
        let mut in_turn = after.chain(self.connections.range(..=self.last_served));
        in_turn.find_map(|(key, connection)| connection.next_op().map(|_| *key))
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
        self.cid.to_le_bytes().to_vec()
    }

    fn host_events(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.events.as_fd()]
    }

    fn process(&mut self, queues: &mut [Queue], meter: &Meter) -> Work {
        let [to_guest, from_guest, ..] = queues else {
            return Err(Violation::Ring);
        };
        while let Some(chain) = from_guest.pop()? {
            self.take_from_guest(&chain.readable, meter)?;
            from_guest.complete(chain, 0)?;
        }
        self.poll_host();
        self.connect_to_owner();
        if self.guest_has_spoken {
            self.give_to_guest(to_guest, meter)?;
        }

        let before = self.connections.len();
        self.connections
            .retain(|_, connection| !connection.is_finished());
        if self.opened > 0 || self.connections.len() < before {
            meter.opened.add(std::mem::take(&mut self.opened));
            meter.closed.add((before - self.connections.len()) as u64);
        }
        for connection in self.connections.values_mut() {
            connection.watch_for_room(self.events.as_fd());
        }
        if !self.timer_armed
            && (self.is_starved() || self.connections.values().any(Connection::is_stalled))
        {
            self.timer.set(STALL_POLL);
            self.timer_armed = true;
        }
        Ok(())
    }

    /// A driver resets the device as it starts, so connections that are waiting for one stay.
    fn reset(&mut self) {
        self.connections.retain(|_, connection| connection.is_new());
        self.switchboard.iter_mut().for_each(Switchboard::clear);
        self.resets.clear();
    }

    fn save(&self) -> Result<VsockState> {
        let kept = self.connections.values().find(|c| c.kept);
        let others = self.connections.values().filter(|c| !c.kept && !c.is_new());
        Ok(VsockState {
            kept: kept.map(|connection| connection.progress.clone()),
            resets: (self.resets.iter().copied())
                .chain(others.map(|connection| connection.progress.ports))
                .chain(self.switchboard.iter().flat_map(Switchboard::waiting))
                .collect(),
            next_port: self.next_port,
        })
    }

    fn restore(&mut self, state: VsockState) -> Result<()> {
        if state.resets.len() > MAX_PENDING_RESETS + 2 * MAX_CONNECTIONS {
            return Err(Error::InvalidState("too many vsock connections".into()));
        }
        if !state.kept.iter().all(Progress::is_sound) {
            return Err(Error::InvalidState(
                "its vsock connection is malformed".into(),
            ));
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

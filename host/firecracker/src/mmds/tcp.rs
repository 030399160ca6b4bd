//! The metadata service's HTTP server, on smoltcp: IP packets in, and IP packets out.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};

use super::Service;
use crate::http::{Parsed, Request, Response, TEXT};
use crate::metrics::MMDS;

const PORT: u16 = 80;
const MTU: usize = 1500;
/// Past this many, the oldest makes way.
const MAX_CONNECTIONS: usize = 32;
const BUFFER_BYTES: usize = 8 << 10;
const MAX_BODY_BYTES: usize = 1 << 10;
/// Packets that the guest has not taken. Past this many, TCP holds the rest back.
const MAX_QUEUED_PACKETS: usize = 64;
/// How long a guest may leave data unacknowledged.
const TIMEOUT: smoltcp::time::Duration = smoltcp::time::Duration::from_secs(60);

pub(super) struct Server {
    service: Service,
    interface: Interface,
    wire: Wire,
    sockets: SocketSet<'static>,
    listener: Option<SocketHandle>,
    /// The oldest first.
    connections: VecDeque<Connection>,
    epoch: std::time::Instant,
}

struct Connection {
    handle: SocketHandle,
    input: Vec<u8>,
    output: Vec<u8>,
    is_done: bool,
}

impl Server {
    pub(super) fn new(address: Ipv4Addr, service: Service) -> Self {
        let (mut wire, mut config) = (Wire::default(), Config::new(HardwareAddress::Ip));
        // A copy of a machine must not repeat its source's sequence numbers.
        config.random_seed = crate::microseconds(rustix::time::ClockId::Realtime);
        let mut interface = Interface::new(config, &mut wire, Instant::ZERO);
        // With no prefix, every guest is a neighbour.
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 0)]));
        Self {
            service,
            interface,
            wire,
            sockets: SocketSet::new(Vec::new()),
            listener: None,
            connections: VecDeque::new(),
            epoch: std::time::Instant::now(),
        }
    }

    fn now(&self) -> Instant {
        Instant::from_micros(self.epoch.elapsed().as_micros() as i64)
    }

    pub(super) fn receive(&mut self, packet: &[u8]) {
        let listener = *self
            .listener
            .get_or_insert_with(|| self.sockets.add(listening_socket()));
        self.wire.incoming = Some(packet.into());
        self.interface
            .poll_ingress_single(self.now(), &mut self.wire, &mut self.sockets);
        if !self.sockets.get::<Socket<'_>>(listener).is_listening() {
            self.listener = None;
            self.connections.push_back(Connection {
                handle: listener,
                input: Vec::new(),
                output: Vec::new(),
                is_done: false,
            });
            MMDS.opened.add(1);
        }
        if self.connections.len() > MAX_CONNECTIONS
            && let Some(oldest) = self.connections.pop_front()
        {
            self.sockets.remove(oldest.handle);
            MMDS.closed.add(1);
        }
    }

    pub(super) fn transmit(&mut self) -> Option<Vec<u8>> {
        if self.wire.outgoing.is_empty() && !self.connections.is_empty() {
            for connection in &mut self.connections {
                connection.attend(self.sockets.get_mut(connection.handle), &self.service);
            }
            self.interface
                .poll_egress(self.now(), &mut self.wire, &mut self.sockets);
            self.connections.retain(|connection| {
                // One that was reset in its handshake goes back to listening.
                let state = self.sockets.get::<Socket<'_>>(connection.handle).state();
                let is_over = matches!(state, State::Closed | State::TimeWait | State::Listen);
                if is_over {
                    self.sockets.remove(connection.handle);
                    MMDS.closed.add(1);
                }
                !is_over
            });
        }
        self.wire.outgoing.pop_front()
    }

    pub(super) fn patience(&mut self) -> Option<Duration> {
        self.interface
            .poll_delay(self.now(), &self.sockets)
            .map(Into::into)
    }
}

fn listening_socket() -> Socket<'static> {
    let buffer = || SocketBuffer::new(vec![0; BUFFER_BYTES]);
    let mut socket = Socket::new(buffer(), buffer());
    // This fails only for port 0, or a socket that is open.
    let _ = socket.listen(PORT);
    // A guest that forwards packets cannot pass a response on.
    socket.set_hop_limit(Some(1));
    socket.set_timeout(Some(TIMEOUT));
    socket.set_ack_delay(None);
    socket.set_nagle_enabled(false);
    socket
}

impl Connection {
    /// Holds one response at a time, and reads no more than one request ahead.
    fn attend(&mut self, socket: &mut Socket<'_>, service: &Service) {
        loop {
            let sent = socket.send_slice(&self.output).unwrap_or(0);
            self.output.drain(..sent);
            if !self.output.is_empty() {
                return;
            }
            if self.is_done {
                return socket.close();
            }
            let response = match Request::take(&mut self.input, MAX_BODY_BYTES) {
                Parsed::Whole(request) => {
                    self.is_done = request.is_last;
                    service.answer(&request)
                }
                Parsed::Invalid(reason) => {
                    self.is_done = true;
                    Response::new(400, TEXT, reason)
                }
                Parsed::Partial | Parsed::Hesitant => {
                    let keep = |bytes: &mut [u8]| {
                        self.input.extend_from_slice(bytes);
                        (bytes.len(), bytes.len())
                    };
                    match socket.recv(keep) {
                        Ok(1..) => {}
                        _ if socket.state() == State::CloseWait => self.is_done = true,
                        _ => return,
                    }
                    continue;
                }
            };
            response.encode(self.is_done, &mut self.output);
        }
    }
}

#[derive(Default)]
struct Wire {
    incoming: Option<Vec<u8>>,
    outgoing: VecDeque<Vec<u8>>,
}

struct Incoming(Vec<u8>);
struct Outgoing<'a>(&'a mut VecDeque<Vec<u8>>);

impl phy::Device for Wire {
    type RxToken<'a> = Incoming;
    type TxToken<'a> = Outgoing<'a>;

    fn receive(&mut self, now: Instant) -> Option<(Incoming, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), self.transmit(now)?))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        (self.outgoing.len() < MAX_QUEUED_PACKETS).then_some(Outgoing(&mut self.outgoing))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, MTU);
        // The guest leaves its checksums to the device.
        (capabilities.checksum.ipv4, capabilities.checksum.tcp) = (Checksum::Tx, Checksum::Tx);
        capabilities
    }
}

impl phy::RxToken for Incoming {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let mut packet = vec![0; len];
        let result = fill(&mut packet);
        self.0.push_back(packet);
        result
    }
}

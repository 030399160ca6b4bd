//! A guest whose rings are sound and whose packets are not, and the host's programs beside it.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{Damage, migrate, plug};
use crate::devices::virtio::driver::Driver;
use crate::devices::virtio::mmio::Transport;
use crate::devices::virtio::vsock::{Exchange, Vsock};

const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const GUEST_CID: u32 = 3;
const HOST_CID: u64 = 2;
const FIRST_HOST_PORT: u32 = 1 << 30;
const HEADER_BYTES: usize = 44;
const LENGTH_OFFSET: usize = 24;
const MAX_SOCKETS: usize = 16;
/// A device that has a few buffers to fill has nothing left to do long before this many turns.
const MAX_TURNS: usize = 8;

/// A packet from the guest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Packet {
    /// Counts from the first port that the device gives out, and wraps around.
    pub host_port: i32,
    /// The guest's own.
    pub guest_port: u8,
    /// The operation.
    pub op: u8,
    /// Those of a shutdown.
    pub flags: u8,
    /// The size that the guest claims for its buffer.
    pub buffer: u32,
    /// How much it claims to have read.
    pub consumed: u32,
    /// The payload's real length.
    pub len: u16,
    /// To the header, once it has been made from all that.
    pub damage: Damage,
}

/// One thing that a guest or a host does. Numbers of sockets wrap around.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum VsockStep {
    /// The guest sends a packet, and then this many more of the same.
    Send(Packet, u8),
    /// It takes a packet if there is one, and has a buffer of this size on offer.
    Receive(u16),
    /// It resets the device.
    Reset,
    /// The owner connects to a port, and says whether snapshots keep the connection.
    Connect(u8, bool),
    /// A program connects to the exchange, and says this.
    Call(Vec<u8>),
    /// The program at the host's port 1 accepts a connection.
    Accept,
    /// A socket of the host writes this many bytes.
    Write(u8, u16),
    /// It reads all that there is.
    Read(u8),
    /// It shuts its reading side, or else its writing side.
    Shut(u8, bool),
    /// It closes.
    Close(u8),
    /// The guest moves to a new device, by a snapshot.
    Migrate(Damage),
}

impl Packet {
    fn header(&self) -> Vec<u8> {
        let mut header = [u64::from(GUEST_CID), HOST_CID]
            .map(u64::to_le_bytes)
            .concat();
        let words = [
            self.guest_port.into(),
            FIRST_HOST_PORT.wrapping_add_signed(self.host_port),
            self.len.into(),
            1 | u32::from(self.op) << 16,
            self.flags.into(),
            self.buffer,
            self.consumed,
        ];
        header.extend(words.into_iter().flat_map(u32::to_le_bytes));
        super::spoil(&mut header, &self.damage);
        header
    }
}

struct Conversation {
    driver: Driver<Vsock>,
    has_buffer: bool,
    /// Whether the device has the rings where the driver has, which damage may change.
    is_in_step: bool,
    sockets: Vec<UnixStream>,
    /// With the program at port 1, and where both are.
    exchange: Option<(Arc<Exchange>, UnixListener, TempDir)>,
    /// The payloads' bytes that the guest has sent and no socket has read.
    in_flight: usize,
}

/// Takes a sandbox's device, or one `with_exchange`, through `steps`. It must come to rest after
/// each, and its packets must be well formed.
pub fn converse(with_exchange: bool, steps: &[VsockStep]) {
    let exchange = with_exchange.then(|| {
        let directory = TempDir::new().unwrap();
        let exchange = Exchange::bind(&directory.path().join("v")).unwrap();
        let program = UnixListener::bind(directory.path().join("v_1")).unwrap();
        program.set_nonblocking(true).unwrap();
        (Arc::new(exchange), program, directory)
    });
    let mut talk = Conversation {
        driver: plug(device(exchange.as_ref().map(|it| &it.0), None)),
        has_buffer: false,
        is_in_step: true,
        sockets: Vec::new(),
        exchange,
        in_flight: 0,
    };
    talk.driver.start();
    let _ = steps.iter().try_for_each(|step| {
        talk.perform(step)?;
        talk.settle()
    });
}

fn device(exchange: Option<&Arc<Exchange>>, heir: Option<OwnedFd>) -> Vsock {
    match exchange {
        Some(exchange) => Vsock::with_exchange(GUEST_CID, exchange.clone()).unwrap(),
        None => Vsock::new(heir).unwrap(),
    }
}

/// Its methods give `None` once the machine has ended.
impl Conversation {
    fn settle(&mut self) -> Option<()> {
        for _ in 0..MAX_TURNS {
            self.driver.device.process().ok()?;
            if !self.driver.is_rung() {
                return Some(());
            }
        }
        panic!("the device never comes to rest");
    }

    fn keep(&mut self, socket: UnixStream) {
        socket.set_nonblocking(true).unwrap();
        if self.sockets.len() < MAX_SOCKETS {
            self.sockets.push(socket);
        }
    }

    fn pair(&mut self) -> OwnedFd {
        let (near, far) = UnixStream::pair().unwrap();
        self.keep(near);
        far.into()
    }

    fn index(&self, number: u8) -> Option<usize> {
        usize::from(number).checked_rem(self.sockets.len())
    }

    fn socket(&self, number: u8) -> Option<&UnixStream> {
        self.sockets.get(self.index(number)?)
    }

    fn receive(&mut self, size: u16) -> Option<()> {
        if !std::mem::replace(&mut self.has_buffer, true) {
            let size = u32::from(size);
            (self.driver).offer(TO_GUEST, &[], &[size / 3, size - size / 3]);
            self.settle()?;
        }
        if self.is_in_step
            && let Some(packet) = self.driver.take(TO_GUEST)
        {
            let stated = packet.get(LENGTH_OFFSET..).and_then(<[u8]>::first_chunk);
            let stated = u32::from_le_bytes(*stated.unwrap()) as usize;
            assert_eq!(HEADER_BYTES + stated, packet.len());
            self.has_buffer = false;
        }
        self.has_buffer &= self.is_in_step;
        Some(())
    }

    fn perform(&mut self, step: &VsockStep) -> Option<()> {
        match step {
            VsockStep::Send(packet, more) => {
                let (header, payload) = (packet.header(), vec![0; packet.len.into()]);
                for _ in 0..=more % 16 {
                    self.driver.offer(FROM_GUEST, &[&header, &payload], &[]);
                    self.in_flight = self.in_flight.saturating_add(payload.len());
                    self.settle()?;
                }
            }
            VsockStep::Receive(size) => self.receive(*size)?,
            VsockStep::Reset => {
                self.driver.start();
                self.has_buffer = false;
            }
            VsockStep::Connect(port, keep) => {
                let far = self.pair();
                let _ = (self.driver.device).with(|it| it.connect((*port).into(), far, *keep));
            }
            VsockStep::Call(line) => {
                if let Some((exchange, ..)) = &self.exchange {
                    let mut caller = UnixStream::connect(exchange.path()).unwrap();
                    caller.write_all(line).unwrap();
                    self.keep(caller);
                }
            }
            VsockStep::Accept => {
                if let Some(Ok((socket, _))) = self.exchange.as_ref().map(|it| it.1.accept()) {
                    self.keep(socket);
                }
            }
            VsockStep::Write(number, len) => {
                let _ = (self.socket(*number)).map(|mut it| it.write(&vec![1; (*len).into()]));
            }
            VsockStep::Read(number) => {
                let mut bytes = Vec::new();
                let _ = (self.socket(*number)).map(|mut it| it.read_to_end(&mut bytes));
                // The exchange's welcome has no zeros. Nothing else may be made up or repeated.
                let payload = bytes.iter().filter(|byte| **byte == 0).count();
                self.in_flight = self.in_flight.checked_sub(payload).unwrap();
            }
            VsockStep::Shut(number, reading) => {
                let side = match reading {
                    true => Shutdown::Read,
                    false => Shutdown::Write,
                };
                let _ = self.socket(*number).map(|it| it.shutdown(side));
            }
            VsockStep::Close(number) => drop(self.index(*number).map(|it| self.sockets.remove(it))),
            VsockStep::Migrate(damage) => {
                let heir = Some(self.pair());
                let fresh = device(self.exchange.as_ref().map(|it| &it.0), heir);
                migrate(&mut self.driver, fresh, damage);
                self.is_in_step &= damage.is_empty();
                // A backlog goes to the source's socket and to the copy's.
                self.in_flight = usize::MAX;
            }
        }
        Some(())
    }
}

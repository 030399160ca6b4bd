//! virtio-net (virtio 1.2, section 5.1) on a TAP device. Checksums and segmentation are left to the
//! host's kernel, and frames move straight between it and guest memory.

mod inbox;
mod tap;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use self::inbox::{Inbox, MAX_FRAME_BYTES};
pub use self::tap::Tap;
use super::buffers::{Buffers, Transfer};
use super::{Device, Queue, Violation, Work, features};
use crate::devices::limiter::{Buckets, Limiter, Limits};
use crate::devices::meter::Meter;
use crate::devices::timer::Timer;
use crate::error::Result;

const HEADER_BYTES: usize = size_of::<virtio_net_hdr_v1>();
const ETHERNET_HEADER_BYTES: usize = 14;
/// How much of a frame a responder judges it by: enough for ARP's and IPv4's addresses.
const HEAD_BYTES: usize = 42;
const QUEUE_SIZE: u16 = 256;

/// What the guest can do for itself, and the host's name for it.
const OFFLOADS: [(u32, u32); 4] = [
    (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
    (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
    (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
    (VIRTIO_NET_F_GUEST_UFO, libc::TUN_F_UFO),
];
const FEATURES: u64 = features([
    VIRTIO_NET_F_CSUM,
    VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_HOST_TSO6,
    VIRTIO_NET_F_HOST_UFO,
    VIRTIO_NET_F_GUEST_CSUM,
    VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_GUEST_UFO,
    VIRTIO_NET_F_MRG_RXBUF,
]);

/// A station inside the monitor, which answers some of a guest's Ethernet frames in place of the host.
pub trait Responder: Send {
    /// Whether it wants the frame that starts with `head`, which is up to 42 bytes.
    fn claims(&self, head: &[u8]) -> bool;
    /// Takes a whole frame, whose checksums may not be filled in.
    fn receive(&mut self, frame: &[u8]);
    /// Its next frame for the guest.
    fn transmit(&mut self) -> Option<Vec<u8>>;
    /// How soon it may have another without receiving one.
    fn patience(&mut self) -> Option<Duration>;
}

/// A network interface to give a machine.
pub struct InterfaceSpec {
    /// The host's side.
    pub tap: Arc<Tap>,
    /// The guest's address. Without one, it makes one up.
    pub mac: Option<[u8; 6]>,
    /// The MTU to tell the guest.
    pub mtu: Option<u16>,
    /// The limits on frames to the guest.
    pub to_guest: Limits,
    /// Those on frames from it.
    pub from_guest: Limits,
    /// Sees the guest's frames first.
    pub responder: Option<Box<dyn Responder>>,
}

pub(crate) struct Net {
    tap: Arc<Tap>,
    mac: Option<[u8; 6]>,
    mtu: Option<u16>,
    pub(crate) to_guest: Limiter,
    pub(crate) from_guest: Limiter,
    responder: Option<(Box<dyn Responder>, Timer)>,
    inbox: Inbox,
    /// What the TAP has yet to be told, which no vCPU's thread may do.
    offloads: Option<u32>,
}

impl Net {
    pub(crate) fn new(spec: InterfaceSpec) -> io::Result<Self> {
        Ok(Self {
            tap: spec.tap,
            mac: spec.mac,
            mtu: spec.mtu,
            to_guest: Limiter::new(spec.to_guest)?,
            from_guest: Limiter::new(spec.from_guest)?,
            responder: spec
                .responder
                .map(|it| Timer::new().map(|timer| (it, timer)))
                .transpose()?,
            inbox: Inbox::default(),
            offloads: None,
        })
    }

    fn send(&mut self, frame: &Buffers, meter: &Meter) -> Work {
        let len = frame.len();
        if !(HEADER_BYTES + ETHERNET_HEADER_BYTES..=MAX_FRAME_BYTES).contains(&len) {
            meter.invalid.add(1);
            return Ok(());
        }
        if let Some((responder, _)) = &mut self.responder {
            let mut bytes = vec![0; HEAD_BYTES.min(len - HEADER_BYTES)];
            frame.read_at(HEADER_BYTES, &mut bytes)?;
            if responder.claims(&bytes) {
                bytes.resize(len - HEADER_BYTES, 0);
                frame.read_at(HEADER_BYTES, &mut bytes)?;
                responder.receive(&bytes);
                return Ok(());
            }
        }
        // A frame that the host refuses is lost, as on any network.
        let began = Instant::now();
        meter.from_guest.count(
            frame
                .transfer(0..len, self.tap.as_fd(), Transfer::ToTap)
                .ok(),
        );
        meter.from_guest.time(began);
        self.from_guest.charge(len);
        Ok(())
    }

    fn receive(&mut self, queue: &mut Queue, meter: &Meter) -> Work {
        let flow = &meter.to_guest;
        // Frames that are dropped take no chain, so the queue's own budget would not end the turn.
        for _ in 0..QUEUE_SIZE {
            if !self.inbox.fill(queue)? {
                flow.starved.add(1);
                return Ok(());
            }
            if let Some(frame) = self.responder.as_mut().and_then(|(it, _)| it.transmit()) {
                self.inbox
                    .write(&[&[0; HEADER_BYTES], &frame[..]].concat())?;
                self.inbox.deliver(HEADER_BYTES + frame.len(), queue)?;
                continue;
            }
            if let Some((responder, timer)) = &mut self.responder {
                responder.patience().inspect(|wait| timer.set(*wait));
            }
            if !self.to_guest.admits(flow) {
                return Ok(());
            }
            match self.inbox.read(self.tap.as_fd()) {
                Ok(len) => {
                    self.to_guest.charge(len);
                    flow.count(self.inbox.deliver(len, queue)?.then_some(len));
                }
                Err(error) => {
                    flow.failures
                        .add((error.kind() != ErrorKind::WouldBlock).into());
                    return Ok(());
                }
            }
        }
        queue.ask_for_another_turn();
        Ok(())
    }
}

impl Device for Net {
    const NAME: &'static str = "virtio-net";
    const ID: u32 = VIRTIO_ID_NET;
    /// To the guest, and from it.
    const QUEUE_SIZES: &'static [u16] = &[QUEUE_SIZE; 2];
    const STATE_VERSION: u16 = 1;

    type State = [Buckets; 2];

    fn features(&self) -> u64 {
        FEATURES
            | u64::from(self.mac.is_some()) << VIRTIO_NET_F_MAC
            | u64::from(self.mtu.is_some()) << VIRTIO_NET_F_MTU
    }

    fn negotiate(&mut self, features: u64) {
        let taken = OFFLOADS.iter().filter(|(bit, _)| features & 1 << bit != 0);
        self.offloads = Some(taken.map(|(_, flag)| flag).sum());
        self.inbox.merges = features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
    }

    /// The address, a status and a count of queues that are not offered, and the MTU.
    fn config(&self) -> Vec<u8> {
        [
            &self.mac.unwrap_or_default()[..],
            &[0; 4],
            &self.mtu.unwrap_or(0).to_le_bytes(),
        ]
        .concat()
    }

    fn host_events(&self) -> Vec<BorrowedFd<'_>> {
        let mut events = vec![
            self.tap.as_fd(),
            self.to_guest.event(),
            self.from_guest.event(),
        ];
        events.extend(self.responder.iter().map(|(_, timer)| timer.as_fd()));
        events
    }

    fn process(&mut self, queues: &mut [Queue], meter: &Meter) -> Work {
        let [to_guest, from_guest] = queues else {
            return Err(Violation::Ring);
        };
        // The host refuses only segmentation without checksums, and then does both itself.
        if self
            .offloads
            .take()
            .is_some_and(|it| self.tap.set_offloads(it).is_err())
        {
            let _ = self.tap.set_offloads(0);
        }
        while let Some(chain) = from_guest.pop_within(&mut self.from_guest, &meter.from_guest)? {
            self.send(&chain.readable, meter)?;
            from_guest.complete(chain, 0)?;
        }
        self.receive(to_guest, meter)
    }

    fn settle(&mut self, queues: &mut [Queue], _: &Meter) -> Work {
        self.inbox
            .put_back(queues.first_mut().ok_or(Violation::Ring)?);
        Ok(())
    }

    fn reset(&mut self) {
        self.inbox = Inbox::default();
    }

    fn save(&self) -> Result<Self::State> {
        Ok([&self.to_guest, &self.from_guest].map(Limiter::save))
    }

    fn restore(&mut self, [to_guest, from_guest]: Self::State) -> Result<()> {
        self.to_guest.restore(to_guest);
        self.from_guest.restore(from_guest);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::devices::virtio::driver::Driver;
    use crate::devices::virtio::mmio::Transport;
    use crate::devices::virtio::specimens::net;

    #[test]
    fn a_frame_is_spread_over_the_buffers_that_it_needs_in_a_copy_too() {
        let ((device, _), (fresh, host)) = (net(None), net(None));
        let mut source = Driver::new(device);
        (0..3).for_each(|_| source.offer(0, &[], &[30_000]));
        source.device.process().unwrap();

        let mut copy = source.copy(fresh);
        let mut frame = Vec::from_iter((0..40_000).map(|n| (n % 251) as u8));
        host.send(&frame).unwrap();
        copy.device.process().unwrap();
        frame[10..12].copy_from_slice(&[2, 0]);
        assert_eq!(
            [copy.take(0).unwrap(), copy.take(0).unwrap()].concat(),
            frame
        );
        assert_eq!((copy.take(0), copy.interrupts()), (None, 1));
    }

    #[test]
    fn a_runt_is_dropped_and_the_next_frame_goes_out_whole() {
        let (device, host) = net(None);
        let mut driver = Driver::new(device);
        driver.offer(1, &[&[1; 20]], &[]);
        driver.offer(1, &[&[0; 12], &[2; 60]], &[]);
        driver.device.process().unwrap();
        assert_eq!(host.recv(&mut [0; 99]).unwrap(), 72);
        assert_eq!(driver.device.meter().invalid.take(), 1);
    }
}

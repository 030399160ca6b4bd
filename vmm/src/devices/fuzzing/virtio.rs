//! A driver that does anything at all to a device's registers and rings.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use keiki_workspace::{Binding, Quota, Server};
use rustix::net::{SendFlags, send};
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempDir};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_STATUS;
use vm_memory::{Bytes, GuestAddress};

use super::{Damage, migrate, plug};
use crate::devices::limiter::{Limiter, Limits, Rate};
use crate::devices::virtio::Device;
use crate::devices::virtio::driver::{Driver, SIZE};
use crate::devices::virtio::entropy::Entropy;
use crate::devices::virtio::fs::Fs;
use crate::devices::virtio::mmio::Transport;
use crate::devices::virtio::net::Responder;
use crate::devices::virtio::specimens::{self, OWNER};
use crate::devices::virtio::vsock::Vsock;
use crate::x86::layout::VIRTIO_STRIDE;

const DISK: [u8; 4100] = [7; 4100];

/// A device, and how it is set up.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names are the devices' own")]
pub enum Kind {
    Pmem { limited: bool },
    Entropy { limited: bool },
    Balloon { eager: bool },
    Block { read_only: bool, asynchronous: bool },
    Net,
    Vsock,
    Fs,
    ScratchDisk,
}

/// One thing that happens to a device. Numbers of queues and descriptors wrap around.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// A proper reset and start, without these features.
    Start(u32),
    /// A word, to the register with this index.
    Set(u8, u32),
    /// An access of any width, at this offset.
    Write(u16, Vec<u8>),
    /// The same, of this many bytes.
    Read(u16, u8),
    /// To a queue: a sound chain of these readable parts, and writable ones of these sizes.
    Offer(u8, Vec<Vec<u8>>, Vec<u16>),
    /// In a queue, at an index: an address, a length, flags and the next index.
    Describe(u8, u8, (u64, u32, u16, u16)),
    /// To a queue: the chain with this head.
    Publish(u8, u16),
    /// To RAM, rings included.
    Store(u32, Vec<u8>),
    /// From the host's end of a network or a connection.
    Arrive(Vec<u8>),
    /// A turn of work.
    Process,
    /// As before a save.
    Pause,
    /// As after one.
    Resume,
    /// To a new device, by a snapshot.
    Migrate(Damage),
}

/// Sends back the frames that start with an odd byte.
struct Echo(Option<Vec<u8>>);

impl Responder for Echo {
    fn claims(&self, head: &[u8]) -> bool {
        head.first().is_some_and(|byte| byte % 2 == 1)
    }

    fn receive(&mut self, frame: &[u8]) {
        self.0 = Some(frame.into());
    }

    fn transmit(&mut self) -> Option<Vec<u8>> {
        self.0.take()
    }

    fn patience(&mut self) -> Option<Duration> {
        None
    }
}

/// It never fills again, so that time plays no part.
fn limiter(limited: bool) -> Limiter {
    let rate = |size| Rate {
        size,
        refill: Duration::MAX,
        burst: 1,
    };
    let limits = Limits {
        bytes: limited.then(|| rate(8 << 20)),
        requests: limited.then(|| rate(3)),
    };
    Limiter::new(limits).unwrap()
}

/// Takes a started device through `steps`. A reset must then bring it back.
pub fn drive(kind: Kind, steps: &[Step]) {
    let peer = &RefCell::new(None);
    match kind {
        Kind::Pmem { limited } => run(steps, peer, || {
            let mut pmem = specimens::pmem();
            pmem.limiter = limited.then(|| limiter(true));
            pmem
        }),
        Kind::Entropy { limited } => run(steps, peer, || Entropy(limiter(limited))),
        Kind::Balloon { eager } => run(steps, peer, || {
            let mut balloon = specimens::balloon();
            if eager {
                balloon.spec.statistics_interval = Some(Duration::ZERO);
            }
            balloon
        }),
        Kind::Block {
            read_only,
            asynchronous,
        } => {
            let file = NamedTempFile::new().unwrap();
            fs::write(&file, DISK).unwrap();
            let open = |asynchronous| specimens::block_on(file.path(), read_only, asynchronous);
            run(steps, peer, || {
                open(asynchronous).or_else(|| open(false)).unwrap()
            });
            let after = fs::read(&file).unwrap();
            assert_eq!(after.len(), DISK.len());
            assert!(!read_only || after == DISK);
        }
        Kind::ScratchDisk => run(steps, peer, specimens::scratch_disk),
        Kind::Net => run(steps, peer, || {
            let (net, host) = specimens::net(Some(Box::new(Echo(None))));
            peer.replace(Some(host.into()));
            net
        }),
        Kind::Vsock => run(steps, peer, || {
            let (mut vsock, (near, far)) = (Vsock::new(None).unwrap(), UnixStream::pair().unwrap());
            vsock.connect(1, far.into(), true).unwrap();
            peer.replace(Some(near.into()));
            vsock
        }),
        Kind::Fs => {
            let scratch = TempDir::new().unwrap();
            run(steps, peer, || {
                let mut server = Server::new(OWNER);
                let binding = Binding {
                    scratch: Some(File::open(&scratch).unwrap().into()),
                    quota: Quota::new(1 << 20, 16),
                    ..Binding::default()
                };
                server.bind(binding).unwrap();
                Fs::new(server)
            });
        }
    }
}

fn run<D: Device>(steps: &[Step], peer: &RefCell<Option<OwnedFd>>, make: impl Fn() -> D) {
    let mut driver = plug(make());
    driver.start();
    for step in steps {
        match step {
            Step::Arrive(bytes) => {
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                let _ = peer.borrow().as_ref().map(|it| send(it, bytes, flags));
            }
            Step::Migrate(damage) => migrate(&mut driver, make(), damage),
            _ => perform(&mut driver, step),
        }
    }
    driver.start();
    assert_eq!(driver.read(VIRTIO_MMIO_STATUS), 15);
}

/// A failure ends a real machine, but not before its other threads have done a little more.
fn perform<D: Device>(driver: &mut Driver<D>, step: &Step) {
    let queue = |number: &u8| usize::from(*number) % D::QUEUE_SIZES.len();
    let offset = |offset: &u16| u64::from(*offset) % VIRTIO_STRIDE;
    match step {
        Step::Start(declined) => driver.start_without(*declined),
        Step::Set(index, value) => drop(driver.write(4 * u32::from(*index), *value)),
        Step::Write(at, bytes) => drop(driver.device.write(offset(at), bytes)),
        Step::Read(at, len) => (driver.device).read(offset(at), &mut vec![0; usize::from(len % 9)]),
        Step::Offer(number, readable, writable) => {
            let readable = Vec::from_iter(readable.iter().map(Vec::as_slice));
            let writable = Vec::from_iter(writable.iter().copied().map(u32::from));
            driver.offer(queue(number), &readable, &writable);
        }
        Step::Describe(number, index, descriptor) => {
            driver.describe(queue(number), u16::from(*index) % SIZE, *descriptor);
        }
        Step::Publish(number, head) => driver.publish(queue(number), *head),
        Step::Store(at, bytes) => drop(driver.memory.write(bytes, GuestAddress((*at).into()))),
        Step::Process => drop(driver.device.process()),
        Step::Pause => drop(driver.device.pause()),
        Step::Resume => driver.device.resume(),
        Step::Arrive(_) | Step::Migrate(_) => {}
    }
}

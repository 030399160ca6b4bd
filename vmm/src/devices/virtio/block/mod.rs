//! virtio-blk (virtio 1.2, section 5.2): a file or a block device as a disk.
//!
//! Data moves straight between the file and guest memory, on the device's thread or through io_uring.
//! A sandbox has the simpler device in [`scratch`].

mod disk;
mod layers;
mod request;
mod ring;
mod scratch;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

pub use self::disk::Disk;
pub(crate) use self::layers::{Layers, Store};
pub use self::layers::{MAX_DISK_BYTES, MIN_DISK_BYTES};
use self::request::{Medium, Request};
use self::ring::Ring;
pub(crate) use self::scratch::ScratchDisk;
use super::{Device, Queue, Work, features};
use crate::devices::limiter::{Buckets, Limiter, Limits};
use crate::devices::meter::Meter;
use crate::error::Result;

const QUEUE_SIZE: u16 = 256;
/// A request's header and status take a descriptor each.
const MAX_DATA_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;

/// A disk to give a machine.
#[derive(Clone, Debug)]
pub struct DriveSpec {
    /// What it holds.
    pub disk: Arc<Disk>,
    /// Whether the guest can have its writes flushed to the host's storage.
    pub flushes: bool,
    /// Whether requests go through io_uring, and so overlap.
    pub asynchronous: bool,
    /// The limits on reads and writes together.
    pub limits: Limits,
}

pub(crate) struct Block {
    pub(crate) disk: Arc<Disk>,
    pub(crate) limiter: Limiter,
    pub(crate) flushes: bool,
    ring: Option<Ring>,
}

impl Block {
    pub(crate) fn new(spec: &DriveSpec) -> io::Result<Self> {
        Ok(Self {
            disk: spec.disk.clone(),
            limiter: Limiter::new(spec.limits)?,
            flushes: spec.flushes,
            ring: spec
                .asynchronous
                .then(|| Ring::new(QUEUE_SIZE))
                .transpose()?,
        })
    }

    /// Writes the disk to the host's storage, whether or not the guest has asked.
    pub(crate) fn flush(&self) -> io::Result<()> {
        // A character device has nothing to flush, and says so.
        match self.disk.file.sync_data() {
            Err(error) if error.kind() != io::ErrorKind::InvalidInput => Err(error),
            _ => Ok(()),
        }
    }

    fn has_room(&self, meter: &Meter) -> bool {
        let is_full = self.ring.as_ref().is_some_and(Ring::is_full);
        if is_full {
            meter.other.starved.add(1);
        }
        !is_full
    }

    /// Completes what io_uring has finished, after waiting for `all` if asked to.
    fn collect(&mut self, queue: &mut Queue, meter: &Meter, all: bool) -> Work {
        let finished = self.ring.as_mut().map(|ring| ring.finished(all));
        (finished.into_iter().flatten())
            .try_for_each(|(request, ok)| request.finish(ok, queue, meter))
    }
}

impl Device for Block {
    const NAME: &'static str = "virtio-blk";
    const ID: u32 = VIRTIO_ID_BLOCK;
    const QUEUE_SIZES: &'static [u16] = &[QUEUE_SIZE];
    const STATE_VERSION: u16 = 1;

    type State = Buckets;

    fn features(&self) -> u64 {
        features([VIRTIO_BLK_F_SEG_MAX, VIRTIO_RING_F_INDIRECT_DESC])
            | u64::from(self.flushes) << VIRTIO_BLK_F_FLUSH
            | u64::from(self.disk.read_only) << VIRTIO_BLK_F_RO
    }

    /// The capacity, no limit on a segment's size, and the most segments.
    fn config(&self) -> Vec<u8> {
        [
            &self.disk.sectors.to_le_bytes()[..],
            &[0; 4],
            &MAX_DATA_SEGMENTS.to_le_bytes(),
        ]
        .concat()
    }

    fn host_events(&self) -> Vec<BorrowedFd<'_>> {
        (self.ring.iter().map(Ring::event))
            .chain([self.limiter.event()])
            .collect()
    }

    fn process(&mut self, queues: &mut [Queue], meter: &Meter) -> Work {
        let medium = Medium {
            sectors: self.disk.sectors,
            read_only: self.disk.read_only,
            erases: false,
        };
        for queue in queues {
            self.collect(queue, meter, false)?;
            while self.has_room(meter)
                && let Some(chain) = queue.pop_within(&mut self.limiter, &meter.other)?
            {
                let request = Request::parse(chain, medium)?;
                self.limiter.charge(request.data_bytes());
                match &mut self.ring {
                    Some(ring) if request.needs_the_host() => ring.submit(request, &self.disk),
                    _ => {
                        let ok = request.perform(&self.disk);
                        request.finish(ok, queue, meter)?;
                    }
                }
            }
            // A guest rings again only once its queue has been found empty.
            let is_full = |it: &Self| it.ring.as_ref().is_some_and(Ring::is_full);
            let was_full = is_full(self);
            self.collect(queue, meter, false)?;
            if was_full && !is_full(self) {
                queue.ask_for_another_turn();
            }
        }
        Ok(())
    }

    fn settle(&mut self, queues: &mut [Queue], meter: &Meter) -> Work {
        queues
            .iter_mut()
            .try_for_each(|queue| self.collect(queue, meter, true))
    }

    /// The guest may use its buffers for something else as soon as this returns.
    fn reset(&mut self) {
        self.ring
            .iter_mut()
            .for_each(|ring| drop(ring.finished(true)));
    }

    fn save(&self) -> Result<Buckets> {
        Ok(self.limiter.save())
    }

    fn restore(&mut self, buckets: Buckets) -> Result<()> {
        self.limiter.restore(buckets);
        Ok(())
    }
}

#[cfg(test)]
mod tests;

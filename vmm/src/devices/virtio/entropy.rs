//! virtio-rng (virtio 1.2, section 5.4): fills the guest's buffers from the host's generator.

use std::os::fd::BorrowedFd;

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Device, Queue, Work};
use crate::devices::limiter::{Buckets, Limiter};
use crate::devices::meter::Meter;
use crate::error::Result;

/// A device may fill less than a whole buffer.
const MAX_REQUEST_BYTES: usize = 64 << 10;

pub(crate) struct Entropy(pub(crate) Limiter);

impl Device for Entropy {
    const NAME: &'static str = "virtio-rng";
    const ID: u32 = VIRTIO_ID_RNG;
    const QUEUE_SIZES: &'static [u16] = &[64];
    const STATE_VERSION: u16 = 1;

    type State = Buckets;

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn host_events(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.0.event()]
    }

    fn process(&mut self, queues: &mut [Queue], meter: &Meter) -> Work {
        for queue in queues {
            while let Some(chain) = queue.pop_within(&mut self.0, &meter.to_guest)? {
                let mut bytes = vec![0; chain.writable.len().min(MAX_REQUEST_BYTES)];
                let filled = getrandom(&mut bytes, GetRandomFlags::empty()).ok();
                meter.to_guest.count(filled);
                bytes.truncate(filled.unwrap_or(0));
                chain.writable.write_at(0, &bytes)?;
                self.0.charge(bytes.len());
                queue.complete(chain, bytes.len())?;
            }
        }
        Ok(())
    }

    fn reset(&mut self) {}

    fn save(&self) -> Result<Buckets> {
        Ok(self.0.save())
    }

    fn restore(&mut self, buckets: Buckets) -> Result<()> {
        self.0.restore(buckets);
        Ok(())
    }
}

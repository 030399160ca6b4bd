//! A file as persistent memory (virtio 1.2, section 5.19).
//!
//! The guest reaches the file straight in the host's page cache, which all clones share. All that
//! the device does is to say where the file is, and to flush it.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;
use vm_memory::GuestAddress;

use super::{Device, Queue, Work};
use crate::devices::limiter::{Buckets, Limiter};
use crate::devices::meter::Meter;
use crate::error::{Error, Result};

const FLUSHED: u32 = 0;
const FAILED: u32 = u32::MAX;

pub(crate) struct Pmem {
    start: GuestAddress,
    bytes: u64,
    /// The file, if the guest can write to it.
    pub(crate) writable: Option<Arc<File>>,
    pub(crate) limiter: Option<Limiter>,
}

impl Pmem {
    pub(crate) fn new(start: GuestAddress, bytes: u64) -> Self {
        Self {
            start,
            bytes,
            writable: None,
            limiter: None,
        }
    }

    pub(crate) fn flush(&self) -> std::io::Result<()> {
        self.writable.iter().try_for_each(|file| file.sync_data())
    }
}

impl Device for Pmem {
    const NAME: &'static str = "virtio-pmem";
    const ID: u32 = VIRTIO_ID_PMEM;
    const QUEUE_SIZES: &'static [u16] = &[16];
    const STATE_VERSION: u16 = 1;

    /// The size of the file, and what is left of its limits.
    type State = (u64, Option<Buckets>);

    fn config(&self) -> Vec<u8> {
        [self.start.0, self.bytes].map(u64::to_le_bytes).concat()
    }

    fn host_events(&self) -> Vec<BorrowedFd<'_>> {
        self.limiter.iter().map(Limiter::event).collect()
    }

    /// The only request is a flush, and one serves all that are waiting.
    fn process(&mut self, queues: &mut [Queue], meter: &Meter) -> Work {
        for queue in queues {
            let mut pop = || match &mut self.limiter {
                Some(limiter) => queue.pop_within(limiter, &meter.other),
                None => queue.pop(),
            };
            let waiting: Vec<_> = std::iter::from_fn(|| pop().transpose()).collect::<Work<_>>()?;
            if waiting.is_empty() {
                continue;
            }
            let failed = self.flush().is_err();
            self.limiter
                .iter_mut()
                .for_each(|it| it.charge(self.bytes as usize));
            meter.other.count((!failed).then_some(0));
            let status = if failed { FAILED } else { FLUSHED };
            for chain in waiting {
                chain.writable.write_at(0, &status.to_le_bytes())?;
                queue.complete(chain, size_of_val(&status))?;
            }
        }
        Ok(())
    }

    fn reset(&mut self) {}

    fn save(&self) -> Result<Self::State> {
        Ok((self.bytes, self.limiter.as_ref().map(Limiter::save)))
    }

    fn restore(&mut self, (bytes, buckets): Self::State) -> Result<()> {
        if let Some((limiter, buckets)) = self.limiter.as_mut().zip(buckets) {
            limiter.restore(buckets);
        }
        if bytes == self.bytes {
            return Ok(());
        }
        Err(Error::InvalidState(format!(
            "its pmem image had {bytes} bytes, and this one has {}",
            self.bytes
        )))
    }
}

//! The root image as persistent memory (virtio 1.2, section 5.19).
//!
//! The guest reads the image straight from the host's page cache, which all clones share. All that
//! the device does is to say where the image is.

use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;
use vm_memory::GuestAddress;

use super::{Device, Queue, Violation};
use crate::error::{Error, Result};

const FLUSHED: u32 = 0;

pub(crate) struct Pmem {
    start: GuestAddress,
    bytes: u64,
}

impl Pmem {
    pub(crate) fn new(start: GuestAddress, bytes: u64) -> Self {
        Self { start, bytes }
    }
}

impl Device for Pmem {
    const NAME: &'static str = "virtio-pmem";
    const ID: u32 = VIRTIO_ID_PMEM;
    const QUEUE_SIZES: &'static [u16] = &[16];
    const STATE_VERSION: u16 = 1;

    /// The size of the image.
    type State = u64;

    fn config(&self) -> Vec<u8> {
        [self.start.0, self.bytes].map(u64::to_le_bytes).concat()
    }

    /// The only request is a flush, and a read-only image has nothing to flush.
    fn process(&mut self, queues: &mut [Queue]) -> std::result::Result<(), Violation> {
        for queue in queues {
            while let Some(chain) = queue.pop()? {
                chain.writable.write_at(0, &FLUSHED.to_le_bytes())?;
                queue.complete(chain, size_of_val(&FLUSHED))?;
            }
        }
        Ok(())
    }

    fn reset(&mut self) {}

    fn save(&self) -> Result<u64> {
        Ok(self.bytes)
    }

    fn restore(&mut self, bytes: u64) -> Result<()> {
        if bytes == self.bytes {
            return Ok(());
        }
        Err(Error::InvalidState(format!(
            "its root image had {bytes} bytes, and this one has {}",
            self.bytes
        )))
    }
}

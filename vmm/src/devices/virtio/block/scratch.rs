//! A sandbox's scratch disk, as a virtio-blk device.
//!
//! It is served on a thread of its own, and holds no request between turns. It has nothing to flush,
//! since it does not outlive its machine except in a snapshot.

use std::io;
use std::ops::Range;

use keiki_snapshot::{Layer, PAGE_SIZE, byte_range};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_WRITE_ZEROES,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

use super::disk::SECTOR_BYTES;
use super::layers::Store;
use super::request::{Action, Medium, Request};
use super::{MAX_DATA_SEGMENTS, QUEUE_SIZE};
use crate::devices::meter::Meter;
use crate::devices::virtio::buffers::Transfer;
use crate::devices::virtio::{Device, Queue, Work, features};
use crate::error::{Error, Result};

const BLOCK_SECTORS: u64 = PAGE_SIZE as u64 / SECTOR_BYTES;
/// A GiB, so that the host does not take long over one request.
const MAX_ERASED_SECTORS: u32 = 1 << 21;

pub(crate) struct ScratchDisk {
    store: Store,
    is_sealed: bool,
}

impl ScratchDisk {
    pub(crate) fn new(store: Store) -> Self {
        let is_sealed = false;
        Self { store, is_sealed }
    }

    /// Leaves the guest's requests waiting, so that the top holds still. Returns what is in it.
    pub(crate) fn seal(&mut self) -> Layer {
        self.is_sealed = true;
        self.store.changes()
    }

    /// Serves requests again from the next turn on, out of a new `store` if there is one.
    pub(crate) fn unseal(&mut self, store: Option<Store>) {
        self.is_sealed = false;
        if let Some(store) = store {
            self.store = store;
        }
    }

    fn sectors(&self) -> u64 {
        self.store.blocks() as u64 * BLOCK_SECTORS
    }

    fn perform(&mut self, request: &Request) -> io::Result<()> {
        let len = request.data_bytes();
        match request.action {
            Action::Read(offset) => self.store.read(blocks(offset, len)?, |blocks, file| {
                let bytes = byte_range(&blocks);
                let part = bytes.start - offset as usize..bytes.end - offset as usize;
                match file {
                    Some(file) => request.transfer(part, file, offset, Transfer::FromFile),
                    None => request.clear(part),
                }
            }),
            Action::Write(offset) => self.store.write(blocks(offset, len)?, |top| {
                request.transfer(0..len, top, offset, Transfer::ToFile)
            }),
            Action::Erase(offset, len) => self.store.erase(blocks(offset, len)?),
            Action::Flush => Ok(()),
            Action::Identify | Action::Refuse(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

/// The one or more whole blocks that these bytes of the disk must be.
fn blocks(offset: u64, len: usize) -> io::Result<Range<usize>> {
    let start = offset as usize;
    match len > 0 && (start | len).is_multiple_of(PAGE_SIZE) {
        true => Ok(start / PAGE_SIZE..(start + len) / PAGE_SIZE),
        false => Err(io::ErrorKind::InvalidInput.into()),
    }
}

impl Device for ScratchDisk {
    const NAME: &'static str = "scratch disk";
    const ID: u32 = VIRTIO_ID_BLOCK;
    const QUEUE_SIZES: &'static [u16] = &[QUEUE_SIZE];
    const STATE_VERSION: u16 = 1;

    /// Its sectors. What they hold is saved by the monitor's owner.
    type State = u64;

    fn features(&self) -> u64 {
        features([
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_DISCARD,
            VIRTIO_BLK_F_WRITE_ZEROES,
            VIRTIO_RING_F_INDIRECT_DESC,
        ])
    }

    /// Section 5.2.4.
    fn config(&self) -> Vec<u8> {
        let (no_limit, no_geometry, no_topology) = (0, 0, [0; 3]);
        let transfers = [no_limit, MAX_DATA_SEGMENTS, no_geometry, PAGE_SIZE as u32];
        // Each takes one range, and leaves holes.
        let discarding = [MAX_ERASED_SECTORS, 1, BLOCK_SECTORS as u32];
        let zeroing = [MAX_ERASED_SECTORS, 1, u32::from(true)];
        let words = [&transfers[..], &no_topology, &discarding, &zeroing].concat();
        let words = words.into_iter().flat_map(u32::to_le_bytes);
        (self.sectors().to_le_bytes().into_iter().chain(words)).collect()
    }

    fn process(&mut self, queues: &mut [Queue], meter: &Meter) -> Work {
        let medium = Medium {
            sectors: self.sectors(),
            read_only: false,
            erases: true,
        };
        for queue in queues {
            while !self.is_sealed
                && let Some(chain) = queue.pop()?
            {
                let request = Request::parse(chain, medium)?;
                let ok = self.perform(&request).is_ok();
                request.finish(ok, queue, meter)?;
            }
        }
        Ok(())
    }

    fn reset(&mut self) {}

    fn save(&self) -> Result<u64> {
        Ok(self.sectors())
    }

    fn restore(&mut self, sectors: u64) -> Result<()> {
        match sectors == self.sectors() {
            true => Ok(()),
            false => Err(Error::InvalidState("its disk had another size".into())),
        }
    }
}

#[cfg(test)]
mod tests;

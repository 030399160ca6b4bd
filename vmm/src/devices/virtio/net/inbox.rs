//! The guest's buffers for frames that have yet to arrive.
//!
//! A frame's size is known only once it has been read. So that it can be read straight into the
//! guest, enough buffers for the largest are kept on hand.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;

use super::HEADER_BYTES;
use crate::devices::virtio::buffers::{Transfer, Vectors};
use crate::devices::virtio::queue::{Chain, Queue};
use crate::devices::virtio::{Violation, Work};

/// A header, an Ethernet header with a VLAN tag, and the largest IP packet.
pub(super) const MAX_FRAME_BYTES: usize = HEADER_BYTES + 18 + (64 << 10);
/// Where the header says over how many chains the frame is spread.
const COUNT_OFFSET: usize = 10;

#[derive(Default)]
pub(super) struct Inbox {
    /// Whether a frame may be spread over several chains. If not, the guest makes each large enough.
    pub(super) merges: bool,
    chains: VecDeque<Chain>,
    bytes: usize,
    vectors: Vectors,
}

impl Inbox {
    /// Takes chains until any frame fits, and returns whether it does.
    pub(super) fn fill(&mut self, queue: &mut Queue) -> Work<bool> {
        let needed = if self.merges {
            MAX_FRAME_BYTES
        } else {
            HEADER_BYTES
        };
        // A guest whose whole ring is smaller than that can only offer the same chains again.
        while self.bytes < needed && self.chains.len() < queue.size() {
            let Some(chain) = queue.pop()? else {
                return Ok(false);
            };
            if chain.writable.len() < HEADER_BYTES {
                return Err(Violation::ShortBuffer);
            }
            self.bytes += chain.writable.len();
            self.chains.push_back(chain);
        }
        Ok(true)
    }

    /// Reads one frame from `tap` into the chains, and returns its length.
    pub(super) fn read(&mut self, tap: BorrowedFd<'_>) -> io::Result<usize> {
        self.vectors.clear();
        (self.chains.iter())
            .for_each(|it| it.writable.gather(0..it.writable.len(), &mut self.vectors));
        self.vectors.transfer(tap, Transfer::FromTap)
    }

    /// Copies `frame` into the chains, as far as it fits.
    pub(super) fn write(&self, mut frame: &[u8]) -> Work {
        for chain in &self.chains {
            let (part, rest) = frame.split_at(frame.len().min(chain.writable.len()));
            chain.writable.write_at(0, part)?;
            frame = rest;
        }
        Ok(())
    }

    /// Gives the guest the frame of `len` bytes that the chains now hold, unless it is more than
    /// they can. A TAP cuts such a frame short instead, and the guest drops it.
    pub(super) fn deliver(&mut self, len: usize, queue: &mut Queue) -> Work<bool> {
        let (Some(first), true) = (self.chains.front(), len <= self.bytes) else {
            return Ok(false);
        };
        let mut covered = 0;
        let is_needed = |chain: &&Chain| {
            covered += chain.writable.len();
            covered - chain.writable.len() < len
        };
        let count = self.chains.iter().take_while(is_needed).count();
        first
            .writable
            .write_at(COUNT_OFFSET, &(count as u16).to_le_bytes())?;
        let mut rest = len;
        queue.complete_all(self.chains.drain(..count).map(|chain| {
            let written = rest.min(chain.writable.len());
            rest -= written;
            self.bytes -= chain.writable.len();
            (chain, written)
        }))?;
        Ok(true)
    }

    pub(super) fn put_back(&mut self, queue: &mut Queue) {
        self.chains
            .drain(..)
            .for_each(|chain| queue.put_back(chain));
        self.bytes = 0;
    }
}

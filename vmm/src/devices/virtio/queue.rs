//! A split virtqueue, whose chains are checked once, as they are taken.

use serde::{Deserialize, Serialize};
use virtio_queue::{QueueOwnedT, QueueState, QueueT};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap};

use super::Violation;
use super::buffers::{Buffers, MAX_SEGMENTS};

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct Fields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedQueue(#[serde(with = "Fields")] QueueState);

/// One request, every byte of which is in RAM.
pub(crate) struct Chain {
    head: u16,
    pub(super) readable: Buffers,
    pub(super) writable: Buffers,
}

pub(crate) struct Queue {
    pub(super) ring: virtio_queue::Queue,
    memory: &'static GuestMemoryMmap,
    /// How many more chains may be taken in this turn, so that no guest can keep a thread forever.
    budget: u16,
    completed: bool,
}

/// What a turn of work on a queue calls for.
#[derive(Default)]
pub(super) struct Turn {
    pub(super) interrupt: bool,
    pub(super) unfinished: bool,
}

impl Queue {
    pub(super) fn new(size: u16, memory: &'static GuestMemoryMmap) -> Result<Self, Violation> {
        Ok(Self {
            ring: virtio_queue::Queue::new(size).map_err(|_| Violation::Ring)?,
            memory,
            budget: size,
            completed: false,
        })
    }

    /// Takes the next chain. When there is none, asks the guest to ring for the one after.
    pub(super) fn pop(&mut self) -> Result<Option<Chain>, Violation> {
        if !self.ring.ready() || self.budget == 0 {
            return Ok(None);
        }
        let mut chain = self.take()?;
        if chain.is_none() && self.ring.enable_notification(self.memory)? {
            chain = self.take()?;
        }
        self.budget -= u16::from(chain.is_some());
        Ok(chain)
    }

    fn take(&mut self) -> Result<Option<Chain>, Violation> {
        let Some(descriptors) = self.ring.iter(self.memory)?.next() else {
            return Ok(None);
        };
        let mut chain = Chain {
            head: descriptors.head_index(),
            readable: Buffers::default(),
            writable: Buffers::default(),
        };
        // The iterator just stops at a loop or a bad index, so look for a proper last descriptor.
        let mut ended = false;
        for descriptor in descriptors.take(MAX_SEGMENTS) {
            let side = match descriptor.is_write_only() {
                true => &mut chain.writable,
                false => &mut chain.readable,
            };
            for segment in (self.memory).get_slices(descriptor.addr(), descriptor.len() as usize) {
                side.push(segment.map_err(|_| Violation::Address)?)?;
            }
            ended = !descriptor.has_next();
        }
        ended.then_some(Some(chain)).ok_or(Violation::Chain)
    }

    /// Returns the chain that was taken last, unused.
    pub(super) fn put_back(&mut self, _chain: Chain) {
        self.ring.go_to_previous_position();
    }

    /// Hands a chain back to the guest, with `written` bytes of it filled.
    pub(super) fn complete(&mut self, chain: Chain, written: usize) -> Result<(), Violation> {
        self.completed = true;
        Ok((self.ring).add_used(self.memory, chain.head, written as u32)?)
    }

    pub(super) fn end_turn(&mut self) -> Result<Turn, Violation> {
        let completed = std::mem::take(&mut self.completed);
        Ok(Turn {
            interrupt: completed && self.ring.needs_notification(self.memory)?,
            unfinished: std::mem::replace(&mut self.budget, self.ring.max_size()) == 0,
        })
    }

    /// Whether the guest has offered chains that have not been taken.
    pub(super) fn has_offers(&self) -> bool {
        let offered = || (self.ring).avail_idx(self.memory, std::sync::atomic::Ordering::Acquire);
        self.ring.ready() && offered().is_ok_and(|index| index.0 != self.ring.next_avail())
    }

    /// Checks that the rings lie in RAM, if the queue is in use.
    pub(super) fn check(&self) -> Result<(), Violation> {
        let sound = !self.ring.ready() || self.ring.is_valid(self.memory);
        sound.then_some(()).ok_or(Violation::Ring)
    }

    pub(super) fn save(&self) -> SavedQueue {
        SavedQueue(self.ring.state())
    }

    pub(super) fn restore(&mut self, saved: &SavedQueue) -> Result<(), Violation> {
        if saved.0.max_size != self.ring.max_size() {
            return Err(Violation::Ring);
        }
        self.ring = saved.0.try_into()?;
        self.check()
    }
}

impl From<virtio_queue::Error> for Violation {
    fn from(_: virtio_queue::Error) -> Self {
        Self::Ring
    }
}

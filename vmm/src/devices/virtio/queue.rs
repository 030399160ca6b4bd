//! A split virtqueue, whose chains are checked once, as they are taken.

use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use virtio_queue::{QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use super::Violation;
use super::buffers::{Buffers, MAX_SEGMENTS};
use crate::devices::limiter::Limiter;
use crate::devices::meter::Flow;
use crate::memory::Ram;

/// Both rings begin with their flags and their index (virtio 1.2, section 2.7).
const INDEX_OFFSET: u64 = 2;
const ENTRIES_OFFSET: u64 = 4;
const USED_ENTRY_BYTES: u64 = 8;
const OFFERED_ENTRY_BYTES: u64 = 2;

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
    ram: &'static Ram,
    memory: &'static GuestMemoryMmap,
    /// How many more chains may be taken in this turn, so that no guest can keep a thread forever.
    budget: u16,
    /// How many chains have been completed in this turn.
    completed: u16,
}

/// What a turn of work on a queue calls for.
#[derive(Default)]
pub(super) struct Turn {
    pub(super) interrupt: bool,
    pub(super) unfinished: bool,
}

impl Queue {
    pub(super) fn new(size: u16, ram: &'static Ram) -> Result<Self, Violation> {
        Ok(Self {
            ring: virtio_queue::Queue::new(size).map_err(|_| Violation::Ring)?,
            ram,
            memory: ram.guest(),
            budget: size,
            completed: 0,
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

    /// Takes the next chain if `limiter` admits one more of `flow`.
    pub(super) fn pop_within(
        &mut self,
        limiter: &mut Limiter,
        flow: &Flow,
    ) -> Result<Option<Chain>, Violation> {
        let mut chain = self.pop()?;
        if let Some(early) = chain.take_if(|_| !limiter.admits(flow)) {
            self.put_back(early);
        }
        Ok(chain)
    }

    /// Ends this turn's work on the queue, and has another turn follow.
    pub(super) fn ask_for_another_turn(&mut self) {
        self.budget = 0;
    }

    pub(super) fn size(&self) -> usize {
        self.ring.size().into()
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

    /// Returns the last chain that was taken and is not complete, unused.
    pub(super) fn put_back(&mut self, _chain: Chain) {
        self.ring.go_to_previous_position();
    }

    /// Hands a chain back to the guest, with `written` bytes of it filled.
    pub(super) fn complete(&mut self, chain: Chain, written: usize) -> Result<(), Violation> {
        self.complete_all([(chain, written)])
    }

    /// Hands back several, so that the guest sees all of them or none.
    pub(super) fn complete_all(
        &mut self,
        chains: impl IntoIterator<Item = (Chain, usize)>,
    ) -> Result<(), Violation> {
        let used = |offset| GuestAddress(self.ring.used_ring().wrapping_add(offset));
        let mut next = self.ring.next_used();
        for (chain, written) in chains {
            chain.writable.note_write(self.ram);
            let place = u64::from(next.checked_rem(self.ring.size()).ok_or(Violation::Ring)?);
            let entry = [chain.head.into(), written as u32].map(u32::to_le);
            (self.memory).write_obj(entry, used(ENTRIES_OFFSET + USED_ENTRY_BYTES * place))?;
            next = next.wrapping_add(1);
            self.completed = self.completed.saturating_add(1);
        }
        (self.memory).store(next.to_le(), used(INDEX_OFFSET), Ordering::Release)?;
        self.ring.set_next_used(next);
        Ok(())
    }

    pub(super) fn end_turn(&mut self) -> Result<Turn, Violation> {
        let completed = std::mem::take(&mut self.completed);
        // The next turn may never come in a copy of the machine, so the guest must know to ring.
        if self.budget == 0 && self.ring.ready() {
            self.ring.enable_notification(self.memory)?;
        }
        Ok(Turn {
            interrupt: completed > 0 && self.awaits_one_of_the_last(completed)?,
            unfinished: std::mem::replace(&mut self.budget, self.ring.max_size()) == 0,
        })
    }

    /// Whether the guest asked to hear of one of the last `count` completions (section 2.7.7).
    fn awaits_one_of_the_last(&self, count: u16) -> Result<bool, Violation> {
        if !self.ring.event_idx_enabled() {
            return Ok(true);
        }
        fence(Ordering::SeqCst);
        let offset = ENTRIES_OFFSET + OFFERED_ENTRY_BYTES * u64::from(self.ring.size());
        let at = GuestAddress(self.ring.avail_ring().wrapping_add(offset));
        let awaited = u16::from_le(self.memory.load(at, Ordering::Relaxed)?);
        Ok(self.ring.next_used().wrapping_sub(awaited).wrapping_sub(1) < count)
    }

    /// Whether the guest has offered chains that have not been taken.
    pub(super) fn has_offers(&self) -> bool {
        let offered = || (self.ring).avail_idx(self.memory, Ordering::Acquire);
        self.ring.ready() && offered().is_ok_and(|index| index.0 != self.ring.next_avail())
    }

    /// Checks that the rings lie in RAM, if the queue is in use.
    pub(super) fn check(&self) -> Result<(), Violation> {
        let sound = !self.ring.ready() || self.ring.is_valid(self.memory);
        sound.then_some(()).ok_or(Violation::Ring)
    }

    pub(super) fn reset(&mut self) {
        self.ring.reset();
        self.completed = 0;
    }

    pub(super) fn ram(&self) -> &'static Ram {
        self.ram
    }

    /// A device writes to its used ring all the time, so every save takes that for changed.
    pub(super) fn save(&self) -> SavedQueue {
        if self.ring.ready() {
            let bytes = ENTRIES_OFFSET + USED_ENTRY_BYTES * u64::from(self.ring.size() + 1);
            (self.ram).note_write_at(GuestAddress(self.ring.used_ring()), bytes as usize);
        }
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

impl From<vm_memory::GuestMemoryError> for Violation {
    fn from(_: vm_memory::GuestMemoryError) -> Self {
        Self::Ring
    }
}

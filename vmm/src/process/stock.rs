//! What a launcher that makes many clones does ahead of the next.
//!
//! Copying the pages that every clone writes is a third of a clone's time. So an idle launcher copies
//! them itself, and lets go of them once it has forked. The child then finds them its own.

use keiki_snapshot::WorkingSet;
use rustix::event::Timespec;

use crate::memory::Memory;

/// The stock is filled when a monitor has exited, or else after this long: enough for the last clone
/// to have answered, if there is only one CPU.
const IDLE_TIME: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 500_000_000,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stock {
    Unwanted,
    Empty,
    Full,
}

impl Stock {
    /// How long the launcher should be idle before it fills this.
    pub(super) fn wait(self) -> Option<&'static Timespec> {
        (self == Self::Empty).then_some(&IDLE_TIME)
    }

    pub(super) fn fill(&mut self, memory: &Memory, set: &WorkingSet) {
        if *self == Self::Empty {
            memory.copy_written(set);
            *self = Self::Full;
        }
    }

    /// Leaves the pages to the child that has just been forked.
    ///
    /// # Safety
    ///
    /// Nothing in this process may have written to `memory`.
    #[expect(unsafe_code, reason = "drops a mapping's private pages")]
    pub(super) unsafe fn hand_over(&mut self, memory: &Memory) {
        if *self == Self::Full {
            // SAFETY: by the caller's promise.
            unsafe { memory.drop_copies() };
            *self = Self::Empty;
        }
    }
}

//! What a device has done since somebody last asked.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// A number that any thread can add to.
#[derive(Debug, Default)]
pub struct Count(AtomicU64);

impl Count {
    /// Zero.
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Adds `amount`.
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    /// Returns the number, and starts again from zero.
    pub fn take(&self) -> u64 {
        self.0.swap(0, Relaxed)
    }
}

/// One kind of a device's work.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Flow {
    /// The requests, packets or accesses that succeeded.
    pub requests: Count,
    /// Their bytes.
    pub bytes: Count,
    /// Those that failed.
    pub failures: Count,
    /// The times that a limit held the work back.
    pub throttled: Count,
    /// The times that it waited for the guest's buffers, or for room on the host.
    pub starved: Count,
    /// The microseconds of the quickest request.
    pub min_us: Count,
    /// Those of the slowest.
    pub max_us: Count,
    /// Those of all.
    pub sum_us: Count,
}

impl Flow {
    /// Counts a request that moved so many bytes, or else failed.
    pub(crate) fn count(&self, bytes: Option<usize>) {
        match bytes {
            Some(bytes) => {
                self.requests.add(1);
                self.bytes.add(bytes as u64);
            }
            None => self.failures.add(1),
        }
    }

    /// Notes the time of a request that `began` and is now over.
    pub(crate) fn time(&self, began: Instant) {
        let micros = began.elapsed().as_micros() as u64;
        let is_least = |least| (least == 0 || micros < least).then_some(micros);
        let _ = self.min_us.0.fetch_update(Relaxed, Relaxed, is_least);
        self.max_us.0.fetch_max(micros, Relaxed);
        self.sum_us.add(micros);
    }
}

/// A device's counts.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Meter {
    /// What the guest read or received. For a balloon, its deflation.
    pub to_guest: Flow,
    /// What it wrote or sent. For a balloon, its inflation.
    pub from_guest: Flow,
    /// Flushes, a balloon's reports of free pages, or frames for a responder.
    pub other: Flow,
    /// Requests that made no sense.
    pub invalid: Count,
    /// The times that the device was woken.
    pub turns: Count,
    /// Its interrupts for completed requests.
    pub interrupts: Count,
    /// Those for a new size.
    pub config_changes: Count,
    /// A balloon's reports of statistics.
    pub updates: Count,
    /// vsock connections that began.
    pub opened: Count,
    /// Those that ended.
    pub closed: Count,
}

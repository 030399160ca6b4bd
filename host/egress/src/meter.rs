//! Counts what a sandbox uses, and paces it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::Limits;
use crate::event::Objection;

/// How far a sandbox may run ahead of a rate.
const BURST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Meter {
    bytes: AtomicU64,
    /// Each connection holds a copy while it has bytes of the guest's in hand.
    uploads: Arc<()>,
    attempts: Pace,
    flow: Pace,
}

impl Meter {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn upload(&self) -> Arc<()> {
        self.uploads.clone()
    }

    pub(crate) fn is_uploading(&self) -> bool {
        Arc::strong_count(&self.uploads) > 1
    }

    /// Waits until the sandbox may make another attempt.
    pub(crate) async fn attempt(&self, limits: &Limits) {
        if let Some(time) = self.attempts.spend(1, limits.rate.get().into()) {
            tokio::time::sleep_until(time).await;
        }
    }

    /// Counts `bytes`, and says until when their connection must then rest.
    pub(crate) fn spend(&self, bytes: u64, limits: &Limits) -> Result<Option<Instant>, Objection> {
        if self
            .bytes
            .fetch_add(bytes, Relaxed)
            .saturating_add(bytes.max(1))
            > limits.bytes
        {
            let reason = format!("the sandbox has used its limit of {} bytes", limits.bytes);
            return Err(Objection::denied(reason));
        }
        Ok(limits
            .bandwidth
            .and_then(|it| self.flow.spend(bytes, it.get())))
    }
}

/// The time by which all that has been spent is earned.
#[derive(Default)]
struct Pace(Mutex<Option<Instant>>);

impl Pace {
    fn spend(&self, amount: u64, per_second: u64) -> Option<Instant> {
        let (mut earned, now) = (
            self.0.lock().unwrap_or_else(PoisonError::into_inner),
            Instant::now(),
        );
        let cost = Duration::from_secs_f64(amount as f64 / per_second as f64);
        let due = earned.map_or(now, |it| it.max(now)) + cost;
        *earned = Some(due);
        (due > now + BURST).then(|| due - BURST)
    }
}

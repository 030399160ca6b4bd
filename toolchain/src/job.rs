//! The link between a long build and whoever is waiting for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::Error;

/// How long a wait may go on before it looks at the cancel flag again.
pub(crate) const CANCEL_LATENCY: Duration = Duration::from_millis(50);

/// Where a build has got to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// What is happening, in lower case: "compiling the kernel".
    pub step: &'a str,
    /// The units done and their total, for a step that can count. `done` never exceeds `total`.
    pub count: Option<(u64, u64)>,
}

/// A caller's hold on a build: it hears of progress and can cancel.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    cancel: &'a AtomicBool,
    report: &'a (dyn Fn(Progress<'_>) + Sync),
}

impl<'a> Job<'a> {
    /// A job that tells `report` of its progress, and stops soon after `cancel` is set.
    pub fn new(cancel: &'a AtomicBool, report: &'a (dyn Fn(Progress<'_>) + Sync)) -> Self {
        Self { cancel, report }
    }

    /// A job that nobody watches or cancels.
    pub fn unattended() -> Self {
        static NEVER: AtomicBool = AtomicBool::new(false);
        Self::new(&NEVER, &|_| {})
    }

    /// Reports that a step has begun.
    pub fn step(&self, step: &str) {
        (self.report)(Progress { step, count: None });
    }

    /// Reports how much of a step is done. `total` may be an estimate.
    pub fn count(&self, step: &str, done: u64, total: u64) {
        let count = Some((done.min(total), total));
        (self.report)(Progress { step, count });
    }

    /// Fails with [`Error::Cancelled`] if the caller wants the build to stop.
    pub fn check(&self) -> Result<(), Error> {
        if self.cancel.load(Ordering::Relaxed) {
            return Err(Error::Cancelled);
        }
        Ok(())
    }
}

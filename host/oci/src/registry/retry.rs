//! Waiting, in ways that a cancelled job cuts short.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use keiki_toolchain::Job;

use crate::Settings;
use crate::error::{Error, Result, heed};

const MAX_ATTEMPTS: u32 = 5;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// How long a wait may go on before it looks at the cancel flag again.
const CANCEL_LATENCY: Duration = Duration::from_millis(50);

/// Repeats `attempt` while it fails in a way that may pass.
pub(super) fn retrying<T>(
    settings: &Settings,
    job: &Job,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut backoff = settings.backoff;
    for _ in 1..MAX_ATTEMPTS {
        let (host, asked) = match attempt() {
            Err(Error::Connection { host, .. }) => (host, None),
            Err(Error::Status {
                host,
                status: 408 | 429 | 500..=599,
                retry_after,
                ..
            }) => (host, retry_after),
            other => return other,
        };
        let pause = asked.unwrap_or_default().min(MAX_RETRY_AFTER).max(backoff);
        backoff = backoff.saturating_mul(2);
        job.step(&format!("trying {host} again in {pause:?}"));
        let start = Instant::now();
        while let Some(left) = pause.checked_sub(start.elapsed()) {
            heed(job)?;
            thread::sleep(left.min(CANCEL_LATENCY));
        }
    }
    attempt()
}

/// The next message, or `None` if the sender has gone. `tick` is called while there is neither.
pub(super) fn receive<T>(
    from: &Receiver<T>,
    job: &Job,
    mut tick: impl FnMut() -> Result<()>,
) -> Result<Option<T>> {
    loop {
        heed(job)?;
        match from.recv_timeout(CANCEL_LATENCY) {
            Ok(message) => return Ok(Some(message)),
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) => tick()?,
        }
    }
}

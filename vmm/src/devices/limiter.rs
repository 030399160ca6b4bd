//! Limits on a device's bytes and requests, as token buckets.
//!
//! A request goes ahead if a token is left, and is charged afterwards, so a bucket can be in debt.
//! That holds the rate exactly over time, for requests of any size and of a size not yet known.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::meter::Flow;
use super::timer::Timer;

/// A throttled device is woken no more often than this.
const MIN_WAIT: Duration = Duration::from_millis(1);

/// A token bucket, which starts full. With a size or a time of zero it limits nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rate {
    /// The tokens that it holds.
    pub size: u64,
    /// The time in which it fills from empty.
    pub refill: Duration,
    /// Further tokens, which are spent first and never come back.
    pub burst: u64,
}

/// The limits on one kind of work. In a change, `None` leaves a limit as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// On its bytes.
    pub bytes: Option<Rate>,
    /// On its requests.
    pub requests: Option<Rate>,
}

pub(crate) struct Bucket {
    rate: Rate,
    level: Level,
    filled: Instant,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Level {
    tokens: f64,
    burst: f64,
}

/// What is left in a limiter.
#[derive(Serialize, Deserialize)]
pub(crate) struct Buckets([Option<Level>; 2]);

impl Bucket {
    pub(crate) fn new(rate: Rate) -> Option<Self> {
        (rate.size != 0 && !rate.refill.is_zero()).then(|| Self {
            rate,
            level: Level {
                tokens: rate.size as f64,
                burst: rate.burst as f64,
            },
            filled: Instant::now(),
        })
    }

    /// How long it is from `now` until there is a token, unless there is one.
    pub(crate) fn wait(&mut self, now: Instant) -> Option<Duration> {
        let (size, level) = (self.rate.size as f64, &mut self.level);
        let per_second = size / self.rate.refill.as_secs_f64();
        let elapsed = now - std::mem::replace(&mut self.filled, now);
        level.tokens = (level.tokens + elapsed.as_secs_f64() * per_second).min(size);
        let lacking = 1.0 - level.tokens - level.burst;
        (lacking > 0.0)
            .then(|| Duration::try_from_secs_f64(lacking / per_second).unwrap_or(Duration::MAX))
    }

    pub(crate) fn charge(&mut self, tokens: usize) {
        let from_burst = self.level.burst.min(tokens as f64);
        self.level.burst -= from_burst;
        self.level.tokens -= tokens as f64 - from_burst;
    }
}

pub(crate) struct Limiter {
    /// For bytes and for requests.
    buckets: [Option<Bucket>; 2],
    timer: Timer,
}

impl Limiter {
    pub(crate) fn new(limits: Limits) -> io::Result<Self> {
        Ok(Self {
            buckets: [limits.bytes, limits.requests].map(|rate| Bucket::new(rate?)),
            timer: Timer::new()?,
        })
    }

    pub(crate) fn change(&mut self, limits: Limits) {
        for (bucket, rate) in self.buckets.iter_mut().zip([limits.bytes, limits.requests]) {
            if let Some(rate) = rate {
                *bucket = Bucket::new(rate);
            }
        }
    }

    /// Has an edge when work that was held back may go on.
    pub(crate) fn event(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }

    /// Whether one more request of `flow` may go ahead now.
    pub(crate) fn admits(&mut self, flow: &Flow) -> bool {
        let waits = self.buckets.iter_mut().flatten();
        let Some(wait) = waits.filter_map(|bucket| bucket.wait(Instant::now())).max() else {
            return true;
        };
        self.timer.set(wait.max(MIN_WAIT));
        flow.throttled.add(1);
        false
    }

    /// Pays for one request of so many `bytes`.
    pub(crate) fn charge(&mut self, bytes: usize) {
        for (bucket, tokens) in self.buckets.iter_mut().zip([bytes, 1]) {
            bucket.iter_mut().for_each(|bucket| bucket.charge(tokens));
        }
    }

    pub(crate) fn save(&self) -> Buckets {
        Buckets(
            self.buckets
                .each_ref()
                .map(|bucket| Some(bucket.as_ref()?.level)),
        )
    }

    pub(crate) fn restore(&mut self, saved: Buckets) {
        for (bucket, level) in self.buckets.iter_mut().zip(saved.0) {
            if let Some((bucket, level)) = bucket.as_mut().zip(level) {
                bucket.level = level;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: Rate = Rate {
        size: 1000,
        refill: Duration::from_secs(1),
        burst: 500,
    };

    #[test]
    fn a_debt_is_paid_off_at_the_rate_and_the_burst_never_returns() {
        let mut bucket = Bucket::new(RATE).unwrap();
        let start = bucket.filled;
        let millis = |wait: Option<Duration>| wait.map(|it| (it.as_secs_f64() * 1e3).round());
        bucket.charge(1499);
        assert_eq!(bucket.wait(start), None);
        bucket.charge(3000);
        assert_eq!(millis(bucket.wait(start)), Some(3000.0));

        let much_later = start + Duration::from_secs(60);
        assert_eq!(bucket.wait(much_later), None);
        bucket.charge(1000);
        assert_eq!(millis(bucket.wait(much_later)), Some(1.0));
    }

    #[test]
    fn a_change_touches_only_the_limits_that_it_names() {
        let slow = Some(Rate {
            size: 1,
            refill: Duration::MAX,
            burst: 0,
        });
        let mut limiter = Limiter::new(Limits {
            bytes: slow,
            requests: slow,
        })
        .unwrap();
        limiter.charge(1);
        limiter.change(Limits {
            bytes: Some(Rate::default()),
            requests: None,
        });
        assert!(!limiter.admits(&Flow::default()));
        limiter.change(Limits {
            bytes: None,
            requests: Some(Rate::default()),
        });
        assert!(limiter.admits(&Flow::default()));
    }
}

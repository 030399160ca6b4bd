//! Rate limits.

use std::time::Duration;

use keiki_vmm::standalone::{Limits, Rate};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TokenBucket {
    size: u64,
    one_time_burst: Option<u64>,
    /// In milliseconds.
    refill_time: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RateLimiter {
    bandwidth: Option<TokenBucket>,
    ops: Option<TokenBucket>,
}

impl TokenBucket {
    pub(crate) fn rate(self) -> Rate {
        Rate {
            size: self.size,
            refill: Duration::from_millis(self.refill_time),
            burst: self.one_time_burst.unwrap_or(0),
        }
    }
}

impl RateLimiter {
    pub(crate) fn limits(limiter: Option<Self>) -> Limits {
        let Self { bandwidth, ops } = limiter.unwrap_or_default();
        Limits {
            bytes: bandwidth.map(TokenBucket::rate),
            requests: ops.map(TokenBucket::rate),
        }
    }

    /// What is in force once the buckets of `change` have replaced those of `old`. One with a size
    /// or a time of zero limits nothing, and is left out.
    pub(crate) fn changed(old: Option<Self>, change: Option<Self>) -> Option<Self> {
        let (old, change) = (old.unwrap_or_default(), change.unwrap_or_default());
        let [bandwidth, ops] =
            [change.bandwidth.or(old.bandwidth), change.ops.or(old.ops)].map(|bucket| {
                let bucket = bucket.filter(|it| it.size != 0 && it.refill_time != 0)?;
                Some(TokenBucket {
                    one_time_burst: bucket.one_time_burst.filter(|it| *it != 0),
                    ..bucket
                })
            });
        (bandwidth.is_some() || ops.is_some()).then_some(Self { bandwidth, ops })
    }
}

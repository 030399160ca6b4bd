//! Each tenant's live sandboxes, against its quotas.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::Quotas;
use crate::error::{Refusal, Reply};
use crate::lock;

/// How long a gateway's word on the other nodes is believed.
const HEARSAY_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub(crate) sandboxes: usize,
    /// The RAM of their machines.
    pub(crate) bytes: u64,
}

impl Usage {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            sandboxes: self.sandboxes.saturating_add(other.sandboxes),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }
}

#[derive(Default)]
pub(crate) struct Seats {
    here: Arc<Mutex<HashMap<String, Usage>>>,
    elsewhere: Mutex<Option<(Instant, HashMap<String, Usage>)>>,
}

/// A live sandbox's share of its tenant's quota.
pub(super) struct Seat {
    here: Arc<Mutex<HashMap<String, Usage>>>,
    tenant: String,
    bytes: u64,
}

impl Seats {
    pub(super) fn take(&self, tenant: &str, bytes: u64, quotas: &Quotas) -> Reply<Seat> {
        let elsewhere = (lock(&self.elsewhere).as_ref())
            .filter(|it| it.0.elapsed() < HEARSAY_TIME)
            .and_then(|it| it.1.get(tenant).copied());
        let mut here = lock(&self.here);
        let own = (here.get(tenant).copied().unwrap_or_default()).plus(Usage {
            sandboxes: 1,
            bytes,
        });
        let all = own.plus(elsewhere.unwrap_or_default());
        if all.sandboxes > quotas.sandboxes {
            return Err(Refusal::too_many(format_args!(
                "the quota is {} live sandboxes",
                quotas.sandboxes
            )));
        } else if all.bytes > quotas.memory_bytes {
            return Err(Refusal::too_many(format_args!(
                "the quota is {} MiB of RAM",
                quotas.memory_bytes >> 20
            )));
        }
        here.insert(tenant.into(), own);
        Ok(Seat {
            here: self.here.clone(),
            tenant: tenant.into(),
            bytes,
        })
    }

    /// On this host.
    pub(crate) fn taken(&self) -> HashMap<String, Usage> {
        lock(&self.here).clone()
    }

    pub(crate) fn hear(&self, elsewhere: HashMap<String, Usage>) {
        *lock(&self.elsewhere) = Some((Instant::now(), elsewhere));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut here = lock(&self.here);
        match here.get_mut(&self.tenant) {
            Some(it) if it.sandboxes > 1 => {
                (it.sandboxes, it.bytes) = (it.sandboxes - 1, it.bytes - self.bytes)
            }
            _ => _ = here.remove(&self.tenant),
        }
    }
}

#[test]
fn sandboxes_on_other_nodes_count_against_a_quota() {
    let quotas = Quotas {
        sandboxes: 3,
        memory_bytes: 100,
        storage_bytes: 0,
        rate: std::num::NonZeroU32::MIN,
        lifetime: Duration::ZERO,
    };
    let seats = Seats::default();
    seats.hear(
        [(
            "a".into(),
            Usage {
                sandboxes: 2,
                bytes: 60,
            },
        )]
        .into(),
    );
    assert!(seats.take("a", 41, &quotas).is_err());
    let last = seats.take("a", 40, &quotas).unwrap();
    assert!(seats.take("a", 0, &quotas).is_err() && seats.take("b", 100, &quotas).is_ok());
    drop(last);
    assert!(seats.taken().is_empty());
}

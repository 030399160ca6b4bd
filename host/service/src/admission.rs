//! Who may come in, how often, and in what turn.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Refusal, Reply};
use crate::keyring::Keyring;
use crate::lock;
use crate::{Keys, Result, Settings};

/// How far a tenant may run ahead.
const SECOND: Duration = Duration::from_secs(1);
/// Sandboxes that are started, saved or forked at once, and those that may wait for that.
const MAX_WORKING: usize = 32;
const MAX_WAITING: usize = 4096;
/// One tenant's part of those, of the threads for other work, and of the bodies that are held.
const OWN_WORKING: usize = 16;
const OWN_WAITING: usize = 1024;
const OWN_THREADS: usize = 32;
pub(crate) const OWN_BODY_BYTES: usize = 256 << 20;

/// What one tenant can take of the service, so that some is left for the others.
pub(crate) struct Share {
    pub(crate) threads: Arc<Semaphore>,
    working: Arc<Semaphore>,
    waiting: Semaphore,
    pub(crate) body_bytes: Arc<Semaphore>,
    pub(crate) building: Semaphore,
}

pub(crate) struct Admission {
    pub(crate) keyring: Keyring,
    settings: Settings,
    /// For each tenant, the time by which its requests so far are earned.
    earned: Mutex<HashMap<String, Instant>>,
    shares: Mutex<HashMap<String, Arc<Share>>>,
    working: Arc<Semaphore>,
    waiting: Semaphore,
}

impl Admission {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let own = (Keys::new(&settings.home), settings.read_file);
        Ok(Self {
            keyring: Keyring::open(Some(own), settings.keys.as_deref())?,
            settings: settings.clone(),
            earned: Mutex::default(),
            shares: Mutex::default(),
            working: Semaphore::new(MAX_WORKING).into(),
            waiting: Semaphore::new(MAX_WAITING),
        })
    }

    pub(crate) fn count_request(&self, tenant: &str) -> Reply<()> {
        let (mut earned, now, rate) = (
            lock(&self.earned),
            Instant::now(),
            self.settings.quotas.rate,
        );
        let due = earned.get(tenant).map_or(now, |it| now.max(*it)) + SECOND / rate.get();
        if due > now + SECOND {
            return Err(Refusal::too_many(format_args!(
                "the quota is {rate} requests a second"
            )));
        }
        earned.insert(tenant.into(), due);
        Ok(())
    }

    pub(crate) fn share_of(&self, tenant: &str) -> Arc<Share> {
        let new = || {
            Arc::new(Share {
                threads: Semaphore::new(OWN_THREADS).into(),
                working: Semaphore::new(OWN_WORKING).into(),
                waiting: Semaphore::new(OWN_WAITING),
                body_bytes: Semaphore::new(OWN_BODY_BYTES).into(),
                building: Semaphore::new(1),
            })
        };
        lock(&self.shares)
            .entry(tenant.into())
            .or_insert_with(new)
            .clone()
    }

    /// Waits in the queue for work that loads the host.
    pub(crate) async fn turn(&self, share: &Share) -> Reply<[OwnedSemaphorePermit; 2]> {
        let _places = (
            (share.waiting.try_acquire())
                .map_err(|_| Refusal::too_many("the tenant's queue for new sandboxes is full"))?,
            (self.waiting.try_acquire())
                .map_err(|_| Refusal::busy("the queue for new sandboxes is full"))?,
        );
        let stopping = |_| Refusal::busy("the service is stopping");
        Ok([
            share
                .working
                .clone()
                .acquire_owned()
                .await
                .map_err(stopping)?,
            self.working
                .clone()
                .acquire_owned()
                .await
                .map_err(stopping)?,
        ])
    }

    /// Waits for that work to end, and admits no more.
    pub(crate) async fn close(&self) {
        let _all = self.working.acquire_many(MAX_WORKING as u32).await;
        self.working.close();
    }
}

//! Who may come in, how often, and whether the host has room.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error::{Refusal, Reply};
use crate::fleet::lock;
use crate::{Key, Keys, Settings};

/// How long a key is believed without a look at its file, and how far a tenant may run ahead.
const SECOND: Duration = Duration::from_secs(1);
/// Sandboxes that are started, saved or forked at once, and those that may wait for that.
const MAX_WORKING: usize = 16;
const MAX_WAITING: usize = 1024;
/// No sandbox is started with less of the host's memory free.
const RESERVE_KIB: u64 = 256 << 10;

pub(crate) struct Admission {
    keys: Keys,
    settings: Settings,
    known: Mutex<HashMap<PathBuf, (Instant, String)>>,
    /// For each tenant, the time by which its requests so far are earned.
    earned: Mutex<HashMap<String, Instant>>,
    working: Semaphore,
    waiting: Semaphore,
}

impl Admission {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            keys: Keys::new(&settings.home),
            settings: settings.clone(),
            known: Mutex::default(),
            earned: Mutex::default(),
            working: Semaphore::new(MAX_WORKING),
            waiting: Semaphore::new(MAX_WAITING),
        }
    }

    pub(crate) fn tenant_of(&self, secret: &str) -> Reply<String> {
        let path = self.keys.path_of(secret);
        if let Some((_, tenant)) = lock(&self.known)
            .get(&path)
            .filter(|it| it.0.elapsed() < SECOND)
        {
            return Ok(tenant.clone());
        }
        let key =
            (self.settings.read_file)(&path).and_then(|it| Ok(serde_json::from_slice::<Key>(&it)?));
        let key = key.map_err(|_| {
            Refusal::unauthorized("the API key is unknown; `keiki key create` makes one")
        })?;
        lock(&self.known).insert(path, (Instant::now(), key.tenant.clone()));
        Ok(key.tenant)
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

    /// Waits in the queue for work that loads the host.
    pub(crate) async fn turn(&self) -> Reply<SemaphorePermit<'_>> {
        let _place = (self.waiting.try_acquire())
            .map_err(|_| Refusal::busy("the queue for new sandboxes is full"))?;
        (self.working.acquire().await).map_err(|_| Refusal::busy("the service is stopping"))
    }

    /// Waits for that work to end, and admits no more.
    pub(crate) async fn close(&self) {
        let _all = self.working.acquire_many(MAX_WORKING as u32).await;
        self.working.close();
    }
}

/// A clone takes memory only as it uses it, so this goes by what the host has left.
pub(crate) fn check_room() -> Reply<()> {
    let text = std::fs::read_to_string("/proc/meminfo")?;
    let line = text.lines().find_map(|it| it.strip_prefix("MemAvailable:"));
    match line.and_then(|it| it.trim_end_matches("kB").trim().parse::<u64>().ok()) {
        Some(..RESERVE_KIB) => Err(Refusal::busy("the host has no memory for another sandbox")),
        _ => Ok(()),
    }
}

//! Every sandbox that the service knows, and whose it is.
//!
//! A change in a sandbox's life blocks, and takes that sandbox's turn. So it is done on a thread,
//! where a client that hangs up cannot leave it half made.

mod lifecycle;
mod snapshots;
mod upkeep;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use keiki_audit::Log;

use crate::admission::Admission;
use crate::depot::Depot;
use crate::e2b::Session;
use crate::error::{Refusal, Reply};
use crate::keeper::{Handle, Trail};
use crate::record::{Record, SnapshotRecord, State};
use crate::store::{Kind, Store};
use crate::{Error, Result, Settings};

pub(crate) struct Fleet {
    pub(crate) settings: Settings,
    pub(crate) admission: Admission,
    pub(crate) depot: Depot,
    pub(crate) is_draining: AtomicBool,
    log: Arc<Log>,
    store: Store,
    /// Holds the machines on disk.
    directory: PathBuf,
    slots: Mutex<HashMap<String, Arc<Slot>>>,
    snapshots: Mutex<BTreeMap<String, SnapshotRecord>>,
    /// For each tenant, its live sandboxes and their RAM.
    usage: Arc<Mutex<HashMap<String, (usize, u64)>>>,
}

/// One sandbox.
pub(crate) struct Slot {
    record: Mutex<Record>,
    live: Mutex<Option<(Handle, lifecycle::Seat)>>,
    turn: Mutex<()>,
    trail: Trail,
    pub(crate) session: Session,
}

impl Slot {
    pub(crate) fn record(&self) -> MutexGuard<'_, Record> {
        lock(&self.record)
    }

    pub(crate) fn handle(&self) -> Reply<Handle> {
        let handle = lock(&self.live).as_ref().map(|it| it.0.clone());
        handle.filter(Handle::is_alive).ok_or_else(Refusal::gone)
    }
}

impl Fleet {
    /// Takes up what an earlier service has left.
    pub(crate) fn open(settings: Settings) -> Result<Self> {
        let root = settings.home.path().join("service");
        let directory = root.join("machines");
        (fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&directory))
        .map_err(Error::file("create", &directory))?;
        let store = Store::open(&root.join("records.sqlite"))?;
        let snapshots = store.all::<SnapshotRecord>(Kind::Snapshot)?.into_iter();
        let fleet = Self {
            admission: Admission::new(&settings),
            depot: Depot::new(&settings.home, settings.pool),
            is_draining: AtomicBool::new(false),
            log: Log::open(&settings.home.audit())?.into(),
            directory,
            slots: Mutex::default(),
            snapshots: Mutex::new(snapshots.map(|it| (it.id.clone(), it)).collect()),
            usage: Arc::default(),
            store,
            settings,
        };
        for record in fleet.store.all::<Record>(Kind::Sandbox)? {
            let (state, slot) = (record.state, fleet.slot_for(record));
            if state == State::Running {
                fleet.give_up(&slot)?;
            }
            lock(&fleet.slots).insert(slot.trail.sandbox().into(), slot);
        }
        fleet.sweep();
        Ok(fleet)
    }

    /// Another tenant's sandbox is as unknown as one that never was.
    pub(crate) fn find(&self, tenant: &str, id: &str) -> Reply<Arc<Slot>> {
        let slot = self.get(id).filter(|it| it.record().tenant == tenant);
        let slot = slot
            .ok_or_else(|| Refusal::not_found(format_args!("the sandbox {id:?} was not found")))?;
        let state = slot.record().state;
        match state {
            State::Lost => Err(Refusal::not_found(format_args!(
                "the sandbox {id:?} was not found: it was lost when its machine or the service died"
            ))),
            _ => Ok(slot),
        }
    }

    pub(crate) fn get(&self, id: &str) -> Option<Arc<Slot>> {
        lock(&self.slots).get(id).cloned()
    }

    pub(crate) fn all(&self) -> Vec<Arc<Slot>> {
        lock(&self.slots).values().cloned().collect()
    }

    /// Does `work` on a thread, and to its end.
    pub(crate) async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Reply<T> + Send + 'static,
    ) -> Reply<T> {
        let fleet = self.clone();
        (tokio::task::spawn_blocking(move || work(&fleet)).await).map_err(std::io::Error::from)?
    }

    /// The same, for work that loads the host and so waits in the queue.
    pub(crate) async fn labour<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Reply<T> + Send + 'static,
    ) -> Reply<T> {
        let fleet = self.clone();
        let working = tokio::spawn(async move {
            let _turn = fleet.admission.turn().await?;
            fleet.change(work).await
        });
        working.await.map_err(std::io::Error::from)?
    }

    fn slot_for(&self, record: Record) -> Arc<Slot> {
        Arc::new(Slot {
            trail: Trail::new(&self.log, &record.tenant, &record.id),
            record: record.into(),
            live: Mutex::default(),
            turn: Mutex::default(),
            session: Session::default(),
        })
    }

    /// Changes a record, unless that cannot be stored.
    fn amend(&self, slot: &Slot, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = slot.record().clone();
        change(&mut record);
        self.store.put(Kind::Sandbox, &record.id, &record)?;
        *slot.record() = record;
        Ok(())
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

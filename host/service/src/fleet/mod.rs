//! Every sandbox that the service knows, and whose it is.
//!
//! A change in a sandbox's life blocks, and takes that sandbox's turn. So it is done on a thread,
//! where a client that hangs up cannot leave it half made.

mod lane;
mod lifecycle;
mod network;
mod roots;
mod seats;
mod snapshots;
mod staging;
mod storage;
mod templates;
mod upkeep;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use keiki_audit::Log;
use time::OffsetDateTime;

use self::lane::Lane;
pub(crate) use self::lifecycle::{Workspace, running};
pub(crate) use self::seats::Usage;
use self::seats::{Seat, Seats};
pub(crate) use self::storage::{Account, sizes_in};
pub(crate) use self::templates::{TENANTS_PREFIX, home_name, template_id};
use crate::admission::Admission;
use crate::artifacts::Artifacts;
use crate::depot::Depot;
use crate::e2b::Session;
use crate::error::{Refusal, Reply};
use crate::foundry::Foundry;
use crate::keeper::{Books, Handle, Trail};
use crate::lock;
use crate::private::private_directory;
use crate::record::{Record, SnapshotRecord, Staged, State, TemplateRecord};
use crate::store::{Kind, Store};
use crate::telemetry::Tracing;
use crate::vault::Vault;
use crate::{Error, Result, Settings};

pub(crate) struct Fleet {
    pub(crate) settings: Settings,
    pub(crate) admission: Admission,
    pub(crate) depot: Depot,
    pub(crate) is_draining: AtomicBool,
    pub(crate) books: Arc<Books>,
    pub(crate) artifacts: Artifacts,
    pub(crate) vault: Vault,
    pub(crate) foundry: Foundry,
    pub(crate) seats: Seats,
    store: Store,
    /// Holds the machines on disk.
    directory: PathBuf,
    /// Holds the directories that are `staged`.
    stage: PathBuf,
    staged: Mutex<HashMap<String, Arc<Staged>>>,
    templates: Mutex<HashMap<String, TemplateRecord>>,
    slots: Mutex<HashMap<String, Arc<Slot>>>,
    snapshots: Mutex<BTreeMap<String, SnapshotRecord>>,
    /// The files of images that tenants' builds have made, by tenant and path.
    layers: Mutex<HashMap<(String, PathBuf), u64>>,
    /// Is read from when a new sandbox takes its secrets until a change to them can find it.
    launching: RwLock<()>,
}

/// One sandbox.
pub(crate) struct Slot {
    record: Mutex<Record>,
    live: Mutex<Option<(Handle, Seat)>>,
    turn: Mutex<()>,
    pub(crate) trail: Trail,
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
    pub(crate) fn open(settings: Settings, tracing: Option<Tracing>) -> Result<Self> {
        let root = settings.home.path().join("service");
        let [directory, stage] = ["machines", "staged"].map(|it| root.join(it));
        for path in [&directory, &stage] {
            private_directory(path).map_err(Error::file("create", path))?;
        }
        let store = Store::open(&root.join("records.sqlite"))?;
        let templates = store.all::<TemplateRecord>(Kind::Template)?.into_iter();
        let log = Log::open(&settings.home.audit())?;
        let fleet = Self {
            admission: Admission::new(&settings)?,
            depot: Depot::new(&settings),
            is_draining: AtomicBool::new(false),
            books: Arc::new(Books { log, tracing }),
            artifacts: Artifacts::open(root.join("artifacts"))?,
            vault: Vault::new(&settings.home),
            foundry: Foundry::default(),
            directory,
            stage,
            staged: Mutex::default(),
            templates: Mutex::new(templates.map(|it| (it.id.clone(), it)).collect()),
            slots: Mutex::default(),
            snapshots: Mutex::default(),
            layers: Mutex::new(store.all(Kind::Layer)?.into_iter().collect()),
            launching: RwLock::default(),
            seats: Seats::default(),
            store,
            settings,
        };
        for mut record in fleet.store.all::<SnapshotRecord>(Kind::Snapshot)? {
            fleet.take_up(&mut record.nature);
            lock(&fleet.snapshots).insert(record.id.clone(), record);
        }
        for mut record in fleet.store.all::<Record>(Kind::Sandbox)? {
            fleet.take_up(&mut record.nature);
            // The time for which no service ran is not taken from it.
            if let Some(left) = record.time_left {
                record.ends = OffsetDateTime::now_utc() + left;
            }
            let (state, slot) = (record.state, fleet.slot_for(record));
            if state == State::Running {
                fleet.give_up(&slot)?;
            }
            lock(&fleet.slots).insert(slot.trail.sandbox().into(), slot);
        }
        fleet.forget_pruned();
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

    /// For a sandbox, a snapshot or a build.
    pub(crate) fn new_id(&self) -> std::io::Result<String> {
        crate::node::new_id(self.settings.node.as_ref())
    }

    pub(crate) fn lane(self: &Arc<Self>, tenant: &str) -> Lane {
        Lane::new(self, self.admission.share_of(tenant))
    }

    fn slot_for(&self, record: Record) -> Arc<Slot> {
        Arc::new(Slot {
            trail: Trail::new(&self.books, &record.tenant, &record.id),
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

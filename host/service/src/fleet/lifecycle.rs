//! A sandbox's life: created or forked, paused and resumed, ended.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::http::StatusCode;
use keiki_sandbox::{Options, Sandbox, Snapshot};
use serde_json::json;
use time::OffsetDateTime;

use super::{Fleet, Slot, lock};
use crate::depot::Stock;
use crate::error::{Refusal, Reply};
use crate::keeper::{Handle, Roster};
use crate::record::{Nature, Record, Staged, State, Wish};
use crate::store::Kind;
use crate::{Result, admission, token};

const USUAL_LIFETIME: Duration = Duration::from_mins(5);
/// What a live guest may add to its workspace.
const MAX_WRITTEN_BYTES: u64 = 16 << 30;

/// The directories of a new sandbox that is to work in its workspace.
#[derive(Default)]
pub(crate) struct Workspace {
    pub(crate) options: Options,
    pub(crate) staged: Option<Arc<Staged>>,
}

impl Workspace {
    fn settle(self, nature: &mut Nature) -> Options {
        if self.options.workspace.is_some() || nature.directory == nature.home {
            nature.directory = "/workspace".into();
        }
        (nature.is_in_workspace, nature.staged) = (true, self.staged);
        self.options
    }
}

/// A live sandbox's share of its tenant's quota.
pub(super) struct Seat {
    usage: Arc<Mutex<HashMap<String, (usize, u64)>>>,
    tenant: String,
    bytes: u64,
}

impl Drop for Seat {
    fn drop(&mut self) {
        if let Some((count, bytes)) = lock(&self.usage).get_mut(&self.tenant) {
            (*count, *bytes) = (*count - 1, *bytes - self.bytes);
        }
    }
}

type Spawn<'a> = &'a dyn Fn(&Options) -> keiki_sandbox::Result<Sandbox>;

impl Fleet {
    /// From the tenant's snapshot of that name, or else from a template.
    pub(crate) fn create(
        &self,
        tenant: &str,
        mut wish: Wish,
        workspace: Option<Workspace>,
        lifetime: Duration,
    ) -> Reply<Arc<Slot>> {
        wish.check()?;
        self.check_secrets(tenant, &wish.secrets)?;
        let Some(source) = self.find_snapshot(tenant, &wish.template) else {
            let Stock { pool, mut nature } =
                self.depot.stock(&self.locate(tenant, &wish.template)?)?;
            let mut own = workspace.map_or_else(Options::default, |it| it.settle(&mut nature));
            // What a live guest writes is in no record, and is bounded for each.
            own.quota_bytes = Some(self.settings.quotas.storage_bytes.min(MAX_WRITTEN_BYTES));
            let claim = |options: &Options| {
                let mut own = own.clone();
                own.network = options.network.clone();
                pool.claim(&own)
            };
            let record = self.new_record(tenant, wish, nature, lifetime)?;
            return self.launch(record, Roster::default(), &claim, None);
        };
        if workspace.is_some_and(|it| it.options.workspace.is_some()) {
            return Err(Refusal::bad("workspace: a snapshot brings its own"));
        }
        wish.env = source.env.into_iter().chain(wish.env).collect();
        let (mut record, snapshot) = (
            self.new_record(tenant, wish, source.nature, lifetime)?,
            self.load(&source.saved)?,
        );
        record.origin = Some(source.id);
        self.launch(record, source.saved.roster, &|it| snapshot.spawn(it), None)
    }

    /// Each copy succeeds or fails by itself.
    pub(crate) fn fork(
        &self,
        slot: &Slot,
        count: usize,
        lifetime: Duration,
    ) -> Reply<Vec<Reply<Arc<Slot>>>> {
        let (snapshot, roster): (Snapshot, _) = {
            let _turn = self.turn_of(slot)?;
            running(slot)?.call_blocking(|it| Ok((it.sandbox.snapshot()?, it.roster())))?
        };
        let source = slot.record().clone();
        let copy = |_| {
            let record = self.new_record(
                &source.tenant,
                source.wish.clone(),
                source.nature.clone(),
                lifetime,
            )?;
            self.launch(
                record,
                roster.clone(),
                &|it| snapshot.spawn(it),
                Some(&source.id),
            )
        };
        Ok((0..count).map(copy).collect())
    }

    pub(crate) fn pause(&self, slot: &Slot) -> Reply<()> {
        let _turn = self.turn_of(slot)?;
        let (handle, tenant) = (running(slot)?, slot.record().tenant.clone());
        if !self.is_draining.load(Ordering::SeqCst) {
            self.room(&tenant)?;
        }
        let (saved, earlier) = (self.save(&handle)?, slot.record().saved.clone());
        let paused = self.amend(slot, |it| {
            (it.state, it.saved) = (State::Paused, Some(saved.clone()))
        });
        paused.inspect_err(|_| self.discard(&saved))?;
        handle.end();
        lock(&slot.live).take();
        slot.trail.note_step("paused");
        self.store.sync()?;
        earlier.inspect(|it| self.discard(it));
        Ok(())
    }

    /// Gives a sandbox at least `lifetime` more. Returns whether it had to be resumed.
    pub(crate) fn resume(&self, slot: &Slot, lifetime: Duration) -> Reply<bool> {
        let (_turn, ends) = (self.turn_of(slot)?, self.end_of(lifetime)?);
        let Record { state, saved, .. } = slot.record().clone();
        let Some(saved) = saved.filter(|_| state == State::Paused) else {
            running(slot)?;
            self.amend(slot, |it| it.ends = it.ends.max(ends))?;
            return Ok(false);
        };
        let snapshot = self.load(&saved)?;
        let seat = self.seat(slot)?;
        let live = (
            self.animate(slot, saved.roster, &|it| snapshot.spawn(it))?,
            seat,
        );
        let resumed = self.amend(slot, |it| (it.state, it.ends) = (State::Running, ends));
        resumed.inspect_err(|_| live.0.end())?;
        *lock(&slot.live) = Some(live);
        slot.trail.note_step("resumed");
        Ok(true)
    }

    pub(crate) fn set_lifetime(&self, slot: &Slot, lifetime: Duration) -> Reply<()> {
        let (_turn, ends) = (self.turn_of(slot)?, self.end_of(lifetime)?);
        Ok(self.amend(slot, |it| it.ends = ends)?)
    }

    /// Makes a sandbox what it was in a snapshot of it, or in the one that it came from.
    pub(crate) fn roll_back(&self, slot: &Slot, wanted: &str) -> Reply<()> {
        let (_turn, record) = (self.turn_of(slot)?, slot.record().clone());
        let target = (self.find_snapshot(&record.tenant, wanted))
            .filter(|it| it.sandbox == record.id || Some(&it.id) == record.origin.as_ref())
            .ok_or_else(|| {
                Refusal::not_found(format_args!(
                    "snapshot: the sandbox has none named {wanted:?}"
                ))
            })?;
        let (earlier, snapshot) = (running(slot)?, self.load(&target.saved)?);
        let handle = self.animate(slot, target.saved.roster, &|it| snapshot.spawn(it))?;
        lock(&slot.live)
            .iter_mut()
            .for_each(|it| it.0 = handle.clone());
        earlier.end();
        (slot.trail).note(
            "",
            "sandbox",
            &json!({"action": "rolled back", "from": target.id}),
        );
        Ok(())
    }

    pub(crate) fn kill(&self, slot: &Slot) -> Reply<()> {
        let (_turn, id) = (self.turn_of(slot)?, slot.trail.sandbox());
        self.store.remove(Kind::Sandbox, id)?;
        lock(&self.slots).remove(id);
        let live = lock(&slot.live).take();
        live.inspect(|it| it.0.end());
        let Record { state, saved, .. } = slot.record().clone();
        saved.inspect(|it| self.discard(it));
        if state != State::Lost {
            slot.trail.note_step("ended");
        }
        Ok(())
    }

    /// For a sandbox that was running, and is no more.
    pub(super) fn give_up(&self, slot: &Slot) -> Result<()> {
        lock(&slot.live).take();
        let saved = slot.record().saved.clone();
        self.amend(slot, |it| {
            (it.state, it.ends, it.saved) = (State::Lost, OffsetDateTime::now_utc(), None);
            it.nature.staged = None;
        })?;
        saved.inspect(|it| self.discard(it));
        tracing::warn!(sandbox = slot.trail.sandbox(), "a sandbox was lost");
        slot.trail.note_step("lost");
        Ok(())
    }

    /// Fails if the sandbox was killed while this waited.
    pub(super) fn turn_of<'a>(&self, slot: &'a Slot) -> Reply<MutexGuard<'a, ()>> {
        let turn = lock(&slot.turn);
        (self.get(slot.trail.sandbox()).map(|_| turn))
            .ok_or_else(|| Refusal::not_found("the sandbox was not found"))
    }

    /// For a client who has asked for so many `seconds`, or for nothing.
    pub(crate) fn lifetime(&self, seconds: Option<u32>) -> Duration {
        let usual = USUAL_LIFETIME.min(self.settings.quotas.lifetime);
        seconds.map_or(usual, |it| Duration::from_secs(it.into()))
    }

    fn end_of(&self, lifetime: Duration) -> Reply<OffsetDateTime> {
        let longest = self.settings.quotas.lifetime;
        let end =
            (lifetime.try_into().ok()).and_then(|it| OffsetDateTime::now_utc().checked_add(it));
        (end.filter(|_| lifetime <= longest)).ok_or_else(|| {
            Refusal::bad(format_args!(
                "timeout: the limit is {} seconds",
                longest.as_secs()
            ))
        })
    }

    fn new_record(
        &self,
        tenant: &str,
        wish: Wish,
        nature: Nature,
        lifetime: Duration,
    ) -> Reply<Record> {
        Ok(Record {
            id: token::random::<10>()?,
            tenant: tenant.into(),
            token: token::random::<24>()?,
            state: State::Running,
            started: OffsetDateTime::now_utc(),
            ends: self.end_of(lifetime)?,
            wish,
            nature,
            origin: None,
            saved: None,
        })
    }

    fn launch(
        &self,
        record: Record,
        roster: Roster,
        spawn: Spawn<'_>,
        source: Option<&str>,
    ) -> Reply<Arc<Slot>> {
        let action = if source.is_some() {
            "forked"
        } else {
            "created"
        };
        let (details, slot) = (
            json!({ "action": action, "from": source.unwrap_or(&record.wish.template) }),
            self.slot_for(record),
        );
        let seat = self.seat(&slot)?;
        let live = (self.animate(&slot, roster, spawn)?, seat);
        self.amend(&slot, |_| {}).inspect_err(|_| live.0.end())?;
        slot.trail.note("", "sandbox", &details);
        *lock(&slot.live) = Some(live);
        lock(&self.slots).insert(slot.trail.sandbox().into(), slot.clone());
        Ok(slot)
    }

    fn animate(&self, slot: &Slot, roster: Roster, spawn: Spawn<'_>) -> Reply<Handle> {
        let (mut options, record) = (Options::default(), slot.record().clone());
        options.network = self.settings.network.clone();
        options.network.policy = Some(self.policy(&record.tenant, &record.wish)?);
        options.network.observer = Some(slot.trail.observer());
        // A tenant cannot undo what has happened to a directory of the host.
        options.accept_changes = true;
        Ok(Handle::start(spawn(&options)?, roster, slot.trail.clone())?)
    }

    fn seat(&self, slot: &Slot) -> Reply<Seat> {
        admission::check_room()?;
        let (tenant, bytes) = {
            let record = slot.record();
            (record.tenant.clone(), record.nature.memory_bytes)
        };
        let (mut usage, quotas) = (lock(&self.usage), self.settings.quotas);
        let (count, total) = usage.entry(tenant.clone()).or_default();
        if self.is_draining.load(Ordering::SeqCst) {
            return Err(Refusal::busy("the service is stopping"));
        } else if *count >= quotas.sandboxes {
            return Err(Refusal::too_many(format_args!(
                "the quota is {} live sandboxes",
                quotas.sandboxes
            )));
        } else if total.saturating_add(bytes) > quotas.memory_bytes {
            return Err(Refusal::too_many(format_args!(
                "the quota is {} MiB of RAM",
                quotas.memory_bytes >> 20
            )));
        }
        (*count, *total) = (*count + 1, *total + bytes);
        Ok(Seat {
            usage: self.usage.clone(),
            tenant,
            bytes,
        })
    }
}

pub(crate) fn running(slot: &Slot) -> Reply<Handle> {
    let state = slot.record().state;
    match state {
        State::Paused => Err(Refusal::new(StatusCode::CONFLICT, "the sandbox is paused")),
        _ => slot
            .handle()
            .map_err(|gone| Refusal::not_found(gone.message)),
    }
}

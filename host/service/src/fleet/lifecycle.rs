//! A sandbox's life: created or forked, paused and resumed, ended.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use axum::http::StatusCode;
use keiki_sandbox::{Options, Sandbox, Snapshot};
use serde_json::json;
use time::OffsetDateTime;

use super::{Fleet, Seat, Slot};
use crate::capacity::check_room;
use crate::depot::Stock;
use crate::error::{Refusal, Reply};
use crate::keeper::{Handle, Roster};
use crate::lock;
use crate::record::{Nature, Record, Staged, State, Wish};
use crate::store::Kind;
use crate::{Result, token};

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
        nature.host_directory = self
            .options
            .workspace
            .clone()
            .filter(|_| self.staged.is_none());
        (nature.is_in_workspace, nature.staged) = (true, self.staged);
        self.options
    }
}

/// While one is held, nothing else changes its sandbox's life.
pub(super) type Turn<'a> = MutexGuard<'a, ()>;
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
        // Its timeout will not ask.
        wish.auto_pause.then(|| self.room(tenant)).transpose()?;
        let Some(source) = self
            .find_snapshot(tenant, &wish.template)
            .filter(|_| !wish.is_stock)
        else {
            let name = if wish.is_stock {
                wish.template.clone()
            } else {
                self.locate(tenant, &wish.template)?
            };
            let Stock { pool, mut nature } = self.depot.stock(&name)?;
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
        if workspace.is_some_and(|it| {
            it.options.workspace.is_some() || it.options.workspace_mode != Default::default()
        }) {
            return Err(Refusal::bad(
                "workspace: a snapshot brings its own, and its mode",
            ));
        }
        wish.env = source.env.into_iter().chain(wish.env).collect();
        let snapshot = self.load(tenant, &source.nature, &source.saved)?;
        let mut record = self.new_record(tenant, wish, source.nature, lifetime)?;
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
            check_room()?;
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
        let turn = self.turn_of(slot)?;
        if slot.record().time_left.is_some() {
            return Ok(self.amend(slot, |it| it.time_left = None)?);
        }
        running(slot)?;
        self.room(slot.trail.tenant())?;
        self.put_away(slot, &turn, None)
    }

    /// With `time_left`, the next request resumes it, and it still ends when that has passed.
    pub(super) fn put_away(
        &self,
        slot: &Slot,
        _: &Turn<'_>,
        time_left: Option<Duration>,
    ) -> Reply<()> {
        let (handle, saved) = (running(slot)?, self.save(slot, true)?);
        handle.end();
        lock(&slot.live).take();
        // The machine has gone, so this is true whether or not it can be stored.
        let earlier = {
            let mut record = slot.record();
            (record.state, record.time_left) = (State::Paused, time_left);
            record.saved.replace(saved)
        };
        slot.trail.note_step("paused");
        // Its history is as safe as its machine. The upkeep reports a log that cannot be synced.
        let _ = self.books.log.sync();
        self.amend(slot, |_| {}).and_then(|()| self.store.sync())?;
        earlier.inspect(|it| self.discard(it));
        Ok(())
    }

    /// Resumes a sandbox that is to wake for a request.
    pub(crate) async fn wake(self: &Arc<Self>, slot: &Arc<Slot>) -> Reply<()> {
        let lifetime = match &*slot.record() {
            it if it.time_left.is_some() => Duration::ZERO,
            it if it.wish.auto_resume => self.lifetime(None),
            _ => return Ok(()),
        };
        if slot.handle().is_err() {
            let (lane, slot) = (self.lane(slot.trail.tenant()), slot.clone());
            lane.labour(move |it| it.resume(&slot, lifetime)).await?;
        }
        Ok(())
    }

    /// Gives a sandbox at least `lifetime` more. Returns whether it had to be resumed.
    pub(crate) fn resume(&self, slot: &Slot, lifetime: Duration) -> Reply<bool> {
        let (_turn, ends) = (self.turn_of(slot)?, self.end_of(lifetime)?);
        let record = slot.record().clone();
        let Some(saved) = record.saved.filter(|_| record.state == State::Paused) else {
            running(slot)?;
            self.amend(slot, |it| it.ends = it.ends.max(ends))?;
            return Ok(false);
        };
        let ends = record.time_left.map_or(ends, |_| ends.max(record.ends));
        let (snapshot, seat) = (
            self.load(&record.tenant, &record.nature, &saved)?,
            self.seat(slot)?,
        );
        let live = (
            self.animate(slot, saved.roster, &|it| snapshot.spawn(it))?,
            seat,
        );
        let resumed = self.amend(slot, |it| {
            (it.state, it.ends, it.time_left) = (State::Running, ends, None)
        });
        resumed.inspect_err(|_| live.0.end())?;
        *lock(&slot.live) = Some(live);
        slot.trail.note_step("resumed");
        Ok(true)
    }

    pub(crate) fn set_lifetime(&self, slot: &Slot, lifetime: Duration) -> Reply<()> {
        let (_turn, ends) = (self.turn_of(slot)?, self.end_of(lifetime)?);
        Ok(self.amend(slot, |it| {
            (it.ends, it.time_left) = (ends, it.time_left.and(Some(lifetime)))
        })?)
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
        let (earlier, snapshot) = (
            running(slot)?,
            self.load(&record.tenant, &record.nature, &target.saved)?,
        );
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
        self.remove(slot, &self.turn_of(slot)?)
    }

    pub(super) fn remove(&self, slot: &Slot, _: &Turn<'_>) -> Reply<()> {
        let id = slot.trail.sandbox();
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
    pub(super) fn turn_of<'a>(&self, slot: &'a Slot) -> Reply<Turn<'a>> {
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
            id: self.new_id()?,
            tenant: tenant.into(),
            token: token::random::<24>()?,
            state: State::Running,
            started: OffsetDateTime::now_utc(),
            ends: self.end_of(lifetime)?,
            wish,
            nature,
            time_left: None,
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
            json!({ "action": action, "from": source.unwrap_or(&record.wish.template), "directory": record.nature.host_directory, "secrets": record.wish.secrets }),
            self.slot_for(record),
        );
        let has_secrets = !slot.record().wish.secrets.is_empty();
        let _launching = has_secrets.then(|| self.launching.read());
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
        check_room()?;
        if self.is_draining.load(Ordering::SeqCst) {
            return Err(Refusal::busy("the service is stopping"));
        }
        let bytes = slot.record().nature.memory_bytes;
        (self.seats).take(slot.trail.tenant(), bytes, &self.settings.quotas)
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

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
use crate::access::Access;
use crate::error::{Refusal, Reply};
use crate::keeper::{Handle, Roster};
use crate::record::{Nature, Record, State, Wish};
use crate::store::Kind;
use crate::{Result, admission, token};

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
        lifetime: Duration,
    ) -> Reply<Arc<Slot>> {
        let Some(source) = self.find_snapshot(tenant, &wish.template) else {
            let stock = self.depot.stock(&wish.template)?;
            let record = self.new_record(tenant, wish, stock.nature, lifetime)?;
            return self.launch(record, Roster::default(), &|it| stock.pool.claim(it), None);
        };
        wish.env = source.env.into_iter().chain(wish.env).collect();
        let (record, snapshot) = (
            self.new_record(tenant, wish, source.nature, lifetime)?,
            self.load(&source.saved)?,
        );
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
            self.check_storage(&tenant)?;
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
        let live = self.animate(slot, saved.roster, &|it| snapshot.spawn(it))?;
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

    pub(crate) fn set_access(
        &self,
        slot: &Slot,
        access: Access,
        has_internet: Option<bool>,
    ) -> Reply<()> {
        let _turn = self.turn_of(slot)?;
        let mut wish = slot.record().wish.clone();
        (wish.access.allow_out, wish.access.deny_out) = (access.allow_out, access.deny_out);
        wish.has_internet = has_internet.unwrap_or(wish.has_internet);
        let policy = wish
            .access
            .policy(wish.has_internet, self.settings.network.policy.as_ref())?;
        if let Ok(handle) = slot.handle() {
            handle.call_blocking(move |it| {
                Ok(it.sandbox.set_policy(Arc::unwrap_or_clone(policy))?)
            })?;
        }
        Ok(self.amend(slot, |it| it.wish = wish)?)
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
            (it.state, it.ends, it.saved) = (State::Lost, OffsetDateTime::now_utc(), None)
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
        let live = self.animate(&slot, roster, spawn)?;
        self.amend(&slot, |_| {}).inspect_err(|_| live.0.end())?;
        slot.trail.note("", "sandbox", &details);
        *lock(&slot.live) = Some(live);
        lock(&self.slots).insert(slot.trail.sandbox().into(), slot.clone());
        Ok(slot)
    }

    fn animate(&self, slot: &Slot, roster: Roster, spawn: Spawn<'_>) -> Reply<(Handle, Seat)> {
        let (mut options, record) = (Options::default(), slot.record().clone());
        options.network = self.settings.network.clone();
        let policy = (record.wish.access)
            .policy(record.wish.has_internet, options.network.policy.as_ref())?;
        (options.network.policy, options.network.observer) =
            (Some(policy), Some(slot.trail.observer()));
        let seat = self.seat(record.tenant, record.nature.memory_bytes)?;
        Ok((
            Handle::start(spawn(&options)?, roster, slot.trail.clone())?,
            seat,
        ))
    }

    fn seat(&self, tenant: String, bytes: u64) -> Reply<Seat> {
        admission::check_room()?;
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

pub(super) fn running(slot: &Slot) -> Reply<Handle> {
    let state = slot.record().state;
    match state {
        State::Paused => Err(Refusal::new(StatusCode::CONFLICT, "the sandbox is paused")),
        _ => slot
            .handle()
            .map_err(|gone| Refusal::not_found(gone.message)),
    }
}

//! What the service does unasked: timeouts, dead machines, retention, and its own end.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use time::OffsetDateTime;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use super::{Fleet, Slot};
use crate::error::Reply;
use crate::record::State;

const TICK: Duration = Duration::from_millis(250);
const CHORE_TIME: Duration = Duration::from_secs(5);
/// How long a timeout goes on trying to pause a sandbox, before that is lost.
const RETRY_TIME: Duration = Duration::from_mins(5);
/// No tenant has this name.
const UPKEEP: &str = "";
/// How long a client can still be told that its sandbox was lost.
const MOURNING_TIME: Duration = Duration::from_secs(24 * 3600);

impl Fleet {
    /// Never returns.
    pub(crate) async fn look_after(self: &Arc<Self>) {
        let (mut ticks, mut chores, mut under_way) =
            (interval(TICK), interval(CHORE_TIME), HashMap::new());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        chores.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = chores.tick() => {
                    let fleet = self.clone();
                    under_way.entry(String::new()).or_insert_with(|| tokio::task::spawn_blocking(move || fleet.do_chores()));
                }
                _ = ticks.tick() => {
                    under_way.retain(|_, task| !task.is_finished());
                    for slot in self.all().into_iter().filter(|it| is_due(it)) {
                        let (fleet, id) = (self.clone(), slot.trail.sandbox().to_owned());
                        under_way.entry(id).or_insert_with(|| tokio::spawn(async move {
                            // A failure has been logged, and the next tick tries again.
                            let _ = fleet.lane(UPKEEP).labour(move |fleet| fleet.retire(&slot)).await;
                        }));
                    }
                }
            }
        }
    }

    /// Pauses every live sandbox. Returns how many could not be.
    pub(crate) async fn drain(self: &Arc<Self>) -> usize {
        const AT_ONCE: usize = 4;
        self.is_draining.store(true, Ordering::SeqCst);
        self.foundry.cancel();
        // Each sandbox that is being made has a seat, and is here once that work has ended.
        self.admission.close().await;
        let (mut tasks, mut lost) = (JoinSet::new(), 0);
        let mut live = self.all().into_iter().filter(|it| it.handle().is_ok());
        loop {
            for slot in live.by_ref().take(AT_ONCE - tasks.len()) {
                let fleet = self.clone();
                tasks.spawn_blocking(move || {
                    fleet.set_aside(&slot).is_ok() || fleet.get(slot.trail.sandbox()).is_none()
                });
            }
            match tasks.join_next().await {
                Some(done) => lost += usize::from(!done.unwrap_or(false)),
                None => return lost,
            }
        }
    }

    fn set_aside(&self, slot: &Slot) -> Reply<()> {
        let (turn, record) = (self.turn_of(slot)?, slot.record().clone());
        let left = (record.ends - OffsetDateTime::now_utc())
            .try_into()
            .unwrap_or_default();
        match record.wish.is_transient {
            true => self.remove(slot, &turn),
            false => self.put_away(slot, &turn, Some(left)),
        }
    }

    fn retire(&self, slot: &Slot) -> Reply<()> {
        let (turn, record) = (self.turn_of(slot)?, slot.record().clone());
        match (record.state, slot.handle(), record.wish.auto_pause) {
            _ if !is_due(slot) => Ok(()),
            (State::Running, Err(_), _) => Ok(self.give_up(slot)?),
            (State::Running, Ok(handle), true) => match self.put_away(slot, &turn, None) {
                Err(_)
                    if slot.handle().is_ok()
                        && OffsetDateTime::now_utc() > record.ends + RETRY_TIME =>
                {
                    handle.end();
                    Ok(self.give_up(slot)?)
                }
                done => done.inspect_err(|_| std::thread::sleep(CHORE_TIME)),
            },
            (State::Paused, _, true) => Ok(self.amend(slot, |it| it.time_left = None)?),
            _ => self.remove(slot, &turn),
        }
    }

    fn do_chores(&self) {
        self.depot.tend();
        self.foundry.forget_old();
        self.clear_stage();
        self.forget_pruned();
        let oldest =
            (self.settings.audit_retention).and_then(|it| SystemTime::now().checked_sub(it));
        let kept = oldest.map_or(Ok(0), |it| self.books.log.retain_since(it));
        if let Err(error) = kept.and(self.books.log.sync()) {
            tracing::error!(?error, "cannot keep up the audit log");
        }
    }
}

fn is_due(slot: &Slot) -> bool {
    let (state, is_mortal, left) = {
        let it = slot.record();
        (
            it.state,
            it.time_left.is_some(),
            it.ends - OffsetDateTime::now_utc(),
        )
    };
    match state {
        State::Running => !left.is_positive() || slot.handle().is_err(),
        State::Paused => is_mortal && !left.is_positive(),
        State::Lost => -left > MOURNING_TIME,
    }
}

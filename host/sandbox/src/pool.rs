//! Clones that are ready before they are asked for.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::{Error, Options, Result, Sandbox, Snapshot};

/// While most of the pool is left, a refill lets the job that has just been given a clone go first.
const COURTESY: Duration = Duration::from_millis(5);
/// How long the pool waits after failing to make a clone.
const RETRY_TIME: Duration = Duration::from_secs(1);

/// Keeps clones of a snapshot that have already started. Those of a warm snapshot have also run
/// a throwaway cell.
///
/// A thread refills it. Dropping it ends that thread and the clones that were not claimed.
pub struct Pool {
    shared: Arc<Shared>,
    refiller: Option<JoinHandle<()>>,
}

struct Shared {
    snapshot: Snapshot,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    size: usize,
    /// The claims that have found it empty.
    misses: u64,
    ready: VecDeque<Sandbox>,
    /// Why the last attempt to make a clone failed.
    failure: Option<Error>,
    is_closed: bool,
}

impl Pool {
    /// Starts to fill a pool of `size` clones. The snapshot is [kept hot](Snapshot::keep_hot),
    /// and must have nothing in its workspace, since each clone gets its own when it is claimed.
    pub fn new(snapshot: Snapshot, size: usize) -> Result<Self> {
        if !snapshot.0.surroundings.layout.is_blank() {
            return Err(Error::Invalid(
                "a pool needs a snapshot with an empty workspace and no mounts".into(),
            ));
        }
        snapshot.keep_hot()?;
        let shared = Arc::new(Shared {
            snapshot,
            state: Mutex::new(State {
                size,
                ..State::default()
            }),
            changed: Condvar::new(),
        });
        let theirs = shared.clone();
        let thread = thread::Builder::new().name("keiki-pool".into());
        let refiller = thread
            .spawn(move || theirs.refill())
            .map_err(Error::system("start a thread"))?;
        Ok(Self {
            shared,
            refiller: Some(refiller),
        })
    }

    /// Hands out a clone that nobody else will get, with its workspace bound.
    ///
    /// If none is ready, or none can serve these `options`, it is a new one as from
    /// [`Snapshot::spawn`]. That is so with a console, and for root with a workspace on a file
    /// system that has no id-mapped mounts.
    pub fn claim(&self, options: &Options) -> Result<Sandbox> {
        let shared = &self.shared;
        let attachment = shared.snapshot.attach(options)?;
        while options.console.is_none() {
            let Some(mut sandbox) = shared.lock().take() else {
                break;
            };
            shared.changed.notify_all();
            match sandbox.bind(&attachment) {
                Ok(true) => return sandbox.arranged(&options.network),
                Ok(false) => {
                    shared.lock().ready.push_front(sandbox);
                    break;
                }
                // It has died while it waited. A fault in the workspace itself shows again below.
                Err(_) if !sandbox.is_alive() => {}
                Err(_) => break,
            }
        }
        shared.snapshot.spawn(options)
    }

    /// Has it keep `size` clones from now on, and ends those beyond that.
    pub fn resize(&self, size: usize) {
        let mut state = self.shared.lock();
        let kept = size.min(state.ready.len());
        let surplus = state.ready.split_off(kept);
        state.size = size;
        drop((state, surplus));
        self.shared.changed.notify_all();
    }

    /// What its clones are of.
    pub fn snapshot(&self) -> &Snapshot {
        &self.shared.snapshot
    }

    /// How many claims have found no clone ready.
    pub fn misses(&self) -> u64 {
        self.shared.lock().misses
    }

    /// The process ids of the monitors that are waiting to be claimed, in order.
    pub fn ready_pids(&self) -> Vec<i32> {
        self.shared.lock().ready.iter().map(Sandbox::pid).collect()
    }

    /// Waits until the pool is full, or returns what keeps it from filling.
    pub fn wait_until_full(&self) -> Result<()> {
        let shared = &self.shared;
        let mut state =
            shared.wait_while(|state| state.ready.len() < state.size && state.failure.is_none());
        state.failure.take().map_or(Ok(()), Err)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.changed.notify_all();
        self.refiller.take().map(JoinHandle::join);
    }
}

impl State {
    fn take(&mut self) -> Option<Sandbox> {
        self.misses += u64::from(self.ready.is_empty());
        self.ready.pop_front()
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(&self, condition: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        (self.changed.wait_while(self.lock(), condition)).unwrap_or_else(PoisonError::into_inner)
    }

    fn refill(&self) {
        loop {
            drop(self.wait_while(|state| state.ready.len() >= state.size && !state.is_closed));
            self.rest(COURTESY, |state| 2 * (state.ready.len() + 1) > state.size);
            while self.has_room() {
                self.add();
            }
            if self.lock().is_closed {
                return;
            }
        }
    }

    fn has_room(&self) -> bool {
        let state = self.lock();
        state.ready.len() < state.size && !state.is_closed
    }

    fn add(&self) {
        let made = self.snapshot.spawn_unbound().and_then(|mut sandbox| {
            self.snapshot.rehearse(&mut sandbox)?;
            Ok(sandbox)
        });
        let mut state = self.lock();
        state.failure = made.map(|sandbox| state.ready.push_back(sandbox)).err();
        let has_failed = state.failure.is_some();
        drop(state);
        self.changed.notify_all();
        if has_failed {
            self.rest(RETRY_TIME, |_| true);
        }
    }

    /// Waits for up to `time`, for as long as `may` holds and the pool is open.
    fn rest(&self, time: Duration, may: impl Fn(&State) -> bool) {
        drop(
            (self.changed)
                .wait_timeout_while(self.lock(), time, |state| may(state) && !state.is_closed),
        );
    }
}

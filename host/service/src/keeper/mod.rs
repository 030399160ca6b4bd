//! The thread that owns one live sandbox, and serves all its jobs at once.
//!
//! Others hold a [`Handle`], and send it work to do between the guest's events. Nothing here waits
//! for a client: a job whose readers are behind is held back, and the guest stalls that job alone.

mod feed;
mod files;
mod gather;
mod handle;
mod jobs;
mod trail;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, TryRecvError};

use keiki_sandbox::{JobId, Language, Sandbox};
use serde::{Deserialize, Serialize};

pub(crate) use self::feed::{Feed, Piece, explain};
pub(crate) use self::files::{FileTask, only_message, take_message};
pub(crate) use self::gather::Gathered;
pub(crate) use self::handle::Handle;
use self::handle::{Bell, Order};
use self::jobs::Tracked;
pub(crate) use self::jobs::{Process, ProcessConfig, Role};
pub(crate) use self::trail::{Books, Trail};

pub(crate) struct Keeper {
    pub(crate) sandbox: Sandbox,
    pub(crate) contexts: BTreeMap<String, CodeContext>,
    pub(crate) trail: Trail,
    /// Set by the work after which the sandbox is to end.
    pub(crate) is_done: bool,
    /// Whether its jobs will then go on in a later keeper.
    pub(crate) is_paused: bool,
    jobs: BTreeMap<JobId, Tracked>,
    bell: Bell,
}

/// An interpreter as clients know it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CodeContext {
    pub(crate) language: Language,
    pub(crate) cwd: String,
    /// How many cells it has been given.
    pub(crate) count: u64,
}

/// What the keeper of a copy must know of the jobs in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Roster {
    jobs: Vec<(u32, Role, Option<String>)>,
    contexts: BTreeMap<String, CodeContext>,
}

impl Keeper {
    fn run(mut self, roster: Roster, orders: &Receiver<Order>) {
        self.contexts = roster.contexts;
        for (id, role, run) in roster.jobs {
            // One that had just ended is not there.
            if self.sandbox.attach(JobId(id)).is_ok() {
                self.jobs.insert(JobId(id), Tracked::new(role, run));
            }
        }
        if let Err(error) = self.serve(orders) {
            tracing::warn!(sandbox = self.trail.sandbox(), %error, "a sandbox has died");
        }
        let reason = if self.is_paused { "paused" } else { "stopped" };
        std::mem::take(&mut self.jobs)
            .into_values()
            .for_each(|mut job| job.record_end(Err(reason), &self.trail));
    }

    fn serve(&mut self, orders: &Receiver<Order>) -> keiki_sandbox::Result<()> {
        let bell = self.bell.clone();
        while !self.is_done {
            let order = match orders.try_recv() {
                Err(TryRecvError::Disconnected) => break,
                order => order.ok(),
            };
            // Neither a stream of orders nor one of events may starve the other.
            let limit = order.is_some().then(std::time::Instant::now);
            order.into_iter().for_each(|order| order(self));
            if self.is_done {
                break;
            }
            self.tend_jobs();
            match self.sandbox.next_event(limit, &[bell.as_fd()])? {
                Some(event) => self.pass_on(event),
                None => bell.silence(),
            }
        }
        Ok(())
    }

    pub(crate) fn roster(&self) -> Roster {
        Roster {
            jobs: (self.jobs.iter())
                .map(|(id, it)| (id.0, it.role.clone(), it.run.clone()))
                .collect(),
            contexts: self.contexts.clone(),
        }
    }
}

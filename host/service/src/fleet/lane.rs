//! Work that blocks, within one tenant's share of the threads and of the queue.

use std::io;
use std::sync::Arc;

use super::Fleet;
use crate::admission::Share;
use crate::error::{Refusal, Reply};

pub(crate) struct Lane {
    fleet: Arc<Fleet>,
    share: Arc<Share>,
}

impl Lane {
    pub(super) fn new(fleet: &Arc<Fleet>, share: Arc<Share>) -> Self {
        let fleet = fleet.clone();
        Self { fleet, share }
    }

    /// Does `work` on a thread. Once it has begun, it goes on to its end.
    pub(crate) async fn change<T: Send + 'static>(
        self,
        work: impl FnOnce(&Fleet) -> Reply<T> + Send + 'static,
    ) -> Reply<T> {
        let thread = self
            .share
            .threads
            .clone()
            .acquire_owned()
            .await
            .map_err(Refusal::busy)?;
        self.run(work, thread).await
    }

    /// The same, for work that loads the host and so waits in the queue.
    pub(crate) async fn labour<T: Send + 'static>(
        self,
        work: impl FnOnce(&Fleet) -> Reply<T> + Send + 'static,
    ) -> Reply<T> {
        let turn = self.fleet.admission.turn(&self.share).await?;
        self.run(work, turn).await
    }

    async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce(&Fleet) -> Reply<T> + Send + 'static,
        permit: impl Send + 'static,
    ) -> Reply<T> {
        let working = tokio::task::spawn_blocking(move || (work(&self.fleet), drop(permit)).0);
        working.await.map_err(io::Error::from)?
    }
}

//! How other threads reach a keeper.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::thread;

use keiki_sandbox::Sandbox;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::oneshot;

use super::{Keeper, Roster, Trail};
use crate::error::{Refusal, Reply};

pub(super) type Order = Box<dyn FnOnce(&mut Keeper) + Send>;

/// Wakes a keeper that is waiting for its guest.
#[derive(Clone)]
pub(super) struct Bell(Arc<OwnedFd>);

impl Bell {
    pub(super) fn ring(&self) {
        // It fails only if the counter is full, and then it has been rung already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(super) fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Clone)]
pub(crate) struct Handle {
    orders: Sender<Order>,
    bell: Bell,
    life: Weak<()>,
}

impl Handle {
    /// Gives `sandbox` a keeper, which takes over the jobs of `roster`.
    pub(crate) fn start(sandbox: Sandbox, roster: Roster, trail: Trail) -> io::Result<Self> {
        let bell = Bell(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into());
        let ((orders, inbox), life) = (mpsc::channel(), Arc::new(()));
        let handle = Self {
            orders,
            bell: bell.clone(),
            life: Arc::downgrade(&life),
        };
        let keeper = Keeper {
            sandbox,
            contexts: Default::default(),
            trail,
            is_done: false,
            is_paused: false,
            jobs: Default::default(),
            bell,
        };
        thread::Builder::new()
            .name("keiki-keeper".into())
            .spawn(move || {
                keeper.run(roster, &inbox);
                drop(life);
            })?;
        Ok(handle)
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.life.strong_count() > 0
    }

    /// Has the keeper do `work`, and returns what that does.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Keeper) -> Reply<T> + Send + 'static,
    ) -> Reply<T> {
        self.order(work).await.map_err(|_| Refusal::gone())?
    }

    /// The same, for a thread that may block.
    pub(crate) fn call_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Keeper) -> Reply<T> + Send + 'static,
    ) -> Reply<T> {
        self.order(work)
            .blocking_recv()
            .map_err(|_| Refusal::gone())?
    }

    /// Ends the sandbox, and waits until its machine has gone and all its jobs are on record.
    pub(crate) fn end(&self) {
        let _ = self.call_blocking(|keeper| {
            keeper.is_done = true;
            Ok(())
        });
        // This order is dropped with the keeper's inbox, which outlives its sandbox.
        let _ = self.call_blocking(|_| Ok(()));
    }

    fn order<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Keeper) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (post, answer) = oneshot::channel();
        let _ = self
            .orders
            .send(Box::new(move |keeper| drop(post.send(work(keeper)))));
        self.bell.ring();
        answer
    }
}

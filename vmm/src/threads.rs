//! Starting the monitor's threads. This is the only way, so none can go without its filter.

use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError};

use crate::error::{Context, Result};
use crate::fatal;
use crate::seccomp::{Filters, Role};

const STACK_BYTES: usize = 256 << 10;

/// Threads that are waiting until every one of them, and the main thread, is confined.
pub(crate) struct Crew {
    filters: &'static Filters,
    confined: Arc<Barrier>,
}

impl Crew {
    /// A crew of the calling thread and exactly `others` more.
    pub(crate) fn new(filters: &'static Filters, others: usize) -> Self {
        Self {
            filters,
            confined: Arc::new(Barrier::new(others + 1)),
        }
    }

    /// Starts a thread, which runs `prepare` before it is confined and `work` after. Then it
    /// sleeps, since exiting takes more system calls.
    pub(crate) fn spawn(
        &self,
        name: String,
        role: Role,
        prepare: impl FnOnce() + Send + 'static,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let (filters, confined) = (self.filters, self.confined.clone());
        let thread = std::thread::Builder::new().name(name);
        let main = move || {
            prepare();
            if let Err(error) = filters.confine(role) {
                fatal::exit(format_args!("{error}"));
            }
            confined.wait();
            work();
            loop {
                std::thread::park();
            }
        };
        (thread.stack_size(STACK_BYTES).spawn(main)).context("start a thread")?;
        Ok(())
    }

    /// Confines the calling thread, and lets them all go to work.
    pub(crate) fn release(self) -> Result<()> {
        self.filters.confine(Role::Main)?;
        self.confined.wait();
        Ok(())
    }
}

/// Keeps glibc from making an arena for each thread, which costs page tables and, to count the
/// CPUs or read the overcommit policy, opens files.
#[expect(unsafe_code, reason = "a process-wide setting")]
pub(crate) fn use_one_arena() {
    // SAFETY: the call takes only integers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// A panic ends the process, so no thread ever meets a poisoned lock.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

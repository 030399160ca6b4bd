//! The threads that all of a process's gates share.

use std::io;
use std::sync::{Mutex, OnceLock, PoisonError};

use tokio::runtime::{Builder, Runtime};

const MAX_WORKERS: u32 = 8;
/// Lookups and dials block. Each sandbox's own limit keeps it from taking all of these.
const MAX_BLOCKED_THREADS: usize = 16_384;

pub(crate) fn get() -> io::Result<&'static Runtime> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    let _turn = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let processors = rustix::thread::sched_getaffinity(None).map_or(1, |it| it.count());
    let runtime = Builder::new_multi_thread()
        .worker_threads(processors.div_ceil(4).clamp(1, MAX_WORKERS) as usize)
        .max_blocking_threads(MAX_BLOCKED_THREADS)
        .thread_name("keiki-egress")
        .enable_all()
        .build()?;
    Ok(RUNTIME.get_or_init(|| runtime))
}

/// Waits for `work` on a thread that may block.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

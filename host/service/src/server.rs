//! Serves until it is told to stop, and then pauses every sandbox.

use std::net::TcpListener;
use std::sync::Arc;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::e2b::Api;
use crate::fleet::Fleet;
use crate::listener::{accept, acceptor};
use crate::telemetry::Tracing;
use crate::{Error, Result, Settings};

/// Serves on `listener`. It calls `ready` once the templates are warm, and returns after
/// `await_stop` has and the live sandboxes are paused.
pub fn serve(
    settings: Settings,
    listener: TcpListener,
    ready: impl FnOnce(),
    await_stop: impl FnOnce() + Send + 'static,
) -> Result<()> {
    let tls = settings.tls.as_ref().map(acceptor).transpose()?;
    let runtime = runtime()?;
    let tracing = Tracing::from_env(&settings.network, runtime.handle())?;
    let fleet = Arc::new(Fleet::open(settings, tracing)?);
    (fleet.settings.templates.iter()).try_for_each(|it| fleet.depot.stock(it).map(drop))?;
    let stopped = on_thread(await_stop)?;
    listener.set_nonblocking(true)?;
    let lost = runtime.block_on(async {
        let never = CancellationToken::new();
        tokio::spawn(accept(listener.try_into()?, tls, Api::new(&fleet), never));
        ready();
        tokio::select! {
            () = fleet.look_after() => {}
            _ = stopped => {}
        }
        tracing::info!("pausing the live sandboxes");
        Result::Ok(fleet.drain().await)
    })?;
    fleet.books.tracing.iter().for_each(|it| it.flush());
    match lost {
        0 => Ok(()),
        _ => Err(Error::Invalid(format!(
            "{lost} sandboxes could not be paused, and are lost"
        ))),
    }
}

pub(crate) fn runtime() -> Result<Runtime> {
    Ok(Builder::new_multi_thread()
        .thread_name("keiki-service")
        .enable_all()
        .build()?)
}

/// Tells when `wait` has returned. Unlike a task of the runtime's, it need not before the end.
pub(crate) fn on_thread(wait: impl FnOnce() + Send + 'static) -> Result<oneshot::Receiver<()>> {
    let (post, done) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        wait();
        post.send(())
    })?;
    Ok(done)
}

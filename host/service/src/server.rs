//! Serves until it is told to stop, and then pauses every sandbox.

use std::net::TcpListener;
use std::sync::Arc;

use tokio::sync::oneshot;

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
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .thread_name("keiki-service")
        .enable_all()
        .build()?;
    let tracing = Tracing::from_env(&settings.network, runtime.handle())?;
    let fleet = Arc::new(Fleet::open(settings, tracing)?);
    (fleet.settings.templates.iter()).try_for_each(|it| fleet.depot.stock(it).map(drop))?;
    let (post, stopped) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        await_stop();
        post.send(())
    })?;
    listener.set_nonblocking(true)?;
    let lost = runtime.block_on(async {
        tokio::spawn(accept(listener.try_into()?, tls, Api::new(&fleet)));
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

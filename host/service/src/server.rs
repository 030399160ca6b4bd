//! Takes connections until it is told to stop, and then pauses every sandbox.

use std::convert::Infallible;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::e2b::Api;
use crate::fleet::Fleet;
use crate::telemetry::Tracing;
use crate::{Error, Result, Settings, health};

const MAX_CONNECTIONS: usize = 4096;
const MAX_STREAMS: u32 = 256;
/// Of a request's head, and of what is buffered for one connection or stream.
const BUFFER_BYTES: usize = 128 << 10;
/// How long a client may take over a handshake or a request's head, or leave HTTP/1 idle.
const PATIENCE: Duration = Duration::from_secs(60);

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

async fn accept(listener: tokio::net::TcpListener, tls: Option<TlsAcceptor>, api: Api) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = room.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let (tls, api) = (tls.clone(), api.clone());
                tokio::spawn(async move { (greet(stream, tls, api).await, place) });
            }
            Err(error) => {
                tracing::error!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// A failure here is the client's.
async fn greet(stream: TcpStream, tls: Option<TlsAcceptor>, api: Api) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
    match tls {
        Some(tls) => converse(timeout(PATIENCE, tls.accept(stream)).await??, api).await,
        None => converse(stream, api).await,
    }
    Ok(())
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, api: Api) {
    let mut http = Builder::new(TokioExecutor::new());
    (http.http1().timer(TokioTimer::new()))
        .header_read_timeout(PATIENCE)
        .max_buf_size(BUFFER_BYTES);
    (http.http2().timer(TokioTimer::new()))
        .max_concurrent_streams(MAX_STREAMS)
        .max_send_buf_size(BUFFER_BYTES)
        .keep_alive_interval(PATIENCE);
    let (asked, mut first) = tokio::sync::watch::channel(());
    let service = service_fn(|request: hyper::Request<_>| {
        let api = api.clone();
        asked.send_replace(());
        async move {
            let response = api.answer(request.map(Body::new)).await;
            health::count(response.status());
            Ok::<_, Infallible>(response)
        }
    });
    // Until it knows the version of HTTP, the library waits for ever.
    tokio::select! {
        _ = http.serve_connection_with_upgrades(TokioIo::new(stream), service) => {}
        Err(_) = timeout(PATIENCE, first.changed()) => {}
    }
}

fn acceptor((chain, key): &(PathBuf, PathBuf)) -> Result<TlsAcceptor> {
    let wrong = |path: &PathBuf, why: &dyn ToString| {
        Error::Invalid(format!("cannot use {path:?} for TLS: {}", why.to_string()))
    };
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
    let certificates = certificates.map_err(|why| wrong(chain, &why))?;
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|why| wrong(key, &why))?;
    let config = ServerConfig::builder_with_provider(keiki_sandbox::egress::provider())
        .with_safe_default_protocol_versions();
    let config = config.and_then(|it| {
        it.with_no_client_auth()
            .with_single_cert(certificates, secret)
    });
    let mut config = config.map_err(|why| wrong(chain, &why))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

//! Takes connections, and keeps a client from holding one that it does not use.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::e2b::rpc;
use crate::error::Reply;
use crate::streaming::holding;
use crate::{Error, Result, health};

const MAX_CONNECTIONS: u32 = 4096;
const MAX_STREAMS: u32 = 256;
/// Of a request's head, and of what is buffered for one connection or stream.
const BUFFER_BYTES: usize = 128 << 10;
/// How long a client may take over a handshake or a request's head, or leave a connection idle.
const PATIENCE: Duration = Duration::from_secs(60);
/// What anybody may ask.
const PUBLIC: [&str; 3] = ["/health", "/ready", "/keiki/v1/openapi.json"];

/// A connection's place among those that may be open. Each request has a copy, for a tunnel to keep.
#[derive(Clone)]
pub(crate) struct Place(#[expect(dead_code, reason = "it is only held")] Arc<OwnedSemaphorePermit>);

/// What answers requests: the service, or a gateway.
pub(crate) trait Serve: Clone + Send + Sync + 'static {
    fn route(self, request: Request) -> impl Future<Output = Reply<Response>> + Send;
}

/// After `closing`, it returns when the requests that were under way have ended.
pub(crate) async fn accept(
    listener: tokio::net::TcpListener,
    tls: Option<TlsAcceptor>,
    api: impl Serve,
    closing: CancellationToken,
) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let accepting = async {
        while let Ok(place) = room.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let (tls, api) = (tls.clone(), api.clone());
                    tokio::spawn(greet(
                        stream,
                        tls,
                        api,
                        Place(place.into()),
                        closing.clone(),
                    ));
                }
                Err(error) => {
                    tracing::error!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    closing.run_until_cancelled(accepting).await;
    drop(listener);
    let _ = room.acquire_many(MAX_CONNECTIONS).await;
}

/// A failure here is the client's.
async fn greet(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    api: impl Serve,
    place: Place,
    closing: CancellationToken,
) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
    match tls {
        Some(tls) => {
            converse(
                timeout(PATIENCE, tls.accept(stream)).await??,
                api,
                place,
                closing,
            )
            .await
        }
        None => converse(stream, api, place, closing).await,
    }
    Ok(())
}

async fn answer(api: impl Serve, request: Request) -> Response {
    let is_rpc = rpc::is_rpc(request.uri().path());
    match api.route(request).await {
        Ok(response) => response,
        Err(refusal) if is_rpc => rpc::Failure::from(refusal).into_response(),
        Err(refusal) => refusal.into_response(),
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    api: impl Serve,
    place: Place,
    closing: CancellationToken,
) {
    let mut http = Builder::new(TokioExecutor::new());
    (http.http1().timer(TokioTimer::new()))
        .header_read_timeout(PATIENCE)
        .max_buf_size(BUFFER_BYTES);
    (http.http2().timer(TokioTimer::new()))
        .max_concurrent_streams(MAX_STREAMS)
        .max_send_buf_size(BUFFER_BYTES)
        .keep_alive_interval(PATIENCE);
    // Each request that is under way holds this. It is set by one that a tenant has made.
    let was_used = Arc::new(AtomicBool::new(false));
    let service = service_fn(|mut request: hyper::Request<_>| {
        let (api, was_used, is_public) = (
            api.clone(),
            was_used.clone(),
            PUBLIC.contains(&request.uri().path()),
        );
        request.extensions_mut().insert(place.clone());
        async move {
            let response = answer(api, request.map(Body::new)).await;
            let status = response.status();
            health::count(status);
            if is_public || status.is_client_error() || status.is_server_error() {
                return Ok::<_, Infallible>(response);
            }
            was_used.store(true, Relaxed);
            Ok(holding(response, was_used))
        }
    });
    let idle = async || {
        sleep(PATIENCE).await;
        while was_used.swap(false, Relaxed) || Arc::strong_count(&was_used) > 1 {
            sleep(PATIENCE).await;
        }
    };
    let mut connection =
        std::pin::pin!(http.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = closing.run_until_cancelled(idle()) => connection.as_mut().graceful_shutdown(),
    }
    // A request may have been on its way.
    tokio::select! {
        _ = connection => {}
        () = idle() => {}
    }
}

pub(crate) fn acceptor((chain, key): &(PathBuf, PathBuf)) -> Result<TlsAcceptor> {
    let wrong = |path: &PathBuf, why: &dyn ToString| {
        Error::Invalid(format!("cannot use {path:?} for TLS: {}", why.to_string()))
    };
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
    let certificates = certificates.map_err(|why| wrong(chain, &why))?;
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|why| wrong(key, &why))?;
    let config = ServerConfig::builder_with_provider(keiki_egress::provider())
        .with_safe_default_protocol_versions();
    let config = config.and_then(|it| {
        it.with_no_client_auth()
            .with_single_cert(certificates, secret)
    });
    let mut config = config.map_err(|why| wrong(chain, &why))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

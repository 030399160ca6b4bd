//! A connection whose requests are read. It has one connection to the server, of the same version,
//! so what concerns the hop can pass as it is.

mod body;
mod exchange;
mod guest;
pub(crate) mod websocket;

use std::io;
use std::pin::pin;
use std::sync::Arc;

use h2::Reason;
use hyper::rt::Executor;
use hyper::service::service_fn;
use hyper::{client, server};
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
use rustls::pki_types::ServerName;
use rustls::server::Acceptor;
use rustls::sign::SingleCertAndKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, watch};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use self::exchange::{Exchange, Sender};
use self::guest::Guest;
use crate::broker::provider;
use crate::call::{Break, Call};
use crate::event::Objection;
use crate::hello::{Opening, check_name};
use crate::runtime::blocking;
use crate::uplink::Server;

const HTTP_2: &[u8] = b"h2";
const HTTP_1: &[u8] = b"http/1.1";
/// These bound what one HTTP/2 connection holds.
const MAX_STREAMS: u32 = 64;
const STREAM_BUFFER_BYTES: usize = 16 << 10;
const WINDOW_BYTES: u32 = 1 << 20;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// The two connections, with any TLS already opened.
struct Ends {
    guest: Box<dyn Stream>,
    server: Box<dyn Stream>,
    is_http_2: bool,
}

pub(crate) async fn carry(call: &Arc<Call>, server: Server, opening: Opening) -> Result<(), Break> {
    let (is_tls, guest) = (opening.is_tls(), Guest::new(call.clone(), opening)?);
    let ends = match is_tls {
        true => open_tls(call, guest, server.stream).await?,
        false => Ends {
            guest: Box::new(guest),
            server: Box::new(server.stream),
            is_http_2: false,
        },
    };
    let exchange = |sender| {
        Arc::new(Exchange::new(
            call.clone(),
            sender,
            is_tls,
            server.forwarder,
        ))
    };
    let serving = async {
        match ends.is_http_2 {
            true => serve_http_2(ends, exchange).await,
            false => serve_http_1(ends, exchange).await,
        }
    };
    let served = tokio::select! {
        biased;
        served = serving => served,
        () = call.guest.hangup() => Ok(()),
    };
    served.map_err(|error| match error.is_parse() {
        true => Objection::denied("only HTTP may pass to it, and this is none").into(),
        false => Break::Reset,
    })?;
    // Closing before the guest has would be taken for a reset.
    call.guest.end_writing();
    while call.guest.read(&mut [0; 1024]).await? > 0 {}
    Ok(())
}

/// The server is verified before the guest's handshake goes on, and chooses the version of HTTP.
async fn open_tls(call: &Call, guest: Guest, server: impl Stream + 'static) -> Result<Ends, Break> {
    let setup = call.gate.setup();
    let (Some(uplink), Some(authority)) = (setup.uplink.clone(), &setup.authority) else {
        return Err(Objection::failed("there is no authority with which to open its TLS").into());
    };
    let begun = LazyConfigAcceptor::new(Acceptor::default(), guest).await?;
    check_name(begun.client_hello().server_name(), &call.host)?;

    let mut outward = blocking(move || uplink.tls_config().map_err(io::Error::other)).await?;
    let offered = begun.client_hello().alpn().into_iter().flatten();
    outward.alpn_protocols = offered
        .filter(|it| [HTTP_2, HTTP_1].contains(it))
        .map(Vec::from)
        .collect();
    let name = ServerName::try_from(call.host.to_string()).map_err(Objection::denied)?;
    let server = TlsConnector::from(Arc::new(outward))
        .connect(name, server)
        .await;
    let server = server
        .map_err(|why| Objection::denied(format_args!("its TLS could not be verified: {why}")))?;

    let chosen = server.get_ref().1.alpn_protocol();
    let inward =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let certificate =
        SingleCertAndKey::from(authority.issue(&call.host).map_err(Objection::failed)?);
    let mut inward = (inward.map_err(Objection::failed)?.with_no_client_auth())
        .with_cert_resolver(Arc::new(certificate));
    inward.alpn_protocols.extend(chosen.map(Vec::from));
    inward.send_tls13_tickets = 0;
    let guest = begun
        .into_stream(inward.into())
        .await
        .map_err(|why| match why.kind() {
            io::ErrorKind::InvalidData => Objection::failed(format_args!(
                "the program does not trust /run/keiki/authorities.crt, or its TLS is broken: {why}"
            ))
            .into(),
            _ => Break::Reset,
        })?;
    Ok(Ends {
        is_http_2: chosen == Some(HTTP_2),
        guest: Box::new(guest),
        server: Box::new(server),
    })
}

async fn serve_http_1(
    ends: Ends,
    exchange: impl FnOnce(Sender) -> Arc<Exchange>,
) -> hyper::Result<()> {
    let mut outward = client::conn::http1::Builder::new();
    outward.preserve_header_case(true);
    let (sender, outward) = outward.handshake(TokioIo::new(ends.server)).await?;
    let exchange = exchange(Sender::Http1(sender.into()));
    let mut inward = server::conn::http1::Builder::new();
    inward
        .preserve_header_case(true)
        .auto_date_header(false)
        .half_close(true);
    let service = service_fn(|request| exchange.clone().answer(request));
    let mut inward = pin!(
        inward
            .serve_connection(TokioIo::new(ends.guest), service)
            .with_upgrades()
    );
    let mut outward = pin!(outward.with_upgrades());
    tokio::select! {
        served = inward.as_mut() => served?,
        _ = outward.as_mut() => {
            if !exchange.is_upgrading() {
                inward.as_mut().graceful_shutdown();
            }
            inward.await?;
        }
    }
    match exchange.take_upgrade() {
        Some(upgrade) => upgrade.carry().await,
        None => Ok(()),
    }
}

async fn serve_http_2(
    ends: Ends,
    exchange: impl FnOnce(Sender) -> Arc<Exchange>,
) -> hyper::Result<()> {
    let scope = watch::Sender::new(());
    let mut outward = client::conn::http2::Builder::new(Scoped(scope.subscribe()));
    outward.max_send_buf_size(STREAM_BUFFER_BYTES);
    outward.initial_connection_window_size(2 * WINDOW_BYTES);
    outward.initial_stream_window_size(WINDOW_BYTES);
    let (sender, outward) = outward.handshake(TokioIo::new(ends.server)).await?;
    let exchange = exchange(Sender::Http2(
        sender,
        Semaphore::new(MAX_STREAMS as usize).into(),
    ));
    let mut inward = server::conn::http2::Builder::new(Scoped(scope.subscribe()));
    (inward
        .auto_date_header(false)
        .max_concurrent_streams(MAX_STREAMS))
    .max_send_buf_size(STREAM_BUFFER_BYTES);
    let service = service_fn(move |request| {
        let answer = exchange.clone().answer(request);
        async { answer.await.map_err(as_reset) }
    });
    let mut inward = pin!(inward.serve_connection(TokioIo::new(ends.guest), service));
    tokio::select! {
        served = inward.as_mut() => served,
        _ = outward => {
            inward.as_mut().graceful_shutdown();
            inward.await
        }
    }
}

/// A client sends a request again if it is told that the server never began on it.
fn as_reset(error: hyper::Error) -> h2::Error {
    let cause = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<h2::Error>());
    h2::Error::from(match cause.map(|it| (it.is_go_away(), it.reason())) {
        Some((true, Some(Reason::NO_ERROR))) => Reason::REFUSED_STREAM,
        Some((false, Some(reason))) => reason,
        None if error.is_canceled() || error.is_closed() => Reason::REFUSED_STREAM,
        _ => Reason::INTERNAL_ERROR,
    })
}

/// Runs HTTP/2's tasks for only as long as their connection's own.
#[derive(Clone)]
struct Scoped(watch::Receiver<()>);

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Scoped {
    fn execute(&self, task: F) {
        let mut scope = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = task => {}
                _ = scope.changed() => {}
            }
        });
    }
}

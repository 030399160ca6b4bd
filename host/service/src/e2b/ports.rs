//! HTTP and WebSockets to a server in the guest.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, Uri, Version, header};
use axum::response::Response;
use hyper_util::rt::TokioIo;

use super::target::TRAFFIC_TOKEN;
use crate::error::{Refusal, Reply};
use crate::listener::Place;
use crate::visit::Visit;

/// What is for the service alone.
const OWN_HEADERS: [&str; 5] = [
    TRAFFIC_TOKEN,
    "x-access-token",
    "x-api-key",
    "e2b-sandbox-id",
    "e2b-sandbox-port",
];

pub(super) async fn forward(visit: &Visit, port: u16, mut request: Request) -> Reply<Response> {
    let failed = |why: &dyn std::fmt::Display| {
        Refusal::new(
            StatusCode::BAD_GATEWAY,
            format_args!("the sandbox is running but port is not open: {port}: {why}"),
        )
    };
    let call = visit
        .handle
        .call(move |it| Ok(it.sandbox.dial(port)?))
        .await?;
    let stream = tokio::task::spawn_blocking(|| call.answer())
        .await
        .map_err(std::io::Error::from)?;
    let stream = stream.map_err(|why| failed(&why))?;
    stream.set_nonblocking(true)?;
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(
        tokio::net::UnixStream::from_std(stream)?,
    ));
    let (mut sender, connection) = handshake.await.map_err(|why| failed(&why))?;
    tokio::spawn(connection.with_upgrades());

    let mask = visit.slot.record().wish.access.mask_request_host.clone();
    let host = (mask.map(|it| it.replace("${PORT}", &port.to_string())))
        .or(request.uri().authority().map(ToString::to_string));
    prepare(&mut request, host)?;
    let place = request.extensions_mut().remove::<Place>();
    let client = hyper::upgrade::on(&mut request);
    let mut response = sender
        .send_request(request)
        .await
        .map_err(|why| failed(&why))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _place = place;
            if let Ok((client, server)) = tokio::try_join!(client, server) {
                let _ = tokio::io::copy_bidirectional(
                    &mut TokioIo::new(client),
                    &mut TokioIo::new(server),
                )
                .await;
            }
        });
    }
    Ok(response.map(Body::new))
}

/// Makes it a request of HTTP/1.1, whatever it came as.
fn prepare(request: &mut Request, host: Option<String>) -> Reply<()> {
    *request.version_mut() = Version::HTTP_11;
    *request.uri_mut() = request
        .uri()
        .path_and_query()
        .cloned()
        .map_or_else(Uri::default, Uri::from);
    let headers = request.headers_mut();
    OWN_HEADERS
        .iter()
        .for_each(|name| drop(headers.remove(*name)));
    if headers
        .get(header::AUTHORIZATION)
        .is_some_and(|it| it.as_bytes().starts_with(b"Bearer e2b_"))
    {
        headers.remove(header::AUTHORIZATION);
    }
    if let Some(host) = host {
        headers.insert(
            header::HOST,
            HeaderValue::try_from(host).map_err(Refusal::bad)?,
        );
    }
    // HTTP/2 sends each cookie as a header of its own.
    let cookies = Vec::from_iter(
        headers
            .get_all(header::COOKIE)
            .iter()
            .map(HeaderValue::as_bytes),
    )
    .join(&b"; "[..]);
    if !cookies.is_empty() {
        headers.insert(
            header::COOKIE,
            HeaderValue::try_from(cookies).map_err(Refusal::bad)?,
        );
    }
    Ok(())
}

//! HTTP and WebSockets to a server in the guest.

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::Response;
use hyper_util::rt::TokioIo;

use super::target::TRAFFIC_TOKEN;
use crate::error::{Refusal, Reply};
use crate::relay;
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

    relay::as_http1(&mut request)?;
    let headers = request.headers_mut();
    OWN_HEADERS
        .iter()
        .for_each(|name| drop(headers.remove(*name)));
    if (headers.get(header::AUTHORIZATION))
        .is_some_and(|it| it.as_bytes().starts_with(b"Bearer e2b_"))
    {
        headers.remove(header::AUTHORIZATION);
    }
    if let Some(mask) = &visit.slot.record().wish.access.mask_request_host {
        let host = mask.replace("${PORT}", &port.to_string());
        headers.insert(header::HOST, host.try_into().map_err(Refusal::bad)?);
    }
    let answer = relay::pass(request, |it| sender.send_request(it)).await;
    answer.map_err(|why| failed(&why))
}

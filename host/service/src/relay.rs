//! Passes a client's request on to a server that speaks HTTP/1.1: a guest's, or a node.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, Uri, Version, header};
use axum::response::Response;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;

use crate::error::{Refusal, Reply};
use crate::listener::Place;

/// Makes it a request of HTTP/1.1 for a path, whatever it came as.
pub(crate) fn as_http1(request: &mut Request) -> Reply<()> {
    let uri = std::mem::take(request.uri_mut());
    *request.version_mut() = Version::HTTP_11;
    *request.uri_mut() = uri
        .path_and_query()
        .cloned()
        .map_or_else(Uri::default, Uri::from);
    let headers = request.headers_mut();
    if let Some(host) = uri.authority() {
        headers.insert(header::HOST, host.as_str().parse().map_err(Refusal::bad)?);
    }
    // HTTP/2 sends each cookie as a header of its own.
    let cookies = headers.get_all(header::COOKIE).iter();
    let cookies = Vec::from_iter(cookies.map(HeaderValue::as_bytes)).join(&b"; "[..]);
    if !cookies.is_empty() {
        headers.insert(header::COOKIE, cookies.try_into().map_err(Refusal::bad)?);
    }
    Ok(())
}

/// If the server switches protocols, its connection is joined to the client's.
pub(crate) async fn pass<E, F: Future<Output = Result<Response<Incoming>, E>>>(
    mut request: Request,
    send: impl FnOnce(Request) -> F,
) -> Result<Response, E> {
    let place = request.extensions_mut().remove::<Place>();
    let client = hyper::upgrade::on(&mut request);
    let mut response = send(request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _place = place;
            if let Ok((client, server)) = tokio::try_join!(client, server) {
                let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
                let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
            }
        });
    }
    Ok(response.map(Body::new))
}

//! An answer that is written as its job goes on.

use std::io;

use axum::body::Body;
use axum::http::header::{
    CONTENT_DISPOSITION, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::sync::mpsc::{Sender, channel};

use crate::error::Reply;

#[derive(Clone)]
pub(crate) struct Outlet(Sender<io::Result<Bytes>>);

impl Outlet {
    /// Waits for the client. If that has gone, the work is about to be dropped.
    pub(crate) async fn send(&self, bytes: impl Into<Bytes>) {
        let _ = self.0.send(Ok(bytes.into())).await;
    }
}

/// A failure of the `work` breaks the stream, so that the client cannot take it for whole.
pub(crate) fn streamed<F>(content_type: &'static str, work: impl FnOnce(Outlet) -> F) -> Response
where
    F: Future<Output = Reply<()>> + Send + 'static,
{
    let (sender, mut receiver) = channel(1);
    let work = work(Outlet(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            done = work => if let Err(refusal) = done {
                let _ = sender.send(Err(io::Error::other(refusal.message))).await;
            },
            () = sender.closed() => {}
        }
    });
    let body = Body::from_stream(futures_util::stream::poll_fn(move |context| {
        receiver.poll_recv(context)
    }));
    ([(CONTENT_TYPE, content_type)], body).into_response()
}

/// A browser must not run what a guest has written.
pub(crate) fn download(response: Response) -> Response {
    let headers = [
        (CONTENT_DISPOSITION, "attachment"),
        (CONTENT_SECURITY_POLICY, "default-src 'none'; sandbox"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, response).into_response()
}

/// Keeps `thing` until the body has been sent or given up.
pub(crate) fn holding(response: Response, thing: impl Send + 'static) -> Response {
    response.map(|body| Body::new(body.map_err(move |error| (error, &thing).0)))
}

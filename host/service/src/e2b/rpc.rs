//! The Connect protocol, with JSON: its errors, and the envelopes of its streams.

use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bytes::{Buf, BytesMut};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Refusal, Reply};
use crate::request::{Chunks, Held, MAX_BODY_BYTES, check_size, decode, header};
use crate::streaming::{Outlet, streamed};

const END_OF_STREAM: u8 = 2;
const HEADER_BYTES: usize = 5;
/// Proxies close a connection that is silent for a minute.
pub(super) const KEEPALIVE_TIME: Duration = Duration::from_secs(30);

pub(super) type Answer = Result<Json<Value>, Failure>;

pub(crate) fn is_rpc(path: &str) -> bool {
    path.starts_with("/process.") || path.starts_with("/filesystem.")
}

/// A refusal in Connect's form.
pub(crate) struct Failure(Refusal);

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl Failure {
    fn to_json(&self) -> Value {
        let code = match self.0.status.as_u16() {
            400 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            408 | 504 => "deadline_exceeded",
            409 => "already_exists",
            413 | 429 | 507 => "resource_exhausted",
            415 | 501 => "unimplemented",
            502 | 503 => "unavailable",
            _ => "internal",
        };
        json!({ "code": code, "message": self.0.message })
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0.status, Json(self.to_json())).into_response()
    }
}

/// The messages of a streaming call.
pub(crate) struct Envelopes {
    chunks: Chunks,
    buffer: BytesMut,
    held: Held,
}

impl<S: Sync> FromRequest<S> for Envelopes {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Reply<Self> {
        if !header(request.headers(), "content-type")
            .is_some_and(|it| it.starts_with("application/connect+json"))
        {
            return Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "Content-Type: expected application/connect+json",
            ));
        }
        let held = Held::of(&request);
        let (chunks, buffer) = (Chunks::new(request.into_body()), BytesMut::new());
        Ok(Self {
            chunks,
            buffer,
            held,
        })
    }
}

impl Envelopes {
    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> Reply<Option<T>> {
        loop {
            if let [flags, a, b, c, d, ..] = *self.buffer {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                check_size(length, MAX_BODY_BYTES)?;
                if flags != 0 {
                    return Err(Refusal::unserved("compressed messages"));
                } else if self.buffer.len() >= HEADER_BYTES + length {
                    self.buffer.advance(HEADER_BYTES);
                    return decode(&self.buffer.split_to(length)).map(Some);
                }
            }
            let chunk = match self.buffer.is_empty() {
                true => self.chunks.next_whenever().await?,
                false => Some(
                    self.chunks
                        .next()
                        .await?
                        .ok_or_else(|| Refusal::bad("the last message is cut off"))?,
                ),
            };
            let Some(chunk) = chunk else { return Ok(None) };
            self.held.reach(self.buffer.len() + chunk.len())?;
            self.buffer.extend_from_slice(&chunk);
        }
    }

    pub(super) async fn first<T: DeserializeOwned>(&mut self) -> Reply<T> {
        self.next()
            .await?
            .ok_or_else(|| Refusal::bad("the request has no message"))
    }

    /// Answers a call that has one message with a [`stream`].
    ///
    /// The request is read to its end first. A client of HTTP/1 waits for that, or gives up sending
    /// when it sees the answer's head.
    pub(super) async fn answer<T: DeserializeOwned + Send + 'static, F>(
        mut self,
        work: impl FnOnce(T, Messages) -> F,
    ) -> Response
    where
        F: Future<Output = Reply<()>> + Send + 'static,
    {
        let message = self.only().await;
        stream(|out| {
            let work = message.map(|it| work(it, out));
            async move { work?.await }
        })
    }

    async fn only<T: DeserializeOwned>(&mut self) -> Reply<T> {
        let message = self.first().await?;
        match self.chunks.next().await?.is_none_or(|it| it.is_empty()) && self.buffer.is_empty() {
            true => Ok(message),
            false => Err(Refusal::bad("the request has more than one message")),
        }
    }
}

pub(super) struct Messages(Outlet);

impl Messages {
    pub(super) async fn send(&self, message: Value) {
        self.0.send(envelope(0, &message)).await;
    }
}

/// A refusal ends the stream with its error.
pub(super) fn stream<F>(work: impl FnOnce(Messages) -> F) -> Response
where
    F: Future<Output = Reply<()>> + Send + 'static,
{
    streamed("application/connect+json", |outlet| {
        let work = work(Messages(outlet.clone()));
        async move {
            let end = match work.await {
                Ok(()) => json!({}),
                Err(mut refusal) => {
                    if refusal.status == StatusCode::BAD_GATEWAY {
                        refusal.message +=
                            ": the sandbox was killed or reached its end of life, or was paused";
                    }
                    json!({ "error": Failure(refusal).to_json() })
                }
            };
            outlet.send(envelope(END_OF_STREAM, &end)).await;
            Ok(())
        }
    })
}

fn envelope(flags: u8, message: &Value) -> Vec<u8> {
    let text = message.to_string();
    [
        &[flags][..],
        &(text.len() as u32).to_be_bytes(),
        text.as_bytes(),
    ]
    .concat()
}

#[tokio::test]
async fn no_answer_begins_before_its_request_has_come() {
    use futures_util::{FutureExt, stream};
    let body = axum::body::Body::from_stream(stream::pending::<std::io::Result<Vec<u8>>>());
    let request = Request::builder().header("content-type", "application/connect+json");
    let request = Envelopes::from_request(request.body(body).unwrap(), &())
        .await
        .unwrap();
    assert!(
        request
            .answer(|_: Value, _| async { Ok(()) })
            .now_or_never()
            .is_none()
    );
}

//! The parsers of this crate, for a fuzzer.

#![expect(clippy::unwrap_used, reason = "this is how a target fails")]

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use serde_json::Value;

use crate::e2b::rpc::Envelopes;
use crate::e2b::target::address;
use crate::foundry::Plan;
use crate::own::Run;
use crate::request::decode;
use crate::telemetry::Parent;

/// Inputs to start from.
pub fn seeds() -> Vec<Vec<u8>> {
    let texts: [&[u8]; 5] = [
        b"\0\0\0\0\x07{\"a\":1}\0\0\0\0\x02{}",
        b"8000-abc.a.test:443",
        b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
        br#"{"code":"1","workspace":{"git":{"repository":"/a"}},"files":["b"]}"#,
        br#"{"fromImage":"a.test/b:1","readyCmd":"c","steps":[{"type":"ENV","args":["A","${B:-c}"]},
            {"type":"COPY","args":["a/*","b","","0755"],"filesHash":"h"},{"type":"RUN","args":["a"]}]}"#,
    ];
    texts.map(Vec::from).into()
}

/// Reads `bytes` as a stream of Connect's, a host's name, a trace's parent, a run and a build.
pub fn parse(bytes: &[u8]) {
    assert_eq!(messages(bytes, 3), messages(bytes, bytes.len() + 1));
    if let Ok(request) = (Request::builder()
        .header("host", bytes)
        .header("traceparent", bytes))
    .body(Body::empty())
    {
        let _ = (address(&request), Parent::of(request.headers()).trace_id());
    }
    let _ = decode::<Run>(bytes);
    if let Ok(plan) = decode::<Plan>(bytes) {
        let _ = plan.translate(&["a.test".into()], |hash| Some(hash.into()));
    }
}

/// Those of a stream that arrives in pieces of `size`, and whether it ends well.
fn messages(bytes: &[u8], size: usize) -> (Vec<Value>, bool) {
    let pieces = Vec::from_iter(
        bytes
            .chunks(size)
            .map(|it| Ok::<_, Infallible>(it.to_vec())),
    );
    let body = Body::from_stream(futures_util::stream::iter(pieces));
    let request = Request::builder().header("content-type", "application/connect+json");
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build();
    runtime.unwrap().block_on(async {
        let (mut stream, mut seen) = (
            Envelopes::from_request(request.body(body).unwrap(), &())
                .await
                .unwrap(),
            Vec::new(),
        );
        loop {
            match stream.next().await {
                Ok(Some(message)) => seen.push(message),
                end => return (seen, end.is_ok()),
            }
        }
    })
}

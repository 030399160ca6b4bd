//! One request and its answer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use tokio::sync::Semaphore;

use super::body::Scrubbed;
use super::websocket::Upgrade;
use crate::broker::{Echoes, Scrubber, substitute};
use crate::call::Call;
use crate::event::{Objection, printable};
use crate::gate::lock;
use crate::uplink::Forwarder;
use crate::{Event, Policy};

/// Many servers let these stand for the request's own method or path.
const OVERRIDES: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];
const IDENTITY: HeaderValue = HeaderValue::from_static("identity");

type Answer = Response<UnsyncBoxBody<Bytes, hyper::Error>>;

pub(super) enum Sender {
    Http1(tokio::sync::Mutex<http1::SendRequest<Incoming>>),
    /// With the places in its queue, which has no bound of its own and outlasts a guest's resets.
    Http2(http2::SendRequest<Incoming>, Arc<Semaphore>),
}

/// What the requests of one connection share.
pub(super) struct Exchange {
    call: Arc<Call>,
    sender: Sender,
    /// Whether the server has been verified, so that secrets may go to it.
    is_tls: bool,
    forwarder: Option<Forwarder>,
    is_upgrading: AtomicBool,
    upgrade: Mutex<Option<Upgrade>>,
}

impl Exchange {
    pub(super) fn new(
        call: Arc<Call>,
        sender: Sender,
        is_tls: bool,
        forwarder: Option<Forwarder>,
    ) -> Self {
        Self {
            call,
            sender,
            is_tls,
            forwarder,
            is_upgrading: AtomicBool::new(false),
            upgrade: Mutex::default(),
        }
    }

    /// Whether the end of the server's HTTP may be the start of a WebSocket.
    pub(super) fn is_upgrading(&self) -> bool {
        self.is_upgrading.load(Relaxed)
    }

    pub(super) fn take_upgrade(&self) -> Option<Upgrade> {
        lock(&self.upgrade).take()
    }

    /// An error of the server's connection becomes one of the guest's, which knows when to try again.
    pub(super) async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> hyper::Result<Answer> {
        let (call, setup) = (&self.call, self.call.gate.setup());
        let title = format!("{} {}", request.method(), request.uri().path());
        if let Err(objection) = self
            .admit(&request, &setup.policy)
            .and_then(|()| self.address(&mut request))
        {
            return Ok(self.refuse(StatusCode::FORBIDDEN, &title, objection).await);
        }
        let secrets = setup.policy.secrets_for(&call.host, call.port);
        let echoes = Arc::new(Echoes::of(secrets.iter().map(|it| it.1.reveal())));
        if !echoes.is_empty() {
            ask_for_plain_text(request.headers_mut());
        }
        let used = self
            .is_tls
            .then(|| substitute(request.headers_mut(), &secrets));
        let has_secret = used.as_ref().is_some_and(|it| !it.is_empty());
        lock(&call.secrets).extend(used.into_iter().flatten());
        if has_secret {
            // No piece of an echo would be known for one.
            request.headers_mut().remove(header::RANGE);
        }
        let guest =
            keep_only_websocket(request.headers_mut()).then(|| hyper::upgrade::on(&mut request));
        self.is_upgrading.store(guest.is_some(), Relaxed);

        let mut response = self.send(request).await?;
        let is_switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        self.is_upgrading.store(is_switching, Relaxed);
        if has_secret && is_compressed(response.headers()) {
            let reason = "its answer is compressed, and so could hide the secret";
            return Ok(self
                .refuse(StatusCode::BAD_GATEWAY, &title, Objection::denied(reason))
                .await);
        }
        if let Some(guest) = guest.filter(|_| is_switching) {
            let (server, echoes) = (hyper::upgrade::on(&mut response), echoes.clone());
            *lock(&self.upgrade) = Some(Upgrade {
                guest,
                server,
                echoes,
            });
        }
        if echoes.is_empty() {
            return Ok(response.map(BodyExt::boxed_unsync));
        }
        response.extensions_mut().remove::<ReasonPhrase>();
        echoes.hide_in_headers(response.headers_mut());
        Ok(response.map(|body| Scrubbed::new(body, Scrubber::new(echoes)).boxed_unsync()))
    }

    fn admit(&self, request: &Request<Incoming>, policy: &Policy) -> Result<(), Objection> {
        let (call, headers, uri) = (&self.call, request.headers(), request.uri());
        let in_uri = uri.authority().map(|it| it.as_str().as_bytes());
        let in_headers = headers
            .get_all(header::HOST)
            .iter()
            .map(HeaderValue::as_bytes);
        let sites = Vec::from_iter(in_uri.into_iter().chain(in_headers));
        let is_ours = |site: &[u8]| {
            Authority::try_from(site).is_ok_and(|it| {
                let with_port = format!("{}:{}", it.host(), call.port);
                it.host().parse().as_ref() == Ok(&call.host)
                    && (it == it.host() || it == *with_port)
            })
        };
        if let Some(other) = sites.iter().find(|it| !is_ours(it)) {
            return Err(Objection::denied(format_args!(
                "its Host header names another server, {}",
                other.escape_ascii()
            )));
        } else if sites.is_empty() {
            return Err(Objection::denied("it has no Host header"));
        } else if request.method() == Method::CONNECT {
            return Err(Objection::denied(
                "CONNECT would lead to where no rule is checked",
            ));
        }
        let is_redirected = OVERRIDES.iter().any(|it| headers.contains_key(*it));
        policy.admit_request(
            (&call.host, call.port),
            (request.method().as_str(), uri.path()),
            is_redirected,
        )
    }

    /// Gives a request the form that a company's proxy takes.
    fn address(&self, request: &mut Request<Incoming>) -> Result<(), Objection> {
        let Some(Forwarder { login }) = &self.forwarder else {
            return Ok(());
        };
        let path = request.uri().path_and_query().map_or("/", |it| it.as_str());
        let site = self.call.host.with_port(self.call.port);
        let whole = Uri::builder()
            .scheme("http")
            .authority(site.trim_end_matches(":80"))
            .path_and_query(path);
        let whole = whole.build().map_err(Objection::denied)?;
        if request.method() == Method::TRACE || request.headers().contains_key(header::MAX_FORWARDS)
        {
            return Err(Objection::denied(
                "the upstream proxy would repeat its own login in the answer",
            ));
        }
        *request.uri_mut() = whole;
        request
            .headers_mut()
            .extend(login.clone().map(|it| (header::PROXY_AUTHORIZATION, it)));
        Ok(())
    }

    async fn send(&self, mut request: Request<Incoming>) -> hyper::Result<Response<Incoming>> {
        match &self.sender {
            Sender::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
            Sender::Http2(sender, queue) => {
                let place = queue.clone().acquire_owned().await;
                request.extensions_mut().insert(Arc::new(place));
                sender.clone().send_request(request).await
            }
        }
    }

    async fn refuse(&self, status: StatusCode, title: &str, objection: Objection) -> Answer {
        let gate = &self.call.gate;
        gate.meter.attempt(&gate.limits()).await;
        let event = Event {
            request: Some(printable(title)),
            // The connection's own record counts them.
            sent_bytes: 0,
            received_bytes: 0,
            secrets: Vec::new(),
            ..self.call.event(Some(objection))
        };
        let body = Full::from(format!("keiki: {event}\n")).map_err(|never| match never {});
        gate.record(event);
        let mut answer = Response::new(body.boxed_unsync());
        *answer.status_mut() = status;
        (answer.headers_mut()).insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        answer
    }
}

/// An echo can be found only in what is not compressed.
fn ask_for_plain_text(headers: &mut HeaderMap) {
    headers.insert(header::ACCEPT_ENCODING, IDENTITY);
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    headers.remove("grpc-accept-encoding");
    if headers
        .get_all(header::TE)
        .iter()
        .any(|it| it != "trailers")
    {
        headers.remove(header::TE);
    }
}

fn is_compressed(headers: &HeaderMap) -> bool {
    let names = [
        "content-encoding",
        "transfer-encoding",
        "grpc-encoding",
        "sec-websocket-extensions",
    ];
    let is_plain = |it: &HeaderValue| {
        ["", "identity", "chunked"]
            .iter()
            .any(|plain| it.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    };
    !names
        .iter()
        .flat_map(|name| headers.get_all(*name))
        .all(is_plain)
}

/// Any other protocol could carry requests that nobody reads. Returns whether this one is asked for.
fn keep_only_websocket(headers: &mut HeaderMap) -> bool {
    let is_websocket = |it: &HeaderValue| it.as_bytes().eq_ignore_ascii_case(b"websocket");
    if !headers.get_all(header::UPGRADE).iter().all(is_websocket) {
        headers.remove(header::UPGRADE);
    }
    headers.contains_key(header::UPGRADE)
}

//! One HTTP request, and its redirects.
//!
//! Nothing can interrupt a lookup or a `connect`, so each request runs on a thread of its own while
//! the caller watches the cancel flag. The thread also reads a little ahead of whoever unpacks a
//! layer. One that is abandoned ends with its next read or write, or that call's timeout.

use std::io::{self, Cursor, Read};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Weak};
use std::thread;

use keiki_toolchain::Job;
use ureq::http::{self, HeaderMap, Method};
use ureq::{Agent, SendBody};

use super::retry::receive;
use super::route::Routes;
use super::url::Url;
use crate::Settings;
use crate::error::{Error, Result, heed, shown};
use crate::manifest::Kind;
use crate::stream::Span;

const MAX_REDIRECTS: u64 = 10;
const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_AHEAD: usize = 32;

/// What a request carries. It can be sent any number of times.
#[derive(Clone)]
pub(crate) enum Body {
    None,
    Bytes(Vec<u8>),
    /// A form with a credential in it.
    Secret(String),
    /// A file, whose progress is reported as `step`.
    File {
        span: Span,
        step: String,
    },
}

#[derive(Clone)]
pub(super) struct Request {
    method: Method,
    pub(super) url: Url,
    pub(super) authorization: Option<String>,
    headers: Vec<(&'static str, String)>,
    body: Body,
}

impl Request {
    pub(super) fn new(method: Method, url: Url) -> Self {
        Self {
            method,
            url,
            authorization: None,
            headers: Vec::new(),
            body: Body::None,
        }
    }

    pub(super) fn header(mut self, name: &'static str, value: String) -> Self {
        self.headers.push((name, value));
        self
    }

    pub(super) fn body(self, content_type: &str, body: Body) -> Self {
        Self { body, ..self }.header("content-type", content_type.to_owned())
    }

    /// Runs on the request's thread. `sent` counts a file's bytes for as long as the caller waits.
    fn run(self, agent: &Agent, sent: Weak<AtomicU64>) -> Result<Reply, ureq::Error> {
        let mut head = http::Request::builder().method(self.method);
        let authorization = self.authorization.map(|value| ("authorization", value));
        for (name, value) in self.headers.into_iter().chain(authorization) {
            head = head.header(name, value);
        }
        let head = head.uri(self.url.uri());
        match self.body {
            Body::None => agent.run(head.body(())?),
            Body::Bytes(bytes) => agent.run(head.body(bytes)?),
            Body::Secret(form) => agent.run(head.body(form)?),
            Body::File { span, .. } => {
                let head = head.header("content-length", span.bytes);
                agent.run(head.body(SendBody::from_owned_reader(Upload { span, sent }))?)
            }
        }
    }
}

type Reply = http::Response<ureq::Body>;
type Chunk = io::Result<Vec<u8>>;

pub(super) struct Client {
    pub(super) routes: Routes,
}

impl Client {
    pub(super) fn new(root: &Url, registry: &str, settings: &Settings) -> Self {
        let routes = Routes::new(root, registry, settings);
        Self { routes }
    }

    /// Follows redirects. Credentials go only to the origin that they were meant for.
    pub(super) fn send(&self, mut request: Request, job: &Job) -> Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_once(&request, job)?;
            let url = match response.status {
                307 | 308 => response.location()?,
                301..=303 if matches!(request.body, Body::None) => response.location()?,
                _ => return Ok(response),
            };
            if !url.same_origin(&request.url) {
                if matches!(request.body, Body::Secret(_)) {
                    return Ok(response);
                }
                request.authorization = None;
            }
            request.url = url;
        }
        Err(Error::limit("a request", MAX_REDIRECTS, "redirects"))
    }

    fn send_once(&self, request: &Request, job: &Job) -> Result<Response> {
        heed(job)?;
        let agent = self.routes.agent(&request.url)?;
        let sent = Arc::new(AtomicU64::new(0));
        let (head_sender, head) = mpsc::sync_channel(1);
        let (chunk_sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
        let (copy, counter) = (request.clone(), Arc::downgrade(&sent));
        let work = move || match copy.run(&agent, counter).map(Reply::into_parts) {
            Ok((head, body)) => {
                _ = head_sender.send(Ok(head));
                pump(body.into_reader(), &chunk_sender);
            }
            Err(error) => _ = head_sender.send(Err(error)),
        };
        thread::Builder::new().name("registry".into()).spawn(work)?;
        let report = || {
            if let Body::File { span, step } = &request.body {
                job.count(step, sent.load(Ordering::Relaxed), span.bytes);
            }
            Ok(())
        };
        let head = receive(&head, job, report)?.unwrap_or(Err(ureq::Error::ConnectionFailed));
        let head = head.map_err(|error| self.explain(error, &request.url))?;
        report()?;
        Ok(Response {
            status: head.status.as_u16(),
            headers: head.headers,
            url: request.url.clone(),
            chunks,
            chunk: Cursor::default(),
        })
    }

    fn explain(&self, error: ureq::Error, url: &Url) -> Error {
        let tls = match &error {
            ureq::Error::Rustls(error) => Some(error),
            ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
            _ => None,
        };
        let host = url.authority();
        match tls {
            Some(rustls::Error::InvalidCertificate(reason)) => Error::Certificate {
                host,
                registry: self.routes.registry.clone(),
                reason: shown(&reason.to_string()),
            },
            Some(rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => {
                Error::PlainHttp { host }
            }
            _ => broken(url, error),
        }
    }
}

fn broken(url: &Url, error: ureq::Error) -> Error {
    let reason = match error {
        ureq::Error::Timeout(_) => "it was silent for too long".to_owned(),
        ureq::Error::Io(error) => shown(&error.to_string()),
        other => shown(&other.to_string()),
    };
    let host = url.authority();
    Error::Connection { host, reason }
}

fn pump(mut body: impl Read, to: &SyncSender<Chunk>) {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let chunk = match body.read(&mut buffer) {
            Ok(0) => return,
            read => read.map(|count| buffer.split_at(count).0.to_vec()),
        };
        let failed = chunk.is_err();
        if to.send(chunk).is_err() || failed {
            return;
        }
    }
}

struct Upload {
    span: Span,
    sent: Weak<AtomicU64>,
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let sent = self.sent.upgrade().ok_or(Error::Cancelled)?;
        let count = self.span.read(buffer)?;
        sent.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }
}

pub(super) struct Response {
    pub(super) status: u16,
    pub(super) headers: HeaderMap,
    /// Where the last redirect led.
    pub(super) url: Url,
    chunks: Receiver<Chunk>,
    chunk: Cursor<Vec<u8>>,
}

impl Response {
    pub(super) fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// A header's value, which is empty if there is none.
    pub(super) fn header(&self, name: &str) -> &str {
        let value = self.headers.get(name).and_then(|value| value.to_str().ok());
        value.unwrap_or_default()
    }

    pub(super) fn location(&self) -> Result<Url> {
        match self.header("location") {
            "" => Err(Error::Invalid(format!(
                "{} answered {} with no Location",
                self.url.authority(),
                self.status
            ))),
            location => self.url.join(location),
        }
    }

    pub(super) fn read(&mut self, buffer: &mut [u8], job: &Job) -> Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let Some(chunk) = receive(&self.chunks, job, || Ok(()))? else {
                return Ok(0);
            };
            self.chunk = Cursor::new(chunk.map_err(|error| broken(&self.url, error.into()))?);
        }
        Ok(self.chunk.read(buffer)?)
    }

    pub(super) fn read_all(&mut self, kind: Kind, job: &Job) -> Result<Vec<u8>> {
        let (mut content, mut buffer) = (Vec::new(), vec![0; CHUNK_BYTES]);
        while let count @ 1.. = self.read(&mut buffer, job)? {
            content.extend_from_slice(buffer.split_at(count).0);
            kind.check(content.len() as u64)?;
        }
        Ok(content)
    }
}

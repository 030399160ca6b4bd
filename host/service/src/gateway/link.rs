//! The way to one node, and what was last heard of it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::Response;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use super::roster::Member;
use crate::error::{Refusal, Reply, with_causes};
use crate::fleet::Usage;
use crate::lock;
use crate::node::{REPORT_PATH, Report};
use crate::request::{Held, MAX_BODY_BYTES, decode, gather};
use crate::streaming::holding;
use crate::{NodeName, relay};

const CONNECT_TIME: Duration = Duration::from_secs(3);
const REPORT_TIME: Duration = Duration::from_secs(5);
/// Less than a node leaves a connection idle.
const IDLE_TIME: Duration = Duration::from_secs(30);
const MAX_IDLE: usize = 64;
/// Each takes one of the node's connections, even if its client has them all on one.
const MAX_REQUESTS: usize = 1536;
/// Four of these end a stream whose node has lost its power.
const KEEPALIVE_TIME: Duration = Duration::from_secs(5);

pub(super) struct Link {
    pub(super) name: NodeName,
    pub(super) address: Option<SocketAddr>,
    client: Client<HttpConnector, Body>,
    room: Arc<Semaphore>,
    is_ready: AtomicBool,
    standing: watch::Sender<Standing>,
    report: Mutex<Option<Arc<Report>>>,
    /// The sandboxes that this gateway has sent it since its report.
    pub(super) placed: AtomicUsize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    Unasked,
    Answering,
    /// It is there but gives no report, as when it is overloaded. It keeps its sandboxes.
    Silent,
    /// Nothing is sent to it, or waits for it.
    Down,
    /// The same, for good: it has left or moved.
    Gone,
}

impl Standing {
    fn is_out(self) -> bool {
        matches!(self, Self::Down | Self::Gone)
    }
}

/// Why a node has not answered.
pub(super) enum Silence {
    Down(NodeName),
    Crowded(NodeName),
    /// It may have acted all the same.
    Cut(NodeName),
}

impl From<Silence> for Refusal {
    fn from(silence: Silence) -> Self {
        match silence {
            Silence::Down(node) => Self::busy(format_args!(
                "the node {node} is down; what it has paused or stored comes back with it"
            )),
            Silence::Crowded(node) => Self::busy(format_args!(
                "the gateway has {MAX_REQUESTS} requests open to the node {node}"
            )),
            Silence::Cut(node) => Self::new(
                StatusCode::BAD_GATEWAY,
                format_args!(
                    "the node {node} failed during the request, which may have taken effect"
                ),
            ),
        }
    }
}

impl Link {
    pub(super) fn new(member: Member) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIME));
        connector.set_keepalive(Some(KEEPALIVE_TIME));
        connector.set_keepalive_interval(Some(KEEPALIVE_TIME));
        connector.set_keepalive_retries(Some(3));
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIME)
            .pool_max_idle_per_host(MAX_IDLE)
            .build(connector);
        // A node takes connections long before it has warmed its templates and answers them.
        let standing = if member.is_ready {
            Standing::Unasked
        } else {
            Standing::Down
        };
        Self {
            name: member.name,
            address: member.address,
            client,
            room: Semaphore::new(MAX_REQUESTS).into(),
            is_ready: member.is_ready.into(),
            standing: watch::Sender::new(standing),
            report: Mutex::default(),
            placed: AtomicUsize::new(0),
        }
    }

    pub(super) fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Relaxed);
    }

    pub(super) fn give_up(&self) {
        self.standing.send_replace(Standing::Gone);
    }

    pub(super) fn is_down(&self) -> bool {
        self.standing.borrow().is_out()
    }

    pub(super) fn is_answering(&self) -> bool {
        *self.standing.borrow() == Standing::Answering
    }

    /// Whether it takes new sandboxes.
    pub(super) fn is_open(&self) -> bool {
        self.is_ready.load(Relaxed) && self.report().is_some_and(|it| it.is_open)
    }

    /// Its last, unless it is down.
    pub(super) fn report(&self) -> Option<Arc<Report>> {
        lock(&self.report).clone().filter(|_| !self.is_down())
    }

    pub(super) async fn await_first_word(&self) {
        let _ = (self
            .standing
            .subscribe()
            .wait_for(|it| *it != Standing::Unasked))
        .await;
    }

    /// The request must be [of HTTP/1.1](relay::as_http1). Both bodies are streamed.
    pub(super) async fn send(&self, request: Request) -> Result<Response, Silence> {
        let (name, mut standing) = (|| self.name.clone(), self.standing.subscribe());
        if self.is_down() {
            return Err(Silence::Down(name()));
        }
        let place = self.room.clone().try_acquire_owned();
        let place = place.map_err(|_| Silence::Crowded(name()))?;
        tokio::select! {
            biased;
            answer = self.deliver(request) => match answer {
                Ok(answer) => Ok(holding(answer, place)),
                Err(fault) if fault.was_sent => Err(Silence::Cut(name())),
                Err(_) => Err(Silence::Down(name())),
            },
            _ = standing.wait_for(|it| it.is_out()) => Err(Silence::Cut(name())),
        }
    }

    pub(super) async fn poll(&self, key: &str, elsewhere: &HashMap<String, Usage>) {
        let late = Fault {
            was_sent: true,
            why: "its report is late".into(),
        };
        let asked = timeout(REPORT_TIME, self.ask_for_report(key, elsewhere)).await;
        let (standing, why) = match asked.unwrap_or(Err(late)) {
            // A pod's address is soon another's.
            Ok(report) if report.name != self.name.to_string() => (
                Standing::Down,
                format!("the service at its address has --node {:?}", report.name),
            ),
            Ok(report) => {
                *lock(&self.report) = Some(report.into());
                self.placed.store(0, Relaxed);
                (Standing::Answering, String::new())
            }
            Err(fault) if fault.was_sent && !self.is_down() => (Standing::Silent, fault.why),
            Err(fault) => (Standing::Down, fault.why),
        };
        let is_news = |it: &mut Standing| {
            *it != Standing::Gone && std::mem::replace(it, standing) != standing
        };
        if self.standing.send_if_modified(is_news) {
            tracing::info!(node = %self.name, ?standing, why, "a node's standing has changed");
        }
    }

    async fn ask_for_report(
        &self,
        key: &str,
        elsewhere: &HashMap<String, Usage>,
    ) -> Result<Report, Fault> {
        let request = Request::post(REPORT_PATH).header("x-api-key", key);
        let request = request.body(serde_json::json!(elsewhere).to_string().into());
        let answer = self
            .deliver(request.map_err(|why| Fault::unsent(&why))?)
            .await?;
        let report = read(answer, &Held::default())
            .await
            .and_then(|it| decode(&it));
        report.map_err(|it| Fault {
            was_sent: true,
            why: it.message,
        })
    }

    async fn deliver(&self, mut request: Request) -> Result<Response, Fault> {
        let address = self
            .address
            .ok_or_else(|| Fault::unsent(&"it has no address"))?;
        let uri = format!("http://{address}{}", request.uri()).try_into();
        *request.uri_mut() = uri.map_err(|why| Fault::unsent(&why))?;
        if !request.headers().contains_key(header::UPGRADE) {
            request.headers_mut().remove(header::CONNECTION);
        }
        let answer = relay::pass(request, |it| self.client.request(it)).await;
        answer.map_err(|it| Fault {
            was_sent: !it.is_connect(),
            why: with_causes(&it),
        })
    }
}

/// What has gone wrong, in words for the operator.
struct Fault {
    was_sent: bool,
    why: String,
}

impl Fault {
    fn unsent(why: &dyn ToString) -> Self {
        Self {
            was_sent: false,
            why: why.to_string(),
        }
    }
}

/// The whole body of a node's answer, or its refusal.
pub(super) async fn read(answer: Response, held: &Held) -> Reply<Vec<u8>> {
    let status = answer.status();
    let body = gather(answer.into_body(), 16 * MAX_BODY_BYTES, held).await?;
    match status.is_success() {
        true => Ok(body),
        false => Err(Refusal::of_answer(status, &body)),
    }
}

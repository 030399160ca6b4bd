//! The API's thread: it reads requests, and has the main thread carry them out.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod routes;
mod server;

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use keiki_vmm::standalone::Seccomp;
use log::{error, info, warn};
use rustix::event::{EventfdFlags, eventfd};
use serde_json::{Value, json};

pub(crate) use self::routes::{Action, Change, Query, Setting};
use self::server::Server;
use crate::error::{Context, Fault, Result};
use crate::http::{JSON, Request, Response};
use crate::{exit, lock, metrics};

/// What comes of an action: a body, if it has one.
pub(crate) type Outcome = Result<Option<Value>>;

/// The main thread's end.
pub(crate) struct Api {
    actions: Receiver<Action>,
    outcomes: Sender<(Outcome, Duration)>,
    /// Has an edge for each action.
    pub(crate) bell: Arc<OwnedFd>,
    /// Held from when a request is read until its response has been sent.
    busy: Arc<Mutex<()>>,
}

/// The other end.
struct Caller {
    actions: Sender<Action>,
    outcomes: Receiver<(Outcome, Duration)>,
    bell: Arc<OwnedFd>,
}

impl Api {
    pub(crate) fn start(path: &Path, max_body_bytes: usize, seccomp: Seccomp) -> Result<Self> {
        let server = Server::bind(path, max_body_bytes).cannot_at("serve the API at", path)?;
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).cannot("create an event")?);
        let ((send_action, actions), (outcomes, get_outcome)) = (channel(), channel());
        let caller = Caller {
            actions: send_action,
            outcomes: get_outcome,
            bell: bell.clone(),
        };
        let api = Self {
            actions,
            outcomes,
            bell,
            busy: Arc::default(),
        };
        let busy = api.busy.clone();
        let serve = move || {
            let stopped = seccomp.confine_api_thread().map_err(Fault::from);
            let Err(fault) = stopped.and_then(|()| {
                server
                    .run(&busy, |it| caller.answer(it))
                    .cannot("serve the API")
            });
            error!("{fault}");
            exit::exit(exit::FAILURE)
        };
        std::thread::Builder::new()
            .name("fc_api".into())
            .spawn(serve)
            .cannot("start a thread")?;
        info!("The API is listening on {path:?}.");
        Ok(api)
    }

    /// Carries out the action that is waiting. If there is none it waits for one, or else returns.
    pub(crate) fn attend(&self, wait: bool, perform: impl FnOnce(Action) -> Outcome) {
        let action = if wait {
            self.actions.recv().ok()
        } else {
            self.actions.try_recv().ok()
        };
        if let Some(action) = action {
            let (began, outcome) = (Instant::now(), perform(action));
            let _ = self.outcomes.send((outcome, began.elapsed()));
        }
    }

    /// Returns once the request that is under way, if any, has been answered.
    pub(crate) fn finish(self) {
        drop((self.actions, self.outcomes));
        drop(lock(&self.busy));
    }
}

impl Caller {
    fn answer(&self, request: &Request) -> Response {
        let (began, Request { method, path, .. }) = (Instant::now(), request);
        let resource = routes::resource(path);
        // Metadata is often secret, and a CPU template is long.
        match resource {
            _ if request.body.is_empty() => info!("The API got {method} {path:?}."),
            "mmds" | "cpu_cfg" => info!(
                "The API got {method} {path:?}, with {} bytes.",
                request.body.len()
            ),
            _ => info!(
                "The API got {method} {path:?}, with {:?}.",
                String::from_utf8_lossy(&request.body)
            ),
        }
        let action = routes::parse(request);
        let deprecation = action.as_ref().ok().and_then(Action::deprecation);
        let outcome = action.and_then(|action| self.call(action, began));
        metrics::count_request(method, resource, outcome.is_err());
        let response = match outcome {
            Ok(None) => Response::NO_CONTENT,
            Ok(Some(body)) => Response::new(200, JSON, body.to_string()),
            Err(fault) => refusal(&fault),
        };
        let Some(deprecated) = deprecation else {
            return response;
        };
        warn!("{deprecated} is deprecated.");
        metrics::DEPRECATED_CALLS.add(1);
        response.with("Deprecation", true)
    }

    fn call(&self, action: Action, began: Instant) -> Outcome {
        let timed = action.timed();
        // If the main thread has stopped listening, no outcome comes either.
        let _ = self.actions.send(action);
        rustix::io::write(self.bell.as_fd(), &1u64.to_ne_bytes()).cannot("wake the main thread")?;
        let (outcome, work) =
            (self.outcomes.recv()).map_err(|_| Fault::Refused("the machine has stopped".into()))?;
        if let Some(request) = timed.filter(|_| outcome.is_ok()) {
            metrics::time_request(request, began.elapsed(), work);
        }
        outcome
    }
}

fn refusal(fault: &Fault) -> Response {
    let status = if matches!(fault, Fault::TooLarge { .. }) {
        413
    } else {
        400
    };
    error!("The API answered {status}: {fault}");
    Response::new(
        status,
        JSON,
        json!({"fault_message": fault.to_string()}).to_string(),
    )
}

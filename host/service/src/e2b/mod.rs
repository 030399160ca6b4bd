//! E2B's protocol, translated on the host.
//!
//! A request is for the service itself, or for a port of one sandbox. Two of those ports are
//! served here and not by the guest: that of E2B's daemon, with `process`, `filesystem`, `watch` and
//! `transfer`, and that of its `code` interpreter.

mod code;
mod filesystem;
pub(crate) mod listing;
mod metrics;
mod ports;
mod process;
pub(crate) mod rpc;
mod sandboxes;
pub(crate) mod target;
mod templates;
mod transfer;
mod watch;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tower_service::Service;

use self::target::Target;
use crate::error::{Refusal, Reply};
use crate::fleet::Fleet;
use crate::listener::Serve;
use crate::{health, node, own};

const DAEMON_PORT: u16 = 49983;
const CODE_PORT: u16 = 49999;
/// The SDKs choose what to ask of the daemon by this.
const DAEMON_VERSION: &str = "0.6.4";

/// What clients have left with a sandbox, and that is not stored.
#[derive(Default)]
pub(crate) struct Session {
    watchers: watch::Watchers,
    samples: metrics::Samples,
}

#[derive(Clone)]
pub(crate) struct Api {
    fleet: Arc<Fleet>,
    service: Router,
    daemon: Router,
    code: Router,
}

impl Api {
    pub(crate) fn new(fleet: &Arc<Fleet>) -> Self {
        let service = sandboxes::routes()
            .merge(listing::routes())
            .merge(metrics::routes())
            .merge(templates::routes())
            .merge(own::routes())
            .merge(node::routes())
            .merge(health::routes());
        let daemon = process::routes()
            .merge(filesystem::routes())
            .merge(watch::routes())
            .merge(transfer::routes());
        let finish = |routes: Router| {
            routes
                .fallback(unserved)
                .method_not_allowed_fallback(unserved)
        };
        Self {
            fleet: fleet.clone(),
            service: finish(service.with_state(fleet.clone())),
            daemon: finish(daemon.route("/health", get(StatusCode::NO_CONTENT))),
            code: finish(code::routes()),
        }
    }
}

impl Serve for Api {
    async fn route(mut self, mut request: Request) -> Reply<Response> {
        let router = match Target::of(&request, &self.fleet)? {
            None => &mut self.service,
            Some(target) if target.is_probe => return Ok(StatusCode::NO_CONTENT.into_response()),
            Some(target) => {
                let port = target.port;
                let visit = target.enter(&self.fleet).await?;
                let share = self.fleet.admission.share_of(visit.slot.trail.tenant());
                request.extensions_mut().insert(share);
                request.extensions_mut().insert(visit.clone());
                match port {
                    DAEMON_PORT => &mut self.daemon,
                    CODE_PORT => &mut self.code,
                    _ => return ports::forward(&visit, port, request).await,
                }
            }
        };
        let Ok(response) = router.call(request).await;
        Ok(response)
    }
}

async fn unserved(method: Method, uri: Uri) -> Refusal {
    Refusal::unserved(format_args!("{method} {}", uri.path()))
}

//! What a supervisor and Prometheus ask.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;

use crate::capacity::{check_room, memory};
use crate::error::{Refusal, Reply};
use crate::fleet::{Fleet, TENANTS_PREFIX, Usage};
use crate::record::State::Paused;
use crate::request::Operator;

/// By the first digit of their status.
static ANSWERS: [AtomicU64; 6] = [const { AtomicU64::new(0) }; 6];

pub(crate) fn count(status: StatusCode) {
    ANSWERS
        .get(usize::from(status.as_u16() / 100))
        .map(|it| it.fetch_add(1, Relaxed));
}

pub(crate) fn routes() -> Router<Arc<Fleet>> {
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics))
}

async fn ready(State(fleet): State<Arc<Fleet>>) -> Reply<StatusCode> {
    match fleet.is_draining.load(Relaxed) {
        true => Err(Refusal::busy("the service is stopping")),
        false => check_room().map(|()| StatusCode::NO_CONTENT),
    }
}

pub(crate) fn answers() -> String {
    let lines = (ANSWERS.iter().enumerate().skip(1)).map(|(class, it)| {
        format!(
            "keiki_answers_total{{status=\"{class}xx\"}} {}\n",
            it.load(Relaxed)
        )
    });
    format!(
        "# TYPE keiki_answers_total counter\n{}",
        String::from_iter(lines)
    )
}

async fn metrics(State(fleet): State<Arc<Fleet>>, _: Operator) -> String {
    let Usage {
        sandboxes: live,
        bytes,
    } = fleet
        .seats
        .taken()
        .into_values()
        .fold(Usage::default(), Usage::plus);
    let paused = fleet
        .all()
        .iter()
        .filter(|it| it.record().state == Paused)
        .count();
    // A template's name needs no escapes. Those of tenants are not for others to see.
    let pools = fleet
        .depot
        .ready()
        .into_iter()
        .filter(|it| !it.0.starts_with(TENANTS_PREFIX));
    let pools =
        pools.map(|(name, count)| format!("keiki_pool_clones{{template=\"{name}\"}} {count}\n"));
    format!(
        "# TYPE keiki_sandboxes gauge\n\
         keiki_sandboxes{{state=\"running\"}} {live}\n\
         keiki_sandboxes{{state=\"paused\"}} {paused}\n\
         # TYPE keiki_machine_memory_bytes gauge\n\
         keiki_machine_memory_bytes {bytes}\n\
         # TYPE keiki_free_memory_bytes gauge\n\
         keiki_free_memory_bytes {}\n{}\
         # TYPE keiki_pool_clones gauge\n{}",
        memory().0,
        answers(),
        String::from_iter(pools)
    )
}

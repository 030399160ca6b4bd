//! A sandbox's use of its machine, as its guest reports it. A sample is taken when one is asked for.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::routing::get;
use axum::{Json, Router};
use keiki_protocol::{FileAction, Usage};
use serde_json::{Value, json};
use time::OffsetDateTime;

use super::listing::timestamp;
use crate::error::Reply;
use crate::fleet::Fleet;
use crate::keeper::only_message;
use crate::lock;
use crate::request::Own;
use crate::request::Query;
use crate::visit::Visit;

const MAX_SAMPLES: usize = 360;

/// At most one for each second.
pub(super) type Samples = Mutex<VecDeque<(OffsetDateTime, Usage)>>;

pub(super) fn routes() -> Router<Arc<Fleet>> {
    Router::new().route("/sandboxes/{id}/metrics", get(metrics))
}

async fn metrics(Own(slot): Own, query: Query) -> Reply<Json<Vec<Value>>> {
    let wanted =
        query.number("start")?.unwrap_or(i64::MIN)..=query.number("end")?.unwrap_or(i64::MAX);
    let (now, cpus) = (
        OffsetDateTime::now_utc().truncate_to_second(),
        slot.record().nature.cpus,
    );
    if let Ok(visit) = Visit::new(slot.clone()) {
        let usage = only_message(
            &visit
                .output_of(visit.file_job(FileAction::Usage, "/")?)
                .await?,
        )?;
        let mut samples = lock(&slot.session.samples);
        if samples.back().is_none_or(|it| it.0 < now) {
            samples.push_back((now, usage));
        }
        let excess = samples.len().saturating_sub(MAX_SAMPLES);
        samples.drain(..excess);
    }
    let (samples, mut earlier) = (lock(&slot.session.samples), Usage::default());
    let shown = samples.iter().filter_map(|(time, it)| {
        let before = std::mem::replace(&mut earlier, *it);
        let (busy, all) = (
            it.busy_ticks.saturating_sub(before.busy_ticks),
            it.all_ticks.saturating_sub(before.all_ticks),
        );
        wanted.contains(&time.unix_timestamp()).then(|| {
            json!({
                "timestamp": timestamp(*time),
                "timestampUnix": time.unix_timestamp(),
                "cpuCount": cpus,
                "cpuUsedPct": 100.0 * busy as f64 / all.max(1) as f64,
                "memUsed": it.memory_used,
                "memTotal": it.memory_total,
                "memCache": it.memory_cached,
                "diskUsed": it.disk_used,
                "diskTotal": it.disk_total,
            })
        })
    });
    Ok(Json(shown.collect()))
}

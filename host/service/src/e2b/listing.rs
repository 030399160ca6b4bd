//! Sandboxes and snapshots as clients see them, one at a time or in pages.

use std::cmp::Ordering;
use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::DAEMON_VERSION;
use crate::error::{Refusal, Reply};
use crate::fleet::{Fleet, Slot};
use crate::node::CURSOR_FIELD;
use crate::record::{Record, SnapshotRecord, State as Life};
use crate::request::{Own, Query, Tenant};

pub(crate) const NEXT_HEADER: &str = "x-next-token";
const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

pub(super) fn routes() -> Router<Arc<Fleet>> {
    Router::new()
        .route(
            "/sandboxes",
            get(|fleet, tenant, query| list(fleet, tenant, query, &["running"])),
        )
        .route(
            "/v2/sandboxes",
            get(|fleet, tenant, query| list(fleet, tenant, query, &["running", "paused"])),
        )
        .route("/sandboxes/{id}", get(info))
        .route("/snapshots", get(snapshots))
}

/// To the millisecond, which is all that JavaScript keeps.
pub(super) fn timestamp(time: OffsetDateTime) -> String {
    time.truncate_to_millisecond()
        .format(&Rfc3339)
        .unwrap_or_default()
}

/// What a client needs in order to use a sandbox.
pub(super) fn connection(fleet: &Fleet, slot: &Slot) -> Value {
    let record = slot.record();
    let mut value = show(&record);
    if let Some(fields) = value.as_object_mut() {
        fields.insert("envdAccessToken".into(), record.token.clone().into());
        fields.insert(
            "trafficAccessToken".into(),
            crate::token::for_traffic(&record.token).into(),
        );
        fields.insert("domain".into(), json!(fleet.settings.domain));
    }
    value
}

fn show(it: &Record) -> Value {
    json!({
        "sandboxID": it.id,
        "templateID": it.wish.template,
        "alias": it.wish.template,
        "clientID": "keiki",
        "envdVersion": DAEMON_VERSION,
        "state": it.state,
        "startedAt": timestamp(it.started),
        "endAt": timestamp(it.ends),
        "cpuCount": it.nature.cpus,
        "memoryMB": it.nature.memory_bytes >> 20,
        "diskSizeMB": it.nature.disk_bytes >> 20,
        "metadata": it.wish.metadata,
        "allowInternetAccess": it.wish.has_internet,
        "network": it.wish.access,
        "lifecycle": {"autoResume": it.wish.auto_resume, "onTimeout": if it.wish.auto_pause { "pause" } else { "kill" }},
        "pausedRetentionSeconds": null,
        "expiresAt": null,
    })
}

pub(super) fn show_snapshot(it: &SnapshotRecord) -> Value {
    json!({"snapshotID": it.id, "names": Vec::from_iter(&it.name)})
}

async fn info(State(fleet): State<Arc<Fleet>>, Own(slot): Own) -> Json<Value> {
    Json(connection(&fleet, &slot))
}

async fn list(
    State(fleet): State<Arc<Fleet>>,
    Tenant(tenant): Tenant,
    query: Query,
    usual: &[&str],
) -> Reply<Response> {
    let mut states = Vec::from_iter(query.all("state").flat_map(|it| it.split(',')));
    if states.is_empty() {
        states.extend(usual);
    } else if !states.iter().all(|it| ["running", "paused"].contains(it)) {
        return Err(Refusal::bad("state: expected running or paused"));
    }
    // The SDKs encode each name and value once more than a query needs.
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = form_urlencoded::parse(query.get("metadata").unwrap_or_default().as_bytes());
    let metadata = Vec::from_iter(pairs.map(|(name, value)| (decode(&name), decode(&value))));
    let after = query
        .get("startedAfter")
        .map(|it| OffsetDateTime::parse(it, &Rfc3339))
        .transpose();
    let after = after.map_err(|why| Refusal::bad(format_args!("startedAfter: {why}")))?;
    let is_wanted = |it: &Record| {
        let state = match it.state {
            Life::Running => "running",
            Life::Paused => "paused",
            Life::Lost => "lost",
        };
        it.tenant == tenant
            && states.contains(&state)
            && metadata
                .iter()
                .all(|(name, value)| it.wish.metadata.get(name) == Some(value))
            && after.is_none_or(|time| it.started >= time)
            && query
                .get("template")
                .is_none_or(|name| name == it.wish.template)
    };
    let found = fleet.all().into_iter().filter(|it| is_wanted(&it.record()));
    let place = |slot: &Arc<Slot>| {
        let record = slot.record();
        cursor(record.started, &record.id)
    };
    page(
        &fleet,
        found.map(|it| (place(&it), it)).collect(),
        &query,
        |it| show(&it.record()),
    )
}

async fn snapshots(
    State(fleet): State<Arc<Fleet>>,
    Tenant(tenant): Tenant,
    query: Query,
) -> Reply<Response> {
    let is_wanted = |it: &SnapshotRecord| {
        query.get("sandboxID").is_none_or(|id| id == it.sandbox)
            && query
                .get("name")
                .is_none_or(|name| name == it.id || Some(name) == it.name.as_deref())
    };
    let found = fleet.snapshots_of(&tenant).into_iter().filter(is_wanted);
    page(
        &fleet,
        found.map(|it| (cursor(it.taken, &it.id), it)).collect(),
        &query,
        show_snapshot,
    )
}

/// Sorts as the times do. A page begins after one, so it is right whatever has come or gone.
fn cursor(time: OffsetDateTime, id: &str) -> String {
    format!("{:020}{id}", time.unix_timestamp_nanos())
}

fn page<T>(
    fleet: &Fleet,
    mut items: Vec<(String, T)>,
    query: &Query,
    show: impl Fn(&T) -> Value,
) -> Reply<Response> {
    let paging = Paging::of(query)?;
    if let Some(last) = query.get("nextToken") {
        items.retain(|it| paging.order(last, &it.0).is_lt());
    }
    Ok(paging.cut(items, false, |cursor, item| {
        let mut value = show(&item);
        if let Some(fields) = value
            .as_object_mut()
            .filter(|_| fleet.settings.node.is_some())
        {
            fields.insert(CURSOR_FIELD.into(), cursor.into());
        }
        value
    }))
}

/// The size and the order of the page that a query asks for.
pub(crate) struct Paging {
    limit: usize,
    is_ascending: bool,
}

impl Paging {
    pub(crate) fn of(query: &Query) -> Reply<Self> {
        let is_ascending = match query.get("order") {
            Some("asc") => true,
            None | Some("desc") => false,
            Some(_) => return Err(Refusal::bad("order: expected asc or desc")),
        };
        let limit = query.limit(DEFAULT_PAGE, MAX_PAGE)?;
        Ok(Self {
            limit,
            is_ascending,
        })
    }

    /// The first of `items`, by their cursors. With `has_more`, they are not all that there are.
    pub(crate) fn cut<T, U: Serialize>(
        &self,
        mut items: Vec<(String, T)>,
        has_more: bool,
        show: impl Fn(String, T) -> U,
    ) -> Response {
        let has_more = has_more || items.len() > self.limit;
        items.sort_by(|a, b| self.order(&a.0, &b.0));
        items.truncate(self.limit);
        let next = items
            .last()
            .filter(|_| has_more)
            .map(|it| [(NEXT_HEADER, it.0.clone())]);
        let shown = items.into_iter().map(|(cursor, item)| show(cursor, item));
        (next, Json(Vec::from_iter(shown))).into_response()
    }

    fn order(&self, a: &str, b: &str) -> Ordering {
        if self.is_ascending {
            a.cmp(b)
        } else {
            b.cmp(a)
        }
    }
}

//! `Template.build`: a request for a build, its uploads, its start and its log.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use keiki_sandbox::Template;
use serde::Deserialize;
use serde_json::{Value, json};

use super::listing::timestamp;
use crate::error::{Refusal, Reply};
use crate::fleet::Fleet;
use crate::foundry::{Order, Plan, State as Progress};
use crate::lock;
use crate::request::{Chunks, Payload, Query, Tenant, header};
use crate::token::is_same;

const MAX_NAME_BYTES: usize = 128;
const MAX_TAGS: usize = 8;
const MAX_UPLOADS: usize = 128;
const LOG_PAGE: usize = 100;

type Service = State<Arc<Fleet>>;
type Two = Path<(String, String)>;

pub(super) fn routes() -> Router<Arc<Fleet>> {
    Router::new()
        .route("/v3/templates", post(order))
        .route("/templates/aliases/{name}", get(exists))
        .route("/templates/{id}/files/{hash}", get(offer_upload))
        .route("/templates/{id}/uploads/{hash}", put(upload))
        .route("/v2/templates/{id}/builds/{build}", post(start))
        .route("/templates/{id}/builds/{build}/status", get(status))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Asked {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
}

async fn order(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Payload(asked): Payload<Asked>,
) -> Reply<(StatusCode, Json<Value>)> {
    let (name, own_tag) =
        (asked.name.split_once(':')).map_or((&*asked.name, None), |it| (it.0, Some(it.1)));
    let mut tags = Vec::from_iter(
        own_tag
            .into_iter()
            .chain(asked.tags.iter().flatten().map(|it| &**it)),
    );
    if tags.is_empty() {
        tags.push("default");
    }
    let memory_bytes = asked.memory_mib.map(|it| u64::from(it) << 20);
    if tags.len() > MAX_TAGS
        || tags
            .iter()
            .chain([&name])
            .any(|it| !(1..=MAX_NAME_BYTES).contains(&it.len()))
    {
        return Err(Refusal::bad(format_args!(
            "name: it and up to {MAX_TAGS} tags have 1 to {MAX_NAME_BYTES} bytes each"
        )));
    } else if memory_bytes > Some(fleet.settings.quotas.memory_bytes) {
        return Err(Refusal::bad("memoryMB: it is over the tenant's quota"));
    }
    fleet.check_unshared(name)?;
    let names = tags.iter().map(|tag| format!("{name}:{tag}")).collect();
    let order = fleet.foundry.order(
        fleet.new_id()?,
        tenant,
        names,
        asked.cpu_count,
        memory_bytes,
    )?;
    let answer = json!({
        "templateID": order.template(), "buildID": order.id, "public": false,
        "names": [name], "aliases": [name], "tags": tags,
    });
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

async fn exists(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Path(name): Path<String>,
) -> Reply<Json<Value>> {
    Template::open(&fleet.settings.home, &fleet.locate(&tenant, &name)?)?;
    let own = fleet.find_template(&tenant, &name).map(|it| it.id);
    Ok(Json(
        json!({"public": own.is_none(), "templateID": own.unwrap_or(name)}),
    ))
}

async fn offer_upload(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Path((id, hash)): Two,
    uri: Uri,
    headers: HeaderMap,
) -> Reply<(StatusCode, Json<Value>)> {
    let order = (fleet.foundry)
        .find(|it| it.tenant == tenant && it.template() == id && it.state() == Progress::Waiting)?;
    if hash.len() > MAX_NAME_BYTES || !hash.bytes().all(|it| it.is_ascii_alphanumeric()) {
        return Err(Refusal::bad("hash: expected letters and digits"));
    }
    let is_tls =
        fleet.settings.tls.is_some() || header(&headers, "x-forwarded-proto") == Some("https");
    let site = uri
        .authority()
        .map(|it| it.as_str())
        .or(header(&headers, "host"));
    let url = format!(
        "{}://{}/templates/{}/uploads/{hash}",
        if is_tls { "https" } else { "http" },
        site.ok_or_else(|| Refusal::bad("the header Host is missing"))?,
        order.id
    );
    let is_present = lock(&order.files).contains_key(&hash);
    Ok((
        StatusCode::CREATED,
        Json(json!({"present": is_present, "url": url})),
    ))
}

/// The SDKs send no key with this.
async fn upload(State(fleet): Service, Path((build, hash)): Two, body: Body) -> Reply<()> {
    let order = fleet.foundry.find(|it| is_same(&build, &it.id))?;
    fleet.admission.count_request(&order.tenant)?;
    if hash.len() > MAX_NAME_BYTES || lock(&order.files).len() >= MAX_UPLOADS {
        return Err(Refusal::bad(format_args!(
            "a build has at most {MAX_UPLOADS} uploads"
        )));
    }
    let draft = Chunks::new(body).pour(fleet.draft(&order.tenant)?).await?;
    let staging = fleet.lane(&order.tenant).labour(move |it| {
        let staged = it.stage(&order.tenant, draft.reopen()?)?;
        lock(&order.files).entry(hash).or_insert(staged);
        Ok(())
    });
    staging.await
}

fn own(fleet: &Fleet, tenant: &str, build: &str) -> Reply<Arc<Order>> {
    fleet
        .foundry
        .find(|it| it.tenant == tenant && it.id == build)
}

async fn start(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Path((_, build)): Two,
    Payload(plan): Payload<Plan>,
) -> Reply<StatusCode> {
    own(&fleet, &tenant, &build)?
        .start(&fleet, plan)
        .map(|()| StatusCode::ACCEPTED)
}

async fn status(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Path((_, build)): Two,
    query: Query,
) -> Reply<Json<Value>> {
    let (order, offset) = (own(&fleet, &tenant, &build)?, query.number("logsOffset")?);
    let report = lock(&order.report);
    let entries = (report.log.iter().skip(offset.unwrap_or(0)).take(LOG_PAGE)).map(
        |(time, text)| json!({"timestamp": timestamp(*time), "level": "info", "message": text}),
    );
    let (status, reason) = match &report.state {
        Progress::Waiting => ("waiting", ""),
        Progress::Building => ("building", ""),
        Progress::Ready => ("ready", ""),
        Progress::Failed(why) => ("error", &**why),
    };
    Ok(Json(json!({
        "templateID": order.template(), "buildID": order.id, "status": status,
        "logs": [], "logEntries": Value::from_iter(entries), "reason": {"message": reason},
    })))
}

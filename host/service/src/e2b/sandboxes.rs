//! The routes that make, change and end sandboxes and snapshots.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{delete, post, put};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::listing::{connection, show_snapshot};
use crate::access::Access;
use crate::error::{Refusal, Reply};
use crate::fleet::Fleet;
use crate::record::{Wish, within_limit};
use crate::request::{Own, Payload, Tenant};

const MAX_FORKS: usize = 100;
const MAX_NAME_BYTES: usize = 128;

type Service = State<Arc<Fleet>>;
type Created = Reply<(StatusCode, Json<Value>)>;

/// Older SDKs leave out `/v2`.
pub(super) fn routes() -> Router<Arc<Fleet>> {
    let routes = Router::new()
        .route("/sandboxes", post(create))
        .route("/sandboxes/{id}", delete(kill))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/resume", post(connect))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/fork", post(fork))
        .route("/sandboxes/{id}/snapshots", post(take_snapshot))
        .route("/sandboxes/{id}/network", put(set_network))
        .route("/templates/{id}", delete(remove_source));
    routes.clone().nest("/v2", routes)
}

/// The fields of every request here. Each route reads its own.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Asked {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(rename = "allow_internet_access")]
    has_internet: Option<bool>,
    network: Option<Value>,
    auto_pause: Option<bool>,
    auto_resume: Option<AutoResume>,
    count: Option<usize>,
    name: Option<String>,
    #[serde(alias = "autoPauseMemory")]
    memory: Option<bool>,
    #[serde(flatten)]
    rest: serde_json::Map<String, Value>,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

impl Asked {
    fn lifetime(&self, fleet: &Fleet) -> Duration {
        fleet.lifetime(self.timeout)
    }

    /// Doing without any of these in silence would mislead.
    fn check(&self) -> Reply<()> {
        if self.memory == Some(false) {
            return Err(Refusal::unserved(
                "saving or resuming a sandbox without its memory",
            ));
        }
        refuse_any(
            &self.rest,
            &[
                "mcp",
                "iam",
                "volumeMounts",
                "cpuCount",
                "memoryMB",
                "pausedRetentionSeconds",
            ],
        )
    }
}

fn refuse_any(fields: &serde_json::Map<String, Value>, names: &[&str]) -> Reply<()> {
    let is_given = |value: &Value| ![Value::Null, json!([]), json!({})].contains(value);
    match names
        .iter()
        .find(|name| fields.get(**name).is_some_and(is_given))
    {
        Some(name) => Err(Refusal::unserved(format_args!("the field {name}"))),
        None => Ok(()),
    }
}

fn access(network: Value) -> Reply<Access> {
    if let Some(fields) = network.as_object() {
        refuse_any(
            fields,
            &["rules", "egressProxy", "dnsServers", "httpsPorts"],
        )?;
    }
    within_limit(&network)?;
    serde_path_to_error::deserialize(network)
        .map_err(|why| Refusal::bad(format_args!("network: {why}")))
}

async fn create(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Payload(asked): Payload<Asked>,
) -> Created {
    let lifetime = asked.check().map(|()| asked.lifetime(&fleet))?;
    let wish = Wish {
        template: asked
            .template
            .ok_or_else(|| Refusal::bad("missing field `templateID`"))?,
        metadata: asked.metadata.unwrap_or_default(),
        env: asked.env_vars.unwrap_or_default(),
        has_internet: asked.has_internet.unwrap_or(true),
        access: asked.network.map(access).transpose()?.unwrap_or_default(),
        auto_pause: asked.auto_pause.unwrap_or(false),
        auto_resume: asked.auto_resume.is_some_and(|it| it.enabled),
        ..Wish::default()
    };
    let slot = fleet
        .lane(&tenant)
        .labour(move |it| it.create(&tenant, wish, None, lifetime))
        .await?;
    Ok((StatusCode::CREATED, Json(connection(&fleet, &slot))))
}

async fn connect(State(fleet): Service, Own(slot): Own, Payload(asked): Payload<Asked>) -> Created {
    let (lifetime, same) = (
        asked.check().map(|()| asked.lifetime(&fleet))?,
        slot.clone(),
    );
    let status = match fleet
        .lane(slot.trail.tenant())
        .labour(move |it| it.resume(&same, lifetime))
        .await?
    {
        true => StatusCode::CREATED,
        false => StatusCode::OK,
    };
    Ok((status, Json(connection(&fleet, &slot))))
}

async fn kill(State(fleet): Service, Own(slot): Own) -> Reply<StatusCode> {
    fleet
        .lane(slot.trail.tenant())
        .change(move |it| it.kill(&slot))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

async fn set_timeout(
    State(fleet): Service,
    Own(slot): Own,
    Payload(asked): Payload<Asked>,
) -> Reply<StatusCode> {
    let lifetime = Duration::from_secs(
        asked
            .timeout
            .ok_or_else(|| Refusal::bad("missing field `timeout`"))?
            .into(),
    );
    fleet
        .lane(slot.trail.tenant())
        .change(move |it| it.set_lifetime(&slot, lifetime))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

async fn pause(
    State(fleet): Service,
    Own(slot): Own,
    Payload(asked): Payload<Asked>,
) -> Reply<StatusCode> {
    asked.check()?;
    fleet
        .lane(slot.trail.tenant())
        .labour(move |it| it.pause(&slot))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

async fn fork(State(fleet): Service, Own(slot): Own, Payload(asked): Payload<Asked>) -> Created {
    let (count @ 1..=MAX_FORKS, lifetime) = (asked.count.unwrap_or(1), asked.lifetime(&fleet))
    else {
        return Err(Refusal::bad(format_args!(
            "count: expected 1 to {MAX_FORKS}"
        )));
    };
    fleet.wake(&slot).await?;
    let forks = fleet
        .lane(slot.trail.tenant())
        .labour(move |it| it.fork(&slot, count, lifetime))
        .await?;
    let results = forks.into_iter().map(|fork| match fork {
        Ok(slot) => json!({"sandbox": connection(&fleet, &slot)}),
        Err(refusal) => {
            json!({"error": {"code": refusal.status.as_u16(), "message": refusal.message}})
        }
    });
    Ok((StatusCode::CREATED, Json(results.collect())))
}

async fn take_snapshot(
    State(fleet): Service,
    Own(slot): Own,
    Payload(asked): Payload<Asked>,
) -> Created {
    asked.check()?;
    if asked
        .name
        .as_ref()
        .is_some_and(|it| it.len() > MAX_NAME_BYTES)
    {
        return Err(Refusal::bad(format_args!(
            "name: it has over {MAX_NAME_BYTES} bytes"
        )));
    }
    fleet.wake(&slot).await?;
    let record = fleet
        .lane(slot.trail.tenant())
        .labour(move |it| it.take_snapshot(&slot, asked.name))
        .await?;
    Ok((StatusCode::CREATED, Json(show_snapshot(&record))))
}

/// A snapshot is a template to E2B.
async fn remove_source(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Path(id): Path<String>,
) -> Reply<StatusCode> {
    fleet
        .lane(&tenant)
        .change(move |it| match it.find_template(&tenant, &id) {
            // As when a sandbox is made, a snapshot goes before a template of its name.
            Some(template) if it.find_snapshot(&tenant, &id).is_none() => {
                it.remove_template(&template)
            }
            _ => it.remove_snapshot(&tenant, &id),
        })
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

async fn set_network(
    State(fleet): Service,
    Own(slot): Own,
    Payload(network): Payload<Value>,
) -> Reply<StatusCode> {
    let (has_internet, access) = (
        network
            .get("allow_internet_access")
            .and_then(Value::as_bool),
        access(network)?,
    );
    fleet
        .lane(slot.trail.tenant())
        .change(move |it| it.set_access(&slot, access, has_internet))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

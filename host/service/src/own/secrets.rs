//! A tenant's secrets.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;

use super::Service;
use crate::error::{Failure, Reply};
use crate::request::{Payload, Tenant};
use crate::vault::Secret;

/// List the hosts of each of the tenant's secrets
#[utoipa::path(get, path = "/secrets",
    responses(
        (status = 200, description = "Done", body = BTreeMap<String, Vec<String>>),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn list_secrets(
    State(fleet): Service,
    Tenant(tenant): Tenant,
) -> Reply<Json<BTreeMap<String, Vec<String>>>> {
    let all = fleet
        .lane(&tenant)
        .change(move |it| Ok(it.vault.of(&tenant)?))
        .await?;
    Ok(Json(
        all.into_iter().map(|(name, it)| (name, it.hosts)).collect(),
    ))
}

/// Set a secret, for the sandboxes that already use it too
#[utoipa::path(put, path = "/secrets/{name}", request_body = Secret,
    params(("name" = String, Path, description = "The guest's variable")),
    responses(
        (status = 204, description = "Done"),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn set_secret(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Path(name): Path<String>,
    Payload(secret): Payload<Secret>,
) -> Reply<StatusCode> {
    fleet
        .lane(&tenant)
        .change(move |it| it.set_secret(&tenant, &name, Some(secret)))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// Remove a secret, and take it from the sandboxes that use it
#[utoipa::path(delete, path = "/secrets/{name}", params(("name" = String, Path)),
    responses(
        (status = 204, description = "Done"),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn remove_secret(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Path(name): Path<String>,
) -> Reply<StatusCode> {
    fleet
        .lane(&tenant)
        .change(move |it| it.set_secret(&tenant, &name, None))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

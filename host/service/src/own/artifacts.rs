//! Artifacts: from a client or a guest, and back out.

use std::collections::BinaryHeap;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_LENGTH;
use axum::response::{IntoResponse, Response};
use bytes::BytesMut;
use keiki_protocol::FileAction;
use keiki_sandbox::CellResult;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::AsyncReadExt;
use utoipa::ToSchema;

use super::Service;
use crate::artifacts::{Artifact, Draft};
use crate::error::{Failure, Refusal, Reply};
use crate::fleet::{Fleet, Slot, running};
use crate::keeper::Trail;
use crate::request::{Chunks, Own, Payload, Query, Tenant};
use crate::streaming::{download as as_download, streamed};
use crate::visit::Visit;

const CHUNK_BYTES: usize = 256 << 10;
pub(crate) const ARTIFACTS_PAGE: usize = 1000;
const MAX_RESULTS: usize = 1000;

/// An artifact that has come out of a sandbox.
#[derive(Serialize, ToSchema)]
pub(super) struct Kept {
    #[serde(flatten)]
    artifact: Artifact,
    /// The guest's path, or for a result `result-N`, by its place among the results from 1.
    name: String,
    /// That of a result.
    media_type: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct FileToKeep {
    /// In the guest.
    path: String,
}

/// Any bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
struct Octets(#[expect(dead_code, reason = "it only describes a body")] Vec<u8>);

async fn store(
    fleet: &Arc<Fleet>,
    draft: Draft,
    trail: &Trail,
    run: &str,
    name: &str,
) -> Reply<Artifact> {
    let artifact = fleet
        .lane(trail.tenant())
        .change(|_| Ok(draft.keep()?))
        .await?;
    trail.note(
        run,
        "artifact",
        &json!({"action": "kept", "path": name, "digest": artifact}),
    );
    Ok(artifact)
}

fn note(fleet: &Fleet, tenant: &str, action: &str, hash: &str) {
    let details = json!({"action": action, "digest": {"sha256": hash}});
    Trail::new(&fleet.books, tenant, "").note("", "artifact", &details);
}

pub(super) async fn keep(
    fleet: &Arc<Fleet>,
    visit: &Visit,
    name: String,
    run: &str,
) -> Reply<Kept> {
    let tenant = visit.slot.record().tenant.clone();
    let mut draft = fleet.draft(&tenant)?;
    let mut task = visit
        .start(visit.file_job(FileAction::Read, &name)?)
        .await?;
    while let Some(bytes) = task.next().await? {
        draft = draft.add(bytes).await?;
    }
    let artifact = store(fleet, draft, &visit.slot.trail, run, &name).await?;
    Ok(Kept {
        artifact,
        name,
        media_type: None,
    })
}

/// Adds every form of each result but its plain text to `kept`.
pub(super) async fn keep_results(
    fleet: &Arc<Fleet>,
    slot: &Slot,
    results: &[CellResult],
    run: &str,
    kept: &mut Vec<Kept>,
) -> Reply<()> {
    let (tenant, limit) = (slot.record().tenant.clone(), kept.len() + MAX_RESULTS);
    for (number, result) in (1..).zip(results) {
        let (CellResult::Value { data, .. } | CellResult::Display { data, .. }) = result else {
            continue;
        };
        for media_type in data.keys().filter(|it| *it != "text/plain") {
            if kept.len() == limit {
                return Err(Refusal::bad(format_args!(
                    "a run keeps at most {MAX_RESULTS} results"
                )));
            }
            let (name, bytes) = (
                format!("result-{number}"),
                result.bytes(media_type).unwrap_or_default(),
            );
            let draft = fleet.draft(&tenant)?.add(bytes.into()).await?;
            let artifact = store(fleet, draft, &slot.trail, run, &name).await?;
            kept.push(Kept {
                artifact,
                name,
                media_type: Some(media_type.clone()),
            });
        }
    }
    Ok(())
}

/// Keep one of a sandbox's files as an artifact
#[utoipa::path(post, path = "/sandboxes/{id}/artifacts", params(("id" = String, Path)), request_body = FileToKeep,
    responses(
        (status = 201, description = "Made", body = Kept),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn keep_file(
    State(fleet): Service,
    Own(slot): Own,
    Payload(asked): Payload<FileToKeep>,
) -> Reply<(StatusCode, Json<Kept>)> {
    fleet.wake(&slot).await?;
    running(&slot)?;
    Ok((
        StatusCode::CREATED,
        Json(keep(&fleet, &Visit::new(slot)?, asked.path, "").await?),
    ))
}

/// Keep the body as an artifact, such as an archive for a workspace
#[utoipa::path(post, path = "/artifacts",
    request_body(content = Octets, content_type = "application/octet-stream"),
    responses(
        (status = 201, description = "Made", body = Artifact),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn upload(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    body: Body,
) -> Reply<(StatusCode, Json<Artifact>)> {
    let draft = Chunks::new(body).pour(fleet.draft(&tenant)?).await?;
    let trail = Trail::new(&fleet.books, &tenant, "");
    Ok((
        StatusCode::CREATED,
        Json(store(&fleet, draft, &trail, "", "").await?),
    ))
}

/// List up to 1,000 of the tenant's artifacts, in the order of their hashes
#[utoipa::path(get, path = "/artifacts",
    params(("after" = Option<String>, Query, description = "The last hash of the page before")),
    responses(
        (status = 200, description = "Done", body = Vec<Artifact>),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn list_artifacts(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    query: Query,
) -> Reply<Json<Vec<Artifact>>> {
    let listing = fleet.lane(&tenant).change(move |it| {
        let (mut page, after) = (BinaryHeap::new(), query.get("after").unwrap_or_default());
        for artifact in it.artifacts.list(&tenant).filter(|it| *it.sha256 > *after) {
            page.push(artifact);
            if page.len() > ARTIFACTS_PAGE {
                page.pop();
            }
        }
        Ok(Json(page.into_sorted_vec()))
    });
    listing.await
}

/// Fetch an artifact, as a download that no browser shows or runs
#[utoipa::path(get, path = "/artifacts/{sha256}", params(("sha256" = String, Path)),
    responses(
        (status = 200, description = "Done", body = Octets, content_type = "application/octet-stream"),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn download(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Path(hash): Path<String>,
) -> Reply<Response> {
    let file = fleet.artifacts.read(&tenant, &hash)?;
    note(&fleet, &tenant, "fetched", &hash);
    let length = [(CONTENT_LENGTH, file.metadata()?.len().to_string())];
    let response = streamed("application/octet-stream", |out| async move {
        let mut file = tokio::fs::File::from_std(file);
        loop {
            let mut chunk = BytesMut::with_capacity(CHUNK_BYTES);
            match file.read_buf(&mut chunk).await? {
                0 => return Ok(()),
                _ => out.send(chunk).await,
            }
        }
    });
    Ok((length, as_download(response)).into_response())
}

/// Remove an artifact
#[utoipa::path(delete, path = "/artifacts/{sha256}", params(("sha256" = String, Path)),
    responses(
        (status = 204, description = "Done"),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn remove_artifact(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Path(hash): Path<String>,
) -> Reply<StatusCode> {
    fleet
        .lane(&tenant)
        .change(move |it| {
            it.artifacts
                .remove(&tenant, &hash)
                .map(|()| note(it, &tenant, "removed", &hash))
        })
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

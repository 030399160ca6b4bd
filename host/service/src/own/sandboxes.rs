//! Sandboxes that work in a workspace, and what they have changed there.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Read};
use std::path::PathBuf;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use keiki_sandbox::PatchOptions;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::Service;
use super::workspace::{Mode, Source, prepare};
use crate::access::Access;
use crate::artifacts::Artifact;
use crate::error::{Failure, Refusal, Reply, with_causes};
use crate::fleet::{Fleet, Slot, running};
use crate::record::Wish;
use crate::request::{Own, Payload, Tenant};
use crate::token;

/// A longer patch is only an artifact.
const MAX_TEXT_BYTES: u64 = 4 << 20;
const MAX_LISTED: usize = 10_000;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewSandbox {
    /// A template, or a snapshot of the tenant's. By default, the service's first.
    template: Option<String>,
    /// The seconds after which it ends. By default, 300.
    timeout: Option<u32>,
    /// Whether it is then paused instead.
    #[serde(default)]
    auto_pause: bool,
    /// Labels, by which lists can be filtered.
    #[serde(default)]
    metadata: BTreeMap<String, String>,
    /// Variables for all its jobs.
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// By default it starts empty.
    workspace: Option<Source>,
    /// By default, `copy`.
    workspace_mode: Option<Mode>,
    /// The names of the secrets that it may use.
    #[serde(default)]
    secrets: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Created {
    /// By which E2B's routes know it too.
    sandbox_id: String,
    /// For the header `X-Access-Token` of its commands, files and code.
    access_token: String,
    /// For the header `E2b-Traffic-Access-Token` of its ports.
    traffic_token: String,
}

/// The changes to a workspace, for `git apply`. Each list has at most 10,000 paths.
#[derive(Serialize, ToSchema)]
pub(super) struct Patch {
    /// Where the patch is kept.
    artifact: Artifact,
    /// The patch itself, if it is UTF-8 of at most 4 MiB.
    text: Option<String>,
    /// The new and the changed files.
    written: Vec<String>,
    /// The files that have gone.
    deleted: Vec<String>,
    /// How many new files were left out because git would ignore them.
    ignored: u64,
    /// The paths that were left out for another reason, and the reason.
    withheld: BTreeMap<String, String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PatchRequest {
    /// Whether to keep the new files that git would ignore.
    #[serde(default)]
    include_ignored: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rollback {
    /// The id or the name of a snapshot that was taken of this sandbox, or that it was made from.
    snapshot: String,
}

pub(super) fn wish(
    fleet: &Fleet,
    template: Option<String>,
    env: BTreeMap<String, String>,
    secrets: Vec<String>,
) -> Wish {
    Wish {
        template: template
            .or(fleet.settings.templates.first().cloned())
            .unwrap_or_default(),
        has_internet: true,
        access: Access {
            allow_public_traffic: Some(false),
            ..Access::default()
        },
        env,
        secrets,
        ..Wish::default()
    }
}

/// Make a sandbox whose jobs and relative paths start in its workspace
#[utoipa::path(post, path = "/sandboxes", request_body = NewSandbox,
    responses(
        (status = 201, description = "Made", body = Created),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn create(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    Payload(asked): Payload<NewSandbox>,
) -> Reply<(StatusCode, Json<Created>)> {
    let (lifetime, mut wish) = (
        fleet.lifetime(asked.timeout),
        wish(&fleet, asked.template, asked.env, asked.secrets),
    );
    (wish.metadata, wish.auto_pause) = (asked.metadata, asked.auto_pause);
    let workspace = prepare(&fleet, &tenant, asked.workspace, asked.workspace_mode).await?;
    let slot = fleet
        .lane(&tenant)
        .labour(move |it| it.create(&tenant, wish, Some(workspace), lifetime))
        .await?;
    let record = slot.record();
    Ok((
        StatusCode::CREATED,
        Json(Created {
            sandbox_id: record.id.clone(),
            access_token: record.token.clone(),
            traffic_token: token::for_traffic(&record.token),
        }),
    ))
}

/// Keep all that a sandbox has changed in its workspace so far, as a patch
#[utoipa::path(post, path = "/sandboxes/{id}/patch", params(("id" = String, Path)), request_body = PatchRequest,
    responses(
        (status = 200, description = "Done", body = Patch),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn patch(
    State(fleet): Service,
    Own(slot): Own,
    Payload(asked): Payload<PatchRequest>,
) -> Reply<Json<Patch>> {
    let mut options = PatchOptions::default();
    options.include_ignored = asked.include_ignored;
    take_patch(&fleet, slot, options, String::new())
        .await
        .map(Json)
}

pub(super) async fn take_patch(
    fleet: &Arc<Fleet>,
    slot: Arc<Slot>,
    options: PatchOptions,
    run: String,
) -> Reply<Patch> {
    fleet.wake(&slot).await?;
    let taking = fleet.lane(slot.trail.tenant()).labour(move |fleet| {
        let tenant = slot.record().tenant.clone();
        let mut output = BufWriter::new(fleet.draft(&tenant)?);
        let (changes, output) = running(&slot)?.call_blocking(move |it| {
            let changes = it.sandbox.write_patch(&options, &mut output);
            Ok((
                changes.map_err(|why| Refusal::new(StatusCode::CONFLICT, with_causes(&why)))?,
                output,
            ))
        })?;
        let draft = output.into_inner().map_err(io::Error::from)?;
        let (file, artifact) = (draft.reopen()?, draft.keep()?);
        slot.trail.note(&run, "patch", &json!({"digest": artifact}));
        let text = (artifact.bytes <= MAX_TEXT_BYTES)
            .then(|| io::read_to_string(file.take(MAX_TEXT_BYTES)).ok());
        let show = |path: &PathBuf| path.to_string_lossy().into_owned();
        Ok(Patch {
            artifact,
            text: text.flatten(),
            written: changes.written.iter().take(MAX_LISTED).map(show).collect(),
            deleted: changes.deleted.iter().take(MAX_LISTED).map(show).collect(),
            ignored: changes.ignored,
            withheld: (changes.withheld.iter().take(MAX_LISTED))
                .map(|it| (show(&it.0), it.1.into()))
                .collect(),
        })
    });
    taking.await
}

/// Put a running sandbox's memory, processes and files back as they were in a snapshot
#[utoipa::path(post, path = "/sandboxes/{id}/rollback", params(("id" = String, Path)), request_body = Rollback,
    responses(
        (status = 204, description = "Done"),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn roll_back(
    State(fleet): Service,
    Own(slot): Own,
    Payload(asked): Payload<Rollback>,
) -> Reply<StatusCode> {
    fleet.wake(&slot).await?;
    fleet
        .lane(slot.trail.tenant())
        .labour(move |it| it.roll_back(&slot, &asked.snapshot))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

//! One job in a new sandbox, in one call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keiki_sandbox::egress::Event;
use keiki_sandbox::{Captured, CellResult, PatchOptions, Program, Reason};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Service;
use super::artifacts::{Kept, keep, keep_results};
use super::sandboxes::{Patch, take_patch, wish};
use super::workspace::{Mode, Source, prepare};
use crate::error::{Failure, Refusal, Reply};
use crate::fleet::{Fleet, Slot, Workspace};
use crate::keeper::{Gathered, Role};
use crate::node::RAN_HEADER;
use crate::record::Wish;
use crate::request::{MAX_BODY_BYTES, Payload, Tenant};
use crate::telemetry::Parent;
use crate::visit::Visit;

/// How long a sandbox outlives its job's timeout, for its patch and its files to be taken.
const GRACE_TIME: Duration = Duration::from_mins(5);
const MAX_FILES: usize = 1000;

/// It has either `code` or `command`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Run {
    /// A cell for the template's interpreter.
    code: Option<String>,
    /// `python` or `javascript`, if not the template's.
    language: Option<String>,
    /// A program and its arguments.
    command: Option<Vec<String>>,
    /// The job's input.
    stdin: Option<String>,
    /// The seconds that the job may take. By default, 300.
    timeout: Option<u32>,
    /// `USER` or `USER:GROUP`, if not the template's.
    user: Option<String>,
    /// A template, or a snapshot of the tenant's. By default, the service's first.
    template: Option<String>,
    /// Variables for the job.
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// By default it starts empty.
    workspace: Option<Source>,
    /// By default, `copy`.
    workspace_mode: Option<Mode>,
    /// The names of the secrets that it may use.
    #[serde(default)]
    secrets: Vec<String>,
    /// Whether to keep the workspace's changes as a patch.
    #[serde(default)]
    patch: bool,
    /// Whether to keep plots and other rich results as artifacts.
    #[serde(default)]
    artifacts: bool,
    /// The guest's files to keep as artifacts.
    #[serde(default)]
    files: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Ran {
    /// Its id in the audit log and in its span.
    run_id: String,
    /// The sandbox that it ran in, which has ended.
    sandbox_id: String,
    /// As in a shell: 124 for a timeout, 125 to 127 if it could not start, 128 plus a signal.
    exit_code: u8,
    /// `exited`, `signal`, `timeout` or `oom`.
    #[schema(value_type = String)]
    reason: Reason,
    /// The first 16 MiB, with U+FFFD for what is not UTF-8.
    stdout: String,
    /// The bytes themselves, if they are not UTF-8.
    stdout_base64: Option<String>,
    /// Whether there was more.
    stdout_truncated: bool,
    /// As `stdout`.
    stderr: String,
    /// As `stdout_base64`.
    stderr_base64: Option<String>,
    /// Whether there was more.
    stderr_truncated: bool,
    /// A cell's displays and its value. Each has a `type`, and `data` by media type.
    #[schema(value_type = Vec<Object>)]
    results: Vec<CellResult>,
    /// Whether there were over 16 MiB of them.
    results_truncated: bool,
    /// Its exception, or why it could not start.
    error: Option<Raised>,
    /// What the network policy denied, each with the `rule` that would admit it.
    #[schema(value_type = Vec<Object>)]
    denied: Vec<Event>,
    /// If it was asked for.
    patch: Option<Patch>,
    /// The files and the results that were asked for.
    artifacts: Vec<Kept>,
    /// Why something that was asked for could not be kept.
    problems: Vec<String>,
    timings: Timings,
}

#[derive(Default, Serialize, ToSchema)]
struct Timings {
    /// From the request to this answer.
    total_ms: f64,
}

#[derive(Serialize, ToSchema)]
struct Raised {
    /// The exception's class, or `StartError`.
    name: String,
    /// Its message.
    value: String,
    /// Empty for a `StartError`.
    traceback: String,
}

/// A sandbox that ends with its request, even if the client hangs up.
pub(super) struct Transient {
    fleet: Arc<Fleet>,
    pub(super) slot: Arc<Slot>,
}

impl Transient {
    pub(super) async fn create(
        fleet: &Arc<Fleet>,
        tenant: &str,
        mut wish: Wish,
        workspace: Workspace,
        lifetime: Duration,
    ) -> Reply<Self> {
        let (tenant, own) = (tenant.to_owned(), fleet.clone());
        wish.is_transient = true;
        let creating = fleet.lane(&tenant).labour(move |it| {
            let slot = it.create(&tenant, wish, Some(workspace), lifetime)?;
            Ok(Self { fleet: own, slot })
        });
        creating.await
    }

    /// Waits until its place in the tenant's quota is free.
    pub(super) async fn end(self) {
        let slot = self.slot.clone();
        // It may have ended already, and what has failed is in the log.
        let _ = self
            .fleet
            .lane(slot.trail.tenant())
            .change(move |it| it.kill(&slot))
            .await;
    }
}

impl Drop for Transient {
    fn drop(&mut self) {
        let (fleet, slot) = (self.fleet.clone(), self.slot.clone());
        if fleet.get(slot.trail.sandbox()).is_some() {
            tokio::task::spawn_blocking(move || fleet.kill(&slot));
        }
    }
}

/// Run code or a command in a new sandbox, and end that
///
/// A job that fails is still a 200.
#[utoipa::path(post, path = "/run", request_body = Run,
    responses(
        (status = 200, description = "Done", body = Ran),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn run(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    headers: HeaderMap,
    Payload(asked): Payload<Run, MAX_BODY_BYTES>,
) -> impl IntoResponse {
    let mut has_begun = false;
    let ran = perform(fleet, tenant, &headers, asked, &mut has_begun).await;
    (has_begun.then_some([(RAN_HEADER, "1")]), ran.map(Json))
}

async fn perform(
    fleet: Arc<Fleet>,
    tenant: String,
    headers: &HeaderMap,
    asked: Run,
    has_begun: &mut bool,
) -> Reply<Ran> {
    let (began, timeout) = (Instant::now(), fleet.lifetime(asked.timeout));
    let program = program(asked.code, asked.command)?;
    let language = asked.language.map(|it| it.parse()).transpose();
    let language = language.map_err(|why| Refusal::bad(format_args!("language: {why}")))?;
    if asked.files.len() > MAX_FILES {
        return Err(Refusal::bad(format_args!(
            "files: there are over {MAX_FILES}"
        )));
    }
    let lifetime = (timeout + GRACE_TIME)
        .min(fleet.settings.quotas.lifetime)
        .max(timeout);
    let workspace = prepare(&fleet, &tenant, asked.workspace, asked.workspace_mode).await?;
    let wish = wish(&fleet, asked.template, asked.env, asked.secrets);
    let sandbox = Transient::create(&fleet, &tenant, wish, workspace, lifetime).await?;
    *has_begun = true;

    let mut visit = Visit::new(sandbox.slot.clone())?;
    visit.parent = Parent::of(headers);
    let mut job = visit.job(program, &BTreeMap::new(), None)?;
    (job.language, job.timeout, job.stdin) = (language, Some(timeout), asked.stdin.is_some());
    // An interpreter flushes its open files only as it leaves, which takes time.
    (job.user, job.last) = (
        asked.user.or(job.user),
        asked.patch || !asked.files.is_empty(),
    );
    let feed = visit.run(job, Role::Cell).await?;
    let (id, input) = (feed.id, asked.stdin.map(Into::into));
    let feeding = async {
        if input.is_some() && visit.handle.give(id, input).await? {
            visit.handle.give(id, None).await?;
        }
        Ok(())
    };
    let (gathered, ()) = tokio::try_join!(feed.gather(), feeding)?;

    let mut ran = Ran::new(gathered, sandbox.slot.trail.sandbox());
    if asked.patch {
        let patch = take_patch(
            &fleet,
            visit.slot.clone(),
            PatchOptions::default(),
            ran.run_id.clone(),
        )
        .await;
        ran.patch = ran.note("patch", patch);
    }
    for path in asked.files {
        let kept = keep(&fleet, &visit, path, &ran.run_id).await;
        let kept = ran.note("files", kept);
        ran.artifacts.extend(kept);
    }
    if asked.artifacts {
        let kept = keep_results(
            &fleet,
            &visit.slot,
            &ran.results,
            &ran.run_id,
            &mut ran.artifacts,
        )
        .await;
        ran.note("artifacts", kept);
    }
    sandbox.end().await;
    ran.timings.total_ms = began.elapsed().as_micros() as f64 / 1000.0;
    Ok(ran)
}

fn program(code: Option<String>, command: Option<Vec<String>>) -> Reply<Program> {
    match (code, command) {
        (Some(code), None) => Ok(Program::Code(code)),
        (None, Some(argv)) if !argv.is_empty() => {
            Ok(Program::Command(argv.into_iter().map(Into::into).collect()))
        }
        _ => Err(Refusal::bad(
            "expected either `code`, or `command` with a program",
        )),
    }
}

impl Ran {
    fn new(job: Gathered, sandbox: &str) -> Self {
        let exact = |it: &Captured| {
            str::from_utf8(&it.bytes)
                .is_err()
                .then(|| BASE64_STANDARD.encode(&it.bytes))
        };
        let not_started = |value| Raised {
            name: "StartError".into(),
            value,
            traceback: String::new(),
        };
        let (mut results, mut error) = (Vec::new(), job.outcome.error.map(not_started));
        for result in job.results.cell_results() {
            match result {
                CellResult::Error {
                    name,
                    value,
                    traceback,
                    ..
                } => {
                    _ = error.get_or_insert(Raised {
                        name,
                        value,
                        traceback,
                    })
                }
                shown => results.push(shown),
            }
        }
        Self {
            run_id: job.run,
            sandbox_id: sandbox.into(),
            exit_code: job.outcome.status,
            reason: job.outcome.reason,
            stdout: job.stdout.text(),
            stdout_base64: exact(&job.stdout),
            stdout_truncated: job.stdout.truncated,
            stderr: job.stderr.text(),
            stderr_base64: exact(&job.stderr),
            stderr_truncated: job.stderr.truncated,
            results,
            results_truncated: job.results.truncated,
            error,
            denied: job.denied,
            patch: None,
            artifacts: Vec::new(),
            problems: Vec::new(),
            timings: Timings::default(),
        }
    }

    /// What fails after the job must not cost the caller its output.
    fn note<T>(&mut self, field: &str, reply: Reply<T>) -> Option<T> {
        reply
            .map_err(|it| self.problems.push(format!("{field}: {}", it.message)))
            .ok()
    }
}

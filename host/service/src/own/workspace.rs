//! Where a new sandbox's files come from.

use std::sync::Arc;
use std::time::Duration;

use keiki_sandbox::{Captured, Mount, Program, Stream, WorkspaceMode, printable};
use serde::Deserialize;
use utoipa::ToSchema;

use super::run::Transient;
use super::sandboxes::wish;
use crate::artifacts::Draft;
use crate::error::{Refusal, Reply};
use crate::fleet::{Fleet, Workspace};
use crate::keeper::{Piece, Role, explain};
use crate::visit::Visit;

const FETCH_TIME: Duration = Duration::from_mins(15);
/// Where the fetching guest sees a repository of the host.
const REPOSITORY: &str = "/repository";
/// Takes a repository, a commit and a token, and writes an archive of a checkout with no history.
const FETCH: &str = r#"
git config --global safe.directory '*'
[ -z "$3" ] || git config --global http.extraHeader "Authorization: Basic $(printf 'x-access-token:%s' "$(printenv "$3")" | base64 -w0)"
git init --quiet --initial-branch main
GIT_TERMINAL_PROMPT=0 git fetch --quiet --depth 1 --no-tags -- "$1" "$2" >&2
git reset --quiet --hard FETCH_HEAD >&2
rm .git/FETCH_HEAD
tar --create .
"#;

/// The files at `/workspace`. The guest's writes go to a layer of its own, and come out as a patch.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Source {
    /// A directory of the host, beneath a `--workspace-root`.
    Directory(String),
    /// The hash of an artifact that is a tar archive, plain or in gzip, zstd, xz or bzip2.
    Archive(String),
    /// One commit, without its history.
    Git(Commit),
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Commit {
    /// A URL that the operator's policy admits, or a directory beneath a `--workspace-root`.
    repository: String,
    /// A whole hash, a branch or a tag. By default, `HEAD`.
    commit: Option<String>,
    /// The name of a secret that is the server's token.
    secret: Option<String>,
}

/// Whether the guest may write to a copy of its workspace, as it may by default.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Mode {
    Copy,
    ReadOnly,
}

pub(super) async fn prepare(
    fleet: &Arc<Fleet>,
    tenant: &str,
    source: Option<Source>,
    mode: Option<Mode>,
) -> Reply<Workspace> {
    let (mut workspace, owner) = (Workspace::default(), tenant.to_owned());
    match source {
        None => {}
        Some(Source::Directory(path)) => {
            workspace.options.workspace = Some(fleet.beneath_a_root(tenant, path.as_ref())?)
        }
        Some(Source::Archive(hash)) => {
            let staging = fleet
                .lane(tenant)
                .labour(move |it| it.stage(&owner, it.artifacts.read(&owner, &hash)?));
            workspace.staged = Some(staging.await?);
        }
        Some(Source::Git(commit)) => {
            let draft = fetch(fleet, tenant, commit).await?;
            workspace.staged = Some(
                fleet
                    .lane(tenant)
                    .labour(move |it| it.stage(&owner, draft.reopen()?))
                    .await?,
            );
        }
    }
    if let Some(staged) = &workspace.staged {
        workspace.options.workspace = Some(fleet.stage_of(tenant).join(&staged.name));
    }
    if let Some(Mode::ReadOnly) = mode {
        workspace.options.workspace_mode = WorkspaceMode::ReadOnly;
    }
    Ok(workspace)
}

/// Git runs in a sandbox of its own, since neither a server nor a repository can be trusted.
async fn fetch(fleet: &Arc<Fleet>, tenant: &str, mut asked: Commit) -> Reply<Draft> {
    let mut workspace = Workspace::default();
    if asked.repository.starts_with('/') {
        let directory = fleet.beneath_a_root(tenant, asked.repository.as_ref())?;
        workspace
            .options
            .mounts
            .push(Mount::new(directory, REPOSITORY));
        asked.repository = format!("file://{REPOSITORY}");
    }
    let mut wish = wish(
        fleet,
        Some("python".into()),
        Default::default(),
        Vec::from_iter(asked.secret.clone()),
    );
    wish.is_stock = true;
    let sandbox = Transient::create(
        fleet,
        tenant,
        wish,
        workspace,
        FETCH_TIME.min(fleet.settings.quotas.lifetime),
    )
    .await?;
    let visit = Visit::new(sandbox.slot.clone())?;
    let (commit, secret) = (
        asked.commit.unwrap_or("HEAD".into()),
        asked.secret.unwrap_or_default(),
    );
    let argv = [
        "sh",
        "-ec",
        FETCH,
        "sh",
        &asked.repository,
        &commit,
        &secret,
    ];
    let job = visit.job(
        Program::Command(argv.map(Into::into).into()),
        &Default::default(),
        None,
    )?;
    let (mut feed, mut draft, mut said) = (
        visit.run(job, Role::Cell).await?,
        fleet.draft(tenant)?,
        Captured::default(),
    );
    loop {
        match feed.next().await? {
            Piece::Started(_) => {}
            Piece::Output(Stream::Stdout, bytes) => draft = draft.add(bytes).await?,
            Piece::Output(_, bytes) => said.push(&bytes),
            Piece::Denied(denied) => said.push(explain(&denied).as_bytes()),
            Piece::End(outcome) if outcome.status == 0 => break,
            Piece::End(_) => return Err(failure_of_git(&said.bytes)),
        }
    }
    sandbox.end().await;
    Ok(draft)
}

fn failure_of_git(said: &[u8]) -> Refusal {
    const SHOWN_BYTES: usize = 1000;
    let (_, last) = said.split_at(said.len().saturating_sub(SHOWN_BYTES));
    let lines = last.trim_ascii().split(|it| *it == b'\n').map(printable);
    Refusal::bad(format_args!(
        "workspace.git: {}",
        Vec::from_iter(lines).join("; ")
    ))
}

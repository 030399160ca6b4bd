//! Where a new sandbox, artifact or build goes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::http::{Method, StatusCode};
use axum::response::Response;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::link::{Link, Silence};
use super::question::{Missing, Question};
use super::roster::Roster;
use crate::error::{Refusal, Reply};
use crate::node::{RAN_HEADER, SOURCE_PATH, Source};
use crate::request::decode;

/// So many nodes may refuse a sandbox before its client is told. Those that lack what it needs do
/// not count.
const MAX_REFUSALS: usize = 4;
/// A node with less than this part of its memory free goes last.
const TIGHT_PART: u64 = 10;
const ARTIFACTS_PATH: &str = "/keiki/v1/artifacts";

/// What the gateway reads of a request for a sandbox, in either protocol. The node judges it.
#[derive(Default, Deserialize)]
struct NewSandbox {
    #[serde(alias = "templateID")]
    template: Option<String>,
    workspace: Option<Workspace>,
}

#[derive(Deserialize)]
struct Workspace {
    archive: Option<String>,
}

/// The search for a node that takes one sandbox.
struct Search<'a> {
    question: &'a Question,
    passed_over: Missing,
    refusals: Vec<Refusal>,
    /// The nodes that lack something that it needs.
    lacking: Vec<(Arc<Link>, Refusal)>,
}

pub(super) async fn create(roster: &Roster, question: &Question) -> Reply<Response> {
    let NewSandbox {
        template,
        workspace,
    } = decode(&question.body).unwrap_or_default();
    let is_operators = |name: &String| roster.all().iter().any(|it| is_warm(it, name));
    let candidates = match &template {
        Some(name) if !is_operators(name) => {
            let (holders, _) = holders(roster, question, name).await?;
            let meant = holders.iter().map(|it| it.0).max();
            Vec::from_iter(
                holders
                    .into_iter()
                    .filter(|it| Some(it.0) == meant)
                    .map(|it| it.1),
            )
        }
        _ => roster.all(),
    };
    let mut search = Search {
        question,
        passed_over: Missing::default(),
        refusals: Vec::new(),
        lacking: Vec::new(),
    };
    for link in by_preference(candidates, template.as_deref()) {
        if let Some(answer) = search.offer(link).await? {
            return Ok(answer);
        }
    }
    // The archive's node has not taken it, so the archive goes to the others.
    if let Some(hash) = workspace.and_then(|it| it.archive) {
        let lacking = Vec::from_iter(
            search
                .lacking
                .iter()
                .filter(|it| it.1.message.contains(&hash))
                .map(|it| it.0.clone()),
        );
        for link in lacking.into_iter().take(MAX_REFUSALS) {
            copy(roster, question, &hash, &link).await?;
            if let Some(answer) = search.offer(link).await? {
                return Ok(answer);
            }
        }
    }
    Err(search.refusal())
}

impl Search<'_> {
    /// Gives an answer that ends the search.
    async fn offer(&mut self, link: Arc<Link>) -> Reply<Option<Response>> {
        if self.refusals.len() == MAX_REFUSALS || !link.is_open() {
            self.passed_over.add(&link);
            return Ok(None);
        }
        link.placed.fetch_add(1, Relaxed);
        match link.send(self.question.request()).await {
            Ok(answer) if !is_declined(&answer) => return Ok(Some(answer)),
            Ok(answer) => match self.question.read(answer).await.err() {
                Some(it) if it.status == StatusCode::NOT_FOUND => self.lacking.push((link, it)),
                other => self.refusals.extend(other),
            },
            Err(silence @ Silence::Cut(_)) => return Err(silence.into()),
            Err(_) => self.passed_over.add(&link),
        }
        Ok(None)
    }

    fn refusal(mut self) -> Refusal {
        match (
            self.refusals.pop(),
            self.lacking.pop(),
            self.passed_over.names(),
        ) {
            (Some(refusal), ..) => refusal,
            (None, None, Some(names)) => Refusal::busy(format_args!(
                "no node can take the sandbox: down, stopping or full are {names}"
            )),
            (None, lack, _) => self.passed_over.doubt(lack.map(|it| it.1)),
        }
    }
}

/// Whether the node has run nothing, and another might. A new key reaches them one by one.
fn is_declined(answer: &Response) -> bool {
    matches!(answer.status().as_u16(), 401 | 404 | 429 | 500 | 503)
        && !answer.headers().contains_key(RAN_HEADER)
}

/// Streams the tenant's artifact from the node that has it.
async fn copy(roster: &Roster, question: &Question, hash: &str, to: &Link) -> Reply<()> {
    let path = format!(
        "{ARTIFACTS_PATH}/{}",
        utf8_percent_encode(hash, NON_ALPHANUMERIC)
    );
    let (_, found) = (question
        .get(&path, &[])?
        .find(roster.all(), StatusCode::NOT_FOUND))
    .await?;
    if !found.status().is_success() {
        return question.read(found).await.map(drop);
    }
    let mut upload = question.get(ARTIFACTS_PATH, &[])?.request();
    (*upload.method_mut(), *upload.body_mut()) = (Method::POST, found.into_body());
    question.read(to.send(upload).await?).await.map(drop)
}

/// The nodes that have a snapshot or a template of that name, of which there is at least one, and
/// those that did not say.
pub(super) async fn holders(
    roster: &Roster,
    question: &Question,
    name: &str,
) -> Reply<(Vec<(Source, Arc<Link>)>, Missing)> {
    let links = roster
        .maker_of(name)
        .map_or_else(|| roster.all(), |it| vec![it]);
    let found = question
        .get(SOURCE_PATH, &[("name", name)])?
        .canvass(links)
        .await?;
    let holders = found
        .answers
        .into_iter()
        .map(|it| Ok((decode(&it.body)?, it.link)));
    Ok((holders.collect::<Reply<_>>()?, found.missing))
}

pub(super) fn roomiest(roster: &Roster) -> Reply<Arc<Link>> {
    let open = by_preference(roster.all(), None)
        .into_iter()
        .find(|it| it.is_open());
    open.ok_or_else(no_node)
}

/// Every gateway sends a tenant's builds to one node, which has their bases and cached steps.
pub(super) fn builder(roster: &Roster, tenant: &str) -> Reply<Arc<Link>> {
    let open = roster.all().into_iter().filter(|it| it.is_open());
    (open.max_by_key(|it| Sha256::digest(format!("{tenant}/{}", it.name)))).ok_or_else(no_node)
}

fn no_node() -> Refusal {
    Refusal::busy("every node is down, stopping or full")
}

fn is_warm(link: &Link, template: &str) -> bool {
    link.report()
        .is_some_and(|it| it.warm.iter().any(|it| it == template))
}

/// Those with room go first, then those that are warm, then those with the fewest sandboxes for
/// their size.
fn by_preference(mut links: Vec<Arc<Link>>, template: Option<&str>) -> Vec<Arc<Link>> {
    links.sort_by_cached_key(|link| {
        let report = link.report().unwrap_or_default();
        let live = report
            .usage
            .values()
            .map(|it| it.sandboxes)
            .fold(link.placed.load(Relaxed), usize::saturating_add);
        (
            !link.is_answering(),
            report.free_bytes < report.total_bytes / TIGHT_PART,
            template.is_some_and(|it| !is_warm(link, it)),
            ((live as u128 + 1) << u64::BITS) / u128::from(report.total_bytes.max(1)),
        )
    });
    links
}

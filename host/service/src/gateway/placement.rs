//! Where a new sandbox, artifact or build goes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::link::Link;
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

/// What the gateway reads of a request for a sandbox, in either protocol. The node judges it.
#[derive(Default, Deserialize)]
struct NewSandbox {
    #[serde(alias = "templateID")]
    template: Option<String>,
}

#[derive(Default, Deserialize)]
struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
}

pub(super) async fn create(roster: &Roster, question: &Question) -> Reply<Response> {
    let template = decode::<NewSandbox>(&question.body)
        .unwrap_or_default()
        .template;
    let is_operators = |name: &String| roster.all().iter().any(|it| is_warm(it, name));
    let candidates = match &template {
        Some(name) if !is_operators(name) => {
            let holders = holders(roster, question, name).await?;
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
    let (mut passed_over, mut not_found, mut refusals) = (Missing::default(), None, Vec::new());
    for link in by_preference(candidates, template.as_deref()) {
        if !link.is_open() {
            passed_over.add(&link);
            continue;
        }
        link.placed.fetch_add(1, Relaxed);
        let answer = match link.send(question.request()).await {
            Ok(answer) if !is_declined(&answer) => return Ok(answer),
            Ok(answer) => answer,
            Err(silence) if silence.was_sent => return Err(silence.into()),
            Err(_) => {
                passed_over.add(&link);
                continue;
            }
        };
        match question.read(answer).await.err() {
            Some(it) if it.status == StatusCode::NOT_FOUND => not_found = Some(it),
            other => refusals.extend(other),
        }
        if refusals.len() == MAX_REFUSALS {
            break;
        }
    }
    Err(refusals
        .into_iter()
        .next()
        .unwrap_or_else(|| match (not_found, passed_over.names()) {
            (None, Some(names)) => Refusal::busy(format_args!(
                "no node can take the sandbox: down, stopping or full are {names}"
            )),
            (not_found, _) => passed_over.doubt(not_found),
        }))
}

/// Whether the node has done nothing, and another might. A new key reaches them one by one.
fn is_declined(answer: &Response) -> bool {
    matches!(answer.status().as_u16(), 401 | 404 | 429 | 503)
        && !answer.headers().contains_key(RAN_HEADER)
}

/// The nodes that have a snapshot or a template of that name: at least one.
pub(super) async fn holders(
    roster: &Roster,
    question: &Question,
    name: &str,
) -> Reply<Vec<(Source, Arc<Link>)>> {
    let links = roster
        .maker_of(name)
        .map_or_else(|| roster.all(), |it| vec![it]);
    let found = question
        .get(SOURCE_PATH, &[("name", name)])?
        .canvass(links)
        .await?;
    found
        .answers
        .into_iter()
        .map(|it| Ok((decode(&it.body)?, it.link)))
        .collect()
}

pub(super) fn roomiest(roster: &Roster) -> Reply<Arc<Link>> {
    let open = by_preference(roster.all(), None)
        .into_iter()
        .find(|it| it.is_open());
    open.ok_or_else(no_node)
}

/// Every gateway sends the builds of one name to one node, which has their cached steps.
pub(super) fn builder(roster: &Roster, tenant: &str, question: &Question) -> Reply<Arc<Link>> {
    let NewBuild { name } = decode(&question.body).unwrap_or_default();
    let name = name.split(':').next().unwrap_or_default();
    let open = roster.all().into_iter().filter(|it| it.is_open());
    (open.max_by_key(|it| Sha256::digest(format!("{tenant}/{name}/{}", it.name))))
        .ok_or_else(no_node)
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

//! The nodes' audit logs as one: by time, and with each node's records in their own order.
//!
//! A cursor has a place in each log, as `TAG:HASH` with dots between them.

use std::collections::{BTreeMap, VecDeque};

use axum::Json;
use axum::response::Response;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::question::{Canvass, Question};
use super::roster::Roster;
use crate::error::{Refusal, Reply};
use crate::own::AuditPage;
use crate::request::decode;

const FILTERS: [&str; 6] = ["sandbox", "run", "kind", "since", "until", "limit"];

/// What is left of one node's page.
struct Log {
    tag: String,
    records: VecDeque<(Stamp, Box<RawValue>)>,
    has_more: bool,
}

#[derive(Deserialize)]
struct Stamp {
    unix_ms: u64,
    hash: String,
}

pub(super) async fn query(roster: &Roster, question: &Question, path: &str) -> Reply<Response> {
    let query = question.query();
    let (limit, mut places) = (AuditPage::limit(&query)?, places(query.get("after"))?);
    let maker = query.get("sandbox").and_then(|it| roster.maker_of(it));
    let mut questions = Vec::new();
    for link in maker.map_or_else(|| roster.all(), |it| vec![it]) {
        let filters = FILTERS
            .into_iter()
            .filter_map(|it| Some((it, query.get(it)?)));
        let after = places.get(&link.name.tag()).map(|it| ("after", &**it));
        questions.push((
            link,
            question.get(path, &Vec::from_iter(filters.chain(after)))?,
        ));
    }
    let questions = Vec::from_iter(questions.iter().map(|it| (it.0.clone(), &it.1)));
    let canvass = Canvass::of(questions.into_iter()).await?;
    let (mut page, mut logs) = (AuditPage::default(), Vec::new());
    for answer in &canvass.answers {
        let AuditPage {
            records,
            next,
            damaged,
        } = decode(&answer.body)?;
        let stamped = records
            .into_iter()
            .map(|it| Ok((decode(it.get().as_bytes())?, it)));
        logs.push(Log {
            tag: answer.link.name.tag(),
            records: stamped.collect::<Reply<_>>()?,
            has_more: next.is_some(),
        });
        page.damaged += damaged;
    }
    let mut bytes = 0;
    // Once a node's page is used up, its next record might be the earliest.
    while !page.is_full(limit, bytes) && !logs.iter().any(|it| it.has_more && it.records.is_empty())
    {
        let waiting = logs.iter_mut().filter(|it| !it.records.is_empty());
        let earliest = waiting.min_by_key(|it| it.records.front().map(|it| it.0.unix_ms));
        let Some(((stamp, record), tag)) =
            earliest.and_then(|it| Some((it.records.pop_front()?, &it.tag)))
        else {
            break;
        };
        bytes += record.get().len();
        places.insert(tag.clone(), stamp.hash);
        page.records.push(record);
    }
    if logs.iter().any(|it| it.has_more || !it.records.is_empty()) {
        page.next = Some(
            Vec::from_iter(places.iter().map(|(tag, hash)| format!("{tag}:{hash}"))).join("."),
        );
    }
    Ok(canvass.missing.tell(Json(page)))
}

fn places(cursor: Option<&str>) -> Reply<BTreeMap<String, String>> {
    let pairs = cursor.into_iter().flat_map(|it| it.split('.'));
    let places = pairs.map(|it| it.split_once(':').map(|it| (it.0.into(), it.1.into())));
    (places.collect::<Option<_>>())
        .ok_or_else(|| Refusal::bad("after: expected the `next` of a page"))
}

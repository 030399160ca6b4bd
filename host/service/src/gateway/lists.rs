//! The nodes' lists as one. Each is in an order that all nodes share, so a page is the start of
//! their pages together.

use std::collections::BTreeMap;

use axum::Json;
use axum::response::Response;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::question::{Canvass, Question};
use super::roster::Roster;
use crate::artifacts::Artifact;
use crate::e2b::listing::{NEXT_HEADER, Paging};
use crate::error::Reply;
use crate::node::CURSOR_FIELD;
use crate::own::ARTIFACTS_PAGE;
use crate::request::decode;

/// Of sandboxes or snapshots.
pub(super) async fn page(roster: &Roster, question: &Question) -> Reply<Response> {
    let paging = Paging::of(&question.query())?;
    let canvass = question.canvass(roster.all()).await?;
    let placed = items::<Vec<BTreeMap<String, Box<RawValue>>>>(&canvass)?.map(|mut item| {
        let cursor = item
            .remove(CURSOR_FIELD)
            .and_then(|it| decode(it.get().as_bytes()).ok());
        (cursor.unwrap_or_default(), item)
    });
    let has_more = canvass
        .answers
        .iter()
        .any(|it| it.headers.contains_key(NEXT_HEADER));
    Ok(canvass
        .missing
        .tell(paging.cut(placed.collect(), has_more, |_, item| item)))
}

pub(super) async fn artifacts(roster: &Roster, question: &Question) -> Reply<Response> {
    let canvass = question.canvass(roster.all()).await?;
    let mut all = Vec::from_iter(items::<Vec<Artifact>>(&canvass)?);
    all.sort();
    all.dedup();
    all.truncate(ARTIFACTS_PAGE);
    Ok(canvass.missing.tell(Json(all)))
}

pub(super) async fn secrets(roster: &Roster, question: &Question) -> Reply<Response> {
    let canvass = question.canvass(roster.all()).await?;
    let all = Map::from_iter(items::<BTreeMap<String, Value>>(&canvass)?);
    Ok(canvass.missing.tell(Json(all)))
}

fn items<T: DeserializeOwned + IntoIterator>(
    canvass: &Canvass,
) -> Reply<impl Iterator<Item = T::Item> + use<T>> {
    let lists: Reply<Vec<T>> = canvass.answers.iter().map(|it| decode(&it.body)).collect();
    Ok(lists?.into_iter().flatten())
}

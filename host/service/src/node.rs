//! A service as one node of several: its name in what it makes, and what a gateway asks of it.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router};
use keiki_sandbox::Template;
use serde::{Deserialize, Serialize};

use crate::error::Reply;
use crate::fleet::{Fleet, Usage};
use crate::request::{Operator, Payload, Query, Tenant};
use crate::{Error, capacity, token};

pub(crate) const REPORT_PATH: &str = "/node/report";
pub(crate) const SOURCE_PATH: &str = "/node/source";
/// On a request for a signed URL: only say whether the signature is of a sandbox here.
pub(crate) const PROBE_HEADER: &str = "keiki-probe";
/// On the answer to a one-call run that had its sandbox, and so must not be tried again.
pub(crate) const RAN_HEADER: &str = "keiki-ran";
/// The field by which the items of a node's page are in order.
pub(crate) const CURSOR_FIELD: &str = "cursor";

const RANDOM_BYTES: usize = 10;
/// `PORT-ID` must fit in a label of a host's name, which has 63 bytes.
const MAX_TAG_BYTES: usize = 63 - "65535-".len() - 2 * RANDOM_BYTES;

/// What a node is called. Its letters and digits end the ids of its sandboxes, snapshots and builds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeName(String);

impl NodeName {
    pub(crate) fn tag(&self) -> String {
        self.0.replace('-', "")
    }
}

impl FromStr for NodeName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, is_plain) = (Self(text.into()), |it: u8| {
            it.is_ascii_lowercase() || it.is_ascii_digit()
        });
        match name.tag() {
            tag if (1..=MAX_TAG_BYTES).contains(&tag.len()) && tag.bytes().all(is_plain) => {
                Ok(name)
            }
            _ => Err(Error::Invalid(format!(
                "{text:?} cannot name a node: use dashes and up to {MAX_TAG_BYTES} small letters and digits"
            ))),
        }
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One that nobody can guess.
pub(crate) fn new_id(node: Option<&NodeName>) -> std::io::Result<String> {
    Ok(token::random::<RANDOM_BYTES>()? + &node.map(NodeName::tag).unwrap_or_default())
}

/// The [tag](NodeName::tag) of the node that made `id`.
pub(crate) fn tag_in(id: &str) -> Option<&str> {
    let (random, tag) = id.split_at_checked(2 * RANDOM_BYTES)?;
    random
        .bytes()
        .all(|it| it.is_ascii_hexdigit())
        .then_some(tag)
}

/// How a node stands. Nodes and gateways of different releases meet during an upgrade.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Report {
    pub(crate) name: String,
    /// Whether it takes new sandboxes.
    pub(crate) is_open: bool,
    pub(crate) free_bytes: u64,
    pub(crate) total_bytes: u64,
    /// Of the operator's templates.
    pub(crate) warm: Vec<String>,
    pub(crate) usage: HashMap<String, Usage>,
}

/// What a name stands for when a sandbox is made of it. The greatest is the one that is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Source {
    Operators,
    Built(SystemTime),
    Snapshot(SystemTime),
}

pub(crate) fn routes() -> Router<Arc<Fleet>> {
    Router::new()
        .route(REPORT_PATH, post(report))
        .route(SOURCE_PATH, get(source))
}

/// The gateway brings what each tenant has on the other nodes.
async fn report(
    State(fleet): State<Arc<Fleet>>,
    _: Operator,
    Payload(elsewhere): Payload<HashMap<String, Usage>>,
) -> Json<Report> {
    let (free_bytes, total_bytes) = capacity::memory();
    fleet.seats.hear(elsewhere);
    Json(Report {
        name: fleet
            .settings
            .node
            .iter()
            .map(NodeName::to_string)
            .collect(),
        is_open: !fleet.is_draining.load(Relaxed) && capacity::is_room(free_bytes),
        free_bytes,
        total_bytes,
        warm: fleet.depot.warm(),
        usage: fleet.seats.taken(),
    })
}

async fn source(
    State(fleet): State<Arc<Fleet>>,
    Tenant(tenant): Tenant,
    query: Query,
) -> Reply<Json<Source>> {
    let name = query.get("name").unwrap_or_default();
    if let Some(snapshot) = fleet.find_snapshot(&tenant, name) {
        return Ok(Json(Source::Snapshot(snapshot.taken.into())));
    }
    Template::open(&fleet.settings.home, &fleet.locate(&tenant, name)?)?;
    let own = fleet.find_template(&tenant, name);
    Ok(Json(own.map_or(Source::Operators, |it| {
        Source::Built(it.built.into())
    })))
}

#[test]
fn an_id_names_its_node_and_fits_in_a_hosts_name() {
    let longest: NodeName = format!("a-{}", "1".repeat(MAX_TAG_BYTES - 1))
        .parse()
        .unwrap();
    let id = new_id(Some(&longest)).unwrap();
    assert_eq!(
        (tag_in(&id), format!("65535-{id}").len()),
        (Some(&*longest.tag()), 63)
    );
    assert_eq!(
        [tag_in("python"), tag_in("the-name-of-a-snapshot")],
        [None, None]
    );
    for wrong in ["", "-", "A", "a.b", &format!("{longest}1")] {
        assert!(wrong.parse::<NodeName>().is_err(), "{wrong}");
    }
}

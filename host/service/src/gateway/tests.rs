//! A gateway before nodes that answer as each test scripts them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::*;
use crate::e2b::listing::Paging;
use crate::error::{Refusal, Reply};
use crate::listener::Serve;
use crate::node::{RAN_HEADER, REPORT_PATH, SOURCE_PATH, Source};
use crate::request::{Held, Query, gather};

const KEY: &str = "e2b_00000000000000000000000000000001";

type Script = dyn Fn(&str, &Request) -> Reply<Response> + Send + Sync;

#[derive(Clone)]
struct Mock(&'static str, Arc<Script>);

impl Serve for Mock {
    async fn route(self, request: Request) -> Reply<Response> {
        let Self(name, script) = self;
        if request.uri().path() != REPORT_PATH {
            return script(name, &request);
        }
        let report = json!({
            "name": name.replace("stranger", "other"), "is_open": name != "full",
            "free_bytes": if name == "tight" { 5 } else { 50 }, "total_bytes": 100,
            "warm": if name == "cold" { json!([]) } else { json!(["python"]) },
            "usage": {"a": {"sandboxes": if name == "busy" { 3 } else { 0 }, "bytes": 0}},
        });
        Ok(Json(report).into_response())
    }
}

struct Rig(
    Arc<Gateway>,
    #[expect(dead_code, reason = "it is only held")] tempfile::TempDir,
);

impl Rig {
    /// A node's name says how it stands.
    async fn new(
        names: &[&'static str],
        script: impl Fn(&str, &Request) -> Reply<Response> + Send + Sync + 'static,
    ) -> Self {
        let (keys, script, mut members) =
            (tempfile::tempdir().unwrap(), Arc::new(script), Vec::new());
        std::fs::write(keys.path().join("a"), KEY).unwrap();
        for name in names {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = Some(listener.local_addr().unwrap()).filter(|_| *name != "down");
            members.push(Member {
                name: name.parse().unwrap(),
                address,
                is_ready: true,
            });
            tokio::spawn(accept(
                listener,
                None,
                Mock(name, script.clone()),
                CancellationToken::new(),
            ));
        }
        let keyring = Arc::new(Keyring::open(None, Some(keys.path())).unwrap());
        let roster = Roster::new(keyring.clone(), "a".into());
        roster.seat(members);
        roster.settle().await;
        let (operator, budgets) = ("a".into(), Mutex::default());
        Self(
            Arc::new(Gateway {
                roster,
                keyring,
                operator,
                is_tls: false,
                budgets,
            }),
            keys,
        )
    }

    async fn ask(&self, line: &str, body: Value) -> (u16, HeaderMap, Value) {
        let (method, uri) = line.split_once(' ').unwrap();
        let request = Request::builder()
            .method(method)
            .uri(uri)
            .header("x-api-key", KEY);
        let answer = self
            .0
            .clone()
            .route(request.body(body.to_string().into()).unwrap())
            .await;
        let (head, body) = answer.into_response().into_parts();
        let body = gather(body, usize::MAX, &Held::default()).await.unwrap();
        (
            head.status.as_u16(),
            head.headers,
            serde_json::from_slice(&body).unwrap_or_default(),
        )
    }

    async fn create(&self, template: &str) -> Value {
        self.ask("POST /sandboxes", json!({"templateID": template}))
            .await
            .2
    }
}

fn say(value: impl serde::Serialize) -> Reply<Response> {
    Ok(Json(value).into_response())
}

fn query_of(request: &Request) -> Query {
    Query::parse(request.uri().query().unwrap_or_default())
}

#[tokio::test]
async fn a_sandbox_goes_to_the_best_node_that_takes_it() {
    let names = ["tight", "cold", "busy", "idle", "full", "down", "stranger"];
    for (refusing, wanted) in ["idle", "busy", "cold", "tight"].into_iter().enumerate() {
        let asked = AtomicUsize::new(0);
        let rig = Rig::new(&names, move |name, _| {
            match asked.fetch_add(1, Relaxed) < refusing {
                true => Err(Refusal::new(
                    StatusCode::from_u16([0, 429, 500, 503][refusing]).unwrap(),
                    "no",
                )),
                false => say(name),
            }
        });
        assert_eq!(rig.await.create("python").await, wanted);
    }
    let refused = Rig::new(&["full", "down"], |name, _| say(name))
        .await
        .create("python")
        .await;
    assert_eq!(
        refused["message"],
        "no node can take the sandbox: down, stopping or full are full, down"
    );
}

#[tokio::test]
async fn code_that_has_begun_to_run_is_not_run_again() {
    let rig = Rig::new(&["busy", "idle"], |name, _| {
        Ok(([(RAN_HEADER, "1")], Refusal::busy(name)).into_response())
    });
    let (status, headers, body) = rig.await.ask("POST /keiki/v1/run", json!({})).await;
    assert_eq!(
        (status, headers.contains_key(RAN_HEADER), &body["message"]),
        (503, true, &json!("idle"))
    );
}

#[tokio::test]
async fn a_tenants_name_stands_for_its_latest_snapshot_on_any_node() {
    let at = |seconds| std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
    let rig = Rig::new(
        &["a", "b", "busy", "d", "down"],
        move |name, request| match (request.uri().path(), query_of(request).get("name"), name) {
            (SOURCE_PATH, Some("mine"), "a") => say(Source::Built(at(9))),
            (SOURCE_PATH, Some("mine"), "b") => say(Source::Snapshot(at(1))),
            (SOURCE_PATH, Some("mine"), "busy") => say(Source::Snapshot(at(2))),
            (SOURCE_PATH, ..) => Err(Refusal::not_found("not found")),
            _ => say(name),
        },
    )
    .await;
    assert_eq!(rig.create("mine").await, "busy");
    assert_eq!(rig.ask("DELETE /templates/mine", json!({})).await.0, 503);
    assert_eq!(
        rig.create("other").await["message"],
        "not found, but these nodes did not answer: down"
    );
}

#[tokio::test]
async fn a_call_goes_to_the_node_in_its_id_and_a_secret_to_every_node() {
    let rig = Rig::new(&["a-1", "full", "down"], |name, _| say(name)).await;
    let get = async |tag| {
        rig.ask(&format!("GET /sandboxes/{:020}{tag}", 0), json!({}))
            .await
    };
    assert_eq!([get("a1").await.2, get("full").await.2], ["a-1", "full"]);
    assert_eq!([get("down").await.0, get("none").await.0], [503, 404]);
    let (status, _, body) = rig.ask("PUT /keiki/v1/secrets/A", json!({})).await;
    assert!(status == 503 && body.to_string().contains("every node but down"));
    assert_eq!(
        rig.ask(&format!("POST {REPORT_PATH}"), json!({})).await.0,
        501
    );
    let keyless = rig
        .0
        .clone()
        .route(Request::get("/sandboxes").body(().into()).unwrap());
    assert_eq!(keyless.await.unwrap_err().status, StatusCode::UNAUTHORIZED);
}

/// Each node's times. The second's clock was set back once.
fn times(node: &str) -> [u64; 4] {
    if node == "a" {
        [1, 2, 3, 7]
    } else {
        [4, 6, 5, 8]
    }
}

#[tokio::test]
async fn pages_merge_in_order_and_name_the_nodes_that_they_lack() {
    let rig = Rig::new(&["a", "b", "down"], |name, request| {
        let query = query_of(request);
        let before = query.number("nextToken")?.unwrap_or(u64::MAX);
        let items = times(name)
            .into_iter()
            .filter(|it| *it < before)
            .map(|it| (it.to_string(), it));
        Ok(Paging::of(&query)?.cut(
            items.collect(),
            false,
            |cursor, it| json!({"cursor": cursor, "n": it}),
        ))
    })
    .await;
    for limit in [1, 3, 8] {
        let (mut seen, mut token) = (Vec::new(), Some(String::new()));
        while let Some(last) = token {
            let (_, headers, page) = rig
                .ask(
                    &format!("GET /v2/sandboxes?limit={limit}&nextToken={last}"),
                    json!({}),
                )
                .await;
            assert_eq!(headers["keiki-missing-nodes"], "down");
            token = headers
                .get("x-next-token")
                .map(|it| it.to_str().unwrap().into());
            seen.extend(page.as_array().unwrap().clone());
        }
        assert_eq!(
            seen,
            Vec::from_iter((1..=8).rev().map(|it| json!({"n": it})))
        );
    }
}

#[tokio::test]
async fn audit_records_merge_by_time_and_keep_each_nodes_order() {
    let rig = Rig::new(&["a", "b"], |name, request| {
        let (after, times) = (query_of(request).number::<u64>("after")?, times(name));
        let start = after.map_or(0, |last| {
            times.iter().position(|it| *it == last).unwrap() + 1
        });
        // A node's page may be shorter than was asked.
        let page = &times[start..times.len().min(start + 2)];
        let records = Vec::from_iter(
            page.iter()
                .map(|it| json!({"unix_ms": it, "hash": it.to_string()})),
        );
        let next = (start + 2 < times.len()).then(|| page[1].to_string());
        say(json!({"records": records, "next": next, "damaged": 0}))
    })
    .await;
    for limit in [1, 3, 100] {
        let (mut seen, mut after) = (Vec::new(), Some(String::new()));
        while let Some(last) = after {
            let page = rig
                .ask(
                    &format!("GET /keiki/v1/audit?limit={limit}&after={last}"),
                    json!({}),
                )
                .await
                .2;
            after = page["next"].as_str().map(Into::into);
            seen.extend(
                page["records"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|it| it["unix_ms"].clone()),
            );
        }
        assert_eq!(seen, [1, 2, 3, 4, 6, 5, 7, 8]);
    }
}

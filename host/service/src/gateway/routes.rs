//! Which nodes each request is for.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use tokio::sync::Semaphore;

use super::link::Link;
use super::question::Question;
use super::{Gateway, audit, lists, placement};
use crate::admission::OWN_BODY_BYTES;
use crate::e2b::target::{address, is_signed};
use crate::error::{Refusal, Reply};
use crate::listener::Serve;
use crate::lock;
use crate::node::Source;
use crate::request::{Held, Operator, key_in};
use crate::{health, relay};

/// A node knows which of these belong before which path.
const PREFIXES: [&str; 3] = ["/keiki/v1", "/v2", "/v3"];

impl Serve for Arc<Gateway> {
    async fn route(self, mut request: Request) -> Reply<Response> {
        relay::as_http1(&mut request)?;
        if self.is_tls {
            (request.headers_mut()).insert("x-forwarded-proto", HeaderValue::from_static("https"));
        }
        let target = address(&request)?.map(|it| self.roster.maker_of(it.0));
        let uri = request.uri().clone();
        let path = PREFIXES.iter().find_map(|it| uri.path().strip_prefix(it));
        let segments = Vec::from_iter(path.unwrap_or(uri.path()).split('/').skip(1));
        // What needs no API key.
        let link = match (target, &*segments) {
            (None, ["health"]) => return Ok(StatusCode::NO_CONTENT.into_response()),
            _ if !self.roster.is_settled() => {
                return Err(Refusal::busy("the gateway does not know its nodes yet"));
            }
            (Some(link), _) => link.ok_or_else(Refusal::gone)?,
            (None, ["ready"]) => return Ok(StatusCode::NO_CONTENT.into_response()),
            (None, ["openapi.json"]) => placement::roomiest(&self.roster)?,
            (None, ["templates", build, "uploads", _]) => self.maker_of("build", build)?,
            // With one URL for all sandboxes, only its signature says whose file it is.
            (None, _) if is_signed(&request)? => {
                let probe = Question::probe(&request);
                probe
                    .find(self.roster.all(), StatusCode::UNAUTHORIZED)
                    .await?
                    .0
            }
            (None, _) => return self.for_tenant(request, uri.path(), &segments).await,
        };
        Ok(link.send(request).await?)
    }
}

impl Gateway {
    async fn for_tenant(&self, request: Request, path: &str, segments: &[&str]) -> Reply<Response> {
        let (tenant, roster) = (
            self.keyring.tenant_of(key_in(request.headers())?)?,
            &*self.roster,
        );
        let (method, held) = (request.method().clone(), self.held_for(&tenant));
        let link = match (method.as_str(), segments) {
            (_, ["sandboxes", id, ..]) => self.maker_of("sandbox", id)?,
            (_, ["templates", _, "builds", build, ..]) => self.maker_of("build", build)?,
            ("POST", ["artifacts"]) => placement::roomiest(roster)?,
            ("GET", ["metrics"]) => {
                return Operator::check(&tenant, &self.operator)
                    .map(|_| self.metrics().into_response());
            }
            ("POST", ["templates"]) => placement::builder(roster, &tenant)?,
            route => {
                let question = Question::of(request, held).await?;
                let answer = self.among_nodes(&question, path, route).await?;
                return Ok(question.answer(answer));
            }
        };
        Ok(link.send(request).await?)
    }

    async fn among_nodes(
        &self,
        question: &Question,
        path: &str,
        route: (&str, &[&str]),
    ) -> Reply<Response> {
        let roster = &*self.roster;
        match route {
            ("POST", ["sandboxes" | "run"]) => placement::create(roster, question).await,
            ("GET", ["sandboxes" | "snapshots"]) => lists::page(roster, question).await,
            ("GET", ["artifacts"]) => lists::artifacts(roster, question).await,
            ("GET", ["secrets"]) => lists::secrets(roster, question).await,
            ("GET", ["audit"]) => audit::query(roster, question, path).await,
            (
                "GET" | "HEAD",
                ["artifacts", _] | ["templates", "aliases", _] | ["templates", _, "files", _],
            ) => Ok(question.find(roster.all(), StatusCode::NOT_FOUND).await?.1),
            ("DELETE", ["artifacts", _]) => Ok(question
                .canvass(roster.all())
                .await?
                .missing
                .tell(StatusCode::NO_CONTENT)),
            ("DELETE", ["templates", name]) => self.remove_source(question, name).await,
            // A node that has missed this would go on using the old value.
            ("PUT" | "DELETE", ["secrets", _]) => {
                match question.canvass(roster.all()).await?.missing.names() {
                    None => Ok(StatusCode::NO_CONTENT.into_response()),
                    Some(names) => Err(Refusal::busy(format_args!(
                        "the secret is changed on every node but {names}; ask again when those are back"
                    ))),
                }
            }
            (method, _) => Err(Refusal::unserved(format_args!("{method} {path}"))),
        }
    }

    /// A name's latest snapshot, or else every build of its template.
    async fn remove_source(&self, question: &Question, name: &str) -> Reply<Response> {
        let name = percent_decode_str(name).decode_utf8_lossy();
        let (mut holders, missing) = placement::holders(&self.roster, question, &name).await?;
        if let Some(names) = missing.names() {
            return Err(Refusal::busy(format_args!(
                "nothing is removed, since the latest of that name may be on {names}; ask again when those are back"
            )));
        }
        holders.sort_by_key(|it| std::cmp::Reverse(it.0));
        if let Some((Source::Snapshot(_), _)) = holders.first() {
            holders.truncate(1);
        }
        let links = Vec::from_iter(holders.into_iter().map(|it| it.1));
        Ok(question
            .canvass(links)
            .await?
            .missing
            .tell(StatusCode::NO_CONTENT))
    }

    fn maker_of(&self, kind: &str, id: &str) -> Reply<Arc<Link>> {
        (self.roster.maker_of(id)).ok_or_else(|| {
            Refusal::not_found(format_args!(
                "the {kind} {id:?} was not found: it is of none of the nodes"
            ))
        })
    }

    fn held_for(&self, tenant: &str) -> Held {
        let mut budgets = lock(&self.budgets);
        Held::within(
            budgets
                .entry(tenant.into())
                .or_insert_with(|| Semaphore::new(OWN_BODY_BYTES).into()),
        )
    }

    fn metrics(&self) -> String {
        let links = self.roster.all();
        let count =
            |is_counted: fn(&Link) -> bool| links.iter().filter(|it| is_counted(it)).count();
        format!(
            "# TYPE keiki_nodes gauge\n\
             keiki_nodes{{state=\"open\"}} {}\n\
             keiki_nodes{{state=\"closed\"}} {}\n\
             keiki_nodes{{state=\"down\"}} {}\n{}",
            count(Link::is_open),
            count(|it| !it.is_open() && !it.is_down()),
            count(Link::is_down),
            health::answers(),
        )
    }
}

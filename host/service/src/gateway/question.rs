//! A request that is held whole, so that it can be put to one node after another, or to all.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::link::{Link, read};
use crate::error::{Refusal, Reply};
use crate::node::PROBE_HEADER;
use crate::request::{Held, MAX_BODY_BYTES, Query, gather};
use crate::streaming::holding;

/// Names the nodes whose part an answer lacks.
const MISSING_HEADER: &str = "keiki-missing-nodes";
/// A node that takes longer is missing.
const ANSWER_TIME: Duration = Duration::from_secs(30);

pub(super) struct Question {
    head: Parts,
    pub(super) body: Bytes,
    held: Arc<Held>,
}

/// What the nodes have said to one question.
#[derive(Default)]
pub(super) struct Canvass {
    pub(super) answers: Vec<Answer>,
    pub(super) missing: Missing,
    /// If a node has said so.
    not_found: Option<Refusal>,
}

pub(super) struct Answer {
    pub(super) link: Arc<Link>,
    pub(super) headers: HeaderMap,
    pub(super) body: Vec<u8>,
}

/// The nodes that have not answered.
#[derive(Default)]
pub(super) struct Missing(Vec<String>);

impl Question {
    pub(super) async fn of(request: Request, held: Held) -> Reply<Self> {
        let (head, body) = request.into_parts();
        let body = gather(body, MAX_BODY_BYTES, &held).await?.into();
        Ok(Self {
            head,
            body,
            held: held.into(),
        })
    }

    /// Asks whose sandbox `request` is for, and leaves its body unread.
    pub(super) fn probe(request: &Request) -> Self {
        let mut head = Request::new(()).into_parts().0;
        (head.method, head.uri) = (request.method().clone(), request.uri().clone());
        head.headers.insert(PROBE_HEADER, 1.into());
        Self {
            head,
            body: Bytes::new(),
            held: Arc::default(),
        }
    }

    /// A GET with the same key.
    pub(super) fn get(&self, path: &str, query: &[(&str, &str)]) -> Reply<Self> {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query)
            .finish();
        let mut head = self.head.clone();
        head.method = Method::GET;
        head.uri = format!("{path}?{query}").try_into().map_err(Refusal::bad)?;
        for name in [
            header::CONTENT_LENGTH,
            header::TRANSFER_ENCODING,
            header::EXPECT,
        ] {
            head.headers.remove(name);
        }
        Ok(Self {
            head,
            body: Bytes::new(),
            held: self.held.clone(),
        })
    }

    /// What was read for `answer` counts for as long as that waits for its client.
    pub(super) fn answer(self, answer: Response) -> Response {
        holding(answer, self.held)
    }

    pub(super) fn query(&self) -> Query {
        Query::parse(self.head.uri.query().unwrap_or_default())
    }

    pub(super) fn request(&self) -> Request {
        Request::from_parts(self.head.clone(), Body::from(self.body.clone()))
    }

    pub(super) async fn read(&self, answer: Response) -> Reply<Vec<u8>> {
        read(answer, &self.held).await
    }

    /// The first answer of a node that does not say `no`.
    pub(super) async fn find(
        &self,
        links: Vec<Arc<Link>>,
        no: StatusCode,
    ) -> Reply<(Arc<Link>, Response)> {
        let (mut missing, mut denial) = (Missing::default(), None);
        for link in links {
            match timeout(ANSWER_TIME, link.send(self.request())).await {
                Ok(Ok(answer)) if answer.status() == no => denial = self.read(answer).await.err(),
                Ok(Ok(answer)) => return Ok((link, answer)),
                _ => missing.add(&link),
            }
        }
        Err(missing.doubt(denial))
    }

    pub(super) async fn canvass(&self, links: Vec<Arc<Link>>) -> Reply<Canvass> {
        Canvass::of(links.into_iter().map(|it| (it, self))).await
    }

    /// Gives nothing if the node is missing.
    async fn put_to(&self, link: Arc<Link>) -> Option<Reply<Answer>> {
        let answer = link.send(self.request()).await.ok()?;
        let (status, headers) = (answer.status(), answer.headers().clone());
        match self.read(answer).await {
            Ok(body) => Some(Ok(Answer {
                link,
                headers,
                body,
            })),
            Err(it) if status.is_client_error() || it.status == StatusCode::TOO_MANY_REQUESTS => {
                Some(Err(it))
            }
            Err(it) if status == StatusCode::NOT_IMPLEMENTED => Some(Err(it)),
            Err(_) => None,
        }
    }
}

impl Canvass {
    /// Asks them all at once. Fails if one finds fault with the request, or if none has an answer.
    pub(super) async fn of<'a>(
        questions: impl Iterator<Item = (Arc<Link>, &'a Question)>,
    ) -> Reply<Self> {
        let (mut this, mut asked) = (Self::default(), Vec::new());
        for (link, question) in questions {
            asked.push(async move {
                (
                    timeout(ANSWER_TIME, question.put_to(link.clone())).await,
                    link,
                )
            });
        }
        for (reply, link) in join_all(asked).await {
            match reply.ok().flatten() {
                None => this.missing.add(&link),
                Some(Ok(answer)) => this.answers.push(answer),
                Some(Err(it)) if it.status == StatusCode::NOT_FOUND => this.not_found = Some(it),
                Some(Err(it)) => return Err(it),
            }
        }
        match this.answers.is_empty() {
            true => Err(this.missing.doubt(this.not_found)),
            false => Ok(this),
        }
    }
}

impl Missing {
    pub(super) fn add(&mut self, link: &Link) {
        self.0.push(link.name.to_string());
    }

    pub(super) fn names(&self) -> Option<String> {
        (!self.0.is_empty()).then(|| self.0.join(", "))
    }

    pub(super) fn tell(&self, answer: impl IntoResponse) -> Response {
        (self.names().map(|it| [(MISSING_HEADER, it)]), answer).into_response()
    }

    /// What was not found may be on one of these.
    pub(super) fn doubt(&self, denial: Option<Refusal>) -> Refusal {
        match (denial, self.names()) {
            (Some(denial), None) => denial,
            (Some(denial), Some(names)) => Refusal::busy(format_args!(
                "{}, but these nodes did not answer: {names}",
                denial.message
            )),
            (None, Some(names)) => {
                Refusal::busy(format_args!("these nodes did not answer: {names}"))
            }
            (None, None) => Refusal::busy("there is no node"),
        }
    }
}

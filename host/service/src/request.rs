//! The parts of a request, each checked once.

use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::admission::Share;
use crate::artifacts::Draft;
use crate::error::{Refusal, Reply};
use crate::fleet::{Fleet, Slot};
use crate::lock;

/// Of a body with code or input, and of any other but a file's.
pub(crate) const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_SMALL_BYTES: usize = 1 << 20;
/// How long a client may be silent in the middle of a body.
const PATIENCE: Duration = Duration::from_secs(60);

/// Whose key the request has.
pub(crate) struct Tenant(pub(crate) String);

impl FromRequestParts<Arc<Fleet>> for Tenant {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, fleet: &Arc<Fleet>) -> Reply<Self> {
        let tenant = fleet.admission.keyring.tenant_of(key_in(&parts.headers)?)?;
        parts.extensions.insert(fleet.admission.share_of(&tenant));
        fleet
            .admission
            .count_request(&tenant)
            .map(|()| Self(tenant))
    }
}

pub(crate) fn key_in(headers: &HeaderMap) -> Reply<&str> {
    let bearer = || header(headers, "authorization")?.strip_prefix("Bearer ");
    (header(headers, "x-api-key").or_else(bearer))
        .ok_or_else(|| Refusal::unauthorized("the header X-API-Key is missing"))
}

/// The request has a key of the tenant who may know of the whole host.
pub(crate) struct Operator;

impl Operator {
    pub(crate) fn check(tenant: &str, operator: &str) -> Reply<Self> {
        (tenant == operator)
            .then_some(Self)
            .ok_or_else(|| Refusal::forbidden("this is for the tenant that --operator names"))
    }
}

impl FromRequestParts<Arc<Fleet>> for Operator {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, fleet: &Arc<Fleet>) -> Reply<Self> {
        // No rate holds here, or that tenant's own traffic could silence the host.
        let tenant = fleet.admission.keyring.tenant_of(key_in(&parts.headers)?)?;
        Self::check(&tenant, &fleet.settings.operator)
    }
}

/// The tenant's sandbox that the path names.
pub(crate) struct Own(pub(crate) Arc<Slot>);

impl FromRequestParts<Arc<Fleet>> for Own {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, fleet: &Arc<Fleet>) -> Reply<Self> {
        let Tenant(tenant) = Tenant::from_request_parts(parts, fleet).await?;
        let Path(id) = Path::<String>::from_request_parts(parts, fleet)
            .await
            .map_err(Refusal::bad)?;
        fleet.find(&tenant, &id).map(Self)
    }
}

/// A body of JSON, of at most so many `BYTES`. An empty one has no fields.
pub(crate) struct Payload<T, const BYTES: usize = MAX_SMALL_BYTES>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync, const BYTES: usize> FromRequest<S> for Payload<T, BYTES> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Reply<Self> {
        let held = Held::of(&request);
        decode(&gather(request.into_body(), BYTES, &held).await?).map(Self)
    }
}

pub(crate) async fn gather(body: Body, limit: usize, held: &Held) -> Reply<Vec<u8>> {
    let (mut chunks, mut bytes) = (Chunks::new(body), Vec::new());
    while let Some(chunk) = chunks.next().await? {
        check_size(bytes.len() + chunk.len(), limit)?;
        held.add(chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

/// What a request has in memory of bodies, which counts against its tenant's share.
#[derive(Default)]
pub(crate) struct Held(Mutex<Option<OwnedSemaphorePermit>>);

impl Held {
    pub(crate) fn of(request: &Request) -> Self {
        let share = request.extensions().get::<Arc<Share>>();
        share
            .map(|it| Self::within(&it.body_bytes))
            .unwrap_or_default()
    }

    pub(crate) fn within(budget: &Arc<Semaphore>) -> Self {
        Self(budget.clone().try_acquire_many_owned(0).ok().into())
    }

    /// Holds at least so many in all.
    pub(crate) fn reach(&self, bytes: usize) -> Reply<()> {
        let held = lock(&self.0).as_ref().map_or(0, |it| it.num_permits());
        self.add(bytes.saturating_sub(held))
    }

    fn add(&self, bytes: usize) -> Reply<()> {
        if let Some(own) = &mut *lock(&self.0) {
            let more = own.semaphore().clone().try_acquire_many_owned(bytes as u32);
            own.merge(more.map_err(|_| {
                Refusal::too_many("the tenant has too many large messages under way at once")
            })?);
        }
        Ok(())
    }
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Reply<T> {
    let mut reader =
        serde_json::Deserializer::from_slice(if bytes.is_empty() { b"{}" } else { bytes });
    serde_path_to_error::deserialize(&mut reader).map_err(Refusal::bad)
}

pub(crate) fn check_size(bytes: usize, limit: usize) -> Reply<()> {
    match bytes <= limit {
        true => Ok(()),
        false => Err(Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format_args!("a message has at most {} MiB", limit >> 20),
        )),
    }
}

/// A body as it comes.
pub(crate) struct Chunks(axum::body::BodyDataStream);

impl Chunks {
    pub(crate) fn new(body: Body) -> Self {
        Self(body.into_data_stream())
    }

    pub(crate) async fn next(&mut self) -> Reply<Option<Bytes>> {
        let next = tokio::time::timeout(PATIENCE, self.next_whenever()).await;
        next.map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body has stalled"))?
    }

    /// Writes all that is left to `draft`.
    pub(crate) async fn pour(mut self, mut draft: Draft) -> Reply<Draft> {
        while let Some(chunk) = self.next().await? {
            draft = draft.add(chunk).await?;
        }
        Ok(draft)
    }

    /// For a stream whose client may have nothing to say for long.
    pub(crate) async fn next_whenever(&mut self) -> Reply<Option<Bytes>> {
        self.0.next().await.transpose().map_err(Refusal::bad)
    }
}

/// The parameters of a query.
pub(crate) struct Query(Vec<(String, String)>);

impl Query {
    pub(crate) fn parse(text: &str) -> Self {
        Self(
            form_urlencoded::parse(text.as_bytes())
                .into_owned()
                .collect(),
        )
    }

    pub(crate) fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        (self.0.iter())
            .filter(move |it| it.0 == name && !it.1.is_empty())
            .map(|it| &*it.1)
    }

    pub(crate) fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next()
    }

    /// The size of a page.
    pub(crate) fn limit(&self, usual: usize, most: usize) -> Reply<usize> {
        Some(self.number("limit")?.unwrap_or(usual))
            .filter(|it| (1..=most).contains(it))
            .ok_or_else(|| Refusal::bad(format_args!("limit: expected 1 to {most}")))
    }

    pub(crate) fn number<T: FromStr>(&self, name: &str) -> Reply<Option<T>> {
        let parsed = self.get(name).map(str::parse).transpose();
        parsed.map_err(|_| Refusal::bad(format_args!("{name}: expected a number")))
    }
}

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        Ok(Self::parse(parts.uri.query().unwrap_or_default()))
    }
}

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

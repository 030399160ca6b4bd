//! A tenant's part of the audit log.

use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use keiki_audit::Filter;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use tokio::sync::Semaphore;
use utoipa::ToSchema;

use super::Service;
use crate::error::{Failure, Refusal, Reply};
use crate::request::{Query, Tenant};

const DEFAULT_PAGE: usize = 1000;
const MAX_PAGE: usize = 10_000;
const MAX_PAGE_BYTES: usize = 8 << 20;
/// A query reads the whole log.
static READERS: Semaphore = Semaphore::const_new(2);

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct AuditPage {
    /// As they are stored, so that each one's hash can be checked.
    #[schema(value_type = Vec<Object>)]
    pub(crate) records: Vec<Box<RawValue>>,
    /// The `after` of the next page, if there is one.
    pub(crate) next: Option<String>,
    /// How many lines of the log, of any tenant, could not be read on the way.
    pub(crate) damaged: u64,
}

impl AuditPage {
    pub(crate) fn limit(query: &Query) -> Reply<usize> {
        query.limit(DEFAULT_PAGE, MAX_PAGE)
    }

    /// `bytes` are those of its records.
    pub(crate) fn is_full(&self, limit: usize, bytes: usize) -> bool {
        self.records.len() == limit || bytes > MAX_PAGE_BYTES
    }
}

/// Read the tenant's audit records, in the order in which they were written
#[utoipa::path(get, path = "/audit",
    params(
        ("sandbox" = Option<String>, Query, description = "Only this sandbox's"),
        ("run" = Option<String>, Query, description = "Only this run's"),
        ("kind" = Option<String>, Query, description = "Only those of this kind, such as `exit`"),
        ("since" = Option<String>, Query, description = "A time in RFC 3339"),
        ("until" = Option<String>, Query, description = "A time in RFC 3339"),
        ("limit" = Option<u32>, Query, minimum = 1, maximum = 10_000, description = "1,000 by default"),
        ("after" = Option<String>, Query, description = "The `next` of the page before"),
    ),
    responses(
        (status = 200, description = "Done", body = AuditPage),
        (status = "default", description = "Refused or failed", body = Failure),
    ))]
pub(super) async fn query_audit(
    State(fleet): Service,
    Tenant(tenant): Tenant,
    query: Query,
) -> Reply<Json<AuditPage>> {
    let text = |name| query.get(name).map(str::to_owned);
    let time = |name| {
        let parsed = query
            .get(name)
            .map(|it| OffsetDateTime::parse(it, &Rfc3339).map(SystemTime::from));
        parsed
            .transpose()
            .map_err(|why| Refusal::bad(format_args!("{name}: {why}")))
    };
    let (mut after, filter) = (
        text("after"),
        Filter {
            tenant: Some(tenant.clone()),
            sandbox: text("sandbox"),
            run: text("run"),
            kind: text("kind"),
            since: time("since")?,
            until: time("until")?,
        },
    );
    let limit = AuditPage::limit(&query)?;
    let turn = READERS.acquire().await.map_err(Refusal::busy)?;
    let reading = fleet.lane(&tenant).change(move |it| {
        let (_turn, mut page, mut bytes, mut last) = (turn, AuditPage::default(), 0, None);
        for record in
            keiki_audit::read(&it.settings.home.audit(), filter).map_err(std::io::Error::other)?
        {
            match record {
                Err(_) => page.damaged += 1,
                Ok(record) if after.is_some() => _ = after.take_if(|it| *it == record.hash),
                Ok(_) if page.is_full(limit, bytes) => {
                    page.next = last;
                    break;
                }
                Ok(record) => {
                    (bytes, last) = (bytes + record.line.len(), Some(record.hash));
                    page.records.extend(RawValue::from_string(record.line));
                }
            }
        }
        match after {
            None => Ok(Json(page)),
            Some(_) => Err(Refusal::bad("after: no record that matches has that hash")),
        }
    });
    reading.await
}

//! A tenant's part of the audit log.

use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use keiki_audit::Filter;
use serde::Serialize;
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

#[derive(Default, Serialize, ToSchema)]
pub(super) struct AuditPage {
    /// As they are stored, so that each one's hash can be checked.
    #[schema(value_type = Vec<Object>)]
    records: Vec<Box<RawValue>>,
    /// The `after` of the next page, if there is one.
    next: Option<String>,
    /// How many lines of the log, of any tenant, could not be read on the way.
    damaged: u64,
}

/// Read the tenant's audit records, in the order in which they were written
#[utoipa::path(get, path = "/audit",
    params(
        ("sandbox" = Option<String>, Query),
        ("run" = Option<String>, Query),
        ("kind" = Option<String>, Query),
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
    let limit @ 1..=MAX_PAGE = query.number("limit")?.unwrap_or(DEFAULT_PAGE) else {
        return Err(Refusal::bad(format_args!(
            "limit: expected 1 to {MAX_PAGE}"
        )));
    };
    let turn = READERS.acquire().await.map_err(Refusal::busy)?;
    let reading = fleet.lane(&tenant).change(move |it| {
        let (_turn, mut page, mut bytes, mut last) = (turn, AuditPage::default(), 0, None);
        for record in
            keiki_audit::read(&it.settings.home.audit(), filter).map_err(std::io::Error::other)?
        {
            match record {
                Err(_) => page.damaged += 1,
                Ok(record) if after.is_some() => _ = after.take_if(|it| *it == record.hash),
                Ok(_) if page.records.len() == limit || bytes > MAX_PAGE_BYTES => {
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

//! Which sandbox a request is for, and whether it may enter.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{Method, StatusCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use sha2::{Digest, Sha256};
use time::OffsetDateTime;

use super::{CODE_PORT, DAEMON_PORT};
use crate::error::{Refusal, Reply};
use crate::fleet::{Fleet, Slot};
use crate::node::PROBE_HEADER;
use crate::request::{Query, header};
use crate::token;
use crate::token::is_same;
use crate::visit::Visit;

pub(super) const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

pub(super) struct Target {
    slot: Arc<Slot>,
    pub(super) port: u16,
    /// A gateway only asks whether this node has the sandbox of a signature.
    pub(super) is_probe: bool,
}

impl Target {
    /// Returns nothing for a request to the service itself.
    pub(super) fn of(request: &Request, fleet: &Fleet) -> Reply<Option<Self>> {
        let signed = Signed::of(request)?;
        let (slot, port) = match (address(request)?, &signed) {
            (Some((id, port)), _) => (fleet.get(id).ok_or_else(Refusal::gone)?, port),
            // With one URL for all sandboxes, only its signature says whose file it is.
            (None, Some(signed)) => {
                let found = fleet
                    .all()
                    .into_iter()
                    .find(|it| signed.is_by(&it.record().token));
                let slot = found.ok_or_else(|| Refusal::unauthorized("the signature is wrong"))?;
                if request.headers().contains_key(PROBE_HEADER) {
                    return Ok(Some(Self {
                        slot,
                        port: DAEMON_PORT,
                        is_probe: true,
                    }));
                }
                (slot, DAEMON_PORT)
            }
            (None, None) => return Ok(None),
        };
        let record = slot.record();
        let has =
            |name, own: &str| header(request.headers(), name).is_some_and(|it| is_same(it, own));
        let has_traffic_token = || has(TRAFFIC_TOKEN, &token::for_traffic(&record.token));
        match (port, signed) {
            (DAEMON_PORT | CODE_PORT, _) if has("x-access-token", &record.token) => {}
            // The SDKs send only this token with their calls on contexts.
            (CODE_PORT, _)
                if request.uri().path().starts_with("/contexts") && has_traffic_token() => {}
            (DAEMON_PORT, Some(signed)) if signed.is_by(&record.token) => signed.check_time()?,
            (DAEMON_PORT | CODE_PORT, _) => {
                return Err(Refusal::unauthorized(
                    "the sandbox's access token is missing or wrong",
                ));
            }
            _ if record.wish.access.allow_public_traffic != Some(false) || has_traffic_token() => {}
            _ => {
                return Err(Refusal::new(
                    StatusCode::FORBIDDEN,
                    "the sandbox's traffic access token is missing or wrong",
                ));
            }
        }
        fleet.admission.count_request(&record.tenant)?;
        drop(record);
        Ok(Some(Self {
            slot,
            port,
            is_probe: false,
        }))
    }

    pub(super) async fn enter(self, fleet: &Arc<Fleet>) -> Reply<Visit> {
        fleet.wake(&self.slot).await?;
        Visit::new(self.slot)
    }
}

/// The sandbox's id and port, from the headers or from a host name that begins `PORT-ID.`.
pub(crate) fn address(request: &Request) -> Reply<Option<(&str, u16)>> {
    let headers = request.headers();
    if let Some(id) = header(headers, "e2b-sandbox-id") {
        let port = header(headers, "e2b-sandbox-port").map_or(Ok(DAEMON_PORT), str::parse);
        return Ok(Some((
            id,
            port.map_err(|_| Refusal::bad("E2b-Sandbox-Port: expected a port"))?,
        )));
    }
    let by_name = || {
        let host = request.uri().host().or(header(headers, "host"))?;
        let (port, id) = host.split_once('.')?.0.split_once('-')?;
        Some((id, port.parse().ok()?)).filter(|_| !id.contains('-'))
    };
    Ok(by_name())
}

pub(crate) fn is_signed(request: &Request) -> Reply<bool> {
    Ok(Signed::of(request)?.is_some())
}

/// A URL that lets its holder read or write one file.
struct Signed {
    signature: String,
    /// Has taken all that comes before the token, so that trying one costs little.
    start: Sha256,
    expiry: Option<i64>,
}

impl Signed {
    fn of(request: &Request) -> Reply<Option<Self>> {
        if request.uri().path() != "/files" {
            return Ok(None);
        }
        let query = Query::parse(request.uri().query().unwrap_or_default());
        let operation = if request.method() == Method::POST {
            "write"
        } else {
            "read"
        };
        let expiry = query.number("signature_expiration")?;
        let part = |name| query.get(name).unwrap_or_default();
        Ok(query.get("signature").map(|signature| Self {
            signature: signature.into(),
            start: Sha256::new_with_prefix(format!(
                "{}:{operation}:{}:",
                part("path"),
                part("username")
            )),
            expiry,
        }))
    }

    fn is_by(&self, token: &str) -> bool {
        let expiry = self.expiry.map(|it| format!(":{it}")).unwrap_or_default();
        let hash = self
            .start
            .clone()
            .chain_update(token)
            .chain_update(expiry)
            .finalize();
        is_same(
            &self.signature,
            &format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(hash)),
        )
    }

    fn check_time(&self) -> Reply<()> {
        match self.expiry {
            Some(time) if time < OffsetDateTime::now_utc().unix_timestamp() => {
                Err(Refusal::unauthorized("signature is already expired"))
            }
            _ => Ok(()),
        }
    }
}

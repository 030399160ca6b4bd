//! Answers a guest's requests for metadata, as EC2's service does.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::ClockId;
use serde_json::Value;
use sha2::Sha256;

use super::Store;
use crate::config::{self, MmdsVersion};
use crate::error::{Context, Result};
use crate::http::{JSON, Request, Response, TEXT};
use crate::metrics::MMDS;
use crate::{lock, microseconds};

const TOKEN_PATH: &str = "/latest/api/token";
const TOKEN_HEADERS: [&str; 2] = ["X-metadata-token", "X-aws-ec2-metadata-token"];
const LIFETIME_HEADERS: [&str; 2] = [
    "X-metadata-token-ttl-seconds",
    "X-aws-ec2-metadata-token-ttl-seconds",
];
const LIFETIME_SECONDS: RangeInclusive<u64> = 1..=21_600;
/// With the expiry, this makes a token of 48 characters, as Firecracker's are.
const TAG_BYTES: usize = 28;

#[derive(Clone)]
pub(crate) struct Service {
    store: Arc<Mutex<Store>>,
    needs_token: bool,
    always_text: bool,
    /// A token is its expiry and a tag of that. The key is this process's own, so no token outlives
    /// a snapshot.
    signer: Hmac<Sha256>,
    /// Expiries count from here, so that they say nothing of the host's uptime.
    epoch_us: u64,
}

fn text(status: u16, message: impl Into<String>) -> Response {
    Response::new(status, TEXT, message)
}

impl Service {
    pub(crate) fn new(config: &config::Mmds, store: Arc<Mutex<Store>>) -> Result<Self> {
        let mut key = [0; 64];
        getrandom(&mut key, GetRandomFlags::empty()).cannot("make a key for metadata tokens")?;
        Ok(Self {
            store,
            needs_token: config.version == MmdsVersion::V2,
            always_text: config.imds_compat,
            signer: Hmac::new(&key.into()),
            epoch_us: microseconds(ClockId::Monotonic),
        })
    }

    fn now_us(&self) -> u64 {
        microseconds(ClockId::Monotonic) - self.epoch_us
    }

    pub(super) fn answer(&self, request: &Request) -> Response {
        let steps = request.path.split('/').filter(|step| !step.is_empty());
        let pointer = String::from_iter(steps.flat_map(|step| ["/", step]));
        match request.method.as_str() {
            _ if !request.path.starts_with('/') => text(400, "The path must start with a slash."),
            "GET" => self
                .check_token(request)
                .unwrap_or_else(|| self.get(request, &pointer)),
            // A proxy in the guest must not be able to fetch a token for an outsider.
            "PUT" if request.header("X-Forwarded-For").is_some() => {
                text(400, "A forwarded request gets no token.")
            }
            "PUT" if pointer == TOKEN_PATH => self.issue_token(request),
            "PUT" => text(404, format!("Only {TOKEN_PATH} takes a PUT.")),
            _ => text(405, "Use GET or PUT.").with("Allow", "GET, PUT"),
        }
    }

    fn get(&self, request: &Request, pointer: &str) -> Response {
        let wants_json = request.says("Accept", JSON) && !self.always_text;
        match lock(&self.store).find(pointer) {
            None => text(404, "There is no such metadata."),
            Some(value) if wants_json => Response::new(200, JSON, value.to_string()),
            Some(Value::String(string)) => text(200, string),
            Some(Value::Object(object)) => {
                let name = |(key, value): (&String, &Value)| {
                    if value.is_object() {
                        format!("{key}/")
                    } else {
                        key.clone()
                    }
                };
                text(200, Vec::from_iter(object.iter().map(name)).join("\n"))
            }
            Some(_) => text(
                501,
                "Only strings and objects have a form as text; ask for application/json.",
            ),
        }
    }

    fn issue_token(&self, request: &Request) -> Response {
        let header = LIFETIME_HEADERS
            .iter()
            .find_map(|name| request.header(name));
        let lifetime = header.and_then(|(name, value)| Some((name, value.parse().ok()?)));
        let Some((name, seconds)) = lifetime.filter(|(_, it)| LIFETIME_SECONDS.contains(it)) else {
            let [name, _] = LIFETIME_HEADERS;
            return text(
                400,
                format!("Give {name}, from 1 to {}.", LIFETIME_SECONDS.end()),
            );
        };
        let expiry = (self.now_us() + seconds * 1_000_000).to_le_bytes();
        let tag = self
            .signer
            .clone()
            .chain_update(expiry)
            .finalize()
            .into_bytes();
        let token = Vec::from_iter(expiry.into_iter().chain(tag.into_iter().take(TAG_BYTES)));
        text(200, STANDARD.encode(token)).with(name, seconds)
    }

    fn is_valid(&self, token: &str) -> bool {
        let bytes = STANDARD.decode(token).unwrap_or_default();
        bytes.split_first_chunk().is_some_and(|(expiry, tag)| {
            let signer = self.signer.clone().chain_update(expiry);
            tag.len() == TAG_BYTES
                && signer.verify_truncated_left(tag).is_ok()
                && self.now_us() < u64::from_le_bytes(*expiry)
        })
    }

    /// The refusal, if there is to be one. V1 only counts what V2 would refuse.
    fn check_token(&self, request: &Request) -> Option<Response> {
        let (count, problem) = match TOKEN_HEADERS.iter().find_map(|name| request.header(name)) {
            Some((_, token)) if self.is_valid(token) => return None,
            Some(_) => (&MMDS.invalid_tokens, "The token is wrong or has expired."),
            None => (
                &MMDS.missing_tokens,
                "Give X-metadata-token, from a PUT to /latest/api/token.",
            ),
        };
        count.add(1);
        self.needs_token.then(|| text(401, problem))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::json;

    use super::*;
    use crate::http::Parsed;

    pub(in super::super) fn service(version: &str) -> Service {
        let mut store = Store::new(1000);
        store
            .put(json!({"a": {"b": "text", "c": {}, "n": 1}}))
            .unwrap();
        let config =
            serde_json::from_value(json!({"version": version, "network_interfaces": []})).unwrap();
        Service::new(&config, Arc::new(Mutex::new(store))).unwrap()
    }

    fn ask(service: &Service, call: &str, header: &str) -> (u16, String) {
        let Parsed::Whole(request) =
            Request::take(&mut format!("{call} HTTP/1.1\n{header}\n\n").into(), 0)
        else {
            panic!("{call} is no request");
        };
        let response = service.answer(&request);
        (response.status, response.body.unwrap().1)
    }

    #[test]
    fn metadata_comes_as_text_or_as_json() {
        let v1 = service("V1");
        assert_eq!(ask(&v1, "GET //a/", ""), (200, "b\nc/\nn".into()));
        assert_eq!(ask(&v1, "GET /a/b", ""), (200, "text".into()));
        assert_eq!(
            ask(&v1, "GET /a/b", "Accept: application/json"),
            (200, "\"text\"".into())
        );
        assert_eq!(
            ["GET /a/n", "GET /z", "PUT /a", "POST /a"].map(|it| ask(&v1, it, "").0),
            [501, 404, 404, 405]
        );
    }

    #[test]
    fn v2_takes_only_its_own_tokens_and_only_until_they_expire() {
        let v2 = service("V2");
        let issue = |headers: &str| ask(&v2, "PUT /latest/api/token", headers);
        for refused in [
            "",
            "X-metadata-token-ttl-seconds: 21601",
            "X-metadata-token-ttl-seconds: 9\nX-Forwarded-For: a",
        ] {
            assert_eq!(issue(refused).0, 400);
        }
        let header = format!(
            "x-aws-ec2-metadata-token: {}",
            issue("X-metadata-token-ttl-seconds: 3600").1
        );
        assert_eq!(ask(&v2, "GET /a/b", &header).0, 200);
        assert_eq!(ask(&v2, "GET /a/b", &header[..header.len() - 4]).0, 401);
        assert_eq!(
            [
                ask(&v2, "GET /a/b", "").0,
                ask(&service("V2"), "GET /a/b", &header).0
            ],
            [401; 2]
        );

        let expired = 0u64.to_le_bytes();
        let tag = v2
            .signer
            .clone()
            .chain_update(expired)
            .finalize()
            .into_bytes();
        assert!(!v2.is_valid(&STANDARD.encode([&expired, &tag[..TAG_BYTES]].concat())));
    }
}

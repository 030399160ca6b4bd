//! Requests to the service itself.

use std::io::Read;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use ureq::http::{Request, Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, AsSendBody, Body, Proxy, SendBody};

use crate::{Error, Remote, Result};

const CONNECT_TIME: Duration = Duration::from_secs(30);
const MAX_JSON_BYTES: u64 = 512 << 20;

/// One tenant's way to one service. Its copies share their connections.
#[derive(Clone)]
pub struct Client {
    agent: Agent,
    url: String,
    key: String,
}

/// All the pages of a list.
#[derive(Debug)]
#[non_exhaustive]
pub struct Listing {
    /// In order.
    pub items: Vec<Value>,
    /// The nodes behind a gateway whose items it lacks.
    pub missing: Option<String>,
}

impl Client {
    /// Trusts the system's authorities, and beyond loopback goes through its proxy.
    pub fn new(url: &str, key: &str) -> Result<Self> {
        let (url, key) = (
            url.trim().trim_end_matches('/').to_owned(),
            key.trim().to_owned(),
        );
        let parsed = url
            .parse::<Uri>()
            .ok()
            .filter(|it| matches!(it.scheme_str(), Some("http" | "https")));
        let parsed = parsed.ok_or_else(|| {
            Error::Invalid(format!("{url:?} is no URL such as http://127.0.0.1:7483"))
        })?;
        let host = parsed.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
        keiki_resolver::use_built_in_lookups();
        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            .timeout_connect(Some(CONNECT_TIME));
        if parsed.scheme_str() == Some("https") {
            config = config.tls_config(tls());
        }
        Ok(Self {
            agent: config.build().new_agent(),
            url,
            key,
        })
    }

    /// Sends `body` as JSON unless it is null. An empty answer is null.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let text = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        json_of(self.send(method, path, &[("content-type", "application/json")], text)?)
    }

    /// All the items of a list that comes in pages. `path` has no query.
    pub fn list(&self, path: &str) -> Result<Listing> {
        let (mut items, mut token, mut missing) = (Vec::new(), String::new(), None);
        loop {
            let page = self.send("GET", &with_query(path, "nextToken", &token), &[], ())?;
            let header = |name| Some(page.headers().get(name)?.to_str().ok()?.to_owned());
            let next = header("x-next-token");
            missing = missing.or(header("keiki-missing-nodes"));
            items.extend(
                json_of(page)?
                    .as_array_mut()
                    .into_iter()
                    .flat_map(std::mem::take),
            );
            match next {
                Some(next) => token = next,
                None => return Ok(Listing { items, missing }),
            }
        }
    }

    /// The text for Prometheus.
    pub fn metrics(&self) -> Result<String> {
        let mut answer = self.send("GET", "/metrics", &[], ())?;
        answer.body_mut().read_to_string().map_err(Error::malformed)
    }

    /// Keeps all of `bytes` as an artifact, and returns its hash.
    pub fn upload(&self, bytes: &mut dyn Read) -> Result<String> {
        let answer = self.send(
            "POST",
            "/keiki/v1/artifacts",
            &[],
            SendBody::from_reader(bytes),
        )?;
        text_at(&json_of(answer)?, "/sha256")
    }

    /// The bytes of an artifact.
    pub fn download(&self, hash: &str) -> Result<impl Read + use<>> {
        let answer = self.send("GET", &format!("/keiki/v1/artifacts/{hash}"), &[], ())?;
        Ok(answer.into_body().into_reader())
    }

    /// Makes a sandbox. The service's OpenAPI text describes the `request`.
    pub fn create(&self, request: &Value) -> Result<Remote> {
        let answer = self.call("POST", "/keiki/v1/sandboxes", request)?;
        Ok(self.remote(
            text_at(&answer, "/sandbox_id")?,
            text_at(&answer, "/access_token")?,
        ))
    }

    /// Finds a sandbox, whether it is running or paused.
    pub fn open(&self, id: &str) -> Result<Remote> {
        if id.is_empty() || !id.bytes().all(|it| it.is_ascii_alphanumeric()) {
            return Err(Error::Invalid(format!("{id:?} is not the id of a sandbox")));
        }
        self.described(&self.call("GET", &format!("/sandboxes/{id}"), &Value::Null)?)
    }

    /// The sandbox that one of E2B's routes has answered with.
    pub fn described(&self, answer: &Value) -> Result<Remote> {
        let mut remote = self.remote(
            text_at(answer, "/sandboxID")?,
            text_at(answer, "/envdAccessToken")?,
        );
        remote.is_paused = answer.get("state").is_some_and(|it| it == "paused");
        Ok(remote)
    }

    fn remote(&self, id: String, token: String) -> Remote {
        Remote {
            client: self.clone(),
            id,
            token,
            is_paused: false,
        }
    }

    pub(crate) fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl AsSendBody,
    ) -> Result<Response<Body>> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url));
        let request = (headers.iter().chain([&("x-api-key", &*self.key)]))
            .fold(request, |request, (name, value)| {
                request.header(*name, *value)
            });
        let request = request
            .body(body)
            .map_err(|why| Error::Invalid(format!("cannot make a request: {why}")))?;
        let response = (self.agent.run(request)).map_err(|source| Error::Unreachable {
            url: self.url.clone(),
            source: source.into(),
        })?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(Error::refused(
                &json_of(response).unwrap_or_default(),
                format_args!("the service answered {status}"),
            )),
        }
    }
}

fn tls() -> TlsConfig {
    #[allow(
        deprecated,
        reason = "the alternative to ring takes minutes to compile"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots.iter().map(|it| Certificate::from_der(it).to_owned());
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(RootCerts::Specific(Arc::new(roots.collect())))
        .build()
}

pub(crate) fn json_of(response: Response<Body>) -> Result<Value> {
    let mut bytes = Vec::new();
    (response.into_body().into_reader().take(MAX_JSON_BYTES)).read_to_end(&mut bytes)?;
    match bytes.is_empty() {
        true => Ok(Value::Null),
        false => serde_json::from_slice(&bytes).map_err(Error::malformed),
    }
}

pub(crate) fn text_at(answer: &Value, pointer: &str) -> Result<String> {
    let text = answer.pointer(pointer).and_then(Value::as_str);
    text.map(Into::into)
        .ok_or_else(|| Error::malformed(format_args!("it lacks {pointer}")))
}

pub(crate) fn with_query(path: &str, name: &str, value: &str) -> String {
    format!(
        "{path}?{name}={}",
        String::from_iter(form_urlencoded::byte_serialize(value.as_bytes()))
    )
}

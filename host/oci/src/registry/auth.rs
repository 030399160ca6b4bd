//! Answers a registry's challenge, with a password or with a token that is fetched for it.
//!
//! Nothing is looked up or sent until the registry asks, and a token is kept until it is refused,
//! so its lifetime and this machine's clock do not matter. Refusals are put into words here too,
//! because only this module knows which secrets a server could repeat.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use keiki_toolchain::Job;
use serde_json::Value;
use ureq::http::{Method, StatusCode};

use super::credentials::{self, Credentials};
use super::http::{Body, Client, Request, Response};
use super::url::{Url, encode, form};
use crate::error::{Error, Result, shown};
use crate::manifest::Kind;
use crate::{Reference, Settings};

const TOKEN: Kind = Kind::new("the token server's answer", 1);
const EXPLANATION: Kind = Kind::new("an error's body", 1);

pub(super) struct Auth {
    registry: String,
    scope: String,
    settings: Settings,
    /// Public images need no login, so a failed lookup matters only once access is refused.
    credentials: OnceLock<Result<Option<Credentials>>>,
    /// Each `Authorization` that was used. The last is the current one.
    headers: Mutex<Vec<String>>,
}

impl Auth {
    pub(super) fn new(reference: &Reference, actions: &str, settings: &Settings) -> Self {
        Self {
            registry: reference.registry.clone(),
            scope: format!("repository:{}:{actions}", reference.repository),
            settings: settings.clone(),
            credentials: OnceLock::new(),
            headers: Mutex::default(),
        }
    }

    pub(super) fn header(&self) -> Option<String> {
        self.headers().last().cloned()
    }

    fn headers(&self) -> MutexGuard<'_, Vec<String>> {
        self.headers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn known_credentials(&self) -> Option<&Credentials> {
        self.credentials.get()?.as_ref().ok()?.as_ref()
    }

    /// Meets the challenge in a 401, and says whether the request is worth repeating.
    pub(super) fn answer(&self, refusal: &Response, client: &Client, job: &Job) -> Result<bool> {
        if self.credentials.get().is_none() {
            match credentials::find(&self.registry, &self.settings, job) {
                Err(Error::Cancelled) => return Err(Error::Cancelled),
                found => _ = self.credentials.set(found),
            }
        }
        let login = self.known_credentials();
        let values = refusal.headers.get_all("www-authenticate").iter();
        let values: Vec<_> = values.filter_map(|value| value.to_str().ok()).collect();
        let challenges = parse_challenges(&values.join(","));
        let header = if let Some(challenge) = challenges.get("bearer") {
            let token = match login.and_then(|login| login.registry_token.clone()) {
                Some(token) => token,
                None => self.fetch_token(challenge, client, job)?,
            };
            Some(format!("Bearer {token}"))
        } else {
            let basic = login.and_then(Credentials::basic);
            basic.filter(|_| challenges.contains_key("basic"))
        };
        let is_answered = header.is_some();
        self.headers().extend(header);
        Ok(is_answered)
    }

    fn fetch_token(&self, challenge: &Parameters, client: &Client, job: &Job) -> Result<String> {
        let parameter = |name| challenge.get(name).map(String::as_str);
        let realm = Url::parse(parameter("realm").unwrap_or_default())?;
        // Ask for all that will be needed, and for whatever else the registry wants to see.
        let wanted = parameter("scope").unwrap_or_default().split_whitespace();
        let mut scopes = vec![self.scope.as_str()];
        scopes.extend(wanted.filter(|scope| !self.scope.starts_with(scope)));
        let mut pairs = Vec::from_iter(parameter("service").map(|service| ("service", service)));
        let login = self.known_credentials();
        let request = if let Some(token) = login.and_then(|login| login.identity_token.as_ref()) {
            let scopes = scopes.join(" ");
            let grant = [
                ("scope", scopes.as_str()),
                ("grant_type", "refresh_token"),
                ("client_id", "keiki"),
                ("refresh_token", token),
            ];
            let body = Body::Secret(form(&[&pairs[..], &grant].concat()));
            Request::new(Method::POST, realm).body("application/x-www-form-urlencoded", body)
        } else {
            pairs.extend(scopes.iter().map(|scope| ("scope", *scope)));
            let mut request = Request::new(Method::GET, realm.with_query(&pairs)?);
            request.authorization = login.and_then(Credentials::basic);
            request
        };
        let mut response = client.send(request, job)?;
        if !response.is_success() {
            return Err(self.refusal(response, job));
        }
        let answer = response.read_all(TOKEN, job)?;
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let tokens = ["token", "access_token"].map(|key| answer.get(key)?.as_str());
        let is_usable = |t: &&str| !t.is_empty() && t.chars().all(|c| c.is_ascii_graphic());
        let token = tokens.into_iter().flatten().find(is_usable);
        token
            .map(str::to_owned)
            .ok_or_else(|| Error::Invalid(format!("{} gave no token", response.url.authority())))
    }

    /// The error for an answer that is no success.
    pub(super) fn refusal(&self, mut response: Response, job: &Job) -> Error {
        let body = match response.read_all(EXPLANATION, job) {
            Err(Error::Cancelled) => return Error::Cancelled,
            body => body.unwrap_or_default(),
        };
        let status = response.status;
        let name = StatusCode::from_u16(status).ok();
        let name = name.and_then(|status| status.canonical_reason());
        let mut detail = name.map(|name| format!(" {name}")).unwrap_or_default();
        let explanation = self.redact(explanation(&body));
        if !explanation.is_empty() {
            detail += &format!(": {}", shown(&explanation));
        }
        if let Some(advice) = self.advice(status) {
            detail += &format!("; {advice}");
        }
        let retry_after = response.header("retry-after").parse().ok();
        Error::Status {
            host: response.url.authority(),
            status,
            detail,
            retry_after: retry_after.map(Duration::from_secs),
        }
    }

    fn advice(&self, status: u16) -> Option<String> {
        let login = format!("`docker login {}`", self.registry);
        Some(match (status, self.credentials.get()) {
            (401 | 403 | 429, Some(Err(problem))) => format!("no login was used: {problem}"),
            (401 | 403, Some(Ok(Some(_)))) => {
                format!("check the name, and that your {login} is current and gives this right")
            }
            (401 | 403, _) => format!("check the name, or log in with {login}"),
            (404, _) => "check the name and the tag".to_owned(),
            _ => return None,
        })
    }

    fn redact(&self, mut text: String) -> String {
        let login = self.known_credentials();
        let mut headers = self.headers().clone();
        headers.extend(login.and_then(Credentials::basic));
        let values = headers.iter().filter_map(|h| Some(h.split_once(' ')?.1));
        let secrets = values.chain(login.into_iter().flat_map(Credentials::secrets));
        for secret in secrets.filter(|secret| !secret.is_empty()) {
            let in_json = Value::from(secret).to_string();
            for form in [secret, &encode(secret), in_json.trim_matches('"')] {
                text = text.replace(form, "***");
            }
        }
        text
    }
}

/// The messages in the specification's form of an error, or else the body as it is.
fn explanation(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let errors = json.get("errors").and_then(Value::as_array);
    let errors = errors.into_iter().flatten();
    let messages: Vec<_> = errors.filter_map(|e| e.get("message")?.as_str()).collect();
    match messages.is_empty() {
        true => String::from_utf8_lossy(body).trim().to_owned(),
        false => messages.join("; "),
    }
}

type Parameters = HashMap<String, String>;

/// The challenges in `WWW-Authenticate` (RFC 9110, section 11.6.1), by scheme in lower case.
fn parse_challenges(header: &str) -> HashMap<String, Parameters> {
    let mut challenges: HashMap<String, Parameters> = HashMap::new();
    let mut scheme = String::new();
    let mut chars = header.chars().peekable();
    while chars.peek().is_some() {
        let word = std::iter::from_fn(|| chars.next_if(|c| !" ,=".contains(*c)));
        let word = word.collect::<String>().to_ascii_lowercase();
        while chars.next_if_eq(&' ').is_some() {}
        if chars.next_if_eq(&'=').is_none() {
            chars.next_if_eq(&',');
            if !word.is_empty() {
                scheme = word;
                challenges.entry(scheme.clone()).or_default();
            }
            continue;
        }
        while chars.next_if_eq(&' ').is_some() {}
        let ends = match chars.next_if_eq(&'"') {
            Some(_) => "\"",
            None => ", ",
        };
        let mut value = String::new();
        while let Some(char) = chars.next().filter(|c| !ends.contains(*c)) {
            value.extend(if char == '\\' {
                chars.next()
            } else {
                Some(char)
            });
        }
        let parameters = challenges.entry(scheme.clone()).or_default();
        parameters.insert(word, value);
    }
    challenges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_keep_their_own_parameters_and_quoted_commas() {
        let challenges = parse_challenges(
            r#"Basic realm="a \"b\"", Negotiate,BEARER Realm = "https://t/?a=b",service=s , scope="r:x:pull,push""#,
        );
        assert_eq!(challenges.len(), 3);
        assert_eq!(challenges["basic"]["realm"], r#"a "b""#);
        assert_eq!(challenges["bearer"]["realm"], "https://t/?a=b");
        assert_eq!(challenges["bearer"]["service"], "s");
        assert_eq!(challenges["bearer"]["scope"], "r:x:pull,push");
    }
}

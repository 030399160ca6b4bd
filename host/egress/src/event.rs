//! The record of a connection, a lookup or a request.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use serde::Serialize;

/// What became of a guest's attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// It was carried.
    Allowed,
    /// The policy refused it, or cut it off.
    Denied,
    /// The policy admits it, but its server could not be reached.
    Failed,
}

/// A connection that has ended, or a lookup or an HTTP request that was denied.
///
/// Its text is printable ASCII, whatever the guest sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Event {
    /// The sandbox's id.
    pub sandbox: String,
    /// When it began, in milliseconds since 1970.
    pub unix_ms: u64,
    /// How long it lasted.
    pub duration_ms: u64,
    /// The name or the address that the guest asked for.
    pub host: String,
    /// The address that was dialled or refused. A company's proxy keeps that to itself.
    pub address: Option<IpAddr>,
    /// A lookup has none.
    pub port: Option<u16>,
    /// The method and the path of a denied request.
    pub request: Option<String>,
    /// The bytes from the guest.
    pub sent_bytes: u64,
    /// The bytes to the guest.
    pub received_bytes: u64,
    /// The names of the secrets that were sent on it.
    pub secrets: Vec<String>,
    /// What became of it.
    pub verdict: Verdict,
    /// Why, unless it was allowed.
    pub reason: Option<String>,
    /// A rule that would admit it, if one could.
    pub rule: Option<String>,
}

impl Event {
    /// Whether both tell of the same attempt with the same end, at whatever time.
    pub fn repeats(&self, other: &Self) -> bool {
        (&self.host, self.port, &self.request, &self.reason)
            == (&other.host, other.port, &other.request, &other.reason)
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.verdict {
            Verdict::Allowed => "allowed ",
            Verdict::Denied => "denied ",
            Verdict::Failed => "could not reach ",
        })?;
        if let Some(request) = &self.request {
            write!(f, "{request} at ")?;
        }
        match self.port {
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host)?,
            Some(port) => write!(f, "{}:{port}", self.host)?,
            None => f.write_str(&self.host)?,
        }
        if let Some(reason) = &self.reason {
            write!(f, ": {reason}")?;
        }
        match &self.rule {
            Some(rule) if rule.contains([' ', '[']) => {
                write!(f, "; --allow '{rule}' would admit it")
            }
            Some(rule) => write!(f, "; --allow {rule} would admit it"),
            None => Ok(()),
        }
    }
}

/// Is told of every [`Event`], on one of the proxy's threads, and should not keep that long.
#[derive(Clone)]
pub struct Observer(Arc<dyn Fn(&Event) + Send + Sync>);

impl Observer {
    /// Has `observe` called.
    pub fn new(observe: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Self(Arc::new(observe))
    }

    /// Calls it.
    pub fn tell(&self, event: &Event) {
        self.0(event);
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Observer")
    }
}

/// Why an attempt goes no further.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Objection {
    pub(crate) verdict: Verdict,
    pub(crate) reason: String,
    pub(crate) rule: Option<String>,
}

impl Objection {
    pub(crate) fn denied(reason: impl fmt::Display) -> Self {
        Self {
            verdict: Verdict::Denied,
            reason: printable(&reason.to_string()),
            rule: None,
        }
    }

    pub(crate) fn failed(reason: impl fmt::Display) -> Self {
        Self {
            verdict: Verdict::Failed,
            ..Self::denied(reason)
        }
    }

    pub(crate) fn admitted_by(mut self, rule: String) -> Self {
        self.rule = Some(rule);
        self
    }
}

/// The start of a guest's or a server's text, with nothing that a terminal would obey.
pub(crate) fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 400;
    let mut shown = String::new();
    for character in text.chars().take(MAX_CHARS) {
        match character {
            ' '..='~' => shown.push(character),
            _ => shown.extend(character.escape_default()),
        }
    }
    shown
}

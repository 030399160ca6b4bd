//! One line of the log. Its hash is of its bytes, so no reader needs a canonical form of JSON.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// The longest line, with its line feed.
pub const MAX_RECORD_BYTES: usize = 1 << 20;
/// The kind of the log's records about itself, which callers cannot append.
pub const OWN_KIND: &str = "log";
pub(crate) const VERSION: u32 = 1;

/// Whom and what a record is about. An empty name is none.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Scope<'a> {
    /// Who asked.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub tenant: &'a str,
    /// The sandbox's id.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub sandbox: &'a str,
    /// The run's id.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub run: &'a str,
}

/// A record as it was read.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// When it was written, by its writer's clock.
    pub unix_ms: u64,
    /// Who asked, or empty.
    #[serde(default)]
    pub tenant: String,
    /// The sandbox's id, or empty.
    #[serde(default)]
    pub sandbox: String,
    /// The run's id, or empty.
    #[serde(default)]
    pub run: String,
    /// What happened.
    pub kind: String,
    /// The rest, whose form depends on the kind.
    pub details: Value,
    /// The hash of the record before, or empty at the start of the log.
    pub previous: String,
    /// The SHA-256, in hex, of the line up to the comma before this field.
    pub hash: String,
    /// The line as it is stored, without its line feed.
    #[serde(skip)]
    pub line: String,
}

/// The details of a record of [`OWN_KIND`].
#[derive(Deserialize, Serialize)]
#[serde(tag = "action", rename_all = "lowercase")]
pub(crate) enum Own {
    Opened {
        version: u32,
        segment: u64,
        follows: Vec<Link>,
    },
    Closed,
    Pruned {
        first: u64,
        last: u64,
        before_unix_ms: u64,
    },
}

/// Names the record that ends `bytes` into a segment.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Link {
    pub(crate) segment: u64,
    pub(crate) bytes: u64,
    pub(crate) hash: String,
}

impl Record {
    /// When it was written.
    pub fn time(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.unix_ms)
    }

    /// Makes the record that follows the hash `previous`.
    pub(crate) fn seal(scope: Scope, kind: &str, details: &Value, previous: &str) -> Result<Self> {
        #[derive(Serialize)]
        struct Body<'a> {
            unix_ms: u64,
            #[serde(flatten)]
            scope: Scope<'a>,
            kind: &'a str,
            details: &'a Value,
            previous: &'a str,
        }
        let body = Body {
            unix_ms: unix_ms(SystemTime::now()),
            scope,
            kind,
            details,
            previous,
        };
        let mut line = serde_json::to_string(&body).map_err(|it| Error::Invalid(it.to_string()))?;
        line.pop();
        line += &ending(&hex::encode(Sha256::digest(&line)));
        if line.len() >= MAX_RECORD_BYTES {
            return Err(Error::Invalid("it is longer than 1 MiB".into()));
        }
        // A record that no reader accepts would look like tampering for good.
        Self::parse(line.as_bytes()).ok_or_else(|| Error::Invalid("it is nested too deeply".into()))
    }

    pub(crate) fn parse(line: &[u8]) -> Option<Self> {
        let line = str::from_utf8(line).ok()?;
        let mut record: Self = serde_json::from_str(line).ok()?;
        record.line = line.into();
        Some(record)
    }

    pub(crate) fn matches_its_hash(&self) -> bool {
        (self.line.strip_suffix(&ending(&self.hash)))
            .is_some_and(|body| hex::encode(Sha256::digest(body)) == self.hash)
    }

    pub(crate) fn own(&self) -> Option<Own> {
        (self.kind == OWN_KIND).then(|| Own::deserialize(&self.details).ok())?
    }
}

fn ending(hash: &str) -> String {
    format!(r#","hash":"{hash}"}}"#)
}

pub(crate) fn unix_ms(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_millis().try_into().unwrap_or(u64::MAX)
}

//! Which secret may go to which host, and its value.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::host::Host;
use crate::{Error, Result};

/// A shorter value would be found, and hidden, in innocent answers.
const MIN_VALUE_BYTES: usize = 8;
const MAX_VALUE_BYTES: usize = 16 << 10;

/// Leave for a secret to go to one host: `NAME@HOST`, or `NAME@HOST:PORT` if that is not 443.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Grant {
    name: String,
    pub(super) host: Host,
    pub(super) port: u16,
}

impl Grant {
    /// The name of the guest's variable.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What that variable holds. It is the same in every sandbox, and worth nothing outside one.
    pub fn stand_in(&self) -> String {
        format!("keiki-{}-stand-in", self.name)
    }

    fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        let is_name = |name: &str| {
            name.starts_with(|it: char| !it.is_ascii_digit())
                && name
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || it == b'_')
        };
        let (name, place) = (text.split_once('@').filter(|it| is_name(it.0)))
            .ok_or("write it as NAME@HOST, where NAME is a variable that holds the value")?;
        let place = place
            .strip_prefix("https://")
            .unwrap_or(place)
            .trim_end_matches('/');
        let (host, port) = match place.rsplit_once(':').filter(|it| !it.1.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|it| *it > 0)),
            None => (place, Some(443)),
        };
        let (host, port) = (host.parse().ok().zip(port))
            .ok_or("it goes by HTTPS to one host, such as api.example.com or example.com:8443")?;
        let name = name.into();
        Ok(Self { name, host, port })
    }
}

impl FromStr for Grant {
    type Err = Error;

    /// The text is not repeated in an error, since it may be the value by mistake.
    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text.trim())
            .map_err(|why| Error::Invalid(format!("cannot use a secret: {why}")))
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.host.with_port(self.port))
    }
}

impl From<Grant> for String {
    fn from(grant: Grant) -> Self {
        grant.to_string()
    }
}

impl TryFrom<String> for Grant {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// Text that fits in a header, and that is neither printed nor stored.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Value(String);

impl Value {
    /// White space around it comes from the file that it was read from.
    pub(super) fn new(name: &str, text: &str) -> Result<Self> {
        let text = text.trim();
        let problem = match text.len() {
            ..MIN_VALUE_BYTES => "is under 8 bytes, too short to be told from other text",
            length if length > MAX_VALUE_BYTES => "is over 16 KiB",
            _ if text.contains(char::is_control) => "has a control character, which no header can",
            _ => return Ok(Self(text.into())),
        };
        Err(Error::Invalid(format!(
            "the value of the secret {name} {problem}"
        )))
    }

    pub(crate) fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

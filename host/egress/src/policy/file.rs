//! A policy as a TOML file.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::{NonZeroU32, NonZeroU64};
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use toml::Spanned;

use super::{Grant, Limits, Policy};
use crate::event::printable;
use crate::{Error, Result};

const MAX_FILE_BYTES: usize = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    allow: Vec<Spanned<String>>,
    secrets: Vec<Spanned<String>>,
    hosts: BTreeMap<String, Spanned<toml::Value>>,
    limits: FileLimits,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FileLimits {
    connections: Option<Spanned<u32>>,
    rate: Option<NonZeroU32>,
    bytes: Option<Spanned<toml::Value>>,
    bandwidth: Option<Spanned<toml::Value>>,
}

impl Policy {
    /// Reads the `bytes` of the file at `path`. `value_of` gives the value of each secret it names.
    pub fn parse(
        path: &Path,
        bytes: &[u8],
        value_of: impl Fn(&str) -> std::result::Result<String, String>,
    ) -> Result<Self> {
        if bytes.len() > MAX_FILE_BYTES {
            let mib = MAX_FILE_BYTES >> 20;
            return Err(Error::Invalid(format!(
                "{path:?} is over the limit of {mib} MiB"
            )));
        }
        let text =
            keiki_text::decode(bytes).map_err(|why| Error::Invalid(format!("{path:?}: {why}")))?;
        let blame = |span: Range<usize>, problem: &dyn ToString| {
            let line = 1 + text
                .bytes()
                .take(span.start)
                .filter(|it| *it == b'\n')
                .count();
            let (path, problem) = (path.to_string_lossy(), printable(&problem.to_string()));
            Error::Invalid(format!("{}:{line}: {problem}", path.escape_debug()))
        };
        let file: File = toml::from_str(&text).map_err(|error| {
            let hint = match text.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{a0}']) {
                true => "; the file has curly quotes or no-break spaces, so retype those",
                false => "",
            };
            blame(
                error.span().unwrap_or_default(),
                &format!("{}{hint}", error.message()),
            )
        })?;

        let mut policy = Self::default();
        for rule in &file.allow {
            (policy.allow(rule.as_ref())).map_err(|why| blame(rule.span(), &why))?;
        }
        for secret in &file.secrets {
            let mut add = || {
                let value =
                    value_of(secret.as_ref().parse::<Grant>()?.name()).map_err(Error::Invalid)?;
                policy.broker(secret.as_ref(), &value).map(drop)
            };
            add().map_err(|why: Error| blame(secret.span(), &why))?;
        }
        for (name, address) in &file.hosts {
            let parsed = address
                .as_ref()
                .as_str()
                .and_then(|it| it.trim().parse::<IpAddr>().ok());
            let problem =
                r#"expected a name and an address in quotes, as in "db.test" = "10.0.0.5""#;
            let parsed = parsed.ok_or_else(|| blame(address.span(), &problem))?;
            policy
                .pin(name, parsed)
                .map_err(|why| blame(address.span(), &why))?;
        }

        let (own, limits) = (&mut policy.limits, file.limits);
        if let Some(count) = limits.connections {
            if !(1..=Limits::MAX_CONNECTIONS).contains(count.as_ref()) {
                let problem = format!("expected 1 to {} connections", Limits::MAX_CONNECTIONS);
                return Err(blame(count.span(), &problem));
            }
            own.connections = count.into_inner();
        }
        let size = |value: Spanned<toml::Value>| {
            let number = value.as_ref().as_integer().map(|it| it.to_string());
            let text = number.as_deref().or(value.as_ref().as_str());
            keiki_text::parse_size(text.unwrap_or_default())
                .map_err(|why| blame(value.span(), &why))
        };
        own.rate = limits.rate.unwrap_or(own.rate);
        own.bytes = limits.bytes.map_or(Ok(own.bytes), size)?;
        own.bandwidth = limits
            .bandwidth
            .map(size)
            .transpose()?
            .and_then(NonZeroU64::new);
        Ok(policy)
    }
}

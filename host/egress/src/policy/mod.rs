//! What a sandbox may reach. Nothing here does any I/O.

pub(crate) mod address;
mod file;
pub(crate) mod host;
mod judge;
mod presets;
mod rule;
mod secret;
#[cfg(test)]
mod tests;
mod withheld;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::{NonZeroU32, NonZeroU64};

use serde::{Deserialize, Serialize};

use self::host::Host;
pub(crate) use self::judge::{Depth, Standing};
pub use self::rule::Rule;
pub use self::secret::Grant;
pub(crate) use self::secret::Value;
use crate::event::printable;
use crate::{Error, Result};

const MAX_RULES: usize = 10_000;
const MAX_GRANTS: usize = 256;

/// Rules, secrets and limits. The default admits nothing, and each rule only adds.
///
/// Its serialized form leaves out the secrets' values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    rules: Vec<Rule>,
    grants: Vec<Grant>,
    #[serde(skip)]
    values: BTreeMap<String, Value>,
    pins: BTreeMap<String, IpAddr>,
    withheld: withheld::Withheld,
    /// How much the sandbox may use.
    pub limits: Limits,
}

/// Bounds on one sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// The connections that are open at once, up to [`Self::MAX_CONNECTIONS`]. More are denied.
    pub connections: u32,
    /// The connections, lookups and denied requests in a second. More wait their turn.
    pub rate: NonZeroU32,
    /// The bytes both ways in all. Then every connection is cut.
    pub bytes: u64,
    /// The bytes both ways in a second.
    pub bandwidth: Option<NonZeroU64>,
}

impl Limits {
    /// What a monitor has room for, beside the connections of its owner.
    pub const MAX_CONNECTIONS: u32 = 900;
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 256,
            rate: const { NonZeroU32::new(500).unwrap() },
            bytes: 256 << 30,
            bandwidth: None,
        }
    }
}

impl Policy {
    /// Adds a [`Rule`], or a preset's: `pip`, `npm`, `cargo`, `apt` or `github`.
    pub fn allow(&mut self, rule: &str) -> Result<&mut Self> {
        for rule in presets::rules(rule.trim()).unwrap_or(&[rule]) {
            if self.rules.len() == MAX_RULES {
                return Err(Error::Invalid(format!(
                    "a policy has at most {MAX_RULES} rules"
                )));
            }
            self.rules.push(rule.parse()?);
        }
        Ok(self)
    }

    /// Has the proxy put `value` in place of a stand-in, in the requests that a [`Grant`] names.
    /// That admits its host, unless a rule already says what may be asked there.
    pub fn broker(&mut self, grant: &str, value: &str) -> Result<&mut Self> {
        let grant: Grant = grant.parse()?;
        let (name, value) = (grant.name().to_owned(), Value::new(grant.name(), value)?);
        if !self.grants.contains(&grant) {
            if self.grants.len() == MAX_GRANTS {
                return Err(Error::Invalid(format!(
                    "a policy has at most {MAX_GRANTS} secrets"
                )));
            }
            self.grants.push(grant);
        }
        self.values.insert(name, value);
        Ok(self)
    }

    /// As [`broker`](Self::broker), for somebody who may neither widen this policy nor touch the
    /// secrets of its `owner`, from whose policy it was copied.
    pub fn broker_within(&mut self, owner: &Self, grant: &str, value: &str) -> Result<&mut Self> {
        let parsed: Grant = grant.parse()?;
        let (name, place) = (parsed.name(), parsed.host.with_port(parsed.port));
        let problem = if owner.values.contains_key(name) {
            "the operator has a secret of that name".into()
        } else if parsed.host.name().is_none() {
            // A grant for an address would also lift the guard on this machine's own.
            "its host must be a name".into()
        } else if owner.admit(&parsed.host, parsed.port).is_err() {
            format!("the operator's policy does not admit its host; --allow {place} would")
        } else {
            return self.broker(grant, value);
        };
        Err(Error::Invalid(format!(
            "cannot use the secret {name}: {problem}"
        )))
    }

    /// Has `name` lead to `address`, private or not, without a lookup. A rule must still admit the
    /// name.
    pub fn pin(&mut self, name: &str, address: IpAddr) -> Result<&mut Self> {
        let Ok(Host::Name(name)) = name.trim().parse() else {
            return Err(Error::Invalid(format!(
                "`{}` is not a host's name",
                printable(name)
            )));
        };
        self.pins.insert(name, address.to_canonical());
        Ok(self)
    }

    /// Drops the secrets that have no value, as those of a stored policy do. Their hosts stay
    /// admitted, and they are returned.
    pub fn drop_unfilled(&mut self) -> Vec<Grant> {
        let is_unfilled = |it: &mut Grant| !self.values.contains_key(it.name());
        let dropped = Vec::from_iter(self.grants.extract_if(.., is_unfilled));
        for Grant { host, port, .. } in &dropped {
            if self.admit(host, *port).is_err() {
                self.rules.extend(host.with_port(*port).parse());
            }
        }
        dropped
    }

    /// The rules, with the presets spelt out.
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The secrets.
    pub fn grants(&self) -> &[Grant] {
        &self.grants
    }

    /// The names that have been [pinned](Self::pin), with their addresses.
    pub fn pins(&self) -> &BTreeMap<String, IpAddr> {
        &self.pins
    }

    /// Whether it admits nothing.
    pub fn is_offline(&self) -> bool {
        self.rules.is_empty() && self.grants.is_empty()
    }

    /// Whether the proxy may open TLS, so that the guest must trust its [`Authority`](crate::Authority).
    pub fn opens_tls(&self) -> bool {
        !self.grants.is_empty() || self.rules.iter().any(Rule::reads_requests)
    }

    /// The name of a secret whose value is somewhere in `bytes`.
    pub fn secret_in(&self, bytes: &[u8]) -> Option<&str> {
        let is_in =
            |value: &Value| memchr::memmem::find(bytes, value.reveal().as_bytes()).is_some();
        let found = self.values.iter().find(|(_, value)| is_in(value));
        found.map(|(name, _)| name.as_str())
    }

    pub(crate) fn pinned(&self, host: &Host) -> Option<IpAddr> {
        self.pins.get(host.name()?).copied()
    }

    /// The secrets that may go there.
    pub(crate) fn secrets_for(&self, host: &Host, port: u16) -> Vec<(&Grant, &Value)> {
        let grants = (self.grants.iter()).filter(|it| (&it.host, it.port) == (host, port));
        grants
            .filter_map(|it| Some((it, self.values.get(it.name())?)))
            .collect()
    }
}

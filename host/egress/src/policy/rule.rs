//! One rule, as people write it: `[METHOD,... ][SCHEME://]HOST[:PORT[-PORT]][/PATH]`.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::address;
use super::host::Host;
use crate::event::printable;
use crate::{Error, Result};

const MAX_RULE_BYTES: usize = 2048;
const ANY_PORT: RangeInclusive<u16> = 1..=u16::MAX;

/// Something that a guest may reach, such as `*.example.com:443`, `10.0.0.0/8`, `public` or
/// `GET,HEAD https://example.com/docs/`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Rule {
    pub(super) hosts: Hosts,
    pub(super) ports: RangeInclusive<u16>,
    /// Empty for any.
    methods: Vec<String>,
    /// Empty for any.
    path: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Hosts {
    /// Every name, and every public address.
    Public,
    Name(String),
    /// The names that end in this, which begins with a dot.
    Beneath(String),
    Range(IpNet),
}

impl Rule {
    pub(super) fn covers(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Public, Host::Name(_)) => true,
            (Hosts::Public, Host::Address(it)) => address::special(*it).is_none(),
            (Hosts::Name(own), Host::Name(name)) => own == name,
            (Hosts::Beneath(suffix), Host::Name(name)) => name.ends_with(suffix),
            (Hosts::Range(range), Host::Address(it)) => address::names(*range, *it),
            _ => false,
        }
    }

    /// Whether only some HTTP requests pass.
    pub(super) fn reads_requests(&self) -> bool {
        !self.methods.is_empty() || !self.path.is_empty()
    }

    /// A prefix ends where a segment does, so `/a` admits `/a/b` and not `/ab`.
    pub(super) fn admits_request(&self, method: &str, path: &str) -> bool {
        let is_within =
            |rest: &str| rest.is_empty() || rest.starts_with('/') || self.path.ends_with('/');
        (self.methods.is_empty() || self.methods.iter().any(|it| it == method))
            && (self.path.is_empty()
                || (path.strip_prefix(&self.path).is_some_and(is_within) && !climbs(path)))
    }

    fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        if text.len() > MAX_RULE_BYTES {
            return Err("it is over 2,048 bytes");
        }
        let (methods, rest) = text.rsplit_once(char::is_whitespace).unwrap_or(("", text));
        let methods = methods.split([',', ' ', '\t']).filter(|it| !it.is_empty());
        let methods = Vec::from_iter(methods.map(str::to_owned));
        if !methods.iter().all(|it| is_method(it)) {
            return Err(
                "only methods in capitals, such as GET, may come before the host; give one rule at a time",
            );
        }
        let (usual_ports, rest) = match rest.split_once("://").filter(|it| !it.0.contains('/')) {
            None => (ANY_PORT, rest),
            Some((scheme, rest)) => match &*scheme.to_ascii_lowercase() {
                "http" | "ws" => (80..=80, rest),
                "https" | "wss" => (443..=443, rest),
                _ => return Err("a scheme is http or https; for others, write HOST:PORT"),
            },
        };
        let (hosts, rest) = split_hosts(rest)?;
        let (ports, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        if path.contains(['?', '#', '*'])
            || climbs(path)
            || !path.bytes().all(|it| it.is_ascii_graphic())
        {
            return Err("a path is a plain prefix in ASCII, with no query, star or `..`");
        }
        Ok(Self {
            hosts: parse_hosts(hosts)?,
            ports: if ports.is_empty() {
                usual_ports
            } else {
                parse_ports(ports)?
            },
            methods,
            path: if path == "/" { "" } else { path }.into(),
        })
    }
}

pub(super) fn is_method(word: &str) -> bool {
    word.starts_with(|it: char| it.is_ascii_uppercase())
        && word.bytes().all(|it| it.is_ascii_uppercase() || it == b'-')
}

/// Whether some server would take a segment of `path` for its parent, after decoding it as often
/// as a chain of them might.
pub(super) fn climbs(path: &str) -> bool {
    let decode = |text: String, _| percent_decode_str(&text).decode_utf8_lossy().into_owned();
    let decoded = (0..3).fold(path.to_owned(), decode);
    let is_parent = |segment: &str| {
        (segment.strip_prefix("..")).is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
    };
    decoded.split(['/', '\\']).any(is_parent)
}

/// The hosts, and what follows them.
fn split_hosts(text: &str) -> std::result::Result<(&str, &str), &'static str> {
    if let Some(inside) = text.strip_prefix('[') {
        return inside.split_once(']').ok_or("a `]` is missing");
    }
    if text.parse::<IpAddr>().is_ok() || text.parse::<IpNet>().is_ok() {
        return Ok((text, ""));
    }
    let (host, rest) = text.split_at(text.find([':', '/']).unwrap_or(text.len()));
    let prefix = rest
        .strip_prefix('/')
        .and_then(|it| it.split([':', '/']).next());
    let is_length = |it: &&str| !it.is_empty() && it.bytes().all(|it| it.is_ascii_digit());
    Ok(match prefix.filter(is_length) {
        Some(length) if host.parse::<IpAddr>().is_ok() => {
            text.split_at(host.len() + 1 + length.len())
        }
        _ => (host, rest),
    })
}

fn parse_hosts(text: &str) -> std::result::Result<Hosts, &'static str> {
    if text.contains('/') {
        let range: IpNet = text
            .parse()
            .map_err(|_| "a range is an address and a length, such as 10.0.0.0/8")?;
        return match range == range.trunc() {
            true => Ok(Hosts::Range(range)),
            false => Err("the address of a range has no bits beyond its length, as in 10.0.0.0/8"),
        };
    }
    if text.eq_ignore_ascii_case("public") {
        return Ok(Hosts::Public);
    }
    let parent = text.strip_prefix("*.");
    let name = parent.unwrap_or(text);
    if name.contains('*') || name.starts_with('.') {
        return Err("a wildcard is a leading `*.`, as in *.example.com; `public` admits any name");
    }
    match (name.parse()?, parent) {
        (Host::Name(name), Some(_)) => Ok(Hosts::Beneath(format!(".{name}"))),
        (Host::Name(name), None) if name == "public" => Ok(Hosts::Public),
        (Host::Name(name), None) => Ok(Hosts::Name(name)),
        (Host::Address(it), None) if name.parse::<IpAddr>().is_ok() => Ok(Hosts::Range(it.into())),
        (Host::Address(_), _) => Err("write an address as four decimal numbers, such as 10.0.0.1"),
    }
}

fn parse_ports(text: &str) -> std::result::Result<RangeInclusive<u16>, &'static str> {
    let parse = || {
        let ports = text.strip_prefix(':')?;
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        Some(first.parse().ok()?..=last.parse().ok()?)
            .filter(|it| *it.start() > 0 && !it.is_empty())
    };
    parse().ok_or("a port is from 1 to 65535, and a range of them is like 8000-8099")
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // A URL that was pasted may hold a password, which is not repeated.
        let (_, shown) = text.rsplit_once('@').unwrap_or(("", text));
        Self::parse(text.trim()).map_err(|why| {
            Error::Invalid(format!("cannot use the rule `{}`: {why}", printable(shown)))
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.methods.is_empty() {
            write!(f, "{} ", self.methods.join(","))?;
        }
        match &self.hosts {
            Hosts::Public => f.write_str("public")?,
            Hosts::Name(name) => f.write_str(name)?,
            Hosts::Beneath(suffix) => write!(f, "*{suffix}")?,
            Hosts::Range(range @ IpNet::V4(_)) => write!(f, "{range}")?,
            Hosts::Range(range @ IpNet::V6(_)) => write!(f, "[{range}]")?,
        }
        match (self.ports.start(), self.ports.end()) {
            _ if self.ports == ANY_PORT => {}
            (first, last) if first == last => write!(f, ":{first}")?,
            (first, last) => write!(f, ":{first}-{last}")?,
        }
        f.write_str(&self.path)
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl TryFrom<String> for Rule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

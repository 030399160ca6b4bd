//! A policy's answers: to a lookup, a connection, the address that it leads to, and a request.

use std::net::IpAddr;

use super::host::Host;
use super::rule::{Hosts, Rule, climbs, is_method};
use super::{Policy, address};
use crate::event::Objection;

const NO_RULE: &str = "no rule admits it";

/// How far the proxy reads a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Depth {
    /// Only the server name of TLS.
    Tunnel,
    /// Plain HTTP too, whose Host header chooses among a server's sites as that name does.
    PlainHttp,
    /// All HTTP, for which TLS is opened.
    AllHttp,
}

/// What an address is to this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Foreign,
    Own,
    /// Its own, and with the port of keiki's API.
    Api,
}

impl Policy {
    pub(crate) fn admit_lookup(&self, host: &Host) -> Result<(), Objection> {
        self.withheld.check(host, None)?;
        match self.rules.iter().any(|it| it.covers(host))
            || self.grants.iter().any(|it| it.host == *host)
        {
            true => Ok(()),
            false => Err(Objection::denied(NO_RULE).admitted_by(host.to_string())),
        }
    }

    pub(crate) fn admit(&self, host: &Host, port: u16) -> Result<Depth, Objection> {
        self.withheld.check(host, None)?;
        if self
            .grants
            .iter()
            .any(|it| (&it.host, it.port) == (host, port))
        {
            return Ok(Depth::AllHttp);
        }
        let depth = |rule: &Rule| match host {
            _ if rule.reads_requests() => Depth::AllHttp,
            Host::Name(_) if port == 80 => Depth::PlainHttp,
            _ => Depth::Tunnel,
        };
        self.matching(host, port).map(depth).min().ok_or_else(|| {
            let block = match host {
                Host::Address(it) => address::special(*it),
                Host::Name(_) => None,
            };
            let reason = block.map_or(NO_RULE.into(), |it| format!("it is {} address", it.kind));
            Objection::denied(reason).admitted_by(host.with_port(port))
        })
    }

    /// For a `host` that has been admitted, and turns out to be at `address`.
    pub(crate) fn admit_address(
        &self,
        host: &Host,
        address: IpAddr,
        port: u16,
        standing: Standing,
    ) -> Result<(), Objection> {
        self.withheld.check(host, Some(address))?;
        let bare = Host::Address(address::reached(address));
        let is_single = |rule: &Rule| matches!(rule.hosts, Hosts::Range(it) if it.prefix_len() == it.max_prefix_len());
        let is_given = self.pinned(host) == Some(address)
            || (self.grants.iter()).any(|it| (&it.host, it.port) == (host, port) && *host == bare);
        let mut rules = self.matching(&bare, port);
        let (is_named, what) = match (standing, address::special(address)) {
            (Standing::Api, _) => (
                rules.any(|it| is_single(it) && it.ports.len() == 1),
                "keiki's own API".into(),
            ),
            (_, Some(block)) => (
                is_given || rules.next().is_some(),
                format!("{} address", block.kind),
            ),
            (Standing::Own, None) => (is_given || rules.any(is_single), "this machine".into()),
            (Standing::Foreign, None) => return Ok(()),
        };
        match is_named {
            true => Ok(()),
            false => Err(
                Objection::denied(format_args!("it leads to {address}, {what}"))
                    .admitted_by(bare.with_port(port)),
            ),
        }
    }

    /// `is_redirected` says that a header asks the server for another method or path.
    pub(crate) fn admit_request(
        &self,
        (host, port): (&Host, u16),
        (method, path): (&str, &str),
        is_redirected: bool,
    ) -> Result<(), Objection> {
        self.admit(host, port)?;
        let rules = Vec::from_iter(self.matching(host, port));
        if rules.is_empty() || rules.iter().any(|it| !it.reads_requests()) {
            return Ok(());
        }
        let (place, denied) = (host.with_port(port), Objection::denied);
        Err(
            match rules.iter().any(|it| it.admits_request(method, path)) {
                _ if is_redirected => {
                    denied("a header overrides its method or path").admitted_by(place)
                }
                true => return Ok(()),
                false if climbs(path) => denied("its path has a `..`").admitted_by(place),
                false if !is_method(method) => denied(NO_RULE).admitted_by(place),
                false => {
                    denied(NO_RULE).admitted_by(format!("{method} {place}{}", plain_start(path)))
                }
            },
        )
    }

    fn matching(&self, host: &Host, port: u16) -> impl Iterator<Item = &Rule> {
        (self.rules.iter()).filter(move |it| it.ports.contains(&port) && it.covers(host))
    }
}

/// The segments of a guest's path up to the first that would be unsafe to paste into a shell.
fn plain_start(path: &str) -> &str {
    const MAX_BYTES: usize = 200;
    let is_plain = |(index, byte): &(usize, u8)| {
        *index < MAX_BYTES && (byte.is_ascii_alphanumeric() || b"/._-~%@+:".contains(byte))
    };
    match path.bytes().enumerate().find(|it| !is_plain(it)) {
        _ if !path.starts_with('/') => "",
        None => path,
        Some((index, _)) => path.split_at(index).0.trim_end_matches(|it| it != '/'),
    }
}

//! What a sandbox's own user takes away from a policy that somebody else has set.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::host::Host;
use super::rule::Hosts;
use super::{MAX_RULES, Policy, Rule, address};
use crate::event::Objection;
use crate::{Error, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Withheld {
    denied: Vec<Rule>,
    excepted: Vec<Rule>,
}

impl Policy {
    /// Refuses the `denied` hosts and ranges whatever the rules admit, unless they are also
    /// `excepted`. An exception admits nothing by itself. `0.0.0.0/0` stands for everything.
    pub fn withhold(&mut self, denied: &[&str], excepted: &[&str]) -> Result<&mut Self> {
        if denied.len() + excepted.len() > MAX_RULES {
            return Err(Error::Invalid(format!(
                "a policy has at most {MAX_RULES} rules"
            )));
        }
        let parse = |rules: &[&str]| rules.iter().map(|it| it.parse()).collect::<Result<_>>();
        self.withheld = Withheld {
            denied: parse(denied)?,
            excepted: parse(excepted)?,
        };
        Ok(self)
    }
}

impl Withheld {
    /// Until its `address` is known, a name passes if some address would be excepted.
    pub(super) fn check(
        &self,
        host: &Host,
        address: Option<IpAddr>,
    ) -> std::result::Result<(), Objection> {
        let address = match host {
            Host::Address(it) => Some(*it),
            Host::Name(_) => address,
        };
        let holds = |range: IpNet, if_unknown| {
            range.prefix_len() == 0
                || address.map_or(if_unknown, |it| range.contains(&address::reached(it)))
        };
        let any = |rules: &[Rule], if_unknown| {
            rules.iter().any(|rule| match rule.hosts {
                Hosts::Range(range) => holds(range, if_unknown),
                _ => rule.covers(host),
            })
        };
        match any(&self.denied, false) && !any(&self.excepted, true) {
            true => Err(Objection::denied("the sandbox's own settings deny it")),
            false => Ok(()),
        }
    }
}

//! A sandbox's way out: what it may reach, and what its guest must know for that.

use std::ffi::OsString;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use keiki_egress::{Direct, Event, Observer, Policy, Setup, Uplink};
use keiki_protocol::{Exec, Request};
use keiki_toolchain::fingerprint;

use crate::running::ANSWER_TIME;
use crate::session::Answer;
use crate::{Error, Result, Sandbox};

const _: () = assert!(keiki_vmm::SWITCHBOARD_PORT == keiki_protocol::EGRESS_PORT);

/// A sandbox's network. What is not given is as its snapshot has it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Network {
    /// What the guest may reach. A template's clone may reach nothing. A stored snapshot keeps its
    /// policy, but not its secrets.
    pub policy: Option<Arc<Policy>>,
    /// How the host reaches it, if not as [`Uplink::from_env`] says.
    pub uplink: Option<Arc<Uplink>>,
    /// Hears of every connection and every denial.
    pub observer: Option<Observer>,
}

impl From<Policy> for Network {
    fn from(policy: Policy) -> Self {
        Self {
            policy: Some(policy.into()),
            ..Self::default()
        }
    }
}

impl Network {
    /// This, with what it does not give taken from `other`.
    pub(crate) fn or(&self, other: &Self) -> Self {
        Self {
            policy: self.policy.clone().or_else(|| other.policy.clone()),
            uplink: self.uplink.clone().or_else(|| other.uplink.clone()),
            observer: self.observer.clone().or_else(|| other.observer.clone()),
        }
    }
}

impl Sandbox {
    /// What the guest may reach.
    pub fn policy(&self) -> Arc<Policy> {
        self.gate.setup().policy.clone()
    }

    /// Changes that at once, and cuts the connections that it no longer admits. Jobs that start
    /// later have the stand-ins for its secrets.
    pub fn set_policy(&mut self, policy: Policy) -> Result<()> {
        self.set_network(&policy.into())
    }

    /// The first 100 different denials since a job's [`Output`](crate::Output), or this, last took them.
    pub fn take_denials(&mut self) -> Vec<Event> {
        self.gate.take_denials()
    }

    /// Waits for up to `time` while connections are still carrying bytes. A job that sends and exits
    /// leaves some on their way, which would be lost with its sandbox.
    pub fn settle_network(&mut self, time: Duration) {
        self.gate.settle(time);
    }

    pub(crate) fn network(&self) -> Network {
        let setup = self.gate.setup();
        Network {
            policy: Some(setup.policy.clone()),
            uplink: setup.uplink.clone(),
            observer: setup.observer.clone(),
        }
    }

    /// Takes on what `network` gives, and keeps the rest.
    pub(crate) fn set_network(&mut self, network: &Network) -> Result<()> {
        let Network {
            policy,
            uplink,
            observer,
        } = network.or(&self.network());
        let mut setup = Setup {
            policy: policy.unwrap_or_default(),
            uplink,
            authority: None,
            observer,
        };
        if !setup.policy.is_offline() {
            setup.uplink = Some(setup.uplink.map_or_else(usual_uplink, Ok)?);
            let authority = setup
                .policy
                .opens_tls()
                .then(|| self.origin.home.authority());
            setup.authority = authority.transpose()?;
            self.open_network(&setup)?;
        }
        self.wants_trust = !certificates(&setup).is_empty();
        self.gate.set(setup);
        Ok(())
    }

    /// For a guest that has just booted, so that even its denials explain themselves. With a kernel
    /// that cannot do this, only a policy is an error.
    pub(crate) fn offer_network(&mut self, setup: &Setup) -> Result<()> {
        match self.open_network(setup) {
            Err(Error::Invalid(_)) => Ok(()),
            opened => opened,
        }
    }

    /// Gives a guest that is to be frozen all that a clone is likely to need.
    pub(crate) fn warm_network(&mut self) -> Result<()> {
        self.offer_network(&Setup {
            uplink: Some(usual_uplink()?),
            authority: Some(self.origin.home.authority()?),
            ..Setup::default()
        })
    }

    /// Does nothing to a guest that has its carrier and the certificates already.
    fn open_network(&mut self, setup: &Setup) -> Result<()> {
        let certificates = certificates(setup);
        let marks = Vec::from_iter(certificates.iter().map(|it| fingerprint([it.as_str()])));
        if (self.trusted.as_ref()).is_some_and(|known| marks.iter().all(|it| known.contains(it))) {
            return Ok(());
        }
        self.wake()?;
        let certificates = certificates.concat();
        (self.session).tell(&Request::Network(keiki_protocol::Network { certificates }));
        match self.ask(&Request::Ping, ANSWER_TIME)? {
            Some(Answer::Pong) => self.trusted = Some(marks),
            Some(Answer::Declined(why)) => return Err(Error::Invalid(format!("the guest {why}"))),
            _ => return Err(self.give_up("the guest did not set up its network")),
        }
        Ok(())
    }

    /// Gives a job the stand-ins, and keeps the secrets themselves out of its environment.
    pub(crate) fn add_stand_ins(&self, request: &mut Request<'_>) -> Result<()> {
        let env = match request {
            Request::Exec(_, Exec { env, trust, .. }) => {
                *trust = self.wants_trust;
                env
            }
            Request::Cell(_, cell) => &mut cell.env,
            _ => return Ok(()),
        };
        let policy = self.policy();
        for grant in policy.grants() {
            let start = format!("{}=", grant.name());
            env.retain(|entry| !entry.starts_with(start.as_bytes()));
            env.push((start + &grant.stand_in()).into());
        }
        match env
            .iter()
            .find_map(|entry| Some((entry, policy.secret_in(entry)?)))
        {
            None => Ok(()),
            Some((entry, secret)) => Err(Error::Invalid(format!(
                "the variable {} holds the secret {secret}, which must not enter the guest",
                entry
                    .split(|it| *it == b'=')
                    .next()
                    .unwrap_or_default()
                    .escape_ascii()
            ))),
        }
    }
}

/// What a warm snapshot's interpreter has been told to trust, beside the home's authority.
pub(crate) fn company_authority() -> Option<OsString> {
    std::env::var_os(Uplink::CA_VARIABLE)
}

fn certificates(setup: &Setup) -> Vec<String> {
    let own = setup.authority.iter().map(|it| it.certificate().to_owned());
    let all = own.chain(setup.uplink.iter().map(|it| it.certificates()));
    all.filter(|it| !it.is_empty()).collect()
}

fn usual_uplink() -> Result<Arc<Uplink>> {
    static USUAL: OnceLock<Arc<Uplink>> = OnceLock::new();
    if let Some(uplink) = USUAL.get() {
        return Ok(uplink.clone());
    }
    let uplink = Uplink::from_env(Direct)?;
    Ok(USUAL.get_or_init(|| uplink.into()).clone())
}

//! The options that give a sandbox a network.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use keiki_emulator::{Errand, Outside, run_errand};
use keiki_sandbox::Network;
use keiki_sandbox::egress::{Direct, Event, Grant, Observer, Policy, Route, Uplink, Verdict};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::carried::Files;
use crate::notice;

/// The different denials and failures that are told on standard error.
const MAX_NOTICES: usize = 100;

pub(crate) const OUTSIDE: Outside = Outside {
    resolve: |name| Direct.resolve(name),
    is_own: |address| Direct.is_own(address),
};

#[derive(Default, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Network")]
pub(crate) struct Args {
    /// Admit a host, *.domain, range, 'GET host/path', pip, npm, cargo, apt, github or public, with
    /// an optional :PORT; may be repeated [default: no network]
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Send your variable NAME to HOST alone, while the guest holds a stand-in; may be repeated
    #[arg(long, value_name = "NAME@HOST")]
    secret: Vec<String>,
    /// Take rules, secrets and limits from a TOML file; `keiki run` follows its changes
    #[arg(long, value_name = "FILE")]
    pub(crate) policy: Option<PathBuf>,
    /// Have an admitted name lead to this address; may be repeated
    #[arg(long, value_name = "NAME:ADDRESS", value_parser = pin)]
    add_host: Vec<(String, IpAddr)>,
}

// For the commands that end; a service's connections are in its audit log.
#[derive(Default, clap::Args)]
#[group(skip)]
pub(crate) struct Log {
    /// Add a line of JSON to FILE for each connection and each denial
    #[arg(
        id = "network_log",
        long = "network-log",
        value_name = "FILE",
        help_heading = "Network"
    )]
    pub(crate) path: Option<PathBuf>,
}

/// The variables that secrets come from: those that a job was given, and else the caller's own.
#[derive(Default)]
pub(crate) struct Values(pub(crate) BTreeMap<OsString, OsString>);

impl Values {
    fn get(&self, name: &str) -> Result<String, String> {
        let value = self
            .0
            .get(std::ffi::OsStr::new(name))
            .cloned()
            .or_else(|| std::env::var_os(name));
        let value = value
            .ok_or_else(|| format!("the variable {name} is not set, so the secret has no value"))?;
        value
            .into_string()
            .map_err(|_| format!("the variable {name} is not UTF-8"))
    }
}

impl Args {
    /// `file` is what `--policy` holds. Rules replace a `saved` policy, and all else adds to it.
    pub(crate) fn policy(
        &self,
        file: Option<&[u8]>,
        saved: Option<&Policy>,
        values: &Values,
    ) -> Result<Policy> {
        let mut policy = match self.policy.as_ref().zip(file) {
            Some((path, bytes)) => Policy::parse(path, bytes, |name| values.get(name))?,
            None => saved
                .filter(|_| self.allow.is_empty())
                .cloned()
                .unwrap_or_default(),
        };
        let unfilled = policy.drop_unfilled();
        for rule in &self.allow {
            policy.allow(rule)?;
        }
        for grant in &self.secret {
            let value = values
                .get(grant.parse::<Grant>()?.name())
                .map_err(|why| anyhow!(why))?;
            policy.broker(grant, &value)?;
        }
        for (name, address) in &self.add_host {
            policy.pin(name, *address)?;
        }
        for grant in unfilled
            .iter()
            .filter(|it| !policy.grants().contains(it) && !is_relaunched())
        {
            notice(format_args!(
                "a snapshot holds no secrets; --secret {grant} gives it that one again"
            ));
        }
        Ok(policy)
    }

    /// For a command with no snapshot and no variables of its own.
    pub(crate) fn read_policy(&self, files: &mut Files) -> Result<Policy> {
        let text = self.policy.as_ref().map(|it| files.read(it)).transpose()?;
        self.policy(text.as_deref(), None, &Values::default())
    }

    /// Whether the emulated host needs a way out.
    pub(crate) fn reaches_out(&self, policy: &Policy) -> Option<Outside> {
        (!policy.is_offline() || self.policy.is_some()).then_some(OUTSIDE)
    }

    /// Opens what it can fail on. Also returns the directory that it writes in.
    pub(crate) fn network(&self, policy: Policy, log: &Log) -> Result<(Network, Option<PathBuf>)> {
        let open = |path: &PathBuf| {
            let file = File::options().append(true).create(true).open(path);
            file.with_context(|| format!("cannot write the network log to {path:?}"))
        };
        let file = log.path.as_ref().map(open).transpose()?;
        let whole = log.path.as_ref().and_then(|it| it.canonicalize().ok());
        let directory = whole
            .filter(|it| it.is_file())
            .and_then(|it| Some(it.parent()?.into()));
        let uplink = self.reaches_out(&policy).map(|_| uplink()).transpose()?;
        if uplink.is_some() {
            make_room_for_connections();
        }
        let mut network = Network::from(policy);
        (network.uplink, network.observer) = (uplink.map(Arc::new), Some(observer(file)));
        Ok((network, directory))
    }
}

pub(crate) fn uplink() -> Result<Uplink> {
    Ok(match keiki_emulator::has_outside() {
        true => Uplink::from_env(ByErrand)?,
        false => Uplink::from_env(Direct)?,
    })
}

/// A busy connection has six descriptors, and the usual limit is 1,024.
fn make_room_for_connections() {
    const WANTED: u64 = 8192;
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit
        .current
        .map(|it| it.max(WANTED).min(limit.maximum.unwrap_or(u64::MAX)));
    // If this fails, only the connections beyond the old limit do.
    let _ = setrlimit(Resource::Nofile, limit);
}

/// Whether the process outside has said all this already.
fn is_relaunched() -> bool {
    keiki_emulator::has_outside()
}

fn observer(log: Option<File>) -> Observer {
    let state = Mutex::new((log, Vec::<Event>::new()));
    Observer::new(move |event| {
        let (log, told) = &mut *state.lock().unwrap_or_else(PoisonError::into_inner);
        let line = || format!("{}\n", serde_json::json!(event));
        if let Some(Err(error)) = log.as_mut().map(|file| file.write_all(line().as_bytes())) {
            notice(format_args!(
                "cannot write the network log, which ends here: {error}"
            ));
            *log = None;
        }
        if event.verdict != Verdict::Allowed
            && told.len() < MAX_NOTICES
            && !told.iter().any(|it| it.repeats(event))
        {
            notice(event);
            told.push(event.clone());
        }
    })
}

/// The network of the machine around the emulated host.
struct ByErrand;

impl Route for ByErrand {
    fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        Ok(run_errand(&Errand::Resolve(name.into()))?.0)
    }

    fn is_own(&self, address: IpAddr) -> bool {
        run_errand(&Errand::IsOwn(address)).map_or(true, |it| it.0)
    }

    fn connect(&self, address: SocketAddr, time: Duration) -> io::Result<TcpStream> {
        run_errand(&Errand::Connect(address, time)).map(|((), stream)| stream)
    }
}

fn pin(text: &str) -> Result<(String, IpAddr), &'static str> {
    let parse = |(name, address): (&str, &str)| {
        Some((name.into(), address.trim_matches(['[', ']']).parse().ok()?))
    };
    (text.split_once([':', '=']).and_then(parse))
        .ok_or("expected a name and an address, such as db.test:10.0.0.5")
}

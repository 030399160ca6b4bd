//! `keiki serve`.

use std::io;
use std::net::TcpListener;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use keiki_emulator::{Errand, Placement, run_errand};
use keiki_sandbox::recipe::Base;
use keiki_sandbox::{Home, Network, Recipe, Template};
use keiki_service::{Keys, NodeName, Quotas, Root, Settings};

use crate::carried::Files;
use crate::door::{self, FIRST_TENANT};
use crate::host::{self, Emulation, Needs};
use crate::signals::Signals;
use crate::{network, notice, progress, systemd, units};

const EMULATED_MEMORY_BYTES: u64 = 8 << 30;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    host: host::Flag,
    #[command(flatten)]
    door: door::Args,
    /// Tell clients that sandboxes are at PORT-ID.NAME
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// Keep these templates warm, after building a stock one or pulling an IMAGE if need be; the
    /// first is the default
    #[arg(
        long,
        value_name = "NAME[=IMAGE],...",
        value_parser = template,
        value_delimiter = ',',
        default_value = "python,base,code-interpreter-v1"
    )]
    template: Vec<(String, Option<String>)>,
    /// The clones of each template in use to keep ready
    #[arg(long, value_name = "N", default_value_t = 4)]
    pool: usize,
    /// And the most to keep ready while they are in demand
    #[arg(long, value_name = "N", default_value_t = 32)]
    max_pool: usize,
    /// Let tenants, or this one, have workspaces beneath DIR; may be repeated
    #[arg(long, value_name = "[TENANT=]DIR", value_parser = root)]
    workspace_root: Vec<Root>,
    /// Let tenants build templates from this registry's images, such as docker.io; may be repeated
    #[arg(long, value_name = "HOST")]
    registry: Vec<String>,
    /// Also admit the keys in DIR, which has a file for each tenant with a key on each line
    #[arg(long, value_name = "DIR")]
    keys: Option<PathBuf>,
    /// Be the node of this name behind a gateway
    #[arg(long, value_name = "NAME")]
    node: Option<NodeName>,
    /// Remove audit records that are older than this [default: never]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    audit_retention: Option<Duration>,

    /// Its live sandboxes
    #[arg(
        long,
        value_name = "N",
        default_value_t = 1000,
        help_heading = "Each tenant"
    )]
    max_sandboxes: usize,
    /// The RAM of their machines together, used or not
    #[arg(long, value_name = "SIZE", default_value = "1T", value_parser = units::size, help_heading = "Each tenant")]
    max_memory: u64,
    /// Its paused sandboxes, snapshots, artifacts, uploads and templates on disk
    #[arg(long, value_name = "SIZE", default_value = "100G", value_parser = units::size, help_heading = "Each tenant")]
    max_storage: u64,
    /// Its requests in a second
    #[arg(
        long,
        value_name = "N",
        default_value = "5000",
        help_heading = "Each tenant"
    )]
    max_rate: NonZeroU32,
    /// The longest timeout of a sandbox
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = units::duration, help_heading = "Each tenant")]
    max_lifetime: Duration,

    #[command(flatten)]
    network: network::Args,
}

pub(crate) fn main(args: &Args, signals: &Signals) -> Result<u8> {
    systemd::take_up_cgroup();
    let (home, mut files) = (Home::from_env()?, Files::default());
    let placement = host::choose_to_serve(args.host.choice)?;
    let mut network = Network::from(args.network.read_policy(&mut files)?);
    let is_relaunched = host::has_carried_ports();
    let listener = match is_relaunched {
        true => keiki_emulator::listener(0),
        false => TcpListener::bind(args.door.listen),
    };
    let listener = listener.with_context(|| format!("cannot listen on {}", args.door.listen))?;
    network.uplink = Some(
        network::uplink()?
            .guard_api(listener.local_addr()?.port())
            .into(),
    );
    let open = |(name, reference): &(String, Option<String>)| {
        progress::watch(signals, |build| match reference {
            Some(image) if !is_relaunched => {
                let template =
                    Template::build(&home, name, &Recipe::new(Base::Image(image.clone())), build)?;
                template.store().map(|()| template)
            }
            _ => Template::open_or_build(&home, name, build),
        })
    };
    let templates = args
        .template
        .iter()
        .map(open)
        .collect::<Result<Vec<_>, _>>()?;
    let machine = templates.first().context("there is no template")?.machine();
    let keys = Keys::new(&home);
    if keys.is_new() && args.keys.is_none() {
        notice(format_args!(
            "made the first API key, which is not shown again: {}",
            keys.create(FIRST_TENANT)?
        ));
    }
    if placement != Placement::Here {
        let needs = Needs {
            env: files.into_carried(),
            listeners: vec![Arc::new(listener)],
            outside: Some(network::OUTSIDE),
            emulation: Emulation {
                memory_bytes: Some(EMULATED_MEMORY_BYTES),
                ..Emulation::default()
            },
            ..Needs::new(&home, &machine)
        };
        return Ok(host::delegate(&placement, needs, signals)?.unwrap_or_default());
    }

    for template in &templates {
        progress::watch(signals, |build| template.warm(&template.machine(), build))?;
    }
    host::warn_of(&home.jail_gaps()?);
    let announce = args.door.open(&listener)?;
    keiki_service::serve(
        args.settings(home, network),
        listener,
        announce,
        signals.waiter()?,
    )?;
    Ok(0)
}

impl Args {
    fn settings(&self, home: Home, network: Network) -> Settings {
        Settings {
            home,
            node: self.node.clone(),
            keys: self.keys.clone(),
            tls: self.door.tls(),
            domain: self.domain.clone(),
            templates: self.template.iter().map(|it| it.0.clone()).collect(),
            pool: self.pool..=self.max_pool.max(self.pool),
            roots: self.workspace_root.clone(),
            registries: self.registry.clone(),
            network,
            quotas: Quotas {
                sandboxes: self.max_sandboxes,
                memory_bytes: self.max_memory,
                storage_bytes: self.max_storage,
                rate: self.max_rate,
                lifetime: self.max_lifetime,
            },
            operator: self.door.operator.clone(),
            audit_retention: self.audit_retention,
            read_file,
        }
    }
}

fn template(text: &str) -> keiki_sandbox::Result<(String, Option<String>)> {
    let (name, image) = text
        .split_once('=')
        .map_or((text, None), |it| (it.0, Some(it.1.into())));
    Template::check_name(name).map(|()| (name.into(), image))
}

fn root(text: &str) -> Result<Root, String> {
    let named = text.split_once('=').filter(|it| !it.0.contains('/'));
    let (tenant, path) = named.map_or((None, text), |it| (Some(it.0.to_owned()), it.1));
    match Path::new(path).canonicalize() {
        Ok(path) if path.is_dir() => Ok(Root { tenant, path }),
        Ok(_) => Err("it is not a directory".into()),
        Err(error) => Err(error.to_string()),
    }
}

/// The emulated host's share would give what it has cached of a key that has been revoked.
fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    match keiki_emulator::has_outside() {
        true => Ok(run_errand(&Errand::Read(path.into()))?.0),
        false => std::fs::read(path),
    }
}

//! `keiki mcp`.

use anyhow::Result;
use keiki_sandbox::{Home, Template, WorkspaceMode};

use crate::carried::Files;
use crate::host::{self, Needs};
use crate::run::{check_out_of_reach, workspace};
use crate::signals::Signals;
use crate::{network, progress};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("files")))]
pub(crate) struct Args {
    #[command(flatten)]
    host: host::Flag,
    /// The template to clone
    #[arg(long, value_name = "NAME", default_value = "python")]
    template: String,
    #[command(flatten)]
    workspace: workspace::Args,
    #[command(flatten)]
    network: network::Args,
}

pub(crate) fn main(args: &Args, signals: &Signals) -> Result<u8> {
    let (home, mut options, mut files) = (
        Home::from_env()?,
        args.workspace.options()?,
        Files::default(),
    );
    let placement = options
        .check()
        .map(|()| host::choose_to_serve(args.host.choice))??;
    let written = options
        .workspace
        .clone()
        .filter(|_| options.workspace_mode == WorkspaceMode::WriteThrough);
    written
        .iter()
        .try_for_each(|it| check_out_of_reach(&args.network.policy, it))?;
    let policy = args.network.read_policy(&mut files)?;
    let outside = args.network.reaches_out(&policy);
    (options.network, _) = args.network.network(policy, &network::Log::default())?;
    let template = progress::watch(signals, |build| {
        Template::open_or_build(&home, &args.template, build)
    })?;
    let machine = template.machine();
    let needs = Needs {
        writable: Vec::from_iter(written),
        env: files.into_carried(),
        stdin: true,
        outside,
        ..Needs::new(&home, &machine)
    };
    if let Some(status) = host::delegate(&placement, needs, signals)? {
        return Ok(status);
    }
    let snapshot = progress::watch(signals, |build| template.warm(&machine, build))?;
    host::warn_of(snapshot.jail_gaps());
    keiki_service::serve_mcp(&home, &template, snapshot, options, signals.waiter()?)?;
    Ok(0)
}

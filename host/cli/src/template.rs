//! `keiki template`.

use std::io::{self, Write};

use anyhow::Result;
use clap::Subcommand;
use keiki_emulator::{Choice, choose};
use keiki_sandbox::{Home, MAX_VCPUS, Recipe, Template};

use crate::host::{self, Emulation, Needs};
use crate::signals::Signals;
use crate::{notice, progress, units};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Build a template and its warm snapshot; what is cached is not built again
    Build(BuildArgs),
    /// List the templates that have been built
    #[command(visible_alias = "ls")]
    List,
    /// Remove templates, with their warm snapshots and the images that nothing else uses
    Rm {
        /// The templates' names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(clap::Args)]
pub(crate) struct BuildArgs {
    /// A stock template, or a new name for a variant of one
    #[arg(default_value = "python")]
    name: String,
    /// The stock template that a variant is made from
    #[arg(long, value_name = "NAME")]
    base: Option<String>,
    /// Python modules to import before the freeze, in place of the base's own
    #[arg(long, value_name = "MODULE,...", value_delimiter = ',')]
    preload: Option<Vec<String>>,
    /// The CPUs that its sandboxes get by default [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_VCPUS.into()))]
    cpus: Option<u8>,
    /// The RAM that its sandboxes get by default [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    memory: Option<u64>,
}

pub(crate) fn main(command: &Command, choice: Choice, signals: &Signals) -> Result<u8> {
    let home = Home::from_env()?;
    match command {
        Command::Build(args) => return build(&home, args, choice, signals),
        Command::List => list(&home)?,
        Command::Rm { names } => names
            .iter()
            .try_for_each(|name| Template::remove(&home, name))?,
    }
    Ok(0)
}

fn build(home: &Home, args: &BuildArgs, choice: Choice, signals: &Signals) -> Result<u8> {
    let placement = choose(choice)?;
    let mut recipe = Recipe::stock(args.base.as_ref().unwrap_or(&args.name));
    let named = |module: &&String| !module.trim().is_empty();
    recipe.preload = (args.preload.as_ref()).map(|modules| {
        modules
            .iter()
            .filter(named)
            .map(|module| module.trim().into())
            .collect()
    });
    recipe.cpus = args.cpus.unwrap_or(recipe.cpus);
    recipe.memory_bytes = args.memory.unwrap_or(recipe.memory_bytes);

    let template = progress::watch(signals, |build| {
        Template::build(home, &args.name, &recipe, build)
    })?;
    let needs = Needs {
        home,
        machine: &template.machine(),
        writable: Vec::new(),
        env: Vec::new(),
        emulation: Emulation::default(),
    };
    if let Some(status) = host::delegate(&placement, needs, signals)? {
        return Ok(status);
    }
    progress::watch(signals, |build| template.warm(&template.machine(), build))?;
    template.store()?;
    notice(format_args!("the template {} is ready", args.name));
    Ok(0)
}

fn list(home: &Home) -> Result<()> {
    let names = Template::list(home)?;
    let width = names.iter().map(String::len).fold("NAME".len(), usize::max);
    let mut table = format!("{:width$}  CPUS  MEMORY    IMAGE     PRELOAD\n", "NAME");
    for name in names {
        table += &match Template::open(home, &name) {
            Err(error) => format!("{name:width$}  {error}\n"),
            Ok(template) => format!(
                "{name:width$}  {:<4}  {:8}  {:8}  {}\n",
                template.machine().cpus,
                units::show_size(template.machine().memory_bytes),
                (template.image().metadata())
                    .map_or("missing".into(), |file| units::show_size(file.len())),
                template.preload().join(",")
            ),
        };
    }
    Ok(io::stdout().write_all(table.as_bytes())?)
}

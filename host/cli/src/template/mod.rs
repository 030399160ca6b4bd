//! `keiki template`.

mod args;

use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::Result;
use clap::Subcommand;
use keiki_emulator::{Choice, choose};
use keiki_sandbox::recipe::Base;
use keiki_sandbox::{Build, Cache, Foundation, Home, Recipe, Template};

use crate::carried::Files;
use crate::host::{self, Needs};
use crate::signals::Signals;
use crate::{network, notice, progress, units};

/// Carries a foundation into the emulated host, which reaches no registry and reads files slowly.
const FOUNDATION_VARIABLE: &str = "KEIKI_CARRIED_FOUNDATION";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Build a template and its warm snapshot; what is cached is not built again
    Build(Box<args::Args>),
    /// List the templates that have been built
    #[command(visible_alias = "ls")]
    List,
    /// Upload a template to an OCI registry
    Push {
        /// The template's name
        name: String,
        /// Where it goes, such as registry.example/team/plots:v1
        reference: String,
    },
    /// Make a template of an image in a registry, with the settings that it was pushed with
    Pull {
        /// Where it is, such as registry.example/team/plots:v1
        reference: String,
        /// The template's name
        name: String,
        #[command(flatten)]
        host: host::Flag,
    },
    /// Remove templates and their warm snapshots
    #[command(visible_alias = "rm")]
    Remove {
        /// The templates' names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Free the layers, kernels and warm snapshots that no template or snapshot uses
    Prune,
}

pub(crate) fn main(command: &Command, signals: &Signals) -> Result<u8> {
    let home = Home::from_env()?;
    match command {
        Command::Build(args) => {
            let caches = [args.pull, args.no_cache].map(cache);
            return build(
                &home,
                args.name(),
                &args.recipe()?,
                caches,
                (&args.network, &args.log),
                args.host.choice,
                signals,
            );
        }
        Command::List => list(&home)?,
        Command::Push { name, reference } => {
            let template = Template::open(&home, name)?;
            let digest = progress::watch(signals, |build| template.push(reference, build))?;
            writeln!(io::stdout(), "{digest}")?;
        }
        Command::Pull {
            reference,
            name,
            host,
        } => {
            let recipe = Recipe::new(Base::Image(reference.clone()));
            return build(
                &home,
                name,
                &recipe,
                [Cache::Refresh, Cache::Use],
                (&Default::default(), &Default::default()),
                host.choice,
                signals,
            );
        }
        Command::Remove { names } => names
            .iter()
            .try_for_each(|name| Template::remove(&home, name))?,
        Command::Prune => {
            let it = home.prune()?;
            notice(format_args!(
                "freed {} (layers: {}, kernels: {}, warm snapshots: {})",
                units::show_size(it.bytes),
                it.layers,
                it.kernels,
                it.warm_snapshots
            ));
        }
    }
    Ok(0)
}

/// Fetches a foundation, unless one has been carried here. Also returns the variable that carries it.
pub(crate) fn fetch_once(
    signals: &Signals,
    fetch: impl FnOnce(&Build<'_>) -> keiki_sandbox::Result<Foundation>,
) -> Result<(Foundation, (OsString, OsString))> {
    let foundation = match std::env::var(FOUNDATION_VARIABLE) {
        Ok(carried) if keiki_emulator::is_inside() => serde_json::from_str(&carried)?,
        _ => progress::watch(signals, fetch)?,
    };
    let carried = serde_json::to_string(&foundation)?;
    Ok((foundation, (FOUNDATION_VARIABLE.into(), carried.into())))
}

pub(crate) fn cache(is_refreshed: bool) -> Cache {
    if is_refreshed {
        Cache::Refresh
    } else {
        Cache::Use
    }
}

fn build(
    home: &Home,
    name: &str,
    recipe: &Recipe,
    [of_base, of_steps]: [Cache; 2],
    (access, log): (&network::Args, &network::Log),
    choice: Choice,
    signals: &Signals,
) -> Result<u8> {
    Template::check_name(name).and_then(|()| Foundation::check(recipe))?;
    let mut files = Files::default();
    let policy = access.read_policy(&mut files)?;
    let (outside, (network, log_directory)) =
        (access.reaches_out(&policy), access.network(policy, log)?);
    let (placement, _hold) = (choose(choice)?, home.hold_images()?);
    let (foundation, carried) = fetch_once(signals, |build| {
        Foundation::fetch(home, recipe, of_base, build)
    })?;
    let machine = foundation.machine(recipe);
    let needs = Needs {
        env: [files.into_carried(), vec![carried]].concat(),
        writable: log_directory.into_iter().collect(),
        outside,
        ..Needs::new(home, &machine)
    };
    if let Some(status) = host::delegate(&placement, needs, signals)? {
        return Ok(status);
    }
    for name in recipe.unused_build_args() {
        notice(format_args!(
            "warning: no ARG asks for the build argument {name:?}"
        ));
    }
    progress::watch(signals, |build| {
        let template = foundation.build(home, name, recipe, of_steps, &network, build)?;
        template.warm(&machine, build)?;
        template.store()
    })?;
    notice(format_args!("the template {name} is ready"));
    Ok(0)
}

fn list(home: &Home) -> Result<()> {
    let names = Template::list(home)?;
    let width = names.iter().map(String::len).fold("NAME".len(), usize::max);
    let mut table = format!(
        "{:width$}  CPUS  MEMORY    IMAGE     WARM        PRELOAD\n",
        "NAME"
    );
    for name in names {
        table += &match Template::open(home, &name) {
            Err(error) => format!("{name:width$}  {error}\n"),
            Ok(it) => format!(
                "{name:width$}  {:<4}  {:8}  {:8}  {:10}  {}\n",
                it.machine().cpus,
                units::show_size(it.machine().memory_bytes),
                it.image_bytes().map_or("missing".into(), units::show_size),
                if it.has_warm_interpreter() {
                    it.language().to_string()
                } else {
                    "-".into()
                },
                it.preload().join(",").escape_debug()
            ),
        };
    }
    Ok(io::stdout().write_all(table.as_bytes())?)
}

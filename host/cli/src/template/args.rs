//! The options of `keiki template build`, as a recipe. Each overrides or adds to a file's.

use std::path::{self, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{ArgGroup, value_parser};
use keiki_sandbox::recipe::{Base, Language, ReadOptions, Ready, Start};
use keiki_sandbox::{MAX_VCPUS, Recipe, Template};

use crate::{network, units};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("source").requires("name"))]
pub(crate) struct Args {
    #[command(flatten)]
    pub(super) host: crate::host::Flag,
    /// The template's name; alone, that of a stock one: python (the default), node,
    /// browser, base or code-interpreter-v1
    name: Option<String>,
    /// Build from this recipe: TOML if its name ends in .toml, and otherwise a Dockerfile
    #[arg(short, long, value_name = "FILE", group = "source")]
    file: Option<PathBuf>,
    /// Where the files to copy are [default: beside the recipe, or here]
    #[arg(long, value_name = "DIR")]
    context: Option<PathBuf>,
    /// Give a Dockerfile's ARG a value
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment, requires = "file")]
    build_arg: Vec<(String, String)>,
    /// Ask the registry again what the base's tag stands for
    #[arg(long)]
    pub(super) pull: bool,
    /// Run the steps again, even those that are cached
    #[arg(long)]
    pub(super) no_cache: bool,

    /// A stock template, a registry reference, oci:DIR, oci-archive:FILE or docker-archive:FILE
    #[arg(long, value_name = "IMAGE", group = "source", help_heading = "Base")]
    base: Option<String>,
    /// A root file system, as a tarball or a directory
    #[arg(long, value_name = "PATH", group = "source", help_heading = "Base")]
    root: Option<PathBuf>,
    /// A minimal Debian with these packages
    #[arg(
        long,
        value_name = "NAME,...",
        value_delimiter = ',',
        group = "source",
        help_heading = "Base"
    )]
    packages: Option<Vec<String>>,

    /// Copy files into the image; may be repeated
    #[arg(long, value_name = "SOURCE:PATH", value_parser = copy, help_heading = "Steps")]
    copy: Vec<(String, String)>,
    /// Then run a shell command as root, in a microVM; may be repeated
    #[arg(long, value_name = "COMMAND", help_heading = "Steps")]
    run: Vec<String>,

    /// Set a variable, for the steps too
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = assignment, help_heading = "Jobs")]
    env: Vec<(String, String)>,
    /// The user that jobs run as
    #[arg(short, long, value_name = "USER[:GROUP]", help_heading = "Jobs")]
    user: Option<String>,
    /// The directory that steps and jobs start in
    #[arg(short, long, value_name = "DIR", help_heading = "Jobs")]
    workdir: Option<String>,
    /// A directory of the image that seeds the workspace
    #[arg(long, value_name = "PATH", help_heading = "Jobs")]
    workspace_from: Option<PathBuf>,

    /// The interpreter to warm: python, javascript or none [default: what the image has]
    #[arg(long, value_name = "NAME", help_heading = "Before the freeze")]
    language: Option<Language>,
    /// Modules for it to import, in place of the base's own
    #[arg(
        long,
        value_name = "MODULE,...",
        value_delimiter = ',',
        help_heading = "Before the freeze"
    )]
    preload: Option<Vec<String>>,
    /// A shell command to leave running, such as a server
    #[arg(long, value_name = "COMMAND", help_heading = "Before the freeze")]
    start: Option<String>,
    /// A port that it opens, or a shell command that succeeds, once it is ready
    #[arg(
        long,
        value_name = "PORT|COMMAND",
        requires = "start",
        help_heading = "Before the freeze"
    )]
    ready: Option<String>,
    /// How long that may take [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration, requires = "ready", help_heading = "Before the freeze")]
    ready_timeout: Option<Duration>,

    /// The CPUs that its sandboxes get by default [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_VCPUS.into()), help_heading = "Machine")]
    cpus: Option<u8>,
    /// The RAM that they get by default [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = "Machine")]
    memory: Option<u64>,
    /// The scratch disk that they get by default [default: none]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = "Machine")]
    disk: Option<u64>,
    /// An ELF vmlinux or a bzImage to boot in place of keiki's kernel
    #[arg(long, value_name = "PATH", help_heading = "Machine")]
    kernel: Option<PathBuf>,
    /// Build keiki's kernel with this fragment of configuration laid over its own
    #[arg(
        long,
        value_name = "FILE",
        conflicts_with = "kernel",
        help_heading = "Machine"
    )]
    kernel_config: Option<PathBuf>,
    /// Add these parameters to the kernel's command line
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        help_heading = "Machine"
    )]
    kernel_args: Option<String>,

    #[command(flatten)]
    pub(super) network: network::Args,
    #[command(flatten)]
    pub(super) log: network::Log,
}

impl Args {
    pub(super) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("python")
    }

    pub(super) fn recipe(&self) -> Result<Recipe> {
        let mut recipe = self.source()?;
        self.env
            .iter()
            .for_each(|(name, value)| recipe.env(name, value));
        self.workdir.iter().for_each(|path| recipe.workdir(path));
        self.copy
            .iter()
            .for_each(|(source, to)| recipe.copy(source, to));
        self.run.iter().for_each(|command| recipe.run(command));
        self.user.iter().for_each(|user| recipe.user(user));

        recipe.workspace_from = self.workspace_from.clone().or(recipe.workspace_from);
        recipe.language = self.language.or(recipe.language);
        recipe.preload = self.preload.as_deref().map(names).or(recipe.preload);
        recipe.start = self.start().or(recipe.start);
        recipe.cpus = self.cpus.or(recipe.cpus);
        recipe.memory_bytes = self.memory.or(recipe.memory_bytes);
        recipe.disk_bytes = self.disk.or(recipe.disk_bytes);
        recipe.kernel_args = self.kernel_args.clone().or(recipe.kernel_args);
        if self.kernel.is_some() || self.kernel_config.is_some() {
            (recipe.kernel, recipe.kernel_config) =
                (absolute(&self.kernel)?, absolute(&self.kernel_config)?);
        }
        Ok(recipe)
    }

    fn source(&self) -> Result<Recipe> {
        if let Some(file) = &self.file {
            let mut options = ReadOptions::default();
            options.stock = Template::STOCK;
            options.context.clone_from(&self.context);
            options.build_args.clone_from(&self.build_arg);
            return Ok(Recipe::read(file, &options)?);
        }
        let mut recipe = Recipe::new(match (&self.base, absolute(&self.root)?, &self.packages) {
            (Some(name), ..) => Base::named(name, Template::STOCK),
            (_, Some(path), _) => Base::Root(path),
            (.., Some(packages)) => Base::Debian {
                suite: None,
                packages: names(packages),
            },
            _ => Base::Stock(self.name().into()),
        });
        recipe.context = absolute(&self.context)?.unwrap_or(recipe.context);
        Ok(recipe)
    }

    fn start(&self) -> Option<Start> {
        let shell = |command: &str| ["/bin/sh", "-c", command].map(String::from).to_vec();
        let mut start = Start::new(shell(self.start.as_ref()?));
        start.ready = (self.ready.as_ref()).map(|it| {
            it.parse()
                .map_or_else(|_| Ready::Command(shell(it)), Ready::Port)
        });
        start.timeout = self.ready_timeout.unwrap_or(start.timeout);
        Some(start)
    }
}

fn absolute(path: &Option<PathBuf>) -> Result<Option<PathBuf>> {
    let whole = |it| path::absolute(it).with_context(|| format!("cannot find {it:?}"));
    path.as_ref().map(whole).transpose()
}

fn names(list: &[String]) -> Vec<String> {
    let trimmed = list.iter().map(|it| it.trim().to_owned());
    trimmed.filter(|it| !it.is_empty()).collect()
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
    (parts.map(|(name, value)| (name.into(), value.into()))).ok_or("expected NAME=VALUE")
}

fn copy(text: &str) -> Result<(String, String), &'static str> {
    let parts = text
        .rsplit_once(':')
        .filter(|(source, to)| !source.is_empty() && !to.is_empty());
    (parts.map(|(source, to)| (source.into(), to.into())))
        .ok_or("expected a source and a path in the image, such as src:/app")
}

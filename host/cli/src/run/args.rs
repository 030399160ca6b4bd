//! The options of `keiki run`, and what they ask of the library.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, value_parser};
use keiki_sandbox::{Job, Language, MAX_VCPUS, Machine, Options, Program, Template};

use super::ports::Publish;
use super::script::{self, Neighbours};
use super::source::Workspace;
use super::{env_file, keep, workspace};
use crate::carried::Files;
use crate::{network, terminal, units};

#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("program"),
    group = ArgGroup::new("files").multiple(true),
    override_usage = "keiki run [OPTIONS] (--code TEXT | --file PATH [-- ARG...] | -- COMMAND [ARG...])",
    after_help = "Exits with the job's status: 124 for a timeout, 125 for keiki's own failure, 126 \
                  and 127 as a shell does, and 128+N for signal N."
)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(super) host: crate::host::Flag,
    /// Code to run in the warm interpreter; its last expression is printed
    #[arg(
        long,
        group = "program",
        value_name = "TEXT",
        allow_hyphen_values = true,
        conflicts_with = "command"
    )]
    code: Option<String>,
    /// A Python or JavaScript file of this machine to run in the warm interpreter
    #[arg(long, group = "program", value_name = "PATH")]
    file: Option<PathBuf>,
    /// A command of the guest and its arguments, or the arguments of a --file [default: the image's]
    #[arg(last = true, required_unless_present_any = ["program", "image", "template"])]
    command: Vec<OsString>,
    /// Take over a command that is in the background of the snapshot
    #[arg(long, group = "program", value_name = "ID", requires = "from", conflicts_with_all = ["command", "timeout"])]
    pub(super) attach: Option<u32>,
    /// The language of the code: python or javascript [default: the file's, or the template's]
    #[arg(long, value_name = "NAME")]
    language: Option<Language>,
    /// Run the code in a context of this name, which has variables of its own
    #[arg(long, value_name = "NAME")]
    context: Option<String>,

    /// The template to clone [default: python, or node for JavaScript]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// An OCI image in its place: a registry reference, oci:DIR, oci-archive:FILE or
    /// docker-archive:FILE
    #[arg(long, value_name = "REF", conflicts_with = "template")]
    pub(super) image: Option<String>,
    /// Ask the registry again what the image's tag stands for
    #[arg(long, requires = "image")]
    pub(super) pull: bool,
    /// Put this before the command in place of the image's entry point; "" for nothing
    #[arg(long, value_name = "PROGRAM", conflicts_with = "program")]
    entrypoint: Option<OsString>,
    /// Resume a snapshot that --save has stored, in place of a template
    #[arg(long, value_name = "NAME", group = "files", conflicts_with_all = ["template", "image", "cpus", "disk", "kernel", "kernel_args"])]
    pub(super) from: Option<String>,
    /// Resume it even if files that its guest had read have changed since
    #[arg(long, requires = "from")]
    accept_changes: bool,
    /// Print one JSON object in place of the job's output
    #[arg(long)]
    pub(super) json: bool,

    /// Set a variable; without a value, pass on your own
    #[arg(short, long, value_name = "NAME[=VALUE]", help_heading = "Environment")]
    env: Vec<OsString>,
    /// Set the variables in a file of NAME=VALUE lines
    #[arg(long, value_name = "FILE", help_heading = "Environment")]
    env_file: Vec<PathBuf>,
    /// Run as this user, by name or number
    #[arg(short, long, value_name = "USER[:GROUP]", help_heading = "Environment")]
    user: Option<String>,
    /// Start in this directory of the guest
    #[arg(short, long, value_name = "DIR", help_heading = "Environment")]
    workdir: Option<PathBuf>,
    /// Forward a terminal's input too; piped input always is
    #[arg(short, long, help_heading = "Environment")]
    interactive: bool,
    /// Give the command a terminal, and yours to it
    #[arg(short, long, conflicts_with_all = ["code", "file", "json"], help_heading = "Environment")]
    pub(super) tty: bool,
    /// Leave the command in the background of the snapshot, and print its id
    #[arg(short, long, requires = "save", conflicts_with_all = ["program", "json", "publish", "changes"], help_heading = "Environment")]
    pub(super) detach: bool,
    /// Forward a TCP port of this machine, on loopback by default, to the guest; may be repeated
    #[arg(short, long, value_name = "[[ADDRESS:]PORT:]GUEST_PORT", value_parser = Publish::parse, help_heading = "Environment")]
    pub(super) publish: Vec<Publish>,

    /// End the job after this long, such as 30s or 5m [default: never]
    #[arg(long, value_name = "DURATION", value_parser = units::duration, help_heading = "Limits")]
    timeout: Option<Duration>,
    /// The most memory that the job may use, such as 512M; the machine grows to fit
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = "Limits")]
    memory: Option<u64>,
    /// The most processes and threads that the job may have
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 22), help_heading = "Limits")]
    pids: Option<u32>,
    /// The number of CPUs [default: the template's]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_VCPUS.into()), help_heading = "Limits")]
    cpus: Option<u8>,
    /// Put what the guest writes to its root on a sparse disk of this size [default: in RAM]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = "Limits")]
    disk: Option<u64>,

    /// Boot this ELF vmlinux or bzImage in place of keiki's kernel
    #[arg(long, value_name = "PATH", help_heading = "Kernel")]
    kernel: Option<PathBuf>,
    /// Add these parameters to the kernel's command line
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        help_heading = "Kernel"
    )]
    kernel_args: Option<String>,
    /// Show the guest's serial console on standard error
    #[arg(long, help_heading = "Kernel")]
    pub(super) console: bool,

    #[command(flatten)]
    workspace: workspace::Args,
    #[command(flatten)]
    pub(super) network: network::Args,
    /// Admit nothing, whatever a snapshot was saved with
    #[arg(long, conflicts_with_all = ["allow", "secret", "policy"], help_heading = "Network")]
    pub(super) offline: bool,
    #[command(flatten)]
    pub(super) log: network::Log,
    #[command(flatten)]
    pub(super) keep: keep::Args,
}

impl Args {
    pub(super) fn job(
        &self,
        files: &mut Files,
        workspace: &Workspace,
    ) -> Result<(Job, Neighbours)> {
        let (mut neighbours, args) = (Neighbours::new(), self.command.clone());
        let mut job = Job::new(match (&self.code, &self.file) {
            (Some(code), _) => Program::Code(code.clone()),
            (_, Some(path)) => {
                let (source, name);
                source = files.read(path)?;
                (name, neighbours) = script::place(path, &source, workspace)?;
                Program::Script { name, source, args }
            }
            _ => Program::Command(args),
        });
        for path in &self.env_file {
            let entries = env_file::parse(&files.read(path)?);
            let entries = entries.with_context(|| format!("cannot use {path:?}"))?;
            job.env.extend(
                entries
                    .into_iter()
                    .filter_map(|(name, value)| variable(name, value)),
            );
        }
        for entry in &self.env {
            let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=');
            let mut part = || {
                parts
                    .next()
                    .map(|bytes| OsStr::from_bytes(bytes).to_owned())
            };
            let name = part().unwrap_or_default();
            ensure!(!name.is_empty(), "--env {entry:?} names no variable");
            job.env.extend(variable(name, part()));
        }
        job.user = self.user.clone();
        job.directory = self.workdir.clone();
        job.stdin = self.interactive || self.tty || (!self.detach && terminal::is_piped());
        job.terminal = self.tty.then(terminal::size);
        (job.language, job.context) = (self.language(), self.context.clone());
        (job.timeout, job.memory_bytes, job.pids) = (self.timeout, self.memory, self.pids);
        job.last = self.keep.save.is_none();
        Ok((job, neighbours))
    }

    fn language(&self) -> Option<Language> {
        self.language
            .or_else(|| script::language_of(self.file.as_ref()?))
    }

    pub(super) fn template(&self) -> &str {
        match (&self.template, self.language()) {
            (Some(name), _) => name,
            (_, Some(Language::JavaScript)) => "node",
            _ => "python",
        }
    }

    /// Fills in a command from its image, as `docker run` does.
    pub(super) fn complete(&self, job: &mut Job, template: Option<&Template>) -> Result<()> {
        let (Program::Command(argv), None) = (&mut job.program, self.attach) else {
            return Ok(());
        };
        let words = |list: &[String]| Vec::from_iter(list.iter().map(OsString::from));
        let (entrypoint, default) = match (&self.entrypoint, template) {
            (None, Some(it)) => (words(it.entrypoint()), words(it.default_command())),
            (own, _) => (
                own.iter().filter(|it| !it.is_empty()).cloned().collect(),
                Vec::new(),
            ),
        };
        *argv = [
            entrypoint,
            if argv.is_empty() {
                default
            } else {
                argv.clone()
            },
        ]
        .concat();
        ensure!(
            !argv.is_empty(),
            "the image has no command of its own; give --code, --file or -- COMMAND"
        );
        Ok(())
    }

    pub(super) fn options(&self) -> Result<Options> {
        let mut options = self.workspace.options()?;
        options.accept_changes = self.accept_changes;
        Ok(options)
    }

    /// The source's `machine`, as the options change it.
    pub(super) fn machine(&self, mut machine: Machine) -> Machine {
        machine.cpus = self.cpus.unwrap_or(machine.cpus);
        machine.kernel = self.kernel.clone();
        machine.disk_bytes = self.disk.or(machine.disk_bytes);
        if let Some(more) = &self.kernel_args {
            machine.kernel_args = format!("{} {more}", machine.kernel_args).trim().into();
        }
        if let Some(bytes) = self.memory {
            machine.make_room_for(bytes);
        }
        machine
    }
}

/// A name alone stands for the caller's own variable, if there is one.
fn variable(name: OsString, value: Option<OsString>) -> Option<(OsString, OsString)> {
    value
        .or_else(|| env::var_os(&name))
        .map(|value| (name, value))
}

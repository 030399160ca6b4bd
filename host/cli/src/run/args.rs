//! The options of `keiki run`, and what they ask of the library.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, value_parser};
use keiki_sandbox::{Job, MAX_VCPUS, Machine, Options, Program};

use super::files::Files;
use super::source::Workspace;
use super::{env_file, keep, workspace};
use crate::units;

#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("program").required(true),
    group = ArgGroup::new("files").multiple(true),
    override_usage = "keiki run [OPTIONS] (--code TEXT | --file PATH | -- COMMAND [ARG...])",
    after_help = "Exits with the job's status: 124 for a timeout, 125 for keiki's own failure, 126 \
                  and 127 as a shell does, and 128+N for signal N."
)]
pub(crate) struct Args {
    /// Python to run in the warm interpreter; its last expression is printed
    #[arg(
        long,
        group = "program",
        value_name = "TEXT",
        allow_hyphen_values = true
    )]
    code: Option<String>,
    /// A Python file of this machine to run in the warm interpreter
    #[arg(long, group = "program", value_name = "PATH")]
    file: Option<PathBuf>,
    /// A command of the guest, and its arguments
    #[arg(last = true, group = "program")]
    command: Vec<OsString>,

    /// The template to clone
    #[arg(long, value_name = "NAME", default_value = "python")]
    pub(super) template: String,
    /// Resume a snapshot that --save has stored, in place of a template
    #[arg(long, value_name = "NAME", group = "files", conflicts_with_all = ["template", "cpus", "kernel", "kernel_args"])]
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
    pub(super) keep: keep::Args,
}

impl Args {
    pub(super) fn job(&self, files: &mut Files, workspace: &Workspace) -> Result<Job> {
        let mut job = Job::new(match (&self.code, &self.file) {
            (Some(code), _) => Program::Code(code.clone()),
            (_, Some(path)) => Program::Script {
                source: files.read(path)?,
                name: name_in_guest(path, workspace),
            },
            _ => Program::Command(self.command.clone()),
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
        job.stdin = self.interactive || is_piped();
        (job.timeout, job.memory_bytes, job.pids) = (self.timeout, self.memory, self.pids);
        job.last = self.keep.save.is_none();
        Ok(job)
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
        machine.kernel_args = self.kernel_args.clone().unwrap_or_default();
        if let Some(bytes) = self.memory {
            machine.make_room_for(bytes);
        }
        machine
    }
}

/// A file inside the workspace has its path there, so that it can find its neighbours.
fn name_in_guest(file: &Path, workspace: &Workspace) -> PathBuf {
    let within = || {
        let directory = workspace.directory.as_ref()?.canonicalize().ok()?;
        let file = file.canonicalize().ok()?;
        Some(workspace.path.join(file.strip_prefix(directory).ok()?))
    };
    within().unwrap_or_else(|| file.file_name().unwrap_or_default().into())
}

/// A name alone stands for the caller's own variable, if there is one.
fn variable(name: OsString, value: Option<OsString>) -> Option<(OsString, OsString)> {
    value
        .or_else(|| env::var_os(&name))
        .map(|value| (name, value))
}

/// Whether standard input is something other than a terminal or `/dev/null`.
fn is_piped() -> bool {
    let is_null =
        rustix::fs::fstat(io::stdin()).is_ok_and(|it| it.st_rdev == rustix::fs::makedev(1, 3));
    !is_null && !keiki_emulator::is_terminal(io::stdin())
}

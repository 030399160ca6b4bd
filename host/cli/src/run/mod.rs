//! `keiki run`: one job in a new sandbox.

mod args;
mod artifacts;
mod console;
mod env_file;
mod keep;
mod output;
mod plan;
mod policy_file;
mod ports;
mod relay;
mod report;
mod script;
mod source;
pub(crate) mod workspace;

use std::io::Write;
use std::mem;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use keiki_emulator::{Placement, choose};
use keiki_sandbox::{
    Error, Home, Job, Options, Outcome, Program, Reason, Sandbox, Snapshot, Template, WorkspaceMode,
};
use serde_json::json;

pub(crate) use self::args::Args;
use self::artifacts::Artifacts;
use self::console::Console;
pub(crate) use self::keep::replaceable;
use self::plan::Plan;
pub(crate) use self::policy_file::check_out_of_reach;
use self::ports::Ports;
use self::relay::Running;
use self::report::Report;
use self::source::Source;
use crate::carried::Files;
use crate::host::{self, Needs};
use crate::notice;
use crate::signals::Signals;
use crate::trail::Trail;

/// How long what a job sent just before it ended may take to leave.
const SETTLE_TIME: Duration = Duration::from_secs(10);

pub(crate) fn main(args: &Args, signals: &mut Signals) -> Result<u8> {
    let mut report = Report::new(args.json);
    let result = run(args, signals, &mut report);
    if let Err(error) = &result {
        report.print_failure(error, signals);
    }
    result
}

/// Gives a program that asked for JSON its object, though its command line was wrong.
pub(crate) fn report_usage(error: &clap::Error, signals: &Signals) {
    let own = Vec::from_iter(std::env::args_os().take_while(|word| word != "--"));
    let has = |word: &str| own.iter().any(|it| it == word);
    let text = error.to_string();
    let problem = text
        .lines()
        .next()
        .unwrap_or_default()
        .trim_start_matches("error: ");
    Report::new(has("run") && has("--json")).print_failure(&anyhow!("{problem}"), signals);
}

fn run(args: &Args, signals: &mut Signals, report: &mut Report) -> Result<u8> {
    let (home, options, mut files) = (Home::from_env()?, args.options()?, Files::default());
    let source = Source::find(args, &home, &options)?;
    let mut plan = Plan::new(args, &home, &source, options, &mut files)?;
    report.artifacts = Artifacts::new(args.keep.artifacts.as_deref())?;
    let (ports, placement) = (Ports::bind(&args.publish)?, choose(args.host.choice)?);
    report.host = Some(host::name(&placement));

    // Until it is open, nothing keeps an image that is no template's from a prune.
    let mut hold = (args.image.as_ref().map(|_| home.hold_images())).transpose()?;
    let (mut env, (from, saved)) = (files.into_carried(), source.origin());
    let (source, mut machine) = source.prepare(args, &home, &mut env, signals)?;
    if placement != Placement::Here {
        // Nor does its being open in the emulated host.
        hold = Some(home.hold_images()?);
    }
    args.complete(&mut plan.job, source.template())?;
    let needs = Needs {
        writable: mem::take(&mut plan.writable),
        env,
        stdin: plan.job.stdin && !args.detach,
        is_raw: args.tty && !args.detach,
        listeners: ports.listeners(),
        outside: plan.outside.take(),
        ..Needs::new(&home, &machine)
    };
    if let Some(status) = host::delegate(&placement, needs, signals)? {
        return Ok(status);
    }

    let console = args.console.then(Console::start).transpose()?;
    machine.console = console.as_ref().map(Console::input);
    plan.options.console = machine.console.clone();
    let snapshot = source.load(&home, &machine, signals)?;
    drop(hold);
    report.loaded();
    host::warn_of(snapshot.jail_gaps());

    let (trail, network) = (Trail::open(&home)?, &mut plan.options.network);
    network.observer = Some(trail.observer(network.observer.take()));
    let mut sandbox = spawn(&snapshot, &plan.options)?;
    trail.note_start(&sandbox, from, saved.as_ref(), &plan.options);
    trail.begin_job(&plan.job, args.attach)?;
    report.run_id = Some(sandbox.id().into());
    for (path, bytes) in mem::take(&mut plan.neighbours) {
        sandbox.files().write(path, bytes)?;
    }
    if args.detach {
        let id = sandbox.start_in_background(&plan.job)?;
        trail.note("process", &json!({"action": "detach", "id": id.0}));
        args.keep.save(&home, &mut sandbox, &trail, false)?;
        return Ok(writeln!(std::io::stdout(), "{id}").map(|()| 0)?);
    }
    let mut underway = Underway {
        args,
        sandbox,
        trail,
        signals,
        report,
    };
    let outcome = underway.execute(&mut plan, ports)?;
    underway.keep(&home, plan, source.template(), &outcome)?;
    Ok(outcome.status)
}

/// A run that has its sandbox.
struct Underway<'a> {
    args: &'a Args,
    sandbox: Sandbox,
    trail: Trail,
    signals: &'a mut Signals,
    report: &'a mut Report,
}

impl Underway<'_> {
    fn execute(&mut self, plan: &mut Plan<'_>, ports: Ports) -> Result<Outcome> {
        let Self {
            args,
            sandbox,
            trail,
            signals,
            report,
        } = self;
        let outcome = begin(sandbox, &plan.job, args.attach, Some(&ports)).and_then(|running| {
            let policy_file = plan.policy_file.take().map(|it| (it, &*trail));
            relay::relay(
                sandbox,
                Running {
                    policy_file,
                    ..running
                },
                signals,
                report,
            )
        });
        if outcome.is_ok() && signals.status().is_none() {
            sandbox.settle_network(SETTLE_TIME);
        }
        trail.end(outcome.as_ref().ok(), &report.digests);
        report.denied = sandbox.take_denials();
        let outcome = outcome.inspect_err(|_| args.keep.tell_of_loss())?;
        ports.finish();
        if !args.json {
            report.print(&outcome, signals)?;
        }
        Ok(outcome)
    }

    /// Writes the snapshot, the patch, the files and the JSON that were asked for.
    fn keep(
        self,
        home: &Home,
        plan: Plan<'_>,
        template: Option<&Template>,
        outcome: &Outcome,
    ) -> Result<()> {
        let Self {
            args,
            mut sandbox,
            trail,
            signals,
            report,
        } = self;
        let Plan {
            mut job,
            options,
            workspace,
            ..
        } = plan;
        if workspace.directory.is_some() || workspace.has_mounts {
            report.kept.ask_for_masked(&mut sandbox);
        }
        let has_files = workspace.directory.is_some()
            || options.workspace_from.is_some()
            || template.is_some_and(|it| it.workspace_from().is_some());
        let is_copy = has_files && workspace.mode == WorkspaceMode::Copy;
        // The snapshot comes first, since the rest may write into the workspace's directory.
        let is_code = !matches!(job.program, Program::Command(_));
        let is_spoilt = if is_code {
            outcome.interpreter_ended
        } else {
            outcome.reason != Reason::Exited
        };
        let saved = args.keep.save(home, &mut sandbox, &trail, is_spoilt);
        if is_code && !job.last && !is_spoilt && args.keep.wants_changes() {
            // The interpreter has stayed for the snapshot, and flushes its files only as it leaves.
            (job.program, job.stdin, job.last) = (Program::Code(String::new()), false, true);
            // If the sandbox has gone, the next step says so.
            let left = begin(&mut sandbox, &job, None, None)
                .and_then(|running| relay::relay(&mut sandbox, running, signals, report));
            if left.is_ok_and(|it| it.reason != Reason::Exited) {
                notice(
                    "the interpreter was killed as it left, so its open files may lack their ends",
                );
            }
        }
        let written = args
            .keep
            .write(&mut sandbox, &trail, is_copy, &mut report.kept);
        report.kept.tell();
        (report.artifacts.saved.iter()).for_each(|it| trail.note_file("artifact", it));
        (saved.and(written))
            .with_context(|| format!("the job ended with status {}", outcome.status))?;
        if args.json {
            report.print(outcome, signals)?;
        }
        if signals.status().is_some() {
            sandbox.close();
        }
        Ok(())
    }
}

fn begin<'a>(
    sandbox: &mut Sandbox,
    job: &Job,
    attach: Option<u32>,
    ports: Option<&'a Ports>,
) -> Result<Running<'a>> {
    let (id, has_terminal) = match attach {
        None => (sandbox.start(job)?, job.terminal.is_some()),
        Some(id) => {
            let process = crate::process::find(sandbox, id)?;
            sandbox.attach(process.id)?;
            (process.id, process.has_terminal && job.terminal.is_some())
        }
    };
    Ok(Running {
        id,
        has_input: job.stdin,
        has_terminal,
        ports,
        policy_file: None,
    })
}

pub(crate) fn spawn(snapshot: &Snapshot, options: &Options) -> Result<Sandbox> {
    let sandbox = snapshot.spawn(options).map_err(|error| match error {
        Error::HostFilesChanged(_) => anyhow!("{error}; --accept-changes resumes it all the same"),
        error => error.into(),
    })?;
    for path in sandbox.changed_since_save() {
        notice(format_args!(
            "{path:?} has changed since the snapshot was saved"
        ));
    }
    Ok(sandbox)
}

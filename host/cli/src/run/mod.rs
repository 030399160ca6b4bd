//! `keiki run`: one job in a new sandbox.

mod args;
mod console;
mod env_file;
mod files;
mod keep;
mod output;
mod relay;
mod report;
mod source;
mod workspace;

use anyhow::{Context, Result, anyhow};
use keiki_emulator::{Choice, choose};
use keiki_sandbox::{Error, Home, Options, Program, Reason, Sandbox, Snapshot, WorkspaceMode};

pub(crate) use self::args::Args;
use self::console::Console;
use self::files::Files;
use self::report::Report;
use self::source::Source;
use crate::host::{self, Emulation, Needs};
use crate::notice;
use crate::signals::Signals;

pub(crate) fn main(args: &Args, choice: Choice, signals: &mut Signals) -> Result<u8> {
    let mut report = Report::new(args.json);
    let result = run(args, choice, signals, &mut report);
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

fn run(args: &Args, choice: Choice, signals: &mut Signals, report: &mut Report) -> Result<u8> {
    let (home, mut options) = (Home::from_env()?, args.options()?);
    let source = Source::find(args, &home, &options)?;
    let (workspace, mut files) = (source.workspace(&options), Files::default());
    let mut job = args.job(&mut files, &workspace)?;
    let directory = workspace.directory.as_deref();
    let mut writable = args.keep.prepare(&home, directory, workspace.mode)?;
    let placement = choose(choice)?;
    report.host = Some(host::name(&placement));

    let (source, mut machine) = source.prepare(args, &home, signals)?;
    if options.workspace_mode == WorkspaceMode::WriteThrough {
        writable.extend(workspace.directory.clone());
    }
    let needs = Needs {
        home: &home,
        machine: &machine,
        writable,
        env: files.into_carried(),
        emulation: Emulation::default(),
    };
    if let Some(status) = host::delegate(&placement, needs, signals)? {
        return Ok(status);
    }

    let console = args.console.then(Console::start).transpose()?;
    machine.console = console.as_ref().map(Console::input);
    options.console = machine.console.clone();
    let snapshot = source.load(&home, &machine, signals)?;
    report.loaded();
    host::warn_of(snapshot.jail_gaps());

    let mut sandbox = spawn(&snapshot, &options)?;
    report.run_id = Some(sandbox.id().into());
    let outcome = relay::relay(&mut sandbox, &job, signals, report)
        .inspect_err(|_| args.keep.tell_of_loss())?;
    if !args.json {
        report.print(&outcome, signals)?;
    }
    if directory.is_some() || workspace.has_mounts {
        report.kept.ask_for_masked(&mut sandbox);
    }
    let is_copy = directory.is_some() && workspace.mode == WorkspaceMode::Copy;
    // The snapshot comes first, since the rest may write into the workspace's directory.
    let saved = args.keep.save(&home, &mut sandbox, &outcome);
    let is_open = !job.last && !matches!(job.program, Program::Command(_));
    if is_open && outcome.reason == Reason::Exited && args.keep.wants_changes() {
        // The interpreter has stayed for the snapshot, and flushes its files only as it leaves.
        (job.program, job.stdin, job.last) = (Program::Code(String::new()), false, true);
        // If the sandbox has gone, the next step says so.
        let left = relay::relay(&mut sandbox, &job, signals, report);
        if left.is_ok_and(|it| it.reason != Reason::Exited) {
            notice("the interpreter was killed as it left, so its open files may lack their ends");
        }
    }
    let written = args.keep.write(&mut sandbox, is_copy, &mut report.kept);
    report.kept.tell();
    (saved.and(written))
        .with_context(|| format!("the job ended with status {}", outcome.status))?;
    if args.json {
        report.print(&outcome, signals)?;
    }
    if signals.status().is_some() {
        sandbox.close();
    }
    Ok(outcome.status)
}

fn spawn(snapshot: &Snapshot, options: &Options) -> Result<Sandbox> {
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

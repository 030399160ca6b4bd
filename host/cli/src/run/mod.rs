//! `keiki run`: one job in a new sandbox.

mod args;
mod console;
mod env_file;
mod files;
mod output;
mod relay;
mod report;

use anyhow::{Result, anyhow};
use keiki_emulator::{Choice, choose};
use keiki_sandbox::{Home, Template, WorkspaceMode};

pub(crate) use self::args::Args;
use self::console::Console;
use self::files::Files;
use self::report::Report;
use crate::host::{self, Emulation, Needs};
use crate::signals::Signals;
use crate::{notice, progress};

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
    let mut files = Files::default();
    let (job, mut options) = (args.job(&mut files)?, args.options());
    options.check()?;
    let placement = choose(choice)?;
    report.host = Some(host::name(&placement));

    let home = Home::from_env()?;
    let template = progress::watch(signals, |build| {
        Template::open_or_build(&home, &args.template, build)
    })?;
    let mut machine = args.machine(&template);
    let writes_through = options.workspace_mode == WorkspaceMode::WriteThrough;
    let needs = Needs {
        home: &home,
        machine: &machine,
        writable: options.workspace.clone().filter(|_| writes_through),
        env: files.into_carried(),
        emulation: Emulation::default(),
    };
    if let Some(status) = host::delegate(&placement, needs, signals)? {
        return Ok(status);
    }

    let console = args.console.then(Console::start).transpose()?;
    machine.console = console.as_ref().map(Console::input);
    options.console = machine.console.clone();
    let snapshot = progress::watch(signals, |build| template.warm(&machine, build))?;
    report.loaded();
    host::warn_of(snapshot.jail_gaps());

    let mut sandbox = snapshot.spawn(&options)?;
    report.run_id = Some(sandbox.id().into());
    let outcome = relay::relay(&mut sandbox, &job, signals, report)?;
    report.print(&outcome, signals)?;

    let throws_away = options.workspace.is_some() && options.workspace_mode == WorkspaceMode::Copy;
    if throws_away && let Ok(count @ 1..) = sandbox.workspace_changes() {
        notice(format_args!(
            "threw away the changes to {count} path{} in the workspace; \
             --workspace-mode write-through keeps them",
            if count == 1 { "" } else { "s" }
        ));
    }
    if signals.status().is_some() {
        sandbox.close();
    }
    Ok(outcome.status)
}

//! `keiki process`: the commands that run in the background of a saved sandbox.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use clap::Subcommand;
use keiki_sandbox::{JobId, Process, Sandbox, printable};
use serde_json::json;
use signal_hook::low_level::signal_name;

use crate::resumed::{Effect, Saved};
use crate::signals::Signals;

#[derive(Subcommand)]
#[command(
    after_help = "`keiki run --detach --save NAME` starts one, and `keiki run --from NAME --attach ID` takes it over."
)]
pub(crate) enum Command {
    /// List the commands that are running, or have ended unheard
    #[command(visible_alias = "ls")]
    List {
        #[command(flatten)]
        saved: Saved,
    },
    /// Signal a command's process group, and save the snapshot
    Signal {
        #[command(flatten)]
        saved: Saved,
        /// The command's id
        id: u32,
        /// A signal's name or number
        #[arg(default_value = "TERM", value_parser = signal)]
        signal: i32,
    },
}

pub(crate) fn main(command: &Command, signals: &Signals) -> Result<u8> {
    match command {
        Command::List { saved } => saved.resume(Effect::Looks, signals, |sandbox, _| list(sandbox)),
        Command::Signal { saved, id, signal } => {
            saved.resume(Effect::Changes, signals, |sandbox, trail| {
                let id = find(sandbox, *id)?.id;
                trail.begin(
                    "process",
                    &json!({"action": "signal", "id": id.0, "signal": signal}),
                )?;
                Ok(sandbox.signal(id, *signal)?)
            })
        }
    }
}

pub(crate) fn find(sandbox: &mut Sandbox, id: u32) -> Result<Process> {
    let found = sandbox
        .processes()?
        .into_iter()
        .find(|it| it.id == JobId(id));
    found.with_context(|| {
        format!("there is no command {id}; `keiki process list` shows those that exist")
    })
}

fn list(sandbox: &mut Sandbox) -> Result<()> {
    let mut table = String::from("ID      PID      STATUS   COMMAND\n");
    for it in sandbox.processes()? {
        let status = it
            .outcome
            .map_or("running".into(), |it| it.status.to_string());
        let command = printable(it.command.join(" ".as_ref()).as_bytes());
        table += &format!("{:<6}  {:<7}  {status:7}  {command}\n", it.id.0, it.pid);
    }
    Ok(io::stdout().write_all(table.as_bytes())?)
}

fn signal(text: &str) -> Result<i32, &'static str> {
    let upper = text.to_ascii_uppercase();
    let name = format!("SIG{}", upper.strip_prefix("SIG").unwrap_or(&upper));
    let found = (1..=64).find(|it| signal_name(*it) == Some(&name) || text.parse() == Ok(*it));
    found.ok_or("expected a signal, such as TERM, KILL or 10")
}

//! `keiki snapshot`.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use clap::Subcommand;
use keiki_sandbox::{Description, Home, Snapshot};
use serde_json::{Value, json};

use crate::{FAILURE, notice, units};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List the snapshots that `keiki run --save` has stored
    #[command(visible_alias = "ls")]
    List,
    /// Print what a snapshot holds, as JSON
    Inspect {
        /// The snapshot's name
        name: String,
    },
    /// Read snapshots whole, and check their images and the host's files that they have seen
    Verify {
        /// The snapshots' names [default: all]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
    /// Remove snapshots; those that were saved from them stay whole
    #[command(visible_alias = "rm")]
    Remove {
        /// The snapshots' names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

pub(crate) fn main(command: &Command) -> Result<u8> {
    let home = Home::from_env()?;
    let text = match command {
        Command::List => table(&home)?,
        Command::Inspect { name } => {
            format!("{:#}\n", object(name, &Snapshot::describe(&home, name)?))
        }
        Command::Verify { names } => {
            let names = if names.is_empty() {
                &Snapshot::list(&home)?
            } else {
                names
            };
            return Ok(each(names, |name| {
                Snapshot::verify(&home, name)?;
                Ok(writeln!(io::stdout(), "{name}: ok")?)
            }));
        }
        Command::Remove { names } => {
            return Ok(each(names, |name| Ok(Snapshot::remove(&home, name)?)));
        }
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(0)
}

/// Goes on past a failure, and returns the exit status.
fn each(names: &[String], action: impl Fn(&str) -> Result<()>) -> u8 {
    let mut status = 0;
    for name in names {
        if let Err(error) = action(name) {
            notice(format_args!("{}: {error:#}", name.escape_debug()));
            status = FAILURE;
        }
    }
    status
}

fn table(home: &Home) -> Result<String> {
    let names = Snapshot::list(home)?;
    let rows = Vec::from_iter(
        names
            .iter()
            .map(|name| (name, Snapshot::describe(home, name))),
    );
    let templates = rows
        .iter()
        .filter_map(|(_, it)| Some(it.as_ref().ok()?.template.len()));
    let template_width = templates.fold("TEMPLATE".len(), usize::max);
    let width = names.iter().map(String::len).fold("NAME".len(), usize::max);
    let mut table = format!(
        "{:width$}  {:template_width$}  {:20}  {:8}  WORKSPACE\n",
        "NAME", "TEMPLATE", "SAVED", "SIZE"
    );
    for (name, description) in rows {
        table += &match description {
            Err(error) => format!("{name:width$}  {error}\n"),
            Ok(it) => format!(
                "{name:width$}  {:template_width$}  {}  {:8}  {}\n",
                it.template,
                time(&it),
                units::show_size(it.stored_bytes),
                text(it.workspace.as_deref().unwrap_or(Path::new("-"))).escape_debug(),
            ),
        };
    }
    Ok(table)
}

fn object(name: &str, it: &Description) -> Value {
    let mounts = (it.mounts.iter())
        .map(|it| json!({ "directory": text(&it.directory), "path": text(&it.path) }));
    json!({
        "name": name,
        "template": it.template,
        "sandbox_id": it.sandbox,
        "network": keiki_audit::network(&it.policy),
        "saved_at": time(it),
        "cpus": it.machine.cpus,
        "memory_bytes": it.machine.memory_bytes,
        "disk_bytes": it.machine.disk_bytes,
        "stored_bytes": it.stored_bytes,
        "layers": it.layers,
        "jobs": it.jobs,
        "workspace": it.workspace.as_deref().map(text),
        "workspace_mode": it.workspace_mode,
        "workspace_path": text(&it.workspace_path),
        "mounts": Value::from_iter(mounts),
        "quota_bytes": it.quota.bytes,
        "inodes": it.quota.inodes,
        "stock_masks": it.masks.includes_stock(),
        "served_files": it.served_files,
    })
}

fn time(description: &Description) -> String {
    humantime::format_rfc3339_seconds(description.saved_at).to_string()
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}

//! `keiki sandbox`: the service's command line.

mod copy;
mod create;
mod exec;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use keiki_client::{Client, Remote};
use keiki_sandbox::printable;
use serde_json::{Value, json};

use crate::signals::Signals;
use crate::{FAILURE, notice, units};

const KEY_VARIABLE: &str = "KEIKI_API_KEY";

#[derive(clap::Args)]
#[command(after_help = "The API key is taken from KEIKI_API_KEY.")]
pub(crate) struct Args {
    /// Where the service is
    #[arg(
        long,
        global = true,
        env = "KEIKI_URL",
        default_value = "http://127.0.0.1:7483"
    )]
    url: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a sandbox, and print its id
    Create(create::Args),
    /// Run a command in a sandbox, and exit with its status
    Exec(exec::Args),
    /// Open a shell in a sandbox
    Shell {
        /// The sandbox's id
        id: String,
        /// Run it as this user
        #[arg(short, long)]
        user: Option<String>,
    },
    /// Copy a file into or out of a sandbox
    Cp {
        /// A file, ID:PATH, or - for standard input
        from: String,
        /// A file or a directory, ID:PATH, or - for standard output
        to: String,
    },
    /// Make copies of a running sandbox, and print their ids
    Fork {
        /// The sandbox's id
        id: String,
        /// How many
        #[arg(short = 'n', long, default_value_t = 1)]
        count: u32,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Save a sandbox to the service's disk, and free its memory
    Pause {
        /// The sandbox's id
        id: String,
    },
    /// Have a paused sandbox go on, or give a running one more time
    Resume {
        /// The sandbox's id
        id: String,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Print a sandbox's changes to its workspace, as a git patch
    Patch {
        /// The sandbox's id
        id: String,
        /// Keep the new files that git would ignore
        #[arg(long)]
        include_ignored: bool,
    },
    /// List the sandboxes, newest first
    #[command(visible_alias = "ls")]
    List {
        /// Print a line of JSON for each
        #[arg(long)]
        json: bool,
    },
    /// End sandboxes, running or paused
    #[command(visible_alias = "rm")]
    Remove {
        /// The sandboxes' ids
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

#[derive(clap::Args)]
struct Lifetime {
    /// How long it runs before it is ended or paused
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = units::duration)]
    timeout: Duration,
}

impl Lifetime {
    fn seconds(&self) -> u64 {
        self.timeout.as_secs().max(1)
    }
}

pub(crate) fn main(args: &Args, signals: &Signals) -> Result<u8> {
    let key = std::env::var(KEY_VARIABLE)
        .ok()
        .filter(|it| !it.trim().is_empty());
    let key =
        key.with_context(|| format!("{KEY_VARIABLE} is not set; `keiki key create` makes a key"))?;
    let client = Client::new(&args.url, &key)?;
    if !matches!(args.command, Command::Exec(_) | Command::Shell { .. }) {
        signals.stop_at_once();
    }
    match &args.command {
        Command::Create(args) => writeln!(io::stdout(), "{}", args.create(&client)?.id())?,
        Command::Exec(args) => return args.run(&client, signals),
        Command::Shell { id, user } => {
            return exec::Args::shell(id, user.clone()).run(&client, signals);
        }
        Command::Cp { from, to } => copy::copy(&client, from, to)?,
        Command::Fork {
            id,
            count,
            lifetime,
        } => fork(&client, id, *count, lifetime)?,
        Command::Pause { id } => drop(client.open(id)?.act("pause", &json!({}))?),
        Command::Resume { id, lifetime } => drop(
            client
                .open(id)?
                .act("connect", &json!({"timeout": lifetime.seconds()}))?,
        ),
        Command::Patch {
            id,
            include_ignored,
        } => patch(&client, id, *include_ignored)?,
        Command::List { json } => list(&client, *json)?,
        Command::Remove { ids } => {
            let errors = ids
                .iter()
                .filter_map(|id| client.open(id).and_then(|it| it.kill()).err());
            let failed = errors
                .map(|it| notice(format_args!("{:#}", anyhow::Error::from(it))))
                .count();
            return Ok(if failed == 0 { 0 } else { FAILURE });
        }
    }
    Ok(0)
}

fn running(client: &Client, id: &str) -> Result<Remote> {
    let sandbox = client.open(id)?;
    ensure!(
        !sandbox.is_paused(),
        "the sandbox is paused; `keiki sandbox resume {id}` has it go on"
    );
    Ok(sandbox)
}

fn text(value: &Value, pointer: &str) -> String {
    printable(
        value
            .pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
            .as_bytes(),
    )
}

fn fork(client: &Client, id: &str, count: u32, lifetime: &Lifetime) -> Result<()> {
    let forks = running(client, id)?.act(
        "fork",
        &json!({"count": count, "timeout": lifetime.seconds()}),
    )?;
    let (made, failed): (Vec<_>, Vec<_>) =
        (forks.as_array().into_iter().flatten()).partition(|it| it.get("sandbox").is_some());
    for fork in made {
        writeln!(io::stdout(), "{}", text(fork, "/sandbox/sandboxID"))?;
    }
    match failed.first() {
        Some(first) => bail!(
            "{} of the forks failed: {}",
            failed.len(),
            text(first, "/error/message")
        ),
        None => Ok(()),
    }
}

fn patch(client: &Client, id: &str, include_ignored: bool) -> Result<()> {
    let path = format!("/keiki/v1/sandboxes/{}/patch", running(client, id)?.id());
    let patch = client.call("POST", &path, &json!({"include_ignored": include_ignored}))?;
    copy::deliver(client.download(&text(&patch, "/artifact/sha256"))?, None)?;
    for (path, why) in patch
        .get("withheld")
        .and_then(Value::as_object)
        .into_iter()
        .flatten()
    {
        notice(format_args!("{path:?} is left out: {}", text(why, "")));
    }
    if let Some(count @ 1..) = patch.get("ignored").and_then(Value::as_u64) {
        notice(format_args!(
            "{count} new files that git would ignore are left out; --include-ignored keeps them"
        ));
    }
    Ok(())
}

fn list(client: &Client, is_json: bool) -> Result<()> {
    let listing = client.list("/v2/sandboxes")?;
    if let Some(nodes) = &listing.missing {
        notice(format_args!(
            "warning: the list lacks these nodes, which did not answer: {}",
            printable(nodes.as_bytes())
        ));
    }
    let width = listing
        .items
        .iter()
        .map(|it| text(it, "/sandboxID").len())
        .fold("ID".len(), usize::max);
    let row = |[id, state, started, ends, template]: [&str; 5]| {
        format!("{id:width$}  {state:7}  {started:20}  {ends:20}  {template}\n")
    };
    let mut table =
        String::from_iter((!is_json).then(|| row(["ID", "STATE", "STARTED", "ENDS", "TEMPLATE"])));
    for it in listing.items {
        let time = |field| {
            humantime::parse_rfc3339(&text(&it, field))
                .map(|it| humantime::format_rfc3339_seconds(it).to_string())
        };
        let state = text(&it, "/state");
        let ends = if state == "paused" {
            "-".into()
        } else {
            time("/endAt")?
        };
        table += &match is_json {
            true => format!("{it}\n"),
            false => row([
                &text(&it, "/sandboxID"),
                &state,
                &time("/startedAt")?,
                &ends,
                &text(&it, "/templateID"),
            ]),
        };
    }
    Ok(io::stdout().write_all(table.as_bytes())?)
}

//! `keiki audit`.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use clap::{Args, Subcommand};
use keiki_audit::{Filter, Log, OWN_KIND, Record};
use keiki_sandbox::Home;
use serde_json::Value;

use crate::{FAILURE, notice};

/// How much of one value the table shows.
const VALUE_CHARS: usize = 80;
/// The end of the year 9999, beyond which humantime cannot format a time.
const LAST_UNIX_SECONDS: u64 = 253_402_300_799;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show records as a table
    #[command(visible_alias = "ls")]
    List(Selection),
    /// Print records as they are stored, in JSON Lines
    Export(Selection),
    /// Check the chain of hashes, and print its head
    Verify,
    /// Remove the oldest records, in a way that `verify` accepts
    Prune {
        /// Keep what is younger than this, such as 90d
        // It needs its unit, or a forgotten `d` would remove the whole log.
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        older_than: Duration,
    },
}

#[derive(Args)]
pub(crate) struct Selection {
    /// Only this tenant's records; `keiki run` is the tenant `local`
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Only this sandbox's records
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,
    /// Only this run's records
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Only records of this kind, such as command, exit or network
    #[arg(long)]
    kind: Option<String>,
    /// Only from this time on: 2026-01-31T12:00:00Z, or a duration ago such as 2h
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<SystemTime>,
    /// Only up to this time, in the same form
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<SystemTime>,
}

pub(crate) fn main(command: &Command) -> Result<u8> {
    let directory = Home::from_env()?.audit();
    let mut out = BufWriter::new(io::stdout().lock());
    match execute(command, &directory, &mut out) {
        Err(error) if is_closed_pipe(&error) => Ok(0),
        result => result,
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    (error.downcast_ref::<io::Error>()).is_some_and(|it| it.kind() == ErrorKind::BrokenPipe)
}

fn execute(command: &Command, directory: &Path, out: &mut dyn Write) -> Result<u8> {
    let mut status = 0;
    match command {
        Command::List(selection) => {
            row(out, ["TIME", "TENANT", "SANDBOX", "RUN", "KIND", "DETAILS"])?;
            status = each(directory, selection, |it| {
                if it.kind == OWN_KIND && selection.kind.is_none() {
                    return Ok(());
                }
                let time =
                    UNIX_EPOCH + Duration::from_secs(LAST_UNIX_SECONDS.min(it.unix_ms / 1000));
                let time = humantime::format_rfc3339_seconds(time).to_string();
                let details = summary(&it.details);
                let cells = [&time, &it.tenant, &it.sandbox, &it.run, &it.kind, &details];
                row(out, cells.map(String::as_str))
            })?;
        }
        Command::Export(selection) => {
            status = each(directory, selection, |it| writeln!(out, "{}", it.line))?;
        }
        Command::Verify => {
            let it = keiki_audit::verify(directory)?;
            writeln!(
                out,
                "ok: {} records in {} segments",
                it.records, it.segments
            )?;
            if it.open > 0 {
                writeln!(
                    out,
                    "open: {} segments, {} with a torn last line",
                    it.open, it.torn
                )?;
            }
            if it.pruned > 0 {
                writeln!(out, "pruned: up to segment {}", it.pruned)?;
            }
            if let Some(head) = it.head {
                writeln!(out, "head: {head}")?;
            }
        }
        Command::Prune { older_than } => {
            let removed = Log::open(directory)?.retain_since(ago(*older_than))?;
            writeln!(out, "removed {removed} segments")?;
        }
    }
    out.flush()?;
    Ok(status)
}

/// Goes on past damage, and returns the exit status.
fn each(
    directory: &Path,
    selection: &Selection,
    mut show: impl FnMut(&Record) -> io::Result<()>,
) -> Result<u8> {
    let filter = Filter {
        tenant: selection.tenant.clone(),
        sandbox: selection.sandbox.clone(),
        run: selection.run.clone(),
        kind: selection.kind.clone(),
        since: selection.since,
        until: selection.until,
    };
    let mut status = 0;
    for record in keiki_audit::read(directory, filter)? {
        match record {
            Ok(record) => show(&record)?,
            Err(error) => {
                notice(format_args!("{:#}", anyhow::Error::from(error)));
                status = FAILURE;
            }
        }
    }
    Ok(status)
}

/// The widths are fixed, because rows are printed as they are read.
fn row(out: &mut dyn Write, cells: [&str; 6]) -> io::Result<()> {
    let [time, tenant, sandbox, run, kind, details] = cells.map(cell);
    writeln!(
        out,
        "{time:20}  {tenant:10}  {sandbox:20}  {run:20}  {kind:8}  {details}"
    )
}

/// Escapes whatever a terminal might act on.
fn cell(text: &str) -> String {
    let mut cell = String::from(if text.is_empty() { "-" } else { "" });
    for character in text.chars() {
        match character {
            ' '..='~' => cell.push(character),
            _ => cell.extend(character.escape_debug()),
        }
    }
    cell
}

fn summary(details: &Value) -> String {
    let Some(fields) = details.as_object() else {
        return brief(details);
    };
    let fields = fields.iter().filter(|(_, value)| !value.is_null());
    Vec::from_iter(fields.map(|(name, value)| format!("{name}={}", brief(value)))).join(" ")
}

/// Shows an excerpt as its text, and a digest as its size.
fn brief(value: &Value) -> String {
    let text = match (value.get("text"), value.get("bytes")) {
        (Some(text), _) => text.to_string(),
        (None, Some(bytes)) => format!("{bytes}B"),
        (None, None) => value.to_string(),
    };
    let mut characters = text.chars();
    let mut brief = String::from_iter(characters.by_ref().take(VALUE_CHARS));
    if characters.next().is_some() {
        brief.push_str("...");
    }
    brief
}

fn time(text: &str) -> Result<SystemTime, String> {
    humantime::parse_rfc3339(text)
        .or_else(|_| humantime::parse_duration(text).map(ago))
        .map_err(|_| {
            String::from(
                "give a time in UTC such as 2026-01-31T12:00:00Z, or a duration such as 2h",
            )
        })
}

fn ago(duration: Duration) -> SystemTime {
    SystemTime::now()
        .checked_sub(duration)
        .unwrap_or(UNIX_EPOCH)
}

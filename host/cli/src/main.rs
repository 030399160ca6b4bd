//! The `keiki` command.

mod audit;
mod bench;
mod carried;
mod doctor;
mod door;
mod file;
mod gateway;
mod host;
mod key;
mod manual;
mod mcp;
mod network;
mod process;
mod progress;
mod resumed;
mod run;
mod sandbox;
mod serve;
mod signals;
mod snapshot;
mod systemd;
mod template;
mod terminal;
mod trail;
mod units;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::signals::Signals;

/// The status of a failure of keiki's own, as opposed to its job's.
const FAILURE: u8 = 125;

/// Runs untrusted code in clones of a warm microVM.
#[derive(Parser)]
#[command(name = "keiki", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Building the options of every command would slow each run.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run code or a command in a new sandbox
    Run(Box<run::Args>),
    /// Build, list, move and remove templates
    #[command(subcommand)]
    Template(template::Command),
    /// List, inspect, verify and remove saved sandboxes
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Read, write and watch the files of a saved sandbox
    #[command(subcommand)]
    File(file::Command),
    /// List and signal the background commands of a saved sandbox
    #[command(subcommand)]
    Process(process::Command),
    /// Serve sandboxes over HTTP, to E2B's SDKs
    Serve(Box<serve::Args>),
    /// Serve the sandboxes of many services at one address
    Gateway(Box<gateway::Args>),
    /// Make and use the sandboxes of a service
    Sandbox(Box<sandbox::Args>),
    /// Serve one sandbox as tools to an MCP client, on standard input and output
    Mcp(Box<mcp::Args>),
    /// Make, list and revoke the service's API keys
    #[command(subcommand)]
    Key(key::Command),
    /// Read, export and verify the record of what has run
    #[command(subcommand)]
    Audit(audit::Command),
    /// Measure speed and density, beside other monitors
    Bench(Box<bench::Args>),
    /// Say what this host has and lacks, and how to mend it
    Doctor(host::Flag),
    /// Print a shell's completions for keiki
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the manual pages of keiki's programs, for a package
    #[command(hide = true)]
    ManPages { directory: std::path::PathBuf },
}

fn main() -> ExitCode {
    let mut signals = match Signals::catch() {
        Ok(signals) => signals,
        Err(error) => return fail(&error.into()).into(),
    };
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            if !error.use_stderr() {
                return ExitCode::SUCCESS;
            }
            run::report_usage(&error, &signals);
            return FAILURE.into();
        }
    };
    let result = match cli.command {
        Command::Run(args) => run::main(&args, &mut signals),
        Command::Template(command) => template::main(&command, &signals),
        Command::Snapshot(command) => snapshot::main(&command),
        Command::File(command) => file::main(&command, &signals),
        Command::Process(command) => process::main(&command, &signals),
        Command::Serve(args) => serve::main(&args, &signals),
        Command::Gateway(args) => gateway::main(&args, &signals),
        Command::Sandbox(args) => sandbox::main(&args, &signals),
        Command::Mcp(args) => mcp::main(&args, &signals),
        Command::Key(command) => key::main(&command),
        Command::Audit(command) => audit::main(&command),
        Command::Bench(args) => bench::main(&args, &signals),
        Command::Doctor(host) => doctor::main(host.choice),
        Command::Completions { shell } => manual::completions(shell),
        Command::ManPages { directory } => manual::pages(&directory),
    };
    // Whatever was interrupted has failed for that reason.
    let status = result.unwrap_or_else(|error| signals.status().unwrap_or_else(|| fail(&error)));
    status.into()
}

fn fail(error: &anyhow::Error) -> u8 {
    notice(format_args!("{error:#}"));
    FAILURE
}

/// Says something on standard error, which may be closed.
fn notice(message: impl std::fmt::Display) {
    let text = format!("keiki: {message}\n").replace('\n', terminal::line_end());
    let _ = std::io::stderr().write_all(text.as_bytes());
}

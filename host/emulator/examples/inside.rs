//! Runs any command in the emulated host: `cargo run --example inside -- -- ls -l /dev/kvm`.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use clap::Parser;
use keiki_emulator::{Clock, Command, Emulator, shell_status};
use keiki_toolchain::{Job, Progress};

/// Runs a command on an emulated host with a working KVM.
#[derive(Parser)]
struct Options {
    /// Use the instruction clock
    #[arg(long)]
    count: bool,
    /// The emulated host's RAM
    #[arg(long, value_name = "MIB", default_value_t = 4096)]
    memory: u32,
    /// The emulated host's processors
    #[arg(long, default_value_t = 1)]
    cpus: u32,
    /// Let the command write below this directory
    #[arg(long, value_name = "DIR")]
    write: Vec<PathBuf>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    run(Options::parse()).unwrap_or_else(|error| {
        eprintln!("inside: {error:#}");
        ExitCode::from(125)
    })
}

fn run(options: Options) -> Result<ExitCode> {
    let home = env::var_os("KEIKI_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".local/share/keiki")))
        .context("set KEIKI_HOME")?;
    let cancel = AtomicBool::new(false);
    let report = |progress: Progress| eprintln!("inside: {}", progress.step);
    let emulator = Emulator::prepare(&home.join("cache"), &Job::new(&cancel, &report))?;

    let (program, args) = options.command.split_first().context("name a command")?;
    let status = emulator.run(&Command {
        args: args.to_vec(),
        writable: options.write,
        memory_mib: options.memory,
        cpus: options.cpus,
        clock: if options.count {
            Clock::Instructions
        } else {
            Clock::Ordinary
        },
        fast_strings: options.count,
        ..Command::new(program)
    })?;
    Ok(shell_status(status).into())
}

//! The one program that the emulated host exists to run.

use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{env, thread};

use anyhow::{Context, Result};
use keiki_emulator_agent::control::{Launch, Signal, Terminals};
use keiki_emulator_agent::facts::Fact;
use keiki_emulator_agent::{INSIDE_VARIABLE, Port, file_identity, relay};
use rustix::fs::Mode;
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Resource, Rlimit, WaitOptions};

use crate::filesystem::TEMPORARY_DIRECTORY;
use crate::machine::open_port;

/// The kernel's default ceiling, `fs.nr_open`.
const MAX_DESCRIPTORS: u64 = 1 << 20;

/// The running program, which leads a process group.
#[derive(Clone, Copy)]
pub(crate) struct Program(Pid);

impl Program {
    /// Sets up what the program inherits, and starts relaying its standard streams.
    pub(crate) fn prepare(launch: &Launch) -> Result<(Command, Pipes)> {
        env::set_current_dir(&launch.directory)
            .with_context(|| format!("cannot enter {:?}", launch.directory))?;
        process::umask(Mode::from_raw_mode(launch.umask));
        let limit = Rlimit {
            current: Some(MAX_DESCRIPTORS),
            maximum: Some(MAX_DESCRIPTORS),
        };
        process::setrlimit(Resource::Nofile, limit)?;

        let stdin: OwnedFd = match launch.stdin {
            true => relay_input()?.into(),
            false => File::open("/dev/null")?.into(),
        };
        let stdout = relay_output(Port::Stdout)?;
        let mut stderr = relay_output(Port::Stderr)?;
        if launch.merge_outputs {
            stderr = stdout.try_clone()?;
        }
        let pipes = Pipes([
            file_identity(&stdin)?,
            file_identity(&stdout)?,
            file_identity(&stderr)?,
        ]);
        pipes.publish(launch.terminals)?;

        let mut command = Command::new(&launch.program);
        command
            .args(&launch.args)
            .env_clear()
            .envs(launch.env.iter().cloned())
            .env("TMPDIR", TEMPORARY_DIRECTORY)
            .env("XDG_RUNTIME_DIR", TEMPORARY_DIRECTORY)
            .env(INSIDE_VARIABLE, "1")
            .stdin(stdin)
            .stdout(stdout)
            .stderr(stderr)
            .process_group(0);
        Ok((command, pipes))
    }

    pub(crate) fn new(child: &Child) -> Self {
        Self(Pid::from_child(child))
    }

    /// Delivers a signal, unless the program has just ended.
    pub(crate) fn signal(self, Signal { number, to_group }: Signal) {
        let _ = match process::Signal::from_named_raw(number) {
            Some(signal) if to_group => process::kill_process_group(self.0, signal),
            Some(signal) => process::kill_process(self.0, signal),
            None => Ok(()),
        };
    }

    /// Reaps orphans until the program itself ends, and returns its wait status.
    pub(crate) fn wait(self) -> Result<i32> {
        loop {
            match retry_on_intr(|| process::wait(WaitOptions::empty()))? {
                Some((pid, status)) if pid == self.0 => return Ok(status.as_raw()),
                _ => {}
            }
        }
    }
}

/// The identities of the program's standard input, output and error.
pub(crate) struct Pipes([String; 3]);

impl Pipes {
    /// Makes known which of them lead to terminals, and of what size.
    pub(crate) fn publish(&self, terminals: Terminals) -> io::Result<()> {
        (self.0.iter().zip(terminals))
            .filter_map(|(pipe, size)| Some((pipe, size?)))
            .try_for_each(|(pipe, size)| Fact::Terminal(pipe).publish(size))
    }
}

/// Kills and reaps what the program left behind, which closes its files and ends its output.
pub(crate) fn end_all_others() {
    // This is kill(-1): every process of the emulated host but its PID 1.
    if process::getpid().is_init() {
        let _ = process::kill_process_group(Pid::INIT, process::Signal::KILL);
    }
    while retry_on_intr(|| process::wait(WaitOptions::empty())).is_ok() {}
}

fn relay_input() -> Result<io::PipeReader> {
    let port = open_port(Port::Stdin)?;
    let (reader, writer) = io::pipe()?;
    thread::spawn(move || relay::receive(port, writer));
    Ok(reader)
}

fn relay_output(port: Port) -> Result<PipeWriter> {
    let port = open_port(port)?;
    let (reader, writer) = io::pipe()?;
    thread::spawn(move || {
        let _ = relay::send(reader, &port);
        // Closing the port would discard what QEMU has yet to pass on.
        std::mem::forget(port);
    });
    Ok(writer)
}

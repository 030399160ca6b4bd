//! The guest's serial console, on the process's standard streams or in a file.

use std::fs::File;
use std::io::{self, IsTerminal, stdin, stdout};
use std::os::fd::AsFd;

use keiki_vmm::standalone::ConsoleSpec;
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

use crate::config::{self, TokenBucket};
use crate::error::{Context, Result};
use crate::logger::open_output;

/// Standard input's terminal, whose keys go to the guest until this is dropped.
pub(crate) struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> Option<Self> {
        let before = termios::tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(rustix::stdio::stdin(), OptionalActions::Now, &self.0);
    }
}

/// A reader that has stalled must not stop the guest, so writes to this never wait.
fn standard_output() -> io::Result<File> {
    // A terminal's flags are its shell's too, unless it is opened anew.
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    if stdout().is_terminal()
        && let Ok(own) = fs::open("/proc/self/fd/1", flags, Mode::empty())
    {
        return Ok(own.into());
    }
    fs::fcntl_setfl(stdout(), fs::fcntl_getfl(stdout())? | OFlags::NONBLOCK)?;
    Ok(stdout().as_fd().try_clone_to_owned()?.into())
}

pub(crate) fn open(serial: &config::Serial) -> Result<(ConsoleSpec, Option<RawTerminal>)> {
    let limit = serial
        .rate_limiter
        .map(TokenBucket::rate)
        .unwrap_or_default();
    if let Some(path) = &serial.serial_out_path {
        return Ok((
            ConsoleSpec {
                output: open_output(path)?,
                limit,
                input: None,
            },
            None,
        ));
    }
    let output = standard_output().cannot("use standard output")?;
    let kind = fs::fstat(stdin()).map(|stat| FileType::from_raw_mode(stat.st_mode));
    // A process in the background would be stopped for touching its terminal.
    let is_in_background =
        termios::tcgetpgrp(stdin()).is_ok_and(|it| it != rustix::process::getpgrp());
    let terminal = if is_in_background {
        None
    } else {
        RawTerminal::enter()
    };
    let has_input = terminal.is_some() || matches!(kind, Ok(FileType::Fifo | FileType::Socket));
    let input = has_input
        .then(|| stdin().as_fd().try_clone_to_owned())
        .transpose()
        .cannot("use standard input")?;
    Ok((
        ConsoleSpec {
            output,
            limit,
            input,
        },
        terminal,
    ))
}

//! A running Python with the driver of `drivers/keiki_driver` in it, and the socket to that.
//!
//! A cell goes down the socket as six little-endian 32-bit words (flags, then the lengths of the
//! five fields) and the fields: file name, directory, environment, arguments, code. Each entry of
//! a list ends in NUL. A cell's input pipe rides on the first bytes. The driver answers in the
//! public protocol's frames: any `Results`, then `Exit` or `Failed`. Its first `Exit` means warm.

use std::io::{self, IoSlice};
use std::mem::{MaybeUninit, take};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use keiki_protocol::{
    Cell, CellMode, Decoder, Event, Exec, Exit, Failure, Reason, StartInterpreter,
};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::account::{Account, Credentials};
use crate::command::{Command, working_directory};
use crate::error::{Context, failure};
use crate::guest::Guest;
use crate::job::{Job, Output};
use crate::outbox::Outbox;
use crate::poller::{Poller, Received};
use crate::process::{Inputs, Process};
use crate::sys;

const PACKAGE: &str = "/run/keiki/keiki_driver";

macro_rules! sources {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../drivers/keiki_driver/", $name)))),*]
    };
}

const SOURCES: &[(&str, &str)] = &sources![
    "__init__.py",
    "ballast.py",
    "channel.py",
    "compiler.py",
    "errors.py",
    "immortal.py",
    "leaving.py",
    "reseed.py",
    "runner.py",
    "start.py",
    "surroundings.py"
];

/// Keeps the working directory off the path until the driver has imported what it needs.
const BOOTSTRAP: &str = "import sys; sys.path[:] = ['/run/keiki', *filter(None, sys.path)]; from keiki_driver.start import main; main()";

/// Asks a driver that may be running user code to reseed at once. It is `SIGRTMAX - 1`.
const RESEED_SIGNAL: i32 = 63;

/// A request's flags, as in `channel.py`.
const SCRIPT: u32 = 1;
const LAST: u32 = 2;
const RESEED: u32 = 4;
const STALE_INTERRUPT: u32 = 8;

/// The code of a cell that took a SIGINT as KeyboardInterrupt.
const INTERRUPTED: u32 = 130;

/// Whether to spend time at the start so that clones of the machine need not.
#[derive(Clone, Copy)]
pub(crate) enum Warmth {
    Warm,
    /// A cell is waiting.
    Cold,
}

/// How far an interpreter has come.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Starting,
    /// Warm, and no user code has run.
    Pristine,
    Used,
    /// It has been given its last cell.
    Spent,
}

pub(crate) struct Driver {
    pub(crate) process: Process,
    /// The user as it was last asked for, which spares most cells a look-up.
    user: String,
    credentials: Credentials,
    channel: OwnedFd,
    outbox: Outbox,
    decoder: Decoder,
    stage: Stage,
    /// The flags that the next cell must carry.
    owed_flags: u32,
}

impl Driver {
    pub(crate) fn start(
        recipe: &StartInterpreter,
        user: &str,
        warmth: Warmth,
        guest: &mut Guest,
    ) -> Result<Self, Failure> {
        if recipe.argv.is_empty() {
            return Err(failure("the interpreter's command is empty"));
        }
        install().or_fail(format_args!("write {PACKAGE}"))?;
        let mut argv = recipe.argv.clone();
        let warmth = match warmth {
            Warmth::Warm => "warm",
            Warmth::Cold => "cold",
        };
        argv.extend(["-u", "-c", BOOTSTRAP, warmth].map(Vec::from));
        argv.push(working_directory(&recipe.directory).into_owned());
        argv.push(recipe.rehearsal.clone().into());
        argv.extend(
            recipe
                .preload
                .iter()
                .map(|module| module.as_bytes().to_vec()),
        );
        let exec = Exec {
            argv,
            env: recipe.env.clone(),
            directory: recipe.directory.clone(),
            ..Exec::default()
        };
        let command = Command::new(&exec, Account::find(user)?, guest.identity())?;

        let (channel, theirs) =
            socket_pair(&mut guest.poller).or_fail("make a Unix socket (CONFIG_UNIX)")?;
        let inputs = Inputs {
            stdin: None,
            channel: Some(theirs.as_fd()),
        };
        Ok(Self {
            process: Process::start(&command, &inputs, &recipe.limits.unwrap_or_default(), guest)?,
            user: user.to_owned(),
            credentials: command.credentials,
            channel,
            outbox: Outbox::default(),
            decoder: Decoder::new(),
            stage: Stage::Starting,
            owed_flags: 0,
        })
    }

    pub(crate) fn is_starting(&self) -> bool {
        self.stage == Stage::Starting
    }

    /// Whether it is idle and holds no user code that could run behind init's back.
    pub(crate) fn is_pristine(&self) -> bool {
        self.stage == Stage::Pristine
    }

    /// Whether it can run a cell for `user`.
    pub(crate) fn suits(&mut self, user: &str) -> Result<bool, Failure> {
        if user != self.user {
            if Account::find(user)?.credentials != self.credentials {
                return Ok(false);
            }
            user.clone_into(&mut self.user);
        }
        Ok(self.stage != Stage::Spent && self.process.is_alive())
    }

    /// Has the generators reseeded before any more user code runs.
    ///
    /// The source of a copy keeps its sequences, which its user may have seeded on purpose.
    pub(crate) fn reseed(&mut self, is_copy: bool) {
        match self.stage {
            Stage::Starting | Stage::Pristine => self.owed_flags |= RESEED,
            Stage::Used | Stage::Spent if is_copy && self.process.is_alive() => {
                // If it has just died, there is nothing to reseed.
                let _ = sys::signal_main_thread(self.process.pid, RESEED_SIGNAL);
            }
            Stage::Used | Stage::Spent => {}
        }
    }

    pub(crate) fn signal(&mut self, signal: i32) {
        if signal == libc::SIGINT {
            // It may land just after the cell, and must not then interrupt the next one.
            self.owed_flags |= STALE_INTERRUPT;
        }
        self.process.signal(signal);
    }

    /// Hands over a cell. The previous one must have been answered.
    pub(crate) fn run(
        &mut self,
        cell: &Cell,
        stdin: Option<&OwnedFd>,
        guest: &mut Guest,
    ) -> Result<(), Failure> {
        self.process.limit(&cell.limits.unwrap_or_default())?;
        let script = if cell.mode() == CellMode::Script {
            SCRIPT
        } else {
            0
        };
        let flags = take(&mut self.owed_flags) | script | if cell.last { LAST } else { 0 };
        encode(cell, flags, guest.identity(), self.outbox.backlog.tail());
        self.stage = if cell.last { Stage::Spent } else { Stage::Used };
        let passed = stdin.map_or(Ok(()), |stdin| self.pass(stdin));
        if passed
            .and_then(|()| self.outbox.flush(&self.channel, &mut guest.poller))
            .is_err()
        {
            self.process.kill(Reason::Signal);
        }
        Ok(())
    }

    /// Takes in what the driver has said. Returns its answer to the start or the cell, once whole.
    pub(crate) fn listen(
        &mut self,
        job: &mut Job,
        poller: &mut Poller,
    ) -> Option<Result<Exit, Failure>> {
        // A driver that has gone is noticed when it is reaped.
        let _ = self.outbox.flush(&self.channel, poller);
        if poller.fill(&self.channel, &mut self.decoder) != Received::Some(()) {
            return None;
        }
        let answer = loop {
            match self.decoder.next_event() {
                Ok(None) => return None,
                Ok(Some(Event::Results(_, data))) => job.hold(Output::Results, data),
                Ok(Some(Event::Exit(_, exit))) => break Ok(exit),
                Ok(Some(Event::Failed(_, refusal))) => break Err(failure(refusal.message)),
                Ok(Some(_)) | Err(_) => {
                    // User code has written to the socket, and nothing more on it can be trusted.
                    self.decoder = Decoder::new();
                    self.process.kill(Reason::Signal);
                    return None;
                }
            }
        };
        self.process.deadline = None;
        match (self.stage, &answer) {
            (Stage::Starting, _) => self.stage = Stage::Pristine,
            (Stage::Spent, Err(_)) => self.stage = Stage::Used,
            (
                _,
                Ok(Exit {
                    code: INTERRUPTED, ..
                }),
            ) => self.owed_flags &= !STALE_INTERRUPT,
            _ => {}
        }
        Some(answer)
    }

    /// Sends the start of the queued cell with `stdin` attached. The socket is empty, so it fits.
    fn pass(&mut self, stdin: &OwnedFd) -> io::Result<()> {
        let descriptors = [stdin.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let data = [IoSlice::new(self.outbox.backlog.pending())];
        let sent = sendmsg(&self.channel, &data, &mut control, SendFlags::NOSIGNAL)?;
        self.outbox.backlog.consume(sent);
        Ok(())
    }
}

fn install() -> io::Result<()> {
    std::fs::create_dir_all(PACKAGE)?;
    SOURCES
        .iter()
        .try_for_each(|(name, source)| std::fs::write(Path::new(PACKAGE).join(name), source))
}

fn socket_pair(poller: &mut Poller) -> io::Result<(OwnedFd, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    poller.watch(&ours)?;
    Ok((ours.into(), theirs.into()))
}

fn encode(cell: &Cell, flags: u32, identity: Option<&[u8]>, out: &mut Vec<u8>) {
    let directory = working_directory(&cell.directory);
    let env = || {
        identity
            .into_iter()
            .chain(cell.env.iter().map(Vec::as_slice))
    };
    let args = || cell.args.iter().map(Vec::as_slice);
    let env_bytes = env().map(|entry| entry.len() + 1).sum();
    let args_bytes = args().map(|entry| entry.len() + 1).sum();

    out.extend(flags.to_le_bytes());
    for length in [
        cell.file_name.len(),
        directory.len(),
        env_bytes,
        args_bytes,
        cell.code.len(),
    ] {
        out.extend((length as u32).to_le_bytes());
    }
    out.extend_from_slice(&cell.file_name);
    out.extend_from_slice(&directory);
    for entry in env().chain(args()) {
        out.extend_from_slice(entry);
        out.push(0);
    }
    out.extend_from_slice(&cell.code);
}

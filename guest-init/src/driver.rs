//! A running interpreter with one of the `drivers/` in it, and the means to talk to that.
//!
//! A cell goes down descriptor 3 as six little-endian 32-bit words (flags, then the lengths of the
//! five fields) and the fields: file name, directory, environment, arguments, code. Each entry of
//! a list ends in NUL. The driver answers in the public protocol's frames: any `Results`, then
//! `Exit` or `Failed`. Its first `Exit` means warm.
//!
//! Descriptor 0 is one pipe for good, which has a writer only while a cell has input. Descriptor 4
//! is the barrier: each byte written to it is answered once all earlier output has been sent on.

use std::io;
use std::mem::{MaybeUninit, take};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Instant;

use keiki_protocol::{
    Cell, CellMode, Decoder, Event, Exec, Exit, Failure, INTERRUPT_TIME, Reason, StartInterpreter,
    WINDOW_BYTES,
};
use rustix::fs::{Mode, OFlags};

use crate::account::{Account, Credentials};
use crate::command::{Command, working_directory};
use crate::error::{Context, failure};
use crate::guest::Guest;
use crate::input::Input;
use crate::job::{Job, Output};
use crate::outbox::Outbox;
use crate::poller::{Poller, Received};
use crate::process::{Pipe, Process, Streams};
use crate::{sources, sys};

/// Asks a driver that may be running user code to reseed at once.
const RESEED_SIGNAL: i32 = libc::SIGPWR;

/// A request's flags, as in `channel.py`.
const SCRIPT: u32 = 1;
const LAST: u32 = 2;
const RESEED: u32 = 4;
const STALE_INTERRUPT: u32 = 8;
const STDIN: u32 = 16;
const COPIED: u32 = 32;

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
    /// Init's own way to read the driver's input, and whether a cell may have left some there.
    stdin: OwnedFd,
    has_leftovers: bool,
    barrier: OwnedFd,
    /// How many bytes of it are yet to be answered.
    barriers: usize,
    /// Whether the cell has been interrupted for running out of time.
    is_overdue: bool,
}

impl Driver {
    pub(crate) fn start(
        recipe: &StartInterpreter,
        user: String,
        warmth: Warmth,
        guest: &mut Guest,
    ) -> Result<Self, Failure> {
        if recipe.argv.is_empty() {
            return Err(failure("the interpreter's command is empty"));
        }
        let mut argv = recipe.argv.clone();
        let options = sources::install(recipe.language()).or_fail("write the driver's files")?;
        argv.extend(options.iter().copied().map(Vec::from));
        let warmth = match warmth {
            Warmth::Warm => "warm",
            Warmth::Cold => "cold",
        };
        argv.push(warmth.into());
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
        let command = Command::new(&exec, Account::find(&user)?, guest.variables(true))?;

        let mut socket =
            || socket_pair(&mut guest.poller).or_fail("make a Unix socket (CONFIG_UNIX)");
        let ((channel, their_channel), (barrier, their_barrier)) = (socket()?, socket()?);
        let their_stdin = Pipe::to_job(&mut guest.poller)
            .or_fail("make a pipe")?
            .theirs;
        let stdin = reopen(&their_stdin, OFlags::RDONLY).or_fail("open a pipe")?;
        let sockets = [their_channel.as_fd(), their_barrier.as_fd()];
        let streams = Streams::Pipes(Some(their_stdin.as_fd()), &sockets);
        Ok(Self {
            process: Process::start(&command, streams, &recipe.limits.unwrap_or_default(), guest)?,
            user,
            credentials: command.credentials,
            channel,
            outbox: Outbox::default(),
            decoder: Decoder::new(),
            stage: Stage::Starting,
            owed_flags: 0,
            stdin,
            has_leftovers: false,
            barrier,
            barriers: 0,
            is_overdue: false,
        })
    }

    pub(crate) fn is_starting(&self) -> bool {
        self.stage == Stage::Starting
    }

    /// Whether it is idle and holds no user code that could run behind init's back.
    pub(crate) fn is_pristine(&self) -> bool {
        self.stage == Stage::Pristine
    }

    /// Whether it has died with a user's variables, which were still wanted.
    pub(crate) fn has_crashed(&self) -> bool {
        self.stage == Stage::Used && !self.process.is_alive()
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
                self.owed_flags |= COPIED;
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
        input: &mut Input,
        guest: &mut Guest,
    ) -> Result<(), Failure> {
        if std::mem::replace(&mut self.has_leftovers, cell.stdin) {
            // One read empties a pipe of any usual size.
            let _ = rustix::io::read(&self.stdin, &mut *guest.scratch);
        }
        if cell.stdin {
            let pipe = reopen(&self.stdin, OFlags::WRONLY).or_fail("open a pipe")?;
            guest.poller.watch(&pipe).or_fail("watch a pipe")?;
            input.connect(pipe);
        }
        self.process.limit(&cell.limits.unwrap_or_default())?;
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let flags = take(&mut self.owed_flags)
            | flag(SCRIPT, cell.mode() == CellMode::Script)
            | flag(LAST, cell.last)
            | flag(STDIN, cell.stdin);
        encode(cell, flags, guest.identity(), self.outbox.backlog.tail());
        self.stage = if cell.last { Stage::Spent } else { Stage::Used };
        if self.outbox.flush(&self.channel, &mut guest.poller).is_err() {
            self.process.kill(Reason::Signal);
        }
        Ok(())
    }

    /// As [`Process::check`], but a cell whose variables are still wanted is first interrupted.
    pub(crate) fn check(&mut self) -> Option<Exit> {
        let is_due = (self.process.deadline).is_some_and(|it| it <= Instant::now());
        if is_due && self.stage == Stage::Used && !self.is_overdue {
            self.is_overdue = true;
            self.process.deadline = Some(Instant::now() + INTERRUPT_TIME);
            self.signal(libc::SIGINT);
        }
        // Asking the process again could find the deadline passed, a moment after this did not.
        let may_end = is_due || !self.process.is_alive();
        let exit = may_end.then(|| self.process.check())??;
        Some(self.judge(exit))
    }

    fn judge(&self, mut exit: Exit) -> Exit {
        if self.is_overdue {
            exit.set_reason(Reason::Timeout);
        }
        exit
    }

    /// Takes in what the driver has said. Returns its answer to the start or the cell, once whole.
    pub(crate) fn listen(
        &mut self,
        job: &mut Job,
        guest: &mut Guest,
    ) -> Option<Result<Exit, Failure>> {
        // A driver that has gone is noticed when it is reaped.
        let _ = self.outbox.flush(&self.channel, &mut guest.poller);
        let (mut answer, mut has_results) = (None, false);
        if job.held_bytes() < WINDOW_BYTES as usize {
            answer = self.receive(&mut guest.poller, |data| {
                has_results = true;
                job.hold(Output::Results, data);
            });
        }
        if self.take_barriers(&mut guest.poller) || (has_results && answer.is_none()) {
            self.process.collect_output(job, guest);
        }
        // One that has been interrupted must not be killed for waiting on a slow reader.
        if job.held_bytes() == 0 || (self.is_overdue && job.held_bytes() < WINDOW_BYTES as usize) {
            self.lift_barriers(&guest.poller);
        }

        let answer = answer?;
        self.process.deadline = None;
        match (self.stage, &answer) {
            (Stage::Starting, _) => self.stage = Stage::Pristine,
            (Stage::Spent, Err(_)) => self.stage = Stage::Used,
            (_, Ok(exit)) if exit.code == INTERRUPTED => self.owed_flags &= !STALE_INTERRUPT,
            _ => {}
        }
        let answer = answer.map(|exit| self.judge(exit));
        self.is_overdue = false;
        Some(answer)
    }

    /// Throws away what its threads and timers say between cells.
    pub(crate) fn ignore(&mut self, guest: &mut Guest) {
        self.process.discard_output(guest);
        self.receive(&mut guest.poller, |_| {});
        self.take_barriers(&mut guest.poller);
        self.lift_barriers(&guest.poller);
    }

    fn receive(
        &mut self,
        poller: &mut Poller,
        mut keep: impl FnMut(&[u8]),
    ) -> Option<Result<Exit, Failure>> {
        if poller.fill(&self.channel, &mut self.decoder) != Received::Some(()) {
            return None;
        }
        let mut answer = None;
        loop {
            match self.decoder.next_event() {
                Ok(None) => return answer,
                Ok(Some(Event::Results(_, data))) if answer.is_none() => keep(data),
                Ok(Some(Event::Results(..))) => {}
                Ok(Some(Event::Exit(_, exit))) => answer = Some(Ok(exit)),
                Ok(Some(Event::Failed(_, refusal))) => answer = Some(Err(failure(refusal.message))),
                Ok(Some(_)) | Err(_) => {
                    // User code has written to the socket, and nothing more on it can be trusted.
                    self.decoder = Decoder::new();
                    self.process.kill(Reason::Signal);
                    return None;
                }
            }
        }
    }

    /// Whether there is a new one.
    fn take_barriers(&mut self, poller: &mut Poller) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 16];
        let Received::Some(bytes) = poller.read(&self.barrier, &mut buffer) else {
            return false;
        };
        self.barriers += bytes.len();
        true
    }

    fn lift_barriers(&mut self, poller: &Poller) {
        if self.barriers > 0 && !poller.has_input(&self.channel) {
            let _ = rustix::io::write(&self.barrier, &vec![0; take(&mut self.barriers)]);
        }
    }
}

/// Another end of the same pipe, which never blocks.
fn reopen(pipe: &OwnedFd, access: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(
        format!("/proc/self/fd/{}", pipe.as_raw_fd()),
        flags,
        Mode::empty(),
    )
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

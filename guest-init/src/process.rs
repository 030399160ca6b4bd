//! A process that init started, with its cgroup, its output pipes and its deadline.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use keiki_protocol::{Exit, Failure, Limits, Reason, Window};
use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, WaitStatus};

use crate::cgroup::Cgroup;
use crate::command::Command;
use crate::connection::Connection;
use crate::error::Context;
use crate::guest::Guest;
use crate::job::{Job, Output};
use crate::poller::{Poller, Received};
use crate::sys;
use crate::terminal::{self, Terminal};

/// A pipe between init, whose end is watched and never blocks, and a job.
pub(crate) struct Pipe {
    pub(crate) ours: OwnedFd,
    pub(crate) theirs: OwnedFd,
}

impl Pipe {
    pub(crate) fn to_job(poller: &mut Poller) -> io::Result<Self> {
        let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
        Self { ours, theirs }.prepare(poller)
    }

    fn from_job(poller: &mut Poller) -> io::Result<Self> {
        let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
        Self { ours, theirs }.prepare(poller)
    }

    fn prepare(self, poller: &mut Poller) -> io::Result<Self> {
        // Opening /dev/stdout opens the pipe anew, which is checked against its mode.
        rustix::fs::fchmod(&self.ours, Mode::from_raw_mode(0o666))?;
        rustix::fs::fcntl_setfl(&self.ours, OFlags::NONBLOCK)?;
        poller.watch(&self.ours)?;
        Ok(self)
    }
}

/// What a process reads and writes.
pub(crate) enum Streams<'a> {
    /// Two new pipes for its output, its input unless that is `/dev/null`, and descriptors 3 and up.
    Pipes(Option<BorrowedFd<'a>>, &'a [BorrowedFd<'a>]),
    Terminal(Terminal),
}

pub(crate) struct Process {
    pub(crate) pid: Pid,
    pub(crate) cgroup: Cgroup,
    /// When the process is killed for running too long.
    pub(crate) deadline: Option<Instant>,
    pipes: [(Output, Option<OwnedFd>); 2],
    /// If so, the first pipe is its master.
    has_terminal: bool,
    status: Option<WaitStatus>,
    /// Why the whole cgroup was killed.
    killed_for: Option<Reason>,
}

impl Process {
    pub(crate) fn start(
        command: &Command,
        streams: Streams<'_>,
        limits: &Limits,
        guest: &mut Guest,
    ) -> Result<Self, Failure> {
        let (stdin, more, stdout, stderr) = match streams {
            Streams::Pipes(stdin, more) => {
                let mut pipe = || Pipe::from_job(&mut guest.poller).or_fail("make a pipe");
                (stdin, more, pipe()?, Some(pipe()?))
            }
            Streams::Terminal(Terminal {
                master: ours,
                slave: theirs,
            }) => (None, &[][..], Pipe { ours, theirs }, None),
        };
        let mut cgroup = guest.cgroups.take(limits)?;
        let output = stdout.theirs.as_fd();
        let standard = match &stderr {
            Some(errors) => [stdin.unwrap_or(guest.null()), output, errors.theirs.as_fd()],
            None => [output; 3],
        };
        let descriptors = [&standard[..], more].concat();
        match cgroup
            .limit(limits)
            .and_then(|()| command.spawn(&descriptors, cgroup.as_fd()))
        {
            Ok(pid) => Ok(Self {
                pid,
                cgroup,
                deadline: deadline(limits),
                has_terminal: stderr.is_none(),
                pipes: [
                    (Output::Stdout, Some(stdout.ours)),
                    (Output::Stderr, stderr.map(|it| it.ours)),
                ],
                status: None,
                killed_for: None,
            }),
            Err(failure) => {
                guest.cgroups.discard(cgroup);
                Err(failure)
            }
        }
    }

    /// Puts a process that is already running under new limits, and restarts its time.
    pub(crate) fn limit(&mut self, limits: &Limits) -> Result<(), Failure> {
        self.cgroup.limit(limits)?;
        self.deadline = deadline(limits);
        Ok(())
    }

    pub(crate) fn signal(&self, signal: i32) {
        if self.status.is_none() {
            // The group may have died a moment ago.
            let _ = sys::signal_group(self.pid, signal);
        }
    }

    pub(crate) fn resize(&self, window: Window) {
        if let ([(_, Some(master)), _], true) = (&self.pipes, self.has_terminal) {
            let _ = terminal::resize(master, window);
        }
    }

    /// Kills the process and all its descendants.
    pub(crate) fn kill(&mut self, reason: Reason) {
        self.deadline = None;
        self.killed_for.get_or_insert(reason);
        if self.cgroup.kill().is_err() {
            self.signal(libc::SIGKILL);
        }
    }

    /// Whether it has been neither reaped nor killed.
    pub(crate) fn is_alive(&self) -> bool {
        self.status.is_none() && self.killed_for.is_none()
    }

    pub(crate) fn reaped(&mut self, status: WaitStatus) {
        (self.status, self.deadline) = (Some(status), None);
        if status.exit_status() != Some(0)
            && self.killed_for.is_none()
            && self.cgroup.ran_out_of_memory()
        {
            self.kill(Reason::Oom);
        }
    }

    /// Enforces the deadline, and says how the process ended once it has.
    ///
    /// A killed process has ended only when its descendants have too. The last of them is init's
    /// child by then, so its SIGCHLD brings the loop back here.
    pub(crate) fn check(&mut self) -> Option<Exit> {
        if self
            .deadline
            .is_some_and(|deadline| deadline <= Instant::now())
        {
            self.kill(Reason::Timeout);
        }
        let status = self.status?;
        if self.killed_for.is_some() && self.cgroup.is_populated() {
            return None;
        }
        let signal = status.terminating_signal();
        let reason = match (self.killed_for, signal) {
            (Some(reason @ (Reason::Timeout | Reason::Oom)), _) => reason,
            (_, Some(_)) => Reason::Signal,
            (_, None) => Reason::Exited,
        };
        Some(Exit {
            reason: reason.into(),
            code: status.exit_status().unwrap_or(0).cast_unsigned(),
            signal: signal.unwrap_or(0).cast_unsigned(),
            ..Exit::default()
        })
    }

    /// Sends on as much output as `job` has credit for. The rest waits in the pipes.
    pub(crate) fn forward_output(
        &mut self,
        job: &mut Job,
        mut host: Option<&mut Connection>,
        guest: &mut Guest,
    ) {
        if host.is_none() && !job.is_background() {
            return;
        }
        for (output, pipe) in &mut self.pipes {
            let room = job.room(*output);
            if let Some(data) = read(pipe, room, guest) {
                job.send(*output, data, host.as_deref_mut());
            }
        }
    }

    /// Throws away output that belongs to no job.
    pub(crate) fn discard_output(&mut self, guest: &mut Guest) {
        for (_, pipe) in &mut self.pipes {
            read(pipe, guest.scratch.len(), guest);
        }
    }

    /// Gives `job` all that has been written so far, and nothing that is written from now on.
    pub(crate) fn collect_output(&self, job: &mut Job, guest: &mut Guest) {
        for (output, pipe) in &self.pipes {
            let Some(pipe) = pipe else { continue };
            let mut left = match self.has_terminal {
                true => terminal::MAX_BUFFERED_BYTES,
                false => rustix::io::ioctl_fionread(pipe).unwrap_or(0) as usize,
            };
            while let Some(buffer @ [_, ..]) = guest
                .scratch
                .get_mut(..left.min(keiki_protocol::MAX_DATA_BYTES))
                && let Ok((data @ [_, ..], _)) = rustix::io::read(pipe, buffer)
            {
                job.hold(*output, data);
                left -= data.len();
            }
        }
    }

    /// Lets go of the process. Whatever it left in the background runs on, and a terminal hangs up.
    pub(crate) fn release(self, guest: &mut Guest) {
        let pipes = self.pipes.into_iter().filter_map(|(_, pipe)| pipe);
        (guest.abandoned).extend(pipes.filter(|_| !self.has_terminal));
        match self.killed_for {
            Some(_) => guest.cgroups.discard(self.cgroup),
            None => guest.cgroups.recycle(self.cgroup),
        }
    }
}

/// Reads up to `room` bytes, and closes the pipe at its end.
fn read<'a>(pipe: &mut Option<OwnedFd>, room: usize, guest: &'a mut Guest) -> Option<&'a [u8]> {
    let buffer = guest
        .scratch
        .get_mut(..room)
        .filter(|buffer| !buffer.is_empty())?;
    match guest.poller.read(pipe.as_ref()?, buffer) {
        Received::Some(data) => return Some(data),
        Received::Nothing => {}
        Received::End => *pipe = None,
    }
    None
}

fn deadline(limits: &Limits) -> Option<Instant> {
    match limits.timeout_ms {
        0 => None,
        timeout => Instant::now().checked_add(Duration::from_millis(timeout)),
    }
}

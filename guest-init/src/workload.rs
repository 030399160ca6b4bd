//! All the jobs in the guest, and the processes that do their work.

use std::collections::btree_map::Entry;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use keiki_protocol::{
    Cell, Context, Exec, Failure, FileAction, FileJob, JobId, List, Listing, MAX_COMMAND_BYTES,
    MAX_JOBS, Program, Reason, StartInterpreter, Thaw, Window,
};
use rustix::process::{WaitOptions, wait};

use crate::account::Account;
use crate::command::Command;
use crate::connection::Connection;
use crate::contexts::Contexts;
use crate::error::{Context as _, Fatal, failure};
use crate::guest::Guest;
use crate::job::{Job, Jobs};
use crate::process::{Process, Streams};
use crate::terminal::Terminal;
use crate::tool;

/// How long a freeze waits for processes that are stuck in the kernel.
const FREEZE_WAIT: Duration = Duration::from_secs(2);

/// With these and the contexts, a listing fits a frame.
const LISTED_PROGRAMS: usize = 64;

/// What a new job is to do.
pub(crate) enum Work {
    Exec(Exec),
    StartInterpreter(StartInterpreter),
    Cell(Cell),
    File(FileJob),
}

pub(crate) struct Workload {
    pub(crate) guest: Guest,
    pub(crate) jobs: Jobs,
    programs: Vec<(JobId, Process)>,
    contexts: Contexts,
    frozen_at: Option<Instant>,
}

impl Workload {
    pub(crate) fn new(changes: OwnedFd) -> Result<Self, Fatal> {
        Ok(Self {
            guest: Guest::new(changes)?,
            jobs: Jobs::new(),
            programs: Vec::new(),
            contexts: Contexts::default(),
            frozen_at: None,
        })
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.frozen_at.is_some()
    }

    pub(crate) fn job_ids(&self) -> Vec<u32> {
        self.jobs.keys().map(|id| id.0).collect()
    }

    /// Fails if there can be no such job. One that cannot start is accepted, and then ends.
    pub(crate) fn accept(&mut self, id: JobId, work: Work) -> Result<(), Failure> {
        if self.is_frozen() {
            return Err(failure("the guest is frozen"));
        }
        if self.jobs.len() >= MAX_JOBS {
            return Err(failure(format_args!(
                "the guest already holds {MAX_JOBS} jobs"
            )));
        }
        let job = match self.jobs.entry(id) {
            Entry::Vacant(entry) if id != JobId::NONE => entry.insert(Box::new(Job::new(id))),
            _ => return Err(failure(format_args!("the job id {id} is not free"))),
        };
        let guest = &mut self.guest;
        let started = match work {
            Work::Exec(exec) => {
                start_program(id, &exec, job, guest).map(|it| self.programs.push((id, it)))
            }
            Work::File(file) => {
                start_tool(&file, job, guest).map(|it| self.programs.push((id, it)))
            }
            Work::StartInterpreter(recipe) => self.contexts.start(id, recipe, job),
            Work::Cell(cell) => self.contexts.run(id, cell, job),
        };
        if let Err(failure) = started {
            job.finish(Err(failure));
        }
        Ok(())
    }

    /// Signals a job's process group. SIGKILL goes to all its descendants.
    pub(crate) fn signal(&mut self, id: JobId, signal: i32) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        match self.programs.iter_mut().find(|(owner, _)| *owner == id) {
            Some((_, process)) if signal == libc::SIGKILL => process.kill(Reason::Signal),
            Some((_, process)) => process.signal(signal),
            None => self.contexts.signal(id, job, signal),
        }
    }

    pub(crate) fn resize(&mut self, id: JobId, window: Window) {
        let program = self.programs.iter().find(|(owner, _)| *owner == id);
        program.inspect(|(_, process)| process.resize(window));
    }

    pub(crate) fn list(&self, list: List) -> Listing {
        let later = (self.jobs.iter()).filter(|(id, _)| id.0 > list.after);
        Listing {
            programs: (later
                .filter_map(|(_, job)| job.describe())
                .take(LISTED_PROGRAMS))
            .collect(),
            contexts: self.contexts.names(),
        }
    }

    pub(crate) fn end_context(&mut self, context: &Context) {
        self.contexts.end(context, &mut self.jobs, &mut self.guest);
    }

    /// A host that pings after starting a job knows by the answer whether that has failed.
    pub(crate) fn report_failures(&mut self, host: &mut Connection) {
        let poller = &mut self.guest.poller;
        (self.jobs).retain(|_, job| !(job.has_failed() && job.report(host, poller)));
    }

    pub(crate) fn detach(&mut self) {
        self.jobs.values_mut().for_each(|job| job.detach());
    }

    /// Collects every child that has died, whether a job's own process or an orphan.
    pub(crate) fn reap(&mut self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if let Some(process) = self.processes().find(|process| process.pid == pid) {
                process.reaped(status);
            }
            self.guest.gateway.reaped(pid, status, &self.guest.null);
        }
        self.guest.cgroups.sweep();
    }

    /// Does all that can be done without waiting. Without a `host`, output stays where it is.
    pub(crate) fn advance(&mut self, mut host: Option<&mut Connection>) {
        if self.is_frozen() {
            return;
        }
        let Self { guest, jobs, .. } = self;
        self.contexts.advance(jobs, host.as_deref_mut(), guest);
        let ended = self.programs.extract_if(.., |(id, process)| {
            let Some(job) = jobs.get_mut(id) else {
                return true;
            };
            process.forward_output(job, host.as_deref_mut(), guest);
            let Some(exit) = process.check() else {
                return false;
            };
            process.collect_output(job, guest);
            job.finish(Ok(exit));
            true
        });
        for (_, process) in ended.collect::<Vec<_>>() {
            process.release(guest);
        }
        jobs.retain(|_, job| {
            job.input.feed(&mut guest.poller);
            !host
                .as_mut()
                .is_some_and(|host| job.report(host, &mut guest.poller))
        });
        guest.drain_abandoned();
    }

    /// When the next job runs out of time, or its terminal is due a key.
    pub(crate) fn deadline(&mut self) -> Option<Instant> {
        if self.is_frozen() {
            return None;
        }
        let keys = self
            .jobs
            .values()
            .filter_map(|job| job.input.next_key)
            .min();
        self.processes()
            .filter_map(|it| it.deadline)
            .chain(keys)
            .min()
    }

    /// Stops all user code, and the clocks of all jobs.
    pub(crate) fn freeze(&mut self) {
        let now = Instant::now();
        self.frozen_at.get_or_insert(now);
        // Waking a pristine interpreter from the freezer would cost every clone pages for nothing.
        let drivers = self.contexts.drivers().filter(|it| !it.is_pristine());
        let programs = self.programs.iter_mut().map(|(_, process)| process);
        let processes = programs.chain(drivers.map(|driver| &mut driver.process));
        for cgroup in processes
            .map(|process| &mut process.cgroup)
            .chain(self.guest.cgroups.lingering())
        {
            cgroup.freeze(now + FREEZE_WAIT);
        }
        self.guest.cgroups.stock();
    }

    /// Renews the machine, and only then lets user code run.
    pub(crate) fn thaw(&mut self, thaw: &Thaw) -> Result<(), Failure> {
        self.guest.renew(thaw)?;
        (self.contexts.drivers()).for_each(|driver| driver.reseed(thaw.copy));
        if thaw.copy {
            self.detach();
        }
        let Some(frozen_at) = self.frozen_at.take() else {
            return Ok(());
        };
        for process in self.processes() {
            process.deadline = process
                .deadline
                .and_then(|deadline| deadline.checked_add(frozen_at.elapsed()));
            process.cgroup.thaw();
        }
        self.guest
            .cgroups
            .lingering()
            .for_each(|cgroup| cgroup.thaw());
        Ok(())
    }

    fn processes(&mut self) -> impl Iterator<Item = &mut Process> {
        let programs = self.programs.iter_mut().map(|(_, process)| process);
        programs.chain(self.contexts.drivers().map(|driver| &mut driver.process))
    }
}

fn start_program(
    id: JobId,
    exec: &Exec,
    job: &mut Job,
    guest: &mut Guest,
) -> Result<Process, Failure> {
    let command = Command::new(
        exec,
        Account::find(&exec.user)?,
        guest.variables(exec.trust),
    )?;
    let stdin = open_input(exec.stdin && exec.terminal.is_none(), job, guest)?;
    let streams = match exec.terminal {
        None => Streams::Pipes(stdin.as_ref().map(AsFd::as_fd), &[]),
        Some(window) => {
            let opened = Terminal::open(window, command.credentials.uid, &mut guest.poller);
            let (terminal, keyboard) = opened.or_fail("make a terminal")?;
            job.input.open_terminal(keyboard);
            Streams::Terminal(terminal)
        }
    };
    let process = Process::start(&command, streams, &exec.limits.unwrap_or_default(), guest)?;
    let words = exec.argv.iter().flat_map(|word| word.iter().chain(&[0]));
    job.program = Some(Program {
        job: id.0,
        pid: process.pid.as_raw_pid().cast_unsigned(),
        command: words.take(MAX_COMMAND_BYTES).copied().collect(),
        terminal: exec.terminal.is_some(),
        exit: None,
    });
    if exec.background {
        job.move_to_background();
    }
    Ok(process)
}

fn start_tool(file: &FileJob, job: &mut Job, guest: &mut Guest) -> Result<Process, Failure> {
    let command = Command::new(
        &tool::for_files(file),
        Account::find(&file.user)?,
        Vec::new(),
    )?;
    let stdin = match file.action() {
        FileAction::Export => {
            // The files must hold still.
            guest.cgroups.lingering().for_each(|it| _ = it.kill());
            Some(
                guest
                    .changes
                    .try_clone()
                    .or_fail("open the root's changes")?,
            )
        }
        action => open_input(
            matches!(action, FileAction::Write | FileAction::Unpack),
            job,
            guest,
        )?,
    };
    let streams = Streams::Pipes(stdin.as_ref().map(AsFd::as_fd), &[]);
    Process::start(&command, streams, &Default::default(), guest)
}

fn open_input(
    is_wanted: bool,
    job: &mut Job,
    guest: &mut Guest,
) -> Result<Option<OwnedFd>, Failure> {
    is_wanted
        .then(|| job.input.open(&mut guest.poller))
        .transpose()
}

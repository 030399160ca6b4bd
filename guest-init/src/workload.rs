//! All the jobs in the guest, and the processes that do their work.

use std::collections::btree_map::Entry;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use keiki_protocol::{Cell, Exec, Failure, JobId, MAX_JOBS, Reason, StartInterpreter, Thaw};
use rustix::process::{WaitOptions, wait};

use crate::account::Account;
use crate::command::Command;
use crate::connection::Connection;
use crate::error::{Fatal, failure};
use crate::guest::Guest;
use crate::interpreter::{Interpreter, Task};
use crate::job::{Job, Jobs};
use crate::process::{Inputs, Process};

/// How long a freeze waits for processes that are stuck in the kernel.
const FREEZE_WAIT: Duration = Duration::from_secs(2);

/// What a new job is to do.
pub(crate) enum Work {
    Exec(Exec),
    StartInterpreter(StartInterpreter),
    Cell(Cell),
}

pub(crate) struct Workload {
    pub(crate) guest: Guest,
    pub(crate) jobs: Jobs,
    programs: Vec<(JobId, Process)>,
    interpreter: Interpreter,
    frozen_at: Option<Instant>,
}

impl Workload {
    pub(crate) fn new() -> Result<Self, Fatal> {
        Ok(Self {
            guest: Guest::new()?,
            jobs: Jobs::new(),
            programs: Vec::new(),
            interpreter: Interpreter::default(),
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
                start_program(&exec, job, guest).map(|process| self.programs.push((id, process)))
            }
            Work::StartInterpreter(recipe) => {
                self.interpreter.submit(id, Task::Start(recipe));
                Ok(())
            }
            Work::Cell(cell) => open_input(cell.stdin, job, guest)
                .and_then(|stdin| Task::cell(cell, stdin))
                .map(|task| self.interpreter.submit(id, task)),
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
            None => self.interpreter.signal(id, job, signal),
        }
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
        }
        self.guest.cgroups.sweep();
    }

    /// Does all that can be done without waiting. Without a `host`, output stays where it is.
    pub(crate) fn advance(&mut self, mut host: Option<&mut Connection>) {
        if self.is_frozen() {
            return;
        }
        let Self { guest, jobs, .. } = self;
        self.interpreter.advance(jobs, host.as_deref_mut(), guest);
        let ended = self.programs.extract_if(.., |(id, process)| {
            let Some(job) = jobs.get_mut(id) else {
                return true;
            };
            if let Some(host) = &mut host {
                process.forward_output(job, host, guest);
            }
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

    /// When the next job runs out of time.
    pub(crate) fn deadline(&mut self) -> Option<Instant> {
        if self.is_frozen() {
            return None;
        }
        self.processes()
            .filter_map(|process| process.deadline)
            .min()
    }

    /// Stops all user code, and the clocks of all jobs.
    pub(crate) fn freeze(&mut self) {
        let now = Instant::now();
        self.frozen_at.get_or_insert(now);
        // Waking a pristine interpreter from the freezer would cost every clone pages for nothing.
        let driver = self
            .interpreter
            .driver
            .as_mut()
            .filter(|driver| !driver.is_pristine());
        let programs = self.programs.iter_mut().map(|(_, process)| process);
        let processes = programs.chain(driver.map(|driver| &mut driver.process));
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
        if let Some(driver) = &mut self.interpreter.driver {
            driver.reseed(thaw.copy);
        }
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
        let driver = self
            .interpreter
            .driver
            .as_mut()
            .map(|driver| &mut driver.process);
        self.programs
            .iter_mut()
            .map(|(_, process)| process)
            .chain(driver)
    }
}

fn start_program(exec: &Exec, job: &mut Job, guest: &mut Guest) -> Result<Process, Failure> {
    let command = Command::new(exec, Account::find(&exec.user)?, guest.identity())?;
    let stdin = open_input(exec.stdin, job, guest)?;
    let inputs = Inputs {
        stdin: stdin.as_ref().map(AsFd::as_fd),
        channel: None,
    };
    Process::start(&command, &inputs, &exec.limits.unwrap_or_default(), guest)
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

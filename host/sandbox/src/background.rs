//! What lives on in a sandbox between calls: commands in the background, and contexts.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use keiki_protocol::{JobId, List, Listing, MAX_COMMAND_BYTES, MAX_JOBS, Request};

use crate::running::ANSWER_TIME;
use crate::session::Answer;
use crate::{Context, Error, Event, Job, Outcome, Program, Result, Sandbox};

/// A command that has been started, and whose end nobody has been told.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// What to [signal](Sandbox::signal) or [attach](Sandbox::attach) to.
    pub id: JobId,
    /// Its first process, as the guest numbers it.
    pub pid: u32,
    /// Its first 2 KiB of arguments. Show them with [`printable`](crate::printable).
    pub command: Vec<OsString>,
    /// Whether it has a terminal.
    pub has_terminal: bool,
    /// How it ended, if it has.
    pub outcome: Option<Outcome>,
}

impl Sandbox {
    /// Starts a command as if it had been [detached](Self::detach) at once.
    pub fn start_in_background(&mut self, job: &Job) -> Result<JobId> {
        if !matches!(job.program, Program::Command(_)) {
            return Err(Error::Invalid(
                "only a command can start in the background".into(),
            ));
        }
        let id = self.next_id();
        let mut request = self.request_for(job, id)?;
        if let Request::Exec(_, exec) = &mut request {
            exec.background = true;
        }
        self.submit(id, &request, None, None)?;
        match self.let_go(id)?.pop() {
            Some(Event::Finished(_, outcome)) => {
                Err(Error::failed("the command", outcome, Vec::new()))
            }
            _ => Ok(id),
        }
    }

    /// Lets a job run on with nobody reading it. The last 256 KiB of each of its streams, and its
    /// end, are kept until it is [attached](Self::attach) to, here or in a copy of this sandbox.
    ///
    /// Returns the events that had not been taken. If its end is among them, it is over.
    pub fn detach(&mut self, id: JobId) -> Result<Vec<Event>> {
        if !self.session.is_tracking(id) {
            return Err(Error::Invalid(format!("there is no job {id} to detach")));
        }
        self.session.tell(&Request::Detach(id));
        self.let_go(id)
    }

    fn let_go(&mut self, id: JobId) -> Result<Vec<Event>> {
        self.catch_up()?;
        let events = self.session.untrack(id);
        if !matches!(events.last(), Some(Event::Finished(..))) {
            self.inherited_jobs.push(id.0);
        }
        Ok(events)
    }

    /// Takes over a job that is in the background, or was running when this sandbox's snapshot was
    /// saved.
    pub fn attach(&mut self, id: JobId) -> Result<()> {
        if !self.inherited_jobs.contains(&id.0) {
            return Err(Error::Invalid(format!("there is no job {id} to attach to")));
        }
        self.submit(id, &Request::Attach(id), None, None)?;
        self.inherited_jobs.retain(|it| *it != id.0);
        Ok(())
    }

    /// The commands that are running, and those that have ended in the background, by id.
    pub fn processes(&mut self) -> Result<Vec<Process>> {
        let mut processes: Vec<Process> = Vec::new();
        while processes.len() <= MAX_JOBS {
            let after = processes.last().map_or(0, |it| it.id.0);
            let more = self.list(after)?.programs;
            if more.last().is_none_or(|it| it.job <= after) {
                break;
            }
            processes.extend(more.into_iter().map(|it| {
                let command = it.command.get(..MAX_COMMAND_BYTES).unwrap_or(&it.command);
                let words = command
                    .strip_suffix(&[0])
                    .unwrap_or(command)
                    .split(|byte| *byte == 0);
                Process {
                    id: JobId(it.job),
                    pid: it.pid,
                    command: words.map(|word| OsStr::from_bytes(word).into()).collect(),
                    has_terminal: it.terminal,
                    outcome: it.exit.map(Outcome::from),
                }
            }));
        }
        Ok(processes)
    }

    /// The named contexts, and the unnamed ones whose interpreter is running.
    pub fn contexts(&mut self) -> Result<Vec<Context>> {
        let contexts = self.list(u32::MAX)?.contexts.into_iter();
        Ok(contexts.filter_map(Context::from_the_wire).collect())
    }

    /// Kills a context's interpreter and cells. Code that names it later gets a new one.
    pub fn end_context(&mut self, context: &Context) -> Result<()> {
        self.wake()?;
        self.session.interpreters.remove(context);
        self.session.earlier_cells.retain(|_, it| it != context);
        self.session
            .tell(&Request::EndContext(context.on_the_wire()));
        self.catch_up()
    }

    fn list(&mut self, after: u32) -> Result<Listing> {
        self.wake()?;
        match self.ask(&Request::List(List { after }), ANSWER_TIME)? {
            Some(Answer::Listing(listing)) => Ok(listing),
            _ => Err(self.give_up("the guest did not list its jobs")),
        }
    }
}

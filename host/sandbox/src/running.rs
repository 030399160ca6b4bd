//! Starting jobs in a sandbox, feeding them, and taking their output.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use keiki_protocol::{JobId, Request, Signal};

use crate::boot::CANCEL_TIME;
use crate::output::{Collector, Tail};
use crate::session::{Answer, Turn};
use crate::{Build, Error, Event, Job, Output, Program, Result, Sandbox, Stream, Terminal};

/// How long a guest may take to do what takes it no time unless it is starved.
pub(crate) const ANSWER_TIME: Duration = Duration::from_secs(60);

impl Sandbox {
    /// Runs `job` to its end.
    pub fn run(&mut self, job: &Job) -> Result<Output> {
        let id = self.start(job)?;
        if job.stdin {
            self.close_input(id);
        }
        self.wait(id)
    }

    /// Starts `job`. Commands run side by side, and code waits for that before it in its context.
    pub fn start(&mut self, job: &Job) -> Result<JobId> {
        let (id, is_code) = (self.next_id(), !matches!(job.program, Program::Command(_)));
        if is_code && job.terminal.is_some() {
            return Err(Error::Invalid("only a command can have a terminal".into()));
        }
        let root = &self.origin.metadata.root;
        let turn = is_code.then(|| Turn {
            context: job.context_in(root),
            user: job.user.as_ref().unwrap_or(&root.settings.user).clone(),
            is_last: job.last,
        });
        self.submit(id, &self.request_for(job, id)?, turn, job.timeout)
    }

    pub(crate) fn request_for(&self, job: &Job, id: JobId) -> Result<Request<'static>> {
        let root = &self.origin.metadata.root;
        let mut request = job.request(id, root, root.directory(&self.attachment.layout));
        self.add_stand_ins(&mut request).map(|()| request)
    }

    pub(crate) fn next_id(&mut self) -> JobId {
        self.last_job = self.last_job.wrapping_add(1).max(1);
        JobId(self.last_job)
    }

    pub(crate) fn submit(
        &mut self,
        id: JobId,
        request: &Request<'_>,
        turn: Option<Turn>,
        timeout: Option<Duration>,
    ) -> Result<JobId> {
        self.wake()?;
        self.refresh();
        self.session.queue(request).map_err(|_| {
            let limit = keiki_protocol::MAX_REQUEST_BYTES >> 20;
            Error::Invalid(format!(
                "a job's code, arguments and environment are limited to {limit} MiB"
            ))
        })?;
        self.session.flush();
        self.session.track(id, turn, timeout);
        if matches!(request, Request::File(..)) {
            self.session.set_private(id, true);
        }
        Ok(id)
    }

    /// Collects what the job `id` has yet to produce. Other jobs' events are kept for later.
    pub fn wait(&mut self, id: JobId) -> Result<Output> {
        if !self.session.is_tracking(id) {
            return Err(Error::Invalid(format!("there is no job {id} to wait for")));
        }
        let mut collector = Collector::default();
        loop {
            if let Some(output) = self
                .event(Some(id), None, &[])?
                .and_then(|event| collector.take(event))
            {
                let denied = self.take_denials();
                return Ok(Output { denied, ..output });
            }
        }
    }

    /// Waits for the next thing to happen. Returns `None` if, before that, `limit` passes or one of
    /// the caller's `others` becomes readable.
    pub fn next_event(
        &mut self,
        limit: Option<Instant>,
        others: &[BorrowedFd<'_>],
    ) -> Result<Option<Event>> {
        self.event(None, limit, others)
    }

    pub(crate) fn event(
        &mut self,
        only: Option<JobId>,
        limit: Option<Instant>,
        others: &[BorrowedFd<'_>],
    ) -> Result<Option<Event>> {
        loop {
            if let Some(event) = self.session.take_event(only) {
                return Ok(Some(event));
            }
            let woken = self.exchange(limit, others)?;
            if woken || limit.is_some_and(|limit| limit <= Instant::now()) {
                return Ok(None);
            }
        }
    }

    /// Keeps a job's events from [`next_event`](Self::next_event), or lets them go again. Once they
    /// fill its window, the guest stalls that job and no other.
    #[doc(hidden)]
    pub fn hold_back(&mut self, id: JobId, is_held: bool) {
        self.session.set_private(id, is_held);
    }

    /// How many bytes [`write_input`](Self::write_input) would take now.
    pub fn input_room(&self, id: JobId) -> usize {
        self.session.input_room(id)
    }

    /// Sends a job as much of `bytes` as it has room for, and returns how much that was.
    /// [`Event::InputRoom`] says when there is more.
    pub fn write_input(&mut self, id: JobId, bytes: &[u8]) -> usize {
        let taken = self.session.write_input(id, bytes);
        self.session.flush();
        taken
    }

    /// Ends a job's input.
    pub fn close_input(&mut self, id: JobId) {
        self.send(&Request::StdinEnd(id));
    }

    /// Signals a job's process group. SIGKILL reaches all its descendants.
    pub fn signal(&mut self, id: JobId, signal: i32) -> Result<()> {
        let number @ 1..=64 = signal.cast_unsigned() else {
            return Err(Error::Invalid(format!("there is no signal {signal}")));
        };
        self.wake()?;
        self.send(&Request::Signal(id, Signal { number }));
        Ok(())
    }

    /// Changes the size of a job's terminal.
    pub fn resize(&mut self, id: JobId, size: Terminal) {
        self.send(&Request::Resize(id, size.into()));
    }

    fn send(&mut self, request: &Request<'_>) {
        self.session.tell(request);
        self.session.flush();
    }

    /// Waits until the guest has done all that it has been told, and all that it has said is here.
    pub(crate) fn catch_up(&mut self) -> Result<()> {
        match self.ask(&Request::Ping, ANSWER_TIME)? {
            Some(Answer::Pong) => Ok(()),
            _ => Err(self.give_up("the guest does not answer")),
        }
    }

    /// Waits for a job of a build, which is `what` if it fails.
    pub(crate) fn await_success(
        &mut self,
        id: JobId,
        what: &'static str,
        build: &Build<'_>,
    ) -> Result<()> {
        let mut said = Tail::default();
        loop {
            build.check()?;
            match self.event(Some(id), Some(Instant::now() + CANCEL_TIME), &[])? {
                Some(Event::Output(_, Stream::Stdout | Stream::Stderr, bytes)) => said.push(&bytes),
                Some(Event::Finished(_, outcome)) if outcome.status == 0 => return Ok(()),
                Some(Event::Finished(_, outcome)) => {
                    return Err(Error::failed(what, outcome, said));
                }
                _ => {}
            }
        }
    }

    /// Kills a job whose events nobody will take.
    pub(crate) fn abandon(&mut self, id: JobId) {
        if self.session.abandon(id) {
            self.send(&Request::Kill(id));
        }
    }
}

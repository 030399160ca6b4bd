//! Starting jobs in a sandbox, feeding them, and taking their output.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use keiki_protocol::{JobId, Request, Signal};

use crate::output::Collector;
use crate::session::Turn;
use crate::{Error, Event, Job, Output, Program, Result, Sandbox};

impl Sandbox {
    /// Runs `job` to its end.
    pub fn run(&mut self, job: &Job) -> Result<Output> {
        let id = self.start(job)?;
        if job.stdin {
            self.close_input(id);
        }
        self.wait(id)
    }

    /// Starts `job`. Commands run side by side, and code waits for the code before it.
    pub fn start(&mut self, job: &Job) -> Result<JobId> {
        let id = self.next_id();
        let root = &self.origin.metadata.root;
        let request = job.request(id, root, self.attachment.layout.chosen_path());
        let turn = (!matches!(job.program, Program::Command(_))).then(|| Turn {
            user: job.user.as_ref().unwrap_or(&root.user).clone(),
            is_last: job.last,
        });
        self.submit(id, &request, turn, job.timeout)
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
        Ok(id)
    }

    /// Takes over a job that was running when this sandbox's snapshot was saved.
    pub fn attach(&mut self, id: JobId) -> Result<()> {
        if self.session.is_tracking(id) || !self.inherited_jobs.contains(&id.0) {
            return Err(Error::Invalid(format!("there is no job {id} to attach to")));
        }
        self.submit(id, &Request::Attach(id), None, None).map(drop)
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
                return Ok(output);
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

    fn event(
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
        self.send(&Request::Signal(id, Signal { number }));
        Ok(())
    }

    fn send(&mut self, request: &Request<'_>) {
        self.session.tell(request);
        self.session.flush();
    }

    /// Connects to a vsock `port` of the guest. If nothing listens there, the stream just ends.
    pub fn connect(&mut self, port: u32) -> Result<std::os::unix::net::UnixStream> {
        self.wake()?;
        self.session.flush();
        Ok(self.monitor.connect(port, false)?)
    }
}

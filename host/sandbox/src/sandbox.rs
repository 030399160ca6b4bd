//! One running machine, and the jobs in it.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use keiki_protocol::{Exit, JobId, MIN_ENTROPY_BYTES, Request, Signal, Thaw};
use keiki_snapshot::{Draft, MAX_LAYERS, WorkingSet};
use keiki_vmm::{Monitor, Statistics, Workspace};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::output::Collector;
use crate::session::{Answer, Broken, Session, Turn};
use crate::snapshot::{Metadata, Origin};
use crate::{Error, Event, Job, Output, Prefetch, Program, Result, WorkspaceMode};

/// How long a guest may take to freeze.
const FREEZE_TIME: Duration = Duration::from_secs(60);

/// What is particular to one sandbox.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The directory that the guest sees at `/workspace`. Without one, that starts out empty.
    pub workspace: Option<PathBuf>,
    /// What becomes of the guest's writes there.
    pub workspace_mode: WorkspaceMode,
    /// Gets the guest's serial console. The guest waits while it is full.
    pub console: Option<Arc<OwnedFd>>,
    /// Whether to map the snapshot's working set before the guest runs.
    pub prefetch: Prefetch,
}

/// A private copy of a snapshot. Dropping it ends the machine, without waiting for that.
///
/// A sandbox has no thread of its own: output is taken and timeouts are checked by the host while
/// a call such as [`next_event`](Self::next_event) waits.
pub struct Sandbox {
    id: String,
    pub(crate) monitor: Monitor,
    pub(crate) session: Session,
    origin: Arc<Origin>,
    last_job: u32,
    /// Whether the guest has yet to be made unlike its siblings. If it has nothing to go on with,
    /// that waits for the first job, so that it wakes once for both.
    is_frozen_copy: bool,
    /// What the host has ended the machine for.
    ended: Option<(String, Vec<u8>)>,
}

impl Sandbox {
    /// Takes over a guest that is frozen or has just booted.
    pub(crate) fn new(monitor: Monitor, session: Session, origin: Arc<Origin>) -> Result<Self> {
        let mut sandbox = Self {
            id: new_id()?,
            is_frozen_copy: true,
            last_job: origin.metadata.last_job,
            monitor,
            session,
            origin,
            ended: None,
        };
        if sandbox.origin.metadata.pristine {
            sandbox.session.interpreter = Some(sandbox.origin.metadata.root.user.clone());
        } else {
            sandbox.wake()?;
            sandbox.session.flush();
        }
        Ok(sandbox)
    }

    /// The sandbox's name, which its jobs find in `KEIKI_SANDBOX_ID`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The id of its monitor's process.
    pub fn pid(&self) -> i32 {
        self.monitor.pid()
    }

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
        let request = job.request(id, root);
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
        if self.session.is_tracking(id) || !self.origin.metadata.jobs.contains(&id.0) {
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

    fn exchange(&mut self, limit: Option<Instant>, others: &[BorrowedFd<'_>]) -> Result<bool> {
        self.check_alive()?;
        let woken = (self.session.exchange(limit, others)).map_err(|broken| match broken {
            Broken::Closed => self.give_up("the guest closed its control connection"),
            Broken::Protocol(what) => self.give_up(&format!("the guest {what}")),
        })?;
        if let Some(id) = self.session.overdue() {
            self.give_up("the guest did not stop a job at its timeout, so its sandbox was ended");
            let timeout = Exit {
                reason: keiki_protocol::Reason::Timeout.into(),
                ..Exit::default()
            };
            let _ = self.session.finish(id, timeout.into());
        }
        Ok(woken)
    }

    /// Ends the machine. If it had stopped already, the monitor's reason is the better one.
    pub(crate) fn give_up(&mut self, what: &str) -> Error {
        let console = self.monitor.console();
        self.monitor.kill();
        let (what, console) = (
            what.to_owned(),
            match console {
                Ok(console) => console,
                Err(failure) => {
                    let error = self.origin.explain(failure);
                    self.ended = Some((error.to_string(), Vec::new()));
                    return error;
                }
            },
        );
        self.ended = Some((what.clone(), console.clone()));
        Error::Crashed { what, console }
    }

    /// Gives its workspace to a sandbox that has none. Returns false if only a new one can have it.
    pub(crate) fn bind(&mut self, workspace: Workspace<'_>) -> Result<bool> {
        Ok(self.origin.launcher.bind(&mut self.monitor, workspace)?)
    }

    pub(crate) fn is_alive(&mut self) -> bool {
        self.monitor.console().is_ok()
    }

    /// What the machine has cost so far. It is paused for a moment.
    pub fn statistics(&mut self) -> Result<Statistics> {
        self.check_alive()?;
        Ok(self.monitor.statistics()?)
    }

    fn check_alive(&self) -> Result<()> {
        match self.ended.clone() {
            Some((what, console)) => Err(Error::Crashed { what, console }),
            None => Ok(()),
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

    /// How many paths the guest has changed in a copied workspace.
    pub fn workspace_changes(&mut self) -> Result<u64> {
        self.check_alive()?;
        Ok(self.monitor.workspace_changes()?)
    }

    /// Saves the machine as a new snapshot in `directory`, and lets it go on undisturbed.
    ///
    /// Only the memory that has changed is written. A sandbox that has a workspace directory, or
    /// has written to its workspace, cannot be saved.
    ///
    /// The snapshot needs its template's root image, which from now on outlives the template.
    pub fn save(&mut self, directory: &Path) -> Result<()> {
        self.origin.metadata.root.keep_image(&self.origin.home)?;
        self.write_snapshot(directory)
    }

    pub(crate) fn write_snapshot(&mut self, directory: &Path) -> Result<()> {
        let origin = self.origin.clone();
        let parent =
            (origin.stored.as_ref()).filter(|it| it.memory_map().layers.len() < MAX_LAYERS);
        let mut draft = Draft::new(directory, origin.pages)?;
        if let Some(parent) = parent {
            draft.inherit(parent)?;
        }
        let file = draft.create_layer()?;

        let began = Instant::now();
        let jobs = self.freeze()?;
        let saved = self.monitor.save(&file, parent.is_none());
        self.thaw(false)?;
        self.session.flush();
        self.session.extend_deadlines(began.elapsed());

        let (state, layer) = saved?;
        draft.add_layer(&file, layer)?;
        let metadata = Metadata {
            last_job: self.last_job,
            jobs,
            pristine: false,
            ..origin.metadata.clone()
        };
        let unrecorded = WorkingSet::default();
        let working_set = origin
            .stored
            .as_ref()
            .map_or(&unrecorded, |it| it.working_set());
        Ok(draft.commit(&state, &metadata.encode()?, working_set)?)
    }

    /// Stops the guest's jobs, with the connection empty in both directions. Returns their ids.
    fn freeze(&mut self) -> Result<Vec<u32>> {
        self.wake()?;
        self.session.answer = None;
        self.session.tell(&Request::Freeze);
        let limit = Instant::now() + FREEZE_TIME;
        while Instant::now() < limit {
            self.exchange(Some(limit), &[])?;
            if let Some(Answer::Frozen(jobs)) = self.session.answer.take() {
                return Ok(jobs);
            }
        }
        Err(self.give_up("the guest did not freeze"))
    }

    fn wake(&mut self) -> Result<()> {
        self.check_alive()?;
        if std::mem::take(&mut self.is_frozen_copy) {
            self.thaw(true)?;
        }
        Ok(())
    }

    fn thaw(&mut self, copy: bool) -> Result<()> {
        self.session.tell(&thaw_request(&self.id, copy)?);
        Ok(())
    }

    /// Ends the machine, and waits until its monitor has exited.
    pub fn close(self) {
        self.monitor.kill();
        self.monitor.wait();
    }
}

pub(crate) fn new_id() -> Result<String> {
    Ok(format!("{:016x}", u64::from_le_bytes(random()?)))
}

pub(crate) fn thaw_request(sandbox_id: &str, copy: bool) -> Result<Request<'static>> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Ok(Request::Thaw(Thaw {
        unix_nanos: now.as_nanos() as u64,
        entropy: random::<MIN_ENTROPY_BYTES>()?.into(),
        sandbox_id: sandbox_id.into(),
        copy,
    }))
}

fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    // Up to 256 bytes always come whole.
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(Error::system("get random bytes"))?;
    Ok(bytes)
}

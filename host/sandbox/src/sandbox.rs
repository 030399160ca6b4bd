//! One running machine, and the connection to its guest.

use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use keiki_egress::Gate;
use keiki_protocol::{Exit, MIN_ENTROPY_BYTES, Refresh, Request, Thaw};
use keiki_snapshot::{Part, Stack};
use keiki_vmm::{Monitor, Statistics};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::attachment::Attachment;
use crate::disk::Disk;
use crate::layout::Layout;
use crate::origin::Origin;
use crate::session::{Answer, Broken, Session};
use crate::{Context, Error, Network, Result};

/// How long a guest may take to mount its directories.
const ARRANGE_TIME: Duration = Duration::from_secs(60);

/// A private copy of a snapshot. Dropping it ends the machine, without waiting for that.
///
/// A sandbox has no thread of its own: output is taken and timeouts are checked by the host while
/// a call such as [`next_event`](Self::next_event) waits.
pub struct Sandbox {
    id: String,
    /// It goes first, so that servers see the open connections cut and not ended.
    pub(crate) gate: Gate,
    /// As in the metadata.
    pub(crate) trusted: Option<Vec<String>>,
    /// Whether commands get the variables that lead to those certificates. They slow some down.
    pub(crate) wants_trust: bool,
    pub(crate) monitor: Monitor,
    pub(crate) session: Session,
    pub(crate) origin: Arc<Origin>,
    pub(crate) attachment: Arc<Attachment>,
    /// The layers that the machine runs on, if they are no longer the origin's.
    remapped: Option<Stack>,
    /// How often they have been replaced.
    pub(crate) remaps: u64,
    /// With the monitor's scratch directory, these hold all the files that the guest has written.
    pub(crate) packs: Vec<Part>,
    pub(crate) disk: Option<Disk>,
    pub(crate) last_job: u32,
    /// The jobs that can be attached to: those of the last snapshot, and those in the background.
    pub(crate) inherited_jobs: Vec<u32>,
    /// Whether the guest has yet to be made unlike its siblings. If it has nothing to go on with,
    /// that waits for the first job, so that it wakes once for both.
    is_frozen_copy: bool,
    /// What the host has ended the machine for.
    ended: Option<(String, Vec<u8>)>,
}

impl Sandbox {
    /// Takes over a guest that is frozen or has just booted.
    pub(crate) fn new(
        monitor: Monitor,
        session: Session,
        switchboard: UnixStream,
        origin: Arc<Origin>,
        attachment: Arc<Attachment>,
        disk: Option<Disk>,
    ) -> Result<Self> {
        let id = new_id()?;
        let mut sandbox = Self {
            gate: Gate::open(&id, switchboard)?,
            trusted: None,
            wants_trust: false,
            id,
            monitor,
            session,
            origin: origin.clone(),
            attachment,
            remapped: None,
            remaps: 0,
            packs: Vec::new(),
            disk,
            last_job: 0,
            inherited_jobs: Vec::new(),
            is_frozen_copy: true,
            ended: None,
        };
        sandbox.begin_from(&origin)?;
        Ok(sandbox)
    }

    /// Takes note that the guest is now as `origin` has it, on a new session.
    pub(crate) fn begin_from(&mut self, origin: &Origin) -> Result<()> {
        let metadata = &origin.metadata;
        self.packs.clone_from(&origin.snapshot.packs);
        self.last_job = self.last_job.max(metadata.last_job);
        self.inherited_jobs.clone_from(&metadata.jobs);
        self.session.earlier_cells.clone_from(&metadata.cells);
        self.trusted.clone_from(&metadata.trusted);
        self.is_frozen_copy = true;
        if metadata.pristine {
            let root = &metadata.root;
            let warm = root
                .rehearsal
                .iter()
                .map(|_| Context::unnamed(root.language));
            (self.session.interpreters).extend(warm.map(|it| (it, root.settings.user.clone())));
        } else {
            self.wake()?;
            self.session.flush();
        }
        Ok(())
    }

    /// Has a guest that has its origin's layout take on its own, and its `network`.
    pub(crate) fn arranged(mut self, network: &Network) -> Result<Self> {
        let origin = self.origin.clone();
        self.set_network(&network.or(&origin.network))?;
        self.arrange(&origin.surroundings.layout).map(|()| self)
    }

    pub(crate) fn arrange(&mut self, earlier: &Layout) -> Result<()> {
        let Some(arrange) = self.attachment.layout.arrangement(earlier) else {
            return Ok(());
        };
        self.wake()?;
        self.session.tell(&Request::Arrange(arrange));
        match self.ask(&Request::Ping, ARRANGE_TIME)? {
            Some(Answer::Pong) => Ok(()),
            Some(Answer::Declined(why)) => Err(Error::Invalid(format!("the guest {why}"))),
            _ => Err(self.give_up("the guest did not mount its directories")),
        }
    }

    pub(crate) fn memory(&self) -> &Stack {
        self.remapped
            .as_ref()
            .unwrap_or(&self.origin.snapshot.memory)
    }

    pub(crate) fn note_remap(&mut self, layers: &Stack) {
        self.remapped = Some(layers.clone());
        self.remaps += 1;
    }

    /// The files of the host that had changed since this sandbox's snapshot was saved. There are
    /// none without [`Options::accept_changes`](crate::Options::accept_changes).
    pub fn changed_since_save(&self) -> &[PathBuf] {
        &self.attachment.changed
    }

    /// The sandbox's name, which its jobs find in `KEIKI_SANDBOX_ID`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The id of its monitor's process.
    pub fn pid(&self) -> i32 {
        self.monitor.pid()
    }

    pub(crate) fn exchange(
        &mut self,
        limit: Option<Instant>,
        others: &[BorrowedFd<'_>],
    ) -> Result<bool> {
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
    pub(crate) fn bind(&mut self, attachment: &Arc<Attachment>) -> Result<bool> {
        let workspace = attachment.for_monitor(&self.packs);
        let is_bound = self.origin.launcher()?.bind(&mut self.monitor, workspace)?;
        if is_bound {
            self.attachment = attachment.clone();
        }
        Ok(is_bound)
    }

    pub(crate) fn is_alive(&mut self) -> bool {
        self.monitor.console().is_ok()
    }

    /// What the machine has cost so far. It is paused for a moment.
    pub fn statistics(&mut self) -> Result<Statistics> {
        self.check_alive()?;
        Ok(self.monitor.statistics()?)
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        match self.ended.clone() {
            Some((what, console)) => Err(Error::Crashed { what, console }),
            None => Ok(()),
        }
    }

    /// Sends a Freeze or a Ping, and waits up to `time` for its answer.
    pub(crate) fn ask(&mut self, request: &Request<'_>, time: Duration) -> Result<Option<Answer>> {
        self.session.answer = None;
        self.session.tell(request);
        let limit = Instant::now() + time;
        while Instant::now() < limit {
            self.exchange(Some(limit), &[])?;
            match self.session.answer.take() {
                // It answers a Ping that was given up on.
                Some(Answer::Pong) if *request != Request::Ping => {}
                Some(answer) => return Ok(Some(answer)),
                None => {}
            }
        }
        Ok(None)
    }

    /// Has the guest see, from its next request on, all that the host has edited.
    pub(crate) fn refresh(&mut self) {
        if self.attachment.layout.shows_the_host() {
            self.session.tell(&Request::Refresh(Refresh::default()));
        }
    }

    pub(crate) fn wake(&mut self) -> Result<()> {
        self.check_alive()?;
        if std::mem::take(&mut self.is_frozen_copy) {
            self.refresh();
            self.thaw(true)?;
        }
        Ok(())
    }

    pub(crate) fn thaw(&mut self, copy: bool) -> Result<()> {
        self.session.tell(&thaw_request(&self.id, copy)?);
        Ok(())
    }

    /// Ends the machine, and waits until its monitor has exited.
    pub fn close(self) {
        drop(self.gate);
        self.monitor.kill();
        self.monitor.wait();
    }
}

pub(crate) fn socket_pair() -> Result<(UnixStream, UnixStream)> {
    UnixStream::pair().map_err(Error::system("create a socket pair"))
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

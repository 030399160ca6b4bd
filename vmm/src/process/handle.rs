//! The owner's handle to a monitor.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use keiki_snapshot::{PageSet, Snapshot, WorkingSet};
use keiki_workspace::{Masked, State};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, pidfd_send_signal};

use super::channel::Channel;
use super::client::Disk;
use super::messages::{Bind, Failure, FailureKind, Reply, Request, RollBack, Saved};
use crate::error::Context;
use crate::{Statistics, Stop};

type Result<T> = std::result::Result<T, Failure>;

/// How long a monitor may take to answer, which it does at once unless it is broken.
const ANSWER_TIME: Duration = Duration::from_secs(20);
/// How long it may take to write out a machine's memory, or to wait for the workspace's thread.
const SAVE_TIME: Duration = Duration::from_secs(1800);

const NONSENSE: &str = "the monitor's answer makes no sense";

/// A monitor process and its machine. Dropping this kills them, without waiting.
#[derive(Debug)]
pub struct Monitor {
    channel: Channel,
    pid: i32,
    pidfd: OwnedFd,
    scratch: String,
    /// The timeout that the channel has.
    patience: Option<Duration>,
    ended: Option<Failure>,
}

impl Monitor {
    pub(super) fn new(channel: UnixStream, pid: i32, pidfd: OwnedFd, scratch: String) -> Self {
        Self {
            channel: Channel(channel),
            pid,
            pidfd,
            scratch,
            patience: None,
            ended: None,
        }
    }

    /// The name of its directory in [`Place::scratch`](crate::Place::scratch).
    pub fn scratch(&self) -> &str {
        &self.scratch
    }

    pub(super) fn bind(&mut self, bind: Bind, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.order(&Request::Bind(bind), fds, ANSWER_TIME)
    }

    /// The monitor's process id.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Connects to a vsock `port` of the guest. If nothing listens there, the stream just ends.
    ///
    /// With `keep`, this is the connection that lives on in copies of the machine.
    pub fn connect(&mut self, port: u32, keep: bool) -> Result<UnixStream> {
        let (near, far) = UnixStream::pair().context("create a socket pair")?;
        self.order(
            &Request::Connect { port, keep },
            &[far.as_fd()],
            ANSWER_TIME,
        )?;
        Ok(near)
    }

    /// How many paths the guest has changed in a copied workspace.
    pub fn workspace_changes(&mut self) -> Result<u64> {
        match self.ask(&Request::Changes, &[], SAVE_TIME)? {
            Reply::Changes(count) => Ok(count),
            _ => Err(nonsense()),
        }
    }

    /// The files with secrets that the guest has come across.
    pub fn masked(&mut self) -> Result<Vec<Masked>> {
        match self.ask(&Request::Masked, &[], SAVE_TIME)? {
            Reply::Masked(files) => Ok(files),
            _ => Err(nonsense()),
        }
    }

    /// The last of the console's output.
    pub fn console(&mut self) -> Result<Vec<u8>> {
        match self.ask(&Request::Console, &[], ANSWER_TIME)? {
            Reply::Console(bytes) => Ok(bytes),
            _ => Err(nonsense()),
        }
    }

    /// Pauses the machine, writes the pages that have changed and `also` these to `file`, and lets
    /// it go on. The files in its scratch directory then hold still until [`Self::release`], and
    /// its disk until [`Self::release_disk`].
    pub fn save(&mut self, file: &File, also: PageSet) -> Result<Saved> {
        self.ask_for_layer(&Request::Save { also }, &[file.as_fd()])
    }

    /// The pages that have changed so far.
    pub fn changed_pages(&mut self) -> Result<PageSet> {
        match self.ask(&Request::ChangedPages, &[], SAVE_TIME)? {
            Reply::Pages(pages) => Ok(pages),
            _ => Err(nonsense()),
        }
    }

    /// Readies `pages` of `file`, which is in memory and as large as RAM, for [`Self::capture`].
    pub fn stage(&mut self, file: &File, pages: PageSet, also: PageSet) -> Result<()> {
        self.order(&Request::Stage { pages, also }, &[file.as_fd()], SAVE_TIME)
    }

    /// As [`Self::save`], to the file that was staged, and with a far shorter pause.
    pub fn capture(&mut self) -> Result<Saved> {
        self.ask_for_layer(&Request::Capture, &[])
    }

    /// The workspace's state alone. Its files hold still until [`Self::release`].
    pub fn seal_workspace(&mut self) -> Result<State> {
        match self.ask(&Request::SealWorkspace, &[], SAVE_TIME)? {
            Reply::Workspace(state) => Ok(*state),
            _ => Err(nonsense()),
        }
    }

    /// Lets go of the staged file, and lets the workspace's files change again.
    pub fn release(&mut self) -> Result<()> {
        self.order(&Request::Release, &[], SAVE_TIME)
    }

    /// Lets the guest use its scratch disk again, or else another `disk` that holds the same.
    pub fn release_disk(&mut self, disk: Option<Disk<'_>>) -> Result<()> {
        let (map, fds) = Disk::message(disk);
        self.order(&Request::ReleaseDisk(map), &fds, SAVE_TIME)
    }

    /// Puts the machine back as it was in `snapshot`, whose memory has these `differences` from the
    /// layers that it runs on. `socket` takes over the kept connection, and all others are dropped.
    /// The snapshot `is_recent` if this machine took it while it ran on those same layers. `disk` is
    /// a new copy of its scratch disk.
    ///
    /// Returns whether the machine now runs on the snapshot's layers.
    pub fn roll_back(
        &mut self,
        snapshot: &Snapshot,
        differences: PageSet,
        is_recent: bool,
        socket: BorrowedFd<'_>,
        disk: Option<Disk<'_>>,
    ) -> Result<bool> {
        let (disk, disk_fds) = Disk::message(disk);
        let order = RollBack {
            state: snapshot.contents.state.clone(),
            memory_map: snapshot.memory.map().clone(),
            differences,
            is_recent,
            packs: snapshot.packs.len(),
            disk,
        };
        let files = (snapshot.memory.files()).chain(snapshot.packs.iter().map(|it| it.file()));
        let fds = [vec![socket], files.map(File::as_fd).collect(), disk_fds].concat();
        match self.ask(&Request::RollBack(order), &fds, SAVE_TIME)? {
            Reply::RolledBack { is_mapped } => Ok(is_mapped),
            _ => Err(nonsense()),
        }
    }

    /// The pages that a machine started with [`Prefetch::Record`] has touched.
    pub fn working_set(&mut self) -> Result<WorkingSet> {
        match self.ask(&Request::WorkingSet, &[], SAVE_TIME)? {
            Reply::WorkingSet(set) => Ok(set),
            _ => Err(nonsense()),
        }
    }

    /// What the machine has cost so far. It is paused for a moment.
    pub fn statistics(&mut self) -> Result<Statistics> {
        match self.ask(&Request::Statistics, &[], SAVE_TIME)? {
            Reply::Statistics(statistics) => Ok(statistics),
            _ => Err(nonsense()),
        }
    }

    /// Ends the monitor at once, whatever its guest is doing.
    pub fn kill(&self) {
        // This fails only if it has already gone.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Waits until the process has exited.
    pub fn wait(&self) {
        let mut exit = [PollFd::new(&self.pidfd, PollFlags::IN)];
        let _ = rustix::io::retry_on_intr(|| poll(&mut exit, None));
    }

    fn order(&mut self, request: &Request, fds: &[BorrowedFd<'_>], time: Duration) -> Result<()> {
        match self.ask(request, fds, time)? {
            Reply::Done => Ok(()),
            _ => Err(nonsense()),
        }
    }

    fn ask_for_layer(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<Saved> {
        match self.ask(request, fds, SAVE_TIME)? {
            Reply::Saved(saved) => Ok(saved),
            _ => Err(nonsense()),
        }
    }

    fn ask(&mut self, request: &Request, fds: &[BorrowedFd<'_>], time: Duration) -> Result<Reply> {
        if let Some(failure) = &self.ended {
            return Err(failure.clone());
        }
        let socket = &self.channel.0;
        if self.patience.replace(time) != Some(time) {
            let _ = (socket.set_read_timeout(Some(time))).and(socket.set_write_timeout(Some(time)));
        }
        // A monitor that has gone may have said why before it went.
        let _ = self.channel.send(request, fds);
        let failure = match self
            .channel
            .receive_within(Some(time))
            .map(|(reply, _)| reply)
        {
            Ok(Reply::Refused(failure)) => return Err(failure),
            Ok(Reply::Failed(failure)) => failure,
            Ok(Reply::Died(message)) => Failure::other(message),
            Ok(Reply::Stopped { why, console }) => Failure {
                kind: FailureKind::Stopped { console },
                message: match why {
                    Stop::Reset => "the guest crashed or rebooted".into(),
                    Stop::Fault(message) => message,
                },
            },
            Ok(reply) => return Ok(reply),
            Err(error) => Failure::other(match error.kind() {
                io::ErrorKind::WouldBlock => "the monitor does not answer",
                io::ErrorKind::Other => NONSENSE,
                _ => "the monitor was killed",
            }),
        };
        self.kill();
        Err(self.ended.insert(failure).clone())
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.kill();
    }
}

fn nonsense() -> Failure {
    Failure::other(NONSENSE)
}

#[cfg(test)]
mod tests;

//! The owner's handles to a launcher and its monitors.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use keiki_snapshot::{Layer, Snapshot, WorkingSet};
use keiki_workspace::Mode;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, pidfd_send_signal};
use serde::de::DeserializeOwned;

use super::channel::{Channel, Rights};
use super::messages::{
    Bind, Failure, FailureKind, Origin, Prefetch, RELEASE, Reply, Request, Setup, Spawn,
};
use crate::error::Context;
use crate::threads::lock;
use crate::{BootConfig, Stop};

type Result<T> = std::result::Result<T, Failure>;

/// How long a monitor may take to answer, which it does at once unless it is broken.
const ANSWER_TIME: Duration = Duration::from_secs(20);
/// How long it may take to write out or scan a machine's memory.
const SAVE_TIME: Duration = Duration::from_secs(1800);

/// What a launcher makes its machines from.
pub enum Source<'a> {
    /// Each boots this kernel.
    Boot(BootConfig, &'a File),
    /// Each is a clone of this snapshot.
    Snapshot(&'a Snapshot),
}

/// What a guest finds in its workspace.
#[derive(Clone, Copy, Debug)]
pub struct Workspace<'a> {
    /// What becomes of the guest's writes.
    pub mode: Mode,
    /// The host's directory. Without one, the workspace starts out empty.
    pub directory: Option<BorrowedFd<'a>>,
}

/// What is particular to one machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpawnOptions<'a> {
    /// A stream socket that takes over the vsock connection that the snapshot kept.
    pub kept_connection: Option<BorrowedFd<'a>>,
    /// Gets the serial console's output. The guest waits while it is full.
    pub console: Option<BorrowedFd<'a>>,
    /// Without one, the workspace stays empty and uncached, as a template needs it.
    pub workspace: Option<Workspace<'a>>,
    /// What to do about the snapshot's working set.
    pub prefetch: Prefetch,
}

/// A launcher process. It exits once this is dropped and its last monitor has gone.
#[derive(Debug)]
pub struct Launcher {
    channel: Mutex<Channel>,
    child: Option<Child>,
}

impl Launcher {
    /// Starts `program`, whose `main` is [`launcher_main`](crate::launcher_main). Its machines have
    /// `image` as their root, and keep their workspaces' changes under `scratch`.
    pub fn start(program: &Path, scratch: &Path, image: &File, source: Source<'_>) -> Result<Self> {
        let (near, far) = UnixStream::pair().context("create a socket pair")?;
        let child = Command::new(program)
            .env_clear()
            .stdin(OwnedFd::from(far))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map_err(|error| Failure::other(format!("cannot start {program:?}: {error}")))?;
        let launcher = Self {
            channel: Mutex::new(Channel(near)),
            child: Some(child),
        };

        let mut files = vec![image.as_fd()];
        let origin = match source {
            Source::Boot(config, kernel) => {
                files.push(kernel.as_fd());
                Origin::Boot(config)
            }
            Source::Snapshot(snapshot) => {
                files.extend(snapshot.layer_files().map(File::as_fd));
                Origin::Snapshot {
                    state: snapshot.state().to_vec(),
                    memory_map: snapshot.memory_map().clone(),
                    working_set: snapshot.working_set().clone(),
                }
            }
        };
        let setup = Setup {
            release: RELEASE.into(),
            scratch: scratch.to_owned(),
            origin,
        };
        launcher.ask::<()>(&setup, &files)?;
        Ok(launcher)
    }

    /// Forks a monitor, and returns while that is still building its machine.
    pub fn spawn(&self, options: SpawnOptions<'_>) -> Result<Monitor> {
        let (near, far) = UnixStream::pair().context("create a socket pair")?;
        let directory = options.workspace.and_then(|workspace| workspace.directory);
        let fds = [
            Some(far.as_fd()),
            options.kept_connection,
            options.console,
            directory,
        ];
        let spawn = Spawn {
            kept_connection: options.kept_connection.is_some(),
            console: options.console.is_some(),
            workspace: options.workspace.map(|workspace| Bind {
                mode: workspace.mode,
                directory: directory.is_some(),
            }),
            prefetch: options.prefetch,
        };
        let (pid, mut rights) = self.ask(&spawn, &fds.into_iter().flatten().collect::<Vec<_>>())?;
        Ok(Monitor {
            channel: Channel(near),
            pid,
            pidfd: rights.take().context("receive a pidfd")?,
            ended: None,
        })
    }

    fn ask<T: DeserializeOwned>(
        &self,
        message: &impl serde::Serialize,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(T, Rights)> {
        let channel = lock(&self.channel);
        // A launcher that has failed may have said why before it went.
        let sent = channel.send(message, fds);
        if sent
            .as_ref()
            .is_err_and(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            sent.context("reach the launcher")?;
        }
        let (answer, rights): (Result<T>, _) = channel.receive().context("reach the launcher")?;
        Ok((answer?, rights))
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        // It outlives its monitors' teardown, which is nothing for a caller to wait for.
        if let Some(mut child) = self.child.take() {
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}

/// A monitor process and its machine. Dropping this kills them, without waiting.
#[derive(Debug)]
pub struct Monitor {
    channel: Channel,
    pid: i32,
    pidfd: OwnedFd,
    ended: Option<Failure>,
}

impl Monitor {
    /// The monitor's process id.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Connects to a vsock `port` of the guest. If nothing listens there, the stream just ends.
    ///
    /// With `keep`, this is the connection that lives on in copies of the machine.
    pub fn connect(&mut self, port: u32, keep: bool) -> Result<UnixStream> {
        let (near, far) = UnixStream::pair().context("create a socket pair")?;
        match self.ask(
            &Request::Connect { port, keep },
            &[far.as_fd()],
            ANSWER_TIME,
        )? {
            Reply::Done => Ok(near),
            _ => Err(nonsense()),
        }
    }

    /// How many paths the guest has changed in a copied workspace.
    pub fn workspace_changes(&mut self) -> Result<u64> {
        match self.ask(&Request::Changes, &[], ANSWER_TIME)? {
            Reply::Changes(count) => Ok(count),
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

    /// Pauses the machine, writes a layer of its memory to `file`, and lets it go on. Returns its
    /// state and the layer, which holds what has changed or, if `whole`, everything.
    pub fn save(&mut self, file: &File, whole: bool) -> Result<(Vec<u8>, Layer)> {
        let pagemap = self.pagemap()?;
        match self.ask(
            &Request::Save { whole },
            &[file.as_fd(), pagemap.as_fd()],
            SAVE_TIME,
        )? {
            Reply::Saved { state, layer } => Ok((state, layer)),
            _ => Err(nonsense()),
        }
    }

    /// The pages that a machine started with [`Prefetch::Record`] has touched.
    pub fn working_set(&mut self) -> Result<WorkingSet> {
        let pagemap = self.pagemap()?;
        match self.ask(&Request::WorkingSet, &[pagemap.as_fd()], SAVE_TIME)? {
            Reply::WorkingSet(set) => Ok(set),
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

    /// The monitor cannot open this itself, and so pays nothing for it until it is saved.
    fn pagemap(&mut self) -> Result<File> {
        let opened = File::open(format!("/proc/{}/pagemap", self.pid));
        // An answer shows that the id was still the monitor's.
        self.console()?;
        Ok(opened.context("open the monitor's page map")?)
    }

    fn ask(&mut self, request: &Request, fds: &[BorrowedFd<'_>], time: Duration) -> Result<Reply> {
        if let Some(failure) = &self.ended {
            return Err(failure.clone());
        }
        let socket = &self.channel.0;
        let _ = (socket.set_read_timeout(Some(time))).and(socket.set_write_timeout(Some(time)));
        // A monitor that has gone may have said why before it went.
        let _ = self.channel.send(request, fds);
        let failure = match self.channel.receive().map(|(reply, _)| reply) {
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
                io::ErrorKind::Other => return Err(nonsense()),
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
    Failure::other("the monitor's answer makes no sense")
}

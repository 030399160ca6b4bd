//! The owner's handles to a launcher and its monitors.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use keiki_snapshot::{Layer, Snapshot, WorkingSet};
use keiki_workspace::Mode;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, pidfd_send_signal};

use super::attach::Attacher;
use super::channel::Channel;
use super::helper::Helper;
use super::messages::{
    Bind, Failure, FailureKind, Order, Origin, Place, Prefetch, RELEASE, Reply, Request, Spawn,
    Task,
};
use crate::error::Context;
use crate::jail::Layers;
use crate::{BootConfig, Gap, Statistics, Stop};

type Result<T> = std::result::Result<T, Failure>;

/// How long a monitor may take to answer, which it does at once unless it is broken.
const ANSWER_TIME: Duration = Duration::from_secs(20);
/// How long it may take to write out or scan a machine's memory.
const SAVE_TIME: Duration = Duration::from_secs(1800);

const NONSENSE: &str = "the monitor's answer makes no sense";

/// What a launcher makes its machines from.
pub enum Source<'a> {
    /// Each boots this kernel.
    Boot {
        /// The machine.
        config: BootConfig,
        /// An ELF vmlinux or a bzImage.
        kernel: &'a File,
        /// A cpio archive.
        initramfs: &'a File,
    },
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
    /// Without one, the workspace is empty and uncached until [`Launcher::bind`].
    pub workspace: Option<Workspace<'a>>,
    /// What to do about the snapshot's working set.
    pub prefetch: Prefetch,
}

impl Workspace<'_> {
    fn message(&self) -> Bind {
        Bind {
            mode: self.mode,
            directory: self.directory.is_some(),
        }
    }

    fn is_read_only(&self) -> bool {
        self.mode != Mode::WriteThrough
    }
}

/// A launcher process. It exits once this is dropped and its last monitor has gone.
#[derive(Debug)]
pub struct Launcher {
    process: Helper,
    attacher: Attacher,
}

impl Launcher {
    /// Starts `program`, whose `main` is [`launcher_main`](crate::launcher_main). Its machines have
    /// `image` as their root.
    pub fn start(program: &Path, place: Place, image: &File, source: Source<'_>) -> Result<Self> {
        let process = Helper::start(program)?;
        let mut files = vec![image.as_fd()];
        let origin = match source {
            Source::Boot {
                config,
                kernel,
                initramfs,
            } => {
                files.extend([kernel.as_fd(), initramfs.as_fd()]);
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
        let release = RELEASE.into();
        let (layers, _) = process.ask(
            &Task::Launch {
                release,
                place,
                origin,
            },
            &files,
        )?;
        let attacher = Attacher::new(program.to_owned(), layers);
        Ok(Self { process, attacher })
    }

    /// The layers of the jail that a launcher would go without. This needs no KVM.
    pub fn probe(program: &Path, place: Place) -> Result<Vec<Gap>> {
        let (layers, _): (Layers, _) = Helper::start(program)?.ask(&Task::Probe(place), &[])?;
        Ok(layers.gaps)
    }

    /// The layers of the jail that this launcher's monitors go without.
    pub fn gaps(&self) -> &[Gap] {
        &self.attacher.layers.gaps
    }

    /// Copies the parts of the snapshot and the image that clones use most to huge pages.
    pub fn keep_hot(&self) -> Result<()> {
        self.process.ask(&Order::KeepHot, &[]).map(|((), _)| ())
    }

    /// Forks a monitor, and returns while that is still building its machine.
    pub fn spawn(&self, options: SpawnOptions<'_>) -> Result<Monitor> {
        let (near, far) = UnixStream::pair().context("create a socket pair")?;
        let attach =
            |it: Workspace<'_>| Some(self.attacher.for_new(it.directory?, it.is_read_only()));
        let (mount, files_as) = options.workspace.and_then(attach).transpose()?.unzip();
        let spawn = Spawn {
            kept_connection: options.kept_connection.is_some(),
            console: options.console.is_some(),
            workspace: options.workspace.as_ref().map(Workspace::message),
            files_as,
            prefetch: options.prefetch,
        };
        let mount = mount.as_ref().map(OwnedFd::as_fd);
        let fds = [
            Some(far.as_fd()),
            options.kept_connection,
            options.console,
            mount,
        ];
        let (pid, mut rights) = self.process.ask(
            &Order::Spawn(spawn),
            &Vec::from_iter(fds.into_iter().flatten()),
        )?;
        Ok(Monitor {
            channel: Channel(near),
            pid,
            pidfd: rights.take().context("receive a pidfd")?,
            patience: None,
            ended: None,
        })
    }

    /// Gives a workspace to a `monitor` that was spawned without one.
    ///
    /// Returns false, and leaves the monitor as it was, if it takes a new one to serve this
    /// directory: when root's monitors cannot get an id-mapped mount of it.
    pub fn bind(&self, monitor: &mut Monitor, workspace: Workspace<'_>) -> Result<bool> {
        let attach = |directory| {
            self.attacher
                .for_running(directory, workspace.is_read_only())
        };
        let mount = match workspace.directory.map(attach).transpose()? {
            Some(None) => return Ok(false),
            mount => mount.flatten(),
        };
        let fds = Vec::from_iter(mount.as_ref().map(OwnedFd::as_fd));
        match monitor.ask(&Request::Bind(workspace.message()), &fds, ANSWER_TIME)? {
            Reply::Done => Ok(true),
            _ => Err(nonsense()),
        }
    }
}

/// A monitor process and its machine. Dropping this kills them, without waiting.
#[derive(Debug)]
pub struct Monitor {
    channel: Channel,
    pid: i32,
    pidfd: OwnedFd,
    /// The timeout that the channel has.
    patience: Option<Duration>,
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
        match self.ask(&Request::Save { whole }, &[file.as_fd()], SAVE_TIME)? {
            Reply::Saved { state, layer } => Ok((state, layer)),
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

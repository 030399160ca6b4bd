//! The owner's handle to a launcher.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use keiki_snapshot::{MemoryMap, Part, Snapshot, Stack};
use keiki_workspace::{Masks, Mode, Quota};

use super::attach::Attacher;
use super::handle::Monitor;
use super::helper::Helper;
use super::messages::{Bind, Failure, Order, Origin, Place, Prefetch, RELEASE, Spawn, Task};
use crate::error::Context;
use crate::jail::{Ids, Layers};
use crate::{BootConfig, Gap};

type Result<T> = std::result::Result<T, Failure>;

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
        /// What its scratch disk holds at first, if it has one.
        disk: Option<&'a Stack>,
    },
    /// Each is a clone of this snapshot.
    Snapshot(&'a Snapshot),
}

/// A scratch disk for a running machine to move to.
#[derive(Clone, Copy, Debug)]
pub struct Disk<'a> {
    /// What it holds.
    pub layers: &'a Stack,
    /// An empty file for the guest's writes.
    pub top: &'a File,
}

impl<'a> Disk<'a> {
    /// What a message says of a `disk`, and the files that go with it.
    pub(super) fn message(disk: Option<Self>) -> (Option<MemoryMap>, Vec<BorrowedFd<'a>>) {
        let files = (disk.into_iter()).flat_map(|it| it.layers.files().chain([it.top]));
        let map = disk.map(|it| it.layers.map().clone());
        (map, files.map(File::as_fd).collect())
    }
}

/// What a guest finds in its workspace.
#[derive(Clone, Copy, Debug)]
pub struct Workspace<'a> {
    /// What becomes of the guest's writes.
    pub mode: Mode,
    /// The host's directory. Without one, the workspace starts out empty.
    pub directory: Option<BorrowedFd<'a>>,
    /// Further directories, which the guest can only read.
    pub mounts: &'a [OwnedFd],
    /// The packs of the snapshot that the guest comes from.
    pub packs: &'a [Part],
    /// How much the guest may add.
    pub quota: Quota,
    /// The files whose secrets it does not see.
    pub masks: &'a Masks,
}

/// What is particular to one machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpawnOptions<'a> {
    /// A stream socket that takes over the vsock connection that the snapshot kept.
    pub kept_connection: Option<BorrowedFd<'a>>,
    /// Gets the serial console's output. The guest waits while it is full.
    pub console: Option<BorrowedFd<'a>>,
    /// An empty file for the guest's writes, if the machine has a scratch disk.
    pub disk_top: Option<BorrowedFd<'a>>,
    /// A stream socket that gets a byte for each connection of the guest's to
    /// [`SWITCHBOARD_PORT`](crate::SWITCHBOARD_PORT). Answer with a byte and a socket, or a bare byte to refuse.
    pub switchboard: Option<BorrowedFd<'a>>,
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
            mounts: self.mounts.len(),
            packs: self.packs.len(),
            quota: self.quota,
            masks: self.masks.clone(),
        }
    }

    /// Those of the message, given the directory and the mounts as the monitor is to have them.
    fn descriptors<'a>(&'a self, attached: &'a [OwnedFd]) -> impl Iterator<Item = BorrowedFd<'a>> {
        let packs = self.packs.iter().map(|pack| pack.file().as_fd());
        attached.iter().map(AsFd::as_fd).chain(packs)
    }

    /// Each with whether it is only read.
    fn directories(&self) -> impl Iterator<Item = (BorrowedFd<'_>, bool)> {
        let own = self
            .directory
            .map(|it| (it, self.mode != Mode::WriteThrough));
        own.into_iter()
            .chain(self.mounts.iter().map(|it| (it.as_fd(), true)))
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
    /// the pieces of `image`, one after the other, as their root.
    pub fn start(program: &Path, place: Place, image: &[File], source: Source<'_>) -> Result<Self> {
        let process = Helper::start(program)?;
        let mut files = Vec::from_iter(image.iter().map(File::as_fd));
        let disk = match source {
            Source::Boot { disk, .. } => disk,
            Source::Snapshot(snapshot) => snapshot.disk.as_ref(),
        };
        files.extend(disk.into_iter().flat_map(Stack::files).map(File::as_fd));
        let origin = match source {
            Source::Boot {
                config,
                kernel,
                initramfs,
                ..
            } => {
                files.extend([kernel.as_fd(), initramfs.as_fd()]);
                Origin::Boot(config)
            }
            Source::Snapshot(snapshot) => {
                files.extend(snapshot.memory.files().map(File::as_fd));
                Origin::Snapshot {
                    state: snapshot.contents.state.clone(),
                    memory_map: snapshot.memory.map().clone(),
                    working_set: snapshot.contents.working_set.clone(),
                }
            }
        };
        let release = RELEASE.into();
        let (layers, _) = process.ask(
            &Task::Launch {
                release,
                place,
                pieces: image.len(),
                disk: disk.map(|it| it.map().clone()),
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

    /// Whether a request has found the process gone. Its monitors live on without it.
    pub fn has_gone(&self) -> bool {
        self.process.has_gone()
    }

    /// Copies the parts of the snapshot and the image that clones use most to huge pages.
    pub fn keep_hot(&self) -> Result<()> {
        self.process.ask(&Order::KeepHot, &[]).map(|((), _)| ())
    }

    /// Forks a monitor, and returns while that is still building its machine.
    pub fn spawn(&self, options: SpawnOptions<'_>) -> Result<Monitor> {
        let (near, far) = UnixStream::pair().context("create a socket pair")?;
        let attach = |it: &Workspace<'_>| self.attach_to_new(it);
        let attached = options.workspace.as_ref().map(attach).transpose()?;
        let (attached, files_as) = attached.unwrap_or_default();
        let spawn = Spawn {
            kept_connection: options.kept_connection.is_some(),
            console: options.console.is_some(),
            disk_top: options.disk_top.is_some(),
            switchboard: options.switchboard.is_some(),
            workspace: options.workspace.as_ref().map(Workspace::message),
            files_as,
            prefetch: options.prefetch,
        };
        let own = [
            Some(far.as_fd()),
            options.kept_connection,
            options.console,
            options.disk_top,
            options.switchboard,
        ];
        let workspace = (options.workspace.iter()).flat_map(|it| it.descriptors(&attached));
        let fds = Vec::from_iter(own.into_iter().flatten().chain(workspace));
        let ((pid, scratch), mut rights) = self.process.ask(&Order::Spawn(spawn), &fds)?;
        let pidfd = rights.take().context("receive a pidfd")?;
        Ok(Monitor::new(near, pid, pidfd, scratch))
    }

    /// Root's monitor reaches files as the owner of the first directory, and the others are mapped
    /// to that owner where their file systems allow it.
    fn attach_to_new(&self, workspace: &Workspace<'_>) -> Result<(Vec<OwnedFd>, Option<Ids>)> {
        let (mut attached, mut files_as) = (Vec::new(), None);
        for (directory, read_only) in workspace.directories() {
            let mapped = files_as.map(|ids| self.attacher.for_user(ids, directory, read_only));
            attached.push(match mapped.transpose()?.flatten() {
                Some(mount) => mount,
                None => {
                    let (mount, owner) = self.attacher.for_new(directory, read_only)?;
                    files_as.get_or_insert(owner);
                    mount
                }
            });
        }
        Ok((attached, files_as))
    }

    /// Gives a workspace to a `monitor` that was spawned without one.
    ///
    /// Returns false, and leaves the monitor as it was, if it takes a new one to serve this
    /// directory: when root's monitors cannot get an id-mapped mount of it.
    pub fn bind(&self, monitor: &mut Monitor, workspace: Workspace<'_>) -> Result<bool> {
        let attach =
            |(directory, read_only)| self.attacher.for_user(Ids::NOBODY, directory, read_only);
        let attached: Result<Option<Vec<_>>> = workspace.directories().map(attach).collect();
        let Some(attached) = attached? else {
            return Ok(false);
        };
        let fds = Vec::from_iter(workspace.descriptors(&attached));
        monitor.bind(workspace.message(), &fds).map(|()| true)
    }
}

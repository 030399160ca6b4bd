//! A snapshot that is loaded and ready to be cloned.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use keiki_vmm::{Gap, SpawnOptions};

use crate::attachment::Attachment;
use crate::metadata::Surroundings;
use crate::origin::{Origin, Taking};
use crate::session::Session;
use crate::{Error, Home, Job, Options, Result, Sandbox, served};

/// Enough for a crowded, emulated host.
const REHEARSAL_TIME: Duration = Duration::from_secs(120);

/// A saved machine, on disk or in memory. Copies of this handle share one launcher process, which
/// is replaced if it is killed.
#[derive(Clone)]
pub struct Snapshot(pub(crate) Arc<Origin>);

impl Snapshot {
    /// Loads the snapshot that [`Sandbox::save`] wrote to `directory`. Its root image is in `home`.
    pub fn open(home: &Home, directory: &Path) -> Result<Self> {
        Self::load(home, directory, false)
    }

    pub(crate) fn load(home: &Home, directory: &Path, is_cache: bool) -> Result<Self> {
        let mut origin = Origin::decode(home, keiki_snapshot::Snapshot::open(directory)?)?;
        origin.is_cache = is_cache;
        origin.launcher()?;
        Ok(Self(Arc::new(origin)))
    }

    /// One that has just been taken of a sandbox.
    pub(crate) fn taken(
        home: &Home,
        snapshot: keiki_snapshot::Snapshot,
        attachment: Option<Arc<Attachment>>,
        taking: Taking,
    ) -> Result<Self> {
        let mut origin = Origin::decode(home, snapshot)?;
        (origin.attachment, origin.taking) = (attachment, Some(taking));
        Ok(Self(Arc::new(origin)))
    }

    /// Where it is stored. That is an empty path for one in memory.
    pub fn directory(&self) -> &Path {
        self.0
            .snapshot
            .directory
            .as_deref()
            .unwrap_or(Path::new(""))
    }

    /// How long its sandbox's jobs were stopped for it, if this handle came from that sandbox.
    pub fn pause(&self) -> Option<Duration> {
        self.0.taking.map(|it| it.pause)
    }

    /// The layers of the jail that this host cannot provide.
    pub fn jail_gaps(&self) -> &[Gap] {
        self.0.gaps()
    }

    /// Makes its later clones quicker to start and to end, for a program that will make many.
    ///
    /// The parts of the snapshot and the image that clones use most are copied to huge pages, which
    /// take up to 256 MiB for as long as the snapshot is loaded; that needs Linux 6.1. And
    /// between clones, the launcher copies the pages that the next one will write.
    pub fn keep_hot(&self) -> Result<()> {
        self.0.keep_hot()
    }

    /// The throwaway cell that stands for any first cell.
    pub(crate) fn rehearsal(&self) -> &str {
        &self.0.metadata.root.rehearsal
    }

    /// Runs the throwaway cell, unless the interpreter holds a user's code, which may be running.
    pub(crate) fn rehearse(&self, sandbox: &mut Sandbox) -> Result<()> {
        if !self.0.metadata.pristine {
            return Ok(());
        }
        // In a namespace of its own, it leaves no name behind.
        let cell = self.rehearsal();
        let (body, last) = cell.rsplit_once('\n').unwrap_or(("", cell));
        let (body, last) = (serde_json::json!(body), serde_json::json!(last));
        let mut job = Job::code(format!(
            "(lambda names: exec({body}, names) or eval({last}, names))({{}})"
        ));
        job.timeout = Some(REHEARSAL_TIME);
        match sandbox.run(&job)? {
            output if output.outcome.status == 0 => Ok(()),
            output => Err(Error::interpreter(output.outcome, output.stderr)),
        }
    }

    /// Makes a sandbox. Unless it has directories to mount, this returns while its machine is still
    /// being built, so a failure of that is reported by its first job.
    pub fn spawn(&self, options: &Options) -> Result<Sandbox> {
        let attachment = self.attach(options)?;
        let options = SpawnOptions {
            kept_connection: None,
            console: options.console.as_ref().map(|console| console.as_fd()),
            workspace: Some(attachment.for_monitor(&self.0.snapshot.packs)),
            prefetch: options.prefetch,
        };
        self.spawn_with(options, attachment.clone())?.arranged()
    }

    /// Opens the directories for a copy, and checks that they have the files that the guest knows.
    pub(crate) fn attach(&self, options: &Options) -> Result<Arc<Attachment>> {
        let Surroundings {
            layout: saved,
            served,
        } = &self.0.surroundings;
        let layout = saved.with(options)?;
        if let Some(source) = &self.0.attachment {
            if layout == *saved {
                return Ok(source.clone());
            }
            let is_moved = |mount| {
                saved
                    .host_directory(mount)
                    .is_some_and(|it| Some(it) != layout.host_directory(mount))
            };
            if (0..saved.mounts.len())
                .map(Some)
                .chain([None])
                .any(is_moved)
            {
                return Err(Error::Invalid(
                    "a fork has its source's directories; save the sandbox to resume it on others"
                        .into(),
                ));
            }
        }
        let mut attachment = Attachment::open(layout)?;
        attachment.changed = served::changed(served, &attachment);
        if !attachment.changed.is_empty() && !options.accept_changes {
            return Err(Error::HostFilesChanged(attachment.changed));
        }
        Ok(Arc::new(attachment))
    }

    /// Makes a sandbox that is to be [bound](Sandbox::bind) later.
    pub(crate) fn spawn_unbound(&self) -> Result<Sandbox> {
        self.spawn_with(SpawnOptions::default(), Arc::default())
    }

    fn spawn_with(
        &self,
        options: SpawnOptions<'_>,
        attachment: Arc<Attachment>,
    ) -> Result<Sandbox> {
        let (monitor, near) = self.0.with_launcher(|launcher| {
            let (near, far) = UnixStream::pair().map_err(Error::system("create a socket pair"))?;
            let kept_connection = Some(far.as_fd());
            let options = SpawnOptions {
                kept_connection,
                ..options
            };
            Ok((launcher.spawn(options)?, near))
        })?;
        Sandbox::new(monitor, Session::new(near), self.0.clone(), attachment)
    }
}

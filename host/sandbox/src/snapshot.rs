//! A snapshot that is loaded and ready to be cloned.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use keiki_vmm::{Failure, Gap, Launcher, Source, SpawnOptions, Workspace};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::session::Session;
use crate::template::Root;
use crate::warm::discard;
use crate::{Error, Home, Job, Options, Result, Sandbox, WorkspaceMode, find_launcher};

const METADATA_VERSION: u32 = 1;
/// Enough for a crowded, emulated host.
const REHEARSAL_TIME: Duration = Duration::from_secs(120);

/// What the host needs to resume a saved machine: a snapshot's `metadata` file, as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Metadata {
    pub(crate) version: u32,
    pub(crate) root: Root,
    /// Whether none of a user's code has run in it.
    pub(crate) pristine: bool,
    /// The highest job id that has been used.
    pub(crate) last_job: u32,
    /// The jobs that had not ended.
    pub(crate) jobs: Vec<u32>,
}

impl Metadata {
    pub(crate) fn new(root: Root) -> Self {
        Self {
            version: METADATA_VERSION,
            root,
            pristine: true,
            last_job: 0,
            jobs: Vec::new(),
        }
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).map_err(Error::system("encode a snapshot's metadata"))
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        match serde_json::from_slice::<Self>(bytes) {
            Ok(metadata) if metadata.version == METADATA_VERSION => Ok(metadata),
            _ => Err(Error::Unrestorable(
                "the snapshot's metadata is not in a form that this keiki reads; upgrade keiki"
                    .into(),
            )),
        }
    }
}

/// What sandboxes come from, which lives as long as any of them.
pub(crate) struct Origin {
    pub(crate) launcher: Launcher,
    pub(crate) home: Home,
    pub(crate) metadata: Metadata,
    /// The size of RAM.
    pub(crate) pages: usize,
    /// `None` if its machines boot.
    pub(crate) stored: Option<keiki_snapshot::Snapshot>,
    /// Whether `stored` is a warm snapshot, which can be made again.
    pub(crate) is_cache: bool,
}

impl Origin {
    /// Explains why a machine has gone. Some mismatches with the host show only in a monitor.
    pub(crate) fn explain(&self, failure: Failure) -> Error {
        match (Error::from(failure), &self.stored) {
            (error @ Error::Unrestorable(_), Some(stored)) if self.is_cache => {
                discard(stored.directory(), error)
            }
            (error, _) => error,
        }
    }
}

/// A saved machine, held ready by a launcher process. Copies of this handle share the launcher.
#[derive(Clone)]
pub struct Snapshot(Arc<Origin>);

impl Snapshot {
    /// Loads the snapshot that [`Sandbox::save`] wrote to `directory`. Its root image is in `home`.
    pub fn open(home: &Home, directory: &Path) -> Result<Self> {
        Self::load(home, directory, false)
    }

    pub(crate) fn load(home: &Home, directory: &Path, is_cache: bool) -> Result<Self> {
        let stored = keiki_snapshot::Snapshot::open(directory)?;
        let metadata = Metadata::decode(stored.metadata())?;
        let image = metadata.root.open_image(home)?;
        let source = Source::Snapshot(&stored);
        Ok(Self(Arc::new(Origin {
            launcher: Launcher::start(&find_launcher()?, home.place(), &image, source)?,
            home: home.clone(),
            metadata,
            pages: stored.memory_map().pages,
            stored: Some(stored),
            is_cache,
        })))
    }

    /// Where it is stored.
    pub fn directory(&self) -> &Path {
        self.0
            .stored
            .as_ref()
            .map_or(Path::new(""), |stored| stored.directory())
    }

    /// The layers of the jail that this host cannot provide.
    pub fn jail_gaps(&self) -> &[Gap] {
        self.0.launcher.gaps()
    }

    /// Makes its later clones quicker to start and to end, for a program that will make many.
    ///
    /// The parts of the snapshot and the image that clones use most are copied to huge pages, which
    /// take up to 256 MiB for as long as the snapshot is loaded; that needs Linux 6.1. And
    /// between clones, the launcher copies the pages that the next one will write.
    pub fn keep_hot(&self) -> Result<()> {
        Ok(self.0.launcher.keep_hot()?)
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

    /// Makes a sandbox. This returns while its machine is still being built, so a failure of that
    /// is reported by its first job.
    pub fn spawn(&self, options: &Options) -> Result<Sandbox> {
        let directory = options.open_workspace()?;
        self.spawn_with(SpawnOptions {
            kept_connection: None,
            console: options.console.as_ref().map(|console| console.as_fd()),
            workspace: Some(options.workspace(&directory)),
            prefetch: options.prefetch,
        })
    }

    /// Makes a sandbox that is to be [bound](Sandbox::bind) later.
    pub(crate) fn spawn_unbound(&self) -> Result<Sandbox> {
        self.spawn_with(SpawnOptions::default())
    }

    fn spawn_with(&self, options: SpawnOptions<'_>) -> Result<Sandbox> {
        let (near, far) = UnixStream::pair().map_err(Error::system("create a socket pair"))?;
        let kept_connection = Some(far.as_fd());
        let monitor = self.0.launcher.spawn(SpawnOptions {
            kept_connection,
            ..options
        })?;
        Sandbox::new(monitor, Session::new(near), self.0.clone())
    }
}

impl Options {
    /// Says whether a sandbox could have this workspace.
    pub fn check(&self) -> Result<()> {
        self.open_workspace().map(drop)
    }

    pub(crate) fn workspace<'a>(&self, opened: &'a Option<OwnedFd>) -> Workspace<'a> {
        Workspace {
            mode: self.workspace_mode,
            directory: opened.as_ref().map(OwnedFd::as_fd),
        }
    }

    pub(crate) fn open_workspace(&self) -> Result<Option<OwnedFd>> {
        let Some(path) = &self.workspace else {
            return match self.workspace_mode {
                WorkspaceMode::Copy => Ok(None),
                mode => Err(Error::Invalid(format!(
                    "the mode {mode} needs a workspace directory"
                ))),
            };
        };
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = rustix::fs::open(path, flags, Mode::empty());
        directory
            .map(Some)
            .map_err(Error::file("open the workspace", path))
    }
}

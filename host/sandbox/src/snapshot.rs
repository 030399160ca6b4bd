//! A snapshot that is loaded and ready to be cloned.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use keiki_vmm::{Gap, SpawnOptions};

use crate::attachment::Attachment;
use crate::disk::Disk;
use crate::origin::{Origin, Taking};
use crate::sandbox::socket_pair;
use crate::session::Session;
use crate::{Home, Network, Options, Result, Sandbox};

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

    /// One that has just been taken of a sandbox. In memory, it keeps what is `live` of that.
    pub(crate) fn taken(
        home: &Home,
        snapshot: keiki_snapshot::Snapshot,
        live: Option<(Arc<Attachment>, Network)>,
        taking: Taking,
    ) -> Result<Self> {
        let mut origin = Origin::decode(home, snapshot)?;
        if let Some((attachment, network)) = live {
            (origin.attachment, origin.network) = (Some(attachment), network);
        }
        origin.taking = Some(taking);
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
    pub fn pause_time(&self) -> Option<Duration> {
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

    /// Makes a sandbox. Unless it has directories to mount, this returns while its machine is still
    /// being built, so a failure of that is reported by its first job.
    pub fn spawn(&self, options: &Options) -> Result<Sandbox> {
        let attachment = self.attach(options)?;
        let spawn = SpawnOptions {
            console: options.console.as_ref().map(|console| console.as_fd()),
            workspace: Some(attachment.for_monitor(&self.0.snapshot.packs)),
            prefetch: options.prefetch,
            ..SpawnOptions::default()
        };
        self.spawn_with(spawn, attachment.clone())?
            .arranged(&options.network)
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
        let disk = Disk::over(self.0.snapshot.disk.as_ref(), &self.0.home)?;
        let (monitor, near, switchboard) = self.0.with_launcher(|launcher| {
            let ((near, far), (switchboard, caller)) = (socket_pair()?, socket_pair()?);
            let options = SpawnOptions {
                kept_connection: Some(far.as_fd()),
                switchboard: Some(caller.as_fd()),
                disk_top: disk.as_ref().map(|it| it.top().as_fd()),
                ..options
            };
            Ok((launcher.spawn(options)?, near, switchboard))
        })?;
        Sandbox::new(
            monitor,
            Session::new(near),
            switchboard,
            self.0.clone(),
            attachment,
            disk,
        )
    }
}

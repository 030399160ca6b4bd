//! What sandboxes come from, and the launcher that makes them of it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use keiki_snapshot::{Contents, Stack};
use keiki_vmm::{Failure, Gap, Launcher, Source};

use crate::attachment::Attachment;
use crate::metadata::{Metadata, Surroundings};
use crate::warm::discard;
use crate::{Error, Home, Network, Result, find_launcher};

/// A snapshot or a kernel, which lives as long as any of its sandboxes.
pub(crate) struct Origin {
    /// A snapshot that is only rolled back to needs none.
    launcher: Mutex<Option<Arc<Launcher>>>,
    gaps: OnceLock<Vec<Gap>>,
    is_hot: AtomicBool,
    pub(crate) home: Home,
    pub(crate) metadata: Metadata,
    pub(crate) surroundings: Surroundings,
    /// It is empty if the machines boot.
    pub(crate) snapshot: keiki_snapshot::Snapshot,
    /// For a snapshot in memory, the directories of the sandbox that it was taken of.
    pub(crate) attachment: Option<Arc<Attachment>>,
    /// What its copies start with: in memory, all that its sandbox had, and else only the rules.
    pub(crate) network: Network,
    pub(crate) taking: Option<Taking>,
    /// Whether it is a warm snapshot, which can be made again.
    pub(crate) is_cache: bool,
}

/// What only the sandbox that took a snapshot knows of it.
#[derive(Clone, Copy)]
pub(crate) struct Taking {
    pub(crate) pause: Duration,
    /// How often that sandbox had moved to other layers before.
    pub(crate) remaps: u64,
}

impl Origin {
    fn new(home: &Home, metadata: Metadata, snapshot: keiki_snapshot::Snapshot) -> Self {
        let mut policy = metadata.policy.clone();
        policy.drop_unfilled();
        Self {
            network: policy.into(),
            launcher: Mutex::default(),
            gaps: OnceLock::new(),
            is_hot: AtomicBool::new(false),
            home: home.clone(),
            metadata,
            surroundings: Surroundings::default(),
            snapshot,
            attachment: None,
            taking: None,
            is_cache: false,
        }
    }

    /// For a `launcher` that boots machines with this empty `memory`.
    pub(crate) fn booting(
        home: &Home,
        metadata: Metadata,
        memory: Stack,
        launcher: Launcher,
    ) -> Self {
        let nothing = keiki_snapshot::Snapshot {
            directory: None,
            contents: Contents::default(),
            memory,
            disk: None,
            packs: Vec::new(),
        };
        Self {
            launcher: Some(Arc::new(launcher)).into(),
            ..Self::new(home, metadata, nothing)
        }
    }

    pub(crate) fn decode(home: &Home, snapshot: keiki_snapshot::Snapshot) -> Result<Self> {
        let metadata = Metadata::decode(&snapshot.contents.metadata)?;
        Ok(Self {
            surroundings: Surroundings::decode(&snapshot.contents.workspace)?,
            ..Self::new(home, metadata, snapshot)
        })
    }

    /// Starts one if there is none, or if the last is known to have gone.
    pub(crate) fn launcher(&self) -> Result<Arc<Launcher>> {
        let mut current = self.launcher.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(launcher) = current.as_ref().filter(|it| !it.has_gone()) {
            return Ok(launcher.clone());
        }
        let image = self.metadata.root.open_image(&self.home)?;
        let source = Source::Snapshot(&self.snapshot);
        let launcher = Launcher::start(&find_launcher()?, self.home.place(), &image, source)?;
        let known = self.gaps.get_or_init(|| launcher.gaps().to_vec());
        if let Some(gap) = launcher.gaps().iter().find(|gap| !known.contains(gap)) {
            return Err(Error::Monitor(format!(
                "the launcher has gone, and a new one would go without {}: {}",
                gap.layer, gap.reason
            )));
        }
        if self.is_hot.load(Ordering::Relaxed) {
            launcher.keep_hot()?;
        }
        Ok(current.insert(Arc::new(launcher)).clone())
    }

    /// Does `work` with the launcher, and again with a new one if that turns out to have gone.
    pub(crate) fn with_launcher<T>(&self, work: impl Fn(&Launcher) -> Result<T>) -> Result<T> {
        let launcher = self.launcher()?;
        match work(&launcher) {
            Err(_) if launcher.has_gone() => work(&*self.launcher()?),
            done => done,
        }
    }

    pub(crate) fn keep_hot(&self) -> Result<()> {
        self.with_launcher(|launcher| Ok(launcher.keep_hot()?))?;
        self.is_hot.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(crate) fn gaps(&self) -> &[Gap] {
        self.gaps.get().map_or(&[], Vec::as_slice)
    }

    /// Explains why a machine has gone. Some mismatches with the host show only in a monitor.
    pub(crate) fn explain(&self, failure: Failure) -> Error {
        match (Error::from(failure), &self.snapshot.directory) {
            (error @ Error::Unrestorable(_), Some(path)) if self.is_cache => discard(path, error),
            (error, _) => error,
        }
    }
}

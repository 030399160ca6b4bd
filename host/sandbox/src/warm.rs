//! A template's warm snapshot: a cache of the booted machine with its interpreter loaded.

use std::arch::x86_64::__cpuid;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use keiki_snapshot::{Contents, Draft, WorkingSet};
use keiki_toolchain::fingerprint;

use crate::boot::CANCEL_TIME;
use crate::home::remove_tree;
use crate::metadata::Metadata;
use crate::prune::note_use;
use crate::warming::{WARM_TIME, run_first};
use crate::{Build, Error, Machine, Options, Prefetch, Result, Snapshot, Template};

const RECORDINGS: usize = 3;
/// Emulated hosts do not see each other's locks, so there only age shows that a half-made snapshot
/// was left by a process that was killed.
const ABANDONED_AFTER: Duration = WARM_TIME.saturating_mul(4);

impl Template {
    /// Loads the warm snapshot for `machine`, first making it if there is none for this host.
    pub fn warm(&self, machine: &Machine, build: &Build<'_>) -> Result<Snapshot> {
        let store = self.home.warm_snapshots(self.name());
        let path = store.join(self.key(machine)?);
        match Snapshot::load(&self.home, &path, true) {
            Err(Error::Snapshot(keiki_snapshot::Error::NotFound(_))) => {}
            // It has just been evicted.
            Err(Error::Snapshot(_)) if !path.exists() => {}
            Err(Error::Unrestorable(_)) => remove_tree(&path)?,
            Err(error @ Error::Snapshot(keiki_snapshot::Error::Damaged { .. })) => {
                return Err(discard(&path, error));
            }
            opened => return opened.inspect(|_| note_use(&path)),
        }

        let _lock = lock(&store, build)?;
        if !path.exists() {
            sweep(&store, "", !keiki_emulator_agent::is_inside());
            let staging = tempfile::tempdir_in(&store).map_err(Error::file("write in", &store))?;
            let unrecorded = staging.path().join("snapshot");
            self.freeze(machine, &unrecorded, build)?;
            build.step("recording the working set");
            let frozen = Snapshot::open(&self.home, &unrecorded)?;
            let working_set = record(&frozen, build)?;
            let metadata = Metadata {
                last_job: frozen.0.metadata.last_job,
                jobs: frozen.0.metadata.jobs.clone(),
                trusted: frozen.0.metadata.trusted.clone(),
                ..Metadata::new(self, machine)
            };
            drop(frozen);
            publish(&unrecorded, &path, &metadata, working_set)?;
            self.home.keep_warm_budget(&path);
        }
        Snapshot::load(&self.home, &path, true)
    }

    /// Names all that a warm snapshot depends on.
    fn key(&self, machine: &Machine) -> Result<String> {
        let kernel = match &machine.kernel {
            None => String::new(),
            Some(path) => {
                let file = fs::metadata(path).map_err(Error::file("open the kernel", path))?;
                let path = path.canonicalize().unwrap_or_default();
                format!(
                    "{path:?} {} {}.{}",
                    file.size(),
                    file.mtime(),
                    file.mtime_nsec()
                )
            }
        };
        let inputs = format!(
            "{kernel} {} {} {:?} {:?} {:x} {:?} {:?}",
            machine.cpus,
            machine.memory_bytes,
            machine.disk_bytes,
            machine.kernel_args,
            __cpuid(1).eax,
            keiki_emulator_agent::tsc_khz(),
            crate::network::company_authority(),
        );
        Ok(format!(
            "{}-{}",
            self.generation(),
            fingerprint([inputs.as_str()])
        ))
    }

    /// Names what the warm snapshots of all its machines depend on.
    fn generation(&self) -> String {
        let inputs = format!(
            "{:?} {:?} {:?} {} {} {}",
            self.manifest.root,
            (self.preload(), &self.manifest.traits.start),
            self.manifest.kernel,
            keiki_snapshot::FORMAT_VERSION,
            keiki_vmm::STATE_VERSION,
            env!("GUEST_INIT_SHA256"),
        );
        fingerprint([inputs.as_str()])
    }

    /// Whether a machine of this template, on some host, would use the warm snapshot at `path`.
    pub(crate) fn may_use(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        path.parent() == Some(&self.home.warm_snapshots(self.name()))
            && name.starts_with(self.generation().as_bytes())
    }

    /// They only take space, so this gives way to a process that is warming the template.
    pub(crate) fn remove_stale_snapshots(&self) {
        let store = self.home.warm_snapshots(self.name());
        if let Ok(lock) = File::open(&store)
            && lock.try_lock().is_ok()
        {
            // One in an emulated host holds no lock that shows here.
            sweep(&store, &self.generation(), false);
        }
    }

    fn freeze(&self, machine: &Machine, path: &Path, build: &Build<'_>) -> Result<()> {
        build.step("booting the template");
        let mut sandbox = self.boot(machine, build)?;
        self.prepare(&mut sandbox, build)?;
        build.step("saving the warm snapshot");
        sandbox.write_snapshot(path).map(drop)
    }
}

fn publish(
    unrecorded: &Path,
    path: &Path,
    metadata: &Metadata,
    working_set: WorkingSet,
) -> Result<()> {
    let source = keiki_snapshot::Snapshot::open(unrecorded)?;
    let contents = Contents {
        state: source.contents.state,
        metadata: metadata.encode()?,
        workspace: Vec::new(),
        working_set,
    };
    let published = Draft::new(path, source.memory.map().pages).and_then(|mut draft| {
        // The emulated host's share loses track of an open file whose first link is removed.
        draft.take_layers(source.memory)?;
        draft.take_disk(source.disk)?;
        draft.commit(&contents)
    });
    match published {
        // Emulated hosts do not see each other's locks, so another may have been quicker.
        Err(keiki_snapshot::Error::Exists(_)) => Ok(()),
        published => Ok(published?),
    }
}

/// Removes a warm snapshot that has failed with `error`.
pub(crate) fn discard(path: &Path, error: Error) -> Error {
    remove_tree(path).map_or_else(|stuck| stuck, |()| Error::Discarded(Box::new(error)))
}

fn record(snapshot: &Snapshot, build: &Build<'_>) -> Result<WorkingSet> {
    let options = Options {
        prefetch: Prefetch::Record,
        ..Options::default()
    };
    let once = || {
        let mut sandbox = snapshot.spawn(&options)?;
        run_first(&mut sandbox, snapshot.first_job(), build)?;
        Ok::<_, Error>(sandbox.monitor.working_set()?)
    };
    // The first run also brings the pages into the host's cache.
    once()?;
    (1..RECORDINGS).try_fold(once()?, |set, _| Ok(set.shared_with(&once()?)))
}

/// Keeps other processes from warming the same template at the same time.
fn lock(store: &Path, build: &Build<'_>) -> Result<File> {
    fs::create_dir_all(store).map_err(Error::file("create", store))?;
    let directory = File::open(store).map_err(Error::file("open", store))?;
    while let Err(TryLockError::WouldBlock) = directory.try_lock() {
        build.step("waiting for another process to warm the template");
        build.check()?;
        std::thread::sleep(CANCEL_TIME);
    }
    Ok(directory)
}

/// Removes the whole snapshots whose names lack the prefix `current`, and the half-made ones that
/// are old, or all of those if this process `is_alone`.
fn sweep(store: &Path, current: &str, is_alone: bool) {
    for entry in fs::read_dir(store).into_iter().flatten().flatten() {
        let is_old = || {
            let changed = entry.metadata().and_then(|metadata| metadata.modified());
            changed.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
        };
        let is_stale = match entry.file_name().as_encoded_bytes() {
            [b'.', ..] => is_alone || is_old(),
            name => !name.starts_with(current.as_bytes()),
        };
        if is_stale {
            let _ = remove_tree(&entry.path());
        }
    }
}

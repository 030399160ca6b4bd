//! A template's warm snapshot: a cache of the booted machine with its interpreter loaded.

use std::arch::x86_64::__cpuid;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use keiki_protocol::{JobId, Request, StartInterpreter};
use keiki_snapshot::{Contents, Draft, WorkingSet};
use keiki_toolchain::fingerprint;

use crate::boot::CANCEL_TIME;
use crate::home::remove_tree;
use crate::metadata::Metadata;
use crate::{
    Build, Captured, Error, Event, Job, Machine, Options, Prefetch, Result, Sandbox, Snapshot,
    Template,
};

/// How long the interpreter may take to import its modules.
const WARM_TIME: Duration = Duration::from_secs(900);
/// The kernel tidies up after a process for a while, which every clone would otherwise do for itself.
pub(crate) const SETTLE_TIME: Duration = Duration::from_millis(300);
/// Enough for a crowded, emulated host.
const REHEARSAL_TIME: Duration = Duration::from_secs(120);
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
            Err(Error::Unrestorable(_)) => remove_tree(&path)?,
            Err(error @ Error::Snapshot(keiki_snapshot::Error::Damaged { .. })) => {
                return Err(discard(&path, error));
            }
            opened => return opened,
        }

        let _lock = lock(&store, build)?;
        if !path.exists() {
            sweep(&store, "");
            let staging = tempfile::tempdir_in(&store).map_err(Error::file("write in", &store))?;
            let unrecorded = staging.path().join("snapshot");
            self.freeze(machine, &unrecorded, build)?;
            build.step("recording the working set");
            let working_set = record(&Snapshot::open(&self.home, &unrecorded)?, build)?;
            publish(
                &unrecorded,
                &path,
                &Metadata::new(self, machine),
                working_set,
            )?;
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
            "{kernel} {} {} {:?} {:?} {:x} {:?}",
            machine.cpus,
            machine.memory_bytes,
            machine.disk_bytes,
            machine.kernel_args,
            __cpuid(1).eax,
            keiki_emulator::tsc_khz(),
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
            self.manifest.preload,
            self.manifest.kernel,
            keiki_snapshot::FORMAT_VERSION,
            keiki_vmm::STATE_VERSION,
            env!("GUEST_INIT_SHA256"),
        );
        fingerprint([inputs.as_str()])
    }

    /// They only take space, so this gives way to a process that is warming the template.
    pub(crate) fn remove_stale_snapshots(&self) {
        let store = self.home.warm_snapshots(self.name());
        if let Ok(lock) = File::open(&store)
            && lock.try_lock().is_ok()
        {
            sweep(&store, &self.generation());
        }
    }

    fn freeze(&self, machine: &Machine, path: &Path, build: &Build<'_>) -> Result<()> {
        build.step("booting the template");
        let mut sandbox = self.boot(machine, build)?;
        build.step("warming the interpreter");
        let id = sandbox.next_id();
        sandbox.submit(id, &self.start_request(id), None, Some(WARM_TIME))?;
        await_success(&mut sandbox, build)?;
        sandbox.run(&first_command())?;
        std::thread::sleep(SETTLE_TIME);
        build.step("saving the warm snapshot");
        sandbox.write_snapshot(path).map(drop)
    }

    pub(crate) fn start_request(&self, id: JobId) -> Request<'static> {
        let root = &self.manifest.root;
        let start = StartInterpreter {
            argv: vec![b"python3".to_vec()],
            env: root
                .env
                .iter()
                .map(|entry| entry.clone().into_bytes())
                .collect(),
            user: root.user.clone(),
            preload: self.manifest.preload.clone(),
            rehearsal: root.rehearsal.clone(),
            ..StartInterpreter::default()
        };
        Request::StartInterpreter(id, start)
    }
}

impl Snapshot {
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
        draft.commit(&contents)
    });
    match published {
        // Emulated hosts do not see each other's locks, so another may have been quicker.
        Err(keiki_snapshot::Error::Exists(_)) => Ok(()),
        published => Ok(published?),
    }
}

/// Fills caches that every later command uses.
pub(crate) fn first_command() -> Job {
    Job::command(["true"])
}

/// Removes a warm snapshot that has failed with `error`.
pub(crate) fn discard(path: &Path, error: Error) -> Error {
    remove_tree(path).map_or_else(|stuck| stuck, |()| Error::Discarded(Box::new(error)))
}

/// Waits for the sandbox's only job.
fn await_success(sandbox: &mut Sandbox, build: &Build<'_>) -> Result<()> {
    let mut said = Captured::default();
    loop {
        build.check()?;
        match sandbox.next_event(Some(Instant::now() + CANCEL_TIME), &[])? {
            Some(Event::Output(_, _, bytes)) => said.push(&bytes),
            Some(Event::Finished(_, outcome)) if outcome.status == 0 => return Ok(()),
            Some(Event::Finished(_, outcome)) => return Err(Error::interpreter(outcome, said)),
            _ => {}
        }
    }
}

fn record(snapshot: &Snapshot, build: &Build<'_>) -> Result<WorkingSet> {
    let options = Options {
        prefetch: Prefetch::Record,
        ..Options::default()
    };
    let once = || {
        let mut sandbox = snapshot.spawn(&options)?;
        sandbox.start(&Job::code(snapshot.rehearsal()))?;
        await_success(&mut sandbox, build)?;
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

/// Removes the half-made snapshots, and the whole ones whose names lack the prefix `current`.
fn sweep(store: &Path, current: &str) {
    for entry in fs::read_dir(store).into_iter().flatten().flatten() {
        let is_old = || {
            let changed = entry.metadata().and_then(|metadata| metadata.modified());
            changed.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
        };
        let is_stale = match entry.file_name().as_encoded_bytes() {
            [b'.', ..] => !keiki_emulator::is_inside() || is_old(),
            name => !name.starts_with(current.as_bytes()),
        };
        if is_stale {
            let _ = remove_tree(&entry.path());
        }
    }
}

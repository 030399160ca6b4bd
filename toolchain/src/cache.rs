//! Directories that are built once and appear whole or not at all.
//!
//! An entry `NAME` is built inside `NAME.partial`, which is also the lock: whoever holds `flock`
//! on that directory owns it. A partial directory that nobody holds was left by a killed build.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::thread;

use crate::job::CANCEL_LATENCY;
use crate::{Error, IoContext, Job};

const PARTIAL_SUFFIX: &str = ".partial";

/// Two empty directories on one file system, for a build to work in. Both paths are absolute.
#[derive(Debug)]
pub struct Workshop {
    /// Removed when the build ends.
    pub scratch: PathBuf,
    /// Becomes the entry if the build succeeds.
    pub output: PathBuf,
}

/// Returns the directory `cache_dir/name`, calling `build` to fill it if it does not exist and
/// was not [`shipped`].
///
/// If another thread or process is building the same entry, this waits for it.
pub fn get_or_build<E: From<Error>>(
    cache_dir: &Path,
    name: &str,
    job: &Job<'_>,
    build: impl FnOnce(&Workshop) -> Result<(), E>,
) -> Result<PathBuf, E> {
    let cache_dir = path::absolute(cache_dir).cannot("find", cache_dir)?;
    let entry = cache_dir.join(name);
    if entry.is_dir() {
        return Ok(entry);
    }
    fs::create_dir_all(&cache_dir).cannot("create", &cache_dir)?;
    sweep(&cache_dir);

    let claim = Claim::wait_for(&cache_dir.join(format!("{name}{PARTIAL_SUFFIX}")), job)?;
    if !entry.is_dir() {
        let workshop = claim.furnish().cannot("prepare", &claim.path)?;
        match shipped(name) {
            Some(shipped) => copy_files(&shipped, &workshop.output)?,
            None => build(&workshop)?,
        }
        job.check()?;
        sync_tree(&workshop.output)
            .and_then(|()| fs::rename(&workshop.output, &entry))
            .and_then(|()| File::open(&cache_dir)?.sync_all())
            .cannot("write", &entry)?;
    }
    Ok(entry)
}

/// The entry `name` that was installed with this program, in `share/keiki` beside its `bin`.
pub fn shipped(name: &str) -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    let entry = program.ancestors().nth(2)?.join("share/keiki").join(name);
    entry.is_dir().then_some(entry)
}

/// A copy, unlike a link, lets what refers to it outlast an upgrade.
fn copy_files(from: &Path, to: &Path) -> Result<(), Error> {
    for entry in fs::read_dir(from).cannot("list", from)? {
        let entry = entry.cannot("list", from)?;
        fs::copy(entry.path(), to.join(entry.file_name())).cannot("copy", entry.path())?;
    }
    Ok(())
}

/// Removes what killed builds left. Whatever cannot be removed only takes space.
fn sweep(cache_dir: &Path) {
    for entry in fs::read_dir(cache_dir).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if name.to_string_lossy().ends_with(PARTIAL_SUFFIX) {
            drop(Claim::try_take(&entry.path()));
        }
    }
}

fn sync_tree(path: &Path) -> io::Result<()> {
    let kind = path.symlink_metadata()?.file_type();
    if kind.is_dir() {
        for entry in fs::read_dir(path)? {
            sync_tree(&entry?.path())?;
        }
    } else if !kind.is_file() {
        return Ok(());
    }
    File::open(path)?.sync_all()
}

/// Sole ownership of a partial directory, which is removed on drop.
struct Claim {
    path: PathBuf,
    _lock: File,
}

impl Claim {
    fn wait_for(path: &Path, job: &Job<'_>) -> Result<Self, Error> {
        loop {
            job.check()?;
            // Private, since a root file system in the making holds set-user-ID programs.
            DirBuilder::new()
                .mode(0o700)
                .recursive(true)
                .create(path)
                .cannot("create", path)?;
            match Self::try_take(path) {
                Ok(Some(claim)) => return Ok(claim),
                Ok(None) => job.step("waiting for another build"),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error).cannot("lock", path),
            }
            thread::sleep(CANCEL_LATENCY);
        }
    }

    fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let lock = File::open(path)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        // Its last owner may have removed the directory since we opened it.
        let current = lock.metadata()?.ino() == path.metadata()?.ino();
        Ok(current.then(|| Self {
            path: path.to_owned(),
            _lock: lock,
        }))
    }

    fn furnish(&self) -> io::Result<Workshop> {
        let empty = |name| {
            let directory = self.path.join(name);
            // The build that we waited for may have been killed.
            if directory.exists() {
                fs::remove_dir_all(&directory)?;
            }
            fs::create_dir(&directory).map(|()| directory)
        };
        Ok(Workshop {
            scratch: empty("scratch")?,
            output: empty("output")?,
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // If this fails, the next build's sweep tries again.
        let _ = fs::remove_dir_all(&self.path);
    }
}

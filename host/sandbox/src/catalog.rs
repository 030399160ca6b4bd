//! Snapshots that have names, in the home's `snapshots/`.
//!
//! A name is a symbolic link to a hidden directory beside it. So saving under a name that is in use
//! is one `rename` on any file system, and a save that is cut short leaves the old snapshot.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use keiki_snapshot::PAGE_SIZE;

use crate::attachment::Attachment;
use crate::home::{check_name, names_in, remove_tree};
use crate::metadata::{Metadata, Surroundings};
use crate::sandbox::new_id;
use crate::{
    Error, Home, Machine, Masks, Mount, Quota, Result, Sandbox, Snapshot, WorkspaceMode, served,
};

/// Emulated hosts do not see each other's locks, so there only age shows that a save has died.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// What a stored snapshot holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The template that its sandbox came from.
    pub template: String,
    /// That sandbox's [id](Sandbox::id).
    pub sandbox: String,
    /// When it was saved.
    pub saved_at: SystemTime,
    /// Its vCPUs, RAM and disk.
    pub machine: Machine,
    /// The space that it takes beyond its template's memory and disk. Its ancestors share some of that.
    pub stored_bytes: u64,
    /// The number of layers that its memory has.
    pub layers: usize,
    /// The jobs that were running.
    pub jobs: Vec<u32>,
    /// The host's directory for its workspace.
    pub workspace: Option<PathBuf>,
    /// What becomes of the guest's writes there.
    pub workspace_mode: WorkspaceMode,
    /// Where the guest sees it.
    pub workspace_path: PathBuf,
    /// The other directories that the guest sees.
    pub mounts: Vec<Mount>,
    /// How much it may add to the workspace.
    pub quota: Quota,
    /// The files whose secrets it does not see.
    pub masks: Masks,
    /// What it may reach. The secrets have no values.
    pub policy: keiki_egress::Policy,
    /// How many of the host's files the guest had read.
    pub served_files: usize,
}

impl Sandbox {
    /// [Saves](Self::save) the sandbox in its home under `name`, in place of any snapshot that has
    /// that name. Its template cannot be removed while it is there.
    pub fn save_as(&mut self, name: &str) -> Result<Snapshot> {
        let home = self.origin.home.clone();
        let (link, store) = (link(&home, name)?, home.snapshots());
        Snapshot::check_name(&home, name)?;
        (fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&store))
        .map_err(Error::file("create", &store))?;
        let directory = File::open(&store).map_err(Error::file("open", &store))?;
        sweep(
            &store,
            directory.try_lock().is_ok() && !keiki_emulator_agent::is_inside(),
        );
        directory
            .lock_shared()
            .map_err(Error::file("lock", &store))?;

        let hidden = format!(".{name}.{}", new_id()?);
        let (path, new_link) = (store.join(&hidden), store.join(format!("{hidden}.link")));
        let snapshot = self.write_snapshot(&path)?;
        let old = resolve(&home, name).ok();
        if let Err(error) = symlink(&hidden, &new_link).and_then(|()| fs::rename(&new_link, &link))
        {
            let _ = (fs::remove_file(&new_link), remove_tree(&path));
            return Err(Error::file("create", &link)(error));
        }
        directory.sync_all().map_err(Error::file("sync", &store))?;
        // What stays is swept by a later save.
        let _ = old
            .filter(|old| is_hidden(&store, old))
            .map(|old| remove_tree(&old));
        Ok(snapshot)
    }
}

impl Snapshot {
    /// Says whether a snapshot could be saved under `name`.
    pub fn check_name(home: &Home, name: &str) -> Result<()> {
        match link(home, name)?.symlink_metadata() {
            Ok(status) if status.is_dir() => Err(Error::Invalid(format!(
                "the snapshot {name:?} was copied here, so it cannot be replaced in one step; \
                 save under another name"
            ))),
            _ => Ok(()),
        }
    }

    /// Loads the snapshot that [`Sandbox::save_as`] stored under `name`.
    pub fn named(home: &Home, name: &str) -> Result<Self> {
        with_directory(home, name, |directory| Self::open(home, directory))
    }

    /// The names of the stored snapshots, in order.
    pub fn list(home: &Home) -> Result<Vec<String>> {
        let mut names = names_in(&home.snapshots(), "")?;
        names.retain(|name| !name.starts_with('.'));
        Ok(names)
    }

    /// Says what the snapshot `name` holds. This needs no KVM.
    pub fn describe(home: &Home, name: &str) -> Result<Description> {
        let stored = with_directory(home, name, |it| Ok(keiki_snapshot::Snapshot::open(it)?))?;
        let metadata = Metadata::decode(&stored.contents.metadata)?;
        let Surroundings { layout, served } = Surroundings::decode(&stored.contents.workspace)?;
        let stacks = stored.disk.iter().chain([&stored.memory]);
        let own = (stacks.flat_map(|it| it.files().skip(1)))
            .chain(stored.packs.iter().map(|it| it.file()));
        let pages = stored.disk.as_ref().map(|it| it.map().pages as u64);
        let blocks: u64 = own
            .filter_map(|file| Some(file.metadata().ok()?.blocks()))
            .sum();
        let small = stored.contents.state.len() + stored.contents.workspace.len();
        let mounts = layout.mounts.iter().map(|(directory, path)| Mount {
            directory: directory.into(),
            path: path.into(),
        });
        Ok(Description {
            template: metadata.template,
            policy: metadata.policy,
            sandbox: metadata.sandbox,
            saved_at: SystemTime::UNIX_EPOCH
                + Duration::from_secs(metadata.saved_at.min(u32::MAX.into())),
            machine: Machine {
                disk_bytes: pages.map(|it| it.saturating_mul(PAGE_SIZE as u64)),
                ..Machine::new(metadata.cpus, metadata.memory_bytes)
            },
            stored_bytes: blocks * 512 + small as u64,
            layers: stored.memory.map().layers.len(),
            jobs: metadata.jobs,
            workspace: layout.host_directory(None).map(Into::into),
            workspace_mode: layout.mode,
            workspace_path: layout.path().into(),
            mounts: mounts.collect(),
            quota: layout.quota,
            masks: layout.masks.clone(),
            served_files: served.len(),
        })
    }

    /// Reads all of the snapshot `name`, and checks that its root image and the host's files that
    /// its guest had read are as they were. This needs no KVM.
    pub fn verify(home: &Home, name: &str) -> Result<()> {
        let stored = with_directory(home, name, |it| Ok(keiki_snapshot::Snapshot::verify(it)?))?;
        keiki_workspace::Server::restore(keiki_vmm::workspace_state(&stored.contents.state)?)?;
        Metadata::decode(&stored.contents.metadata)?
            .root
            .open_image(home)?;
        let Surroundings { layout, served } = Surroundings::decode(&stored.contents.workspace)?;
        match served::changed(&served, &Attachment::open(layout)?) {
            changed if changed.is_empty() => Ok(()),
            changed => Err(Error::HostFilesChanged(changed)),
        }
    }

    /// Removes the snapshot `name`. Its sandboxes go on, and its descendants stay whole.
    pub fn remove(home: &Home, name: &str) -> Result<()> {
        let (store, link, directory) = (home.snapshots(), link(home, name)?, resolve(home, name)?);
        if directory != link {
            fs::remove_file(&link).map_err(Error::file("remove", &link))?;
        }
        if directory == link || is_hidden(&store, &directory) {
            remove_tree(&directory)?;
        }
        sweep(&store, false);
        Ok(())
    }
}

/// The names of the snapshots whose metadata can be read, each with that.
pub(crate) fn all_metadata(home: &Home) -> Result<Vec<(String, Metadata)>> {
    let read = |directory: &Path| Metadata::decode(&keiki_snapshot::Snapshot::metadata(directory)?);
    let each = |name: String| with_directory(home, &name, read).ok().map(|it| (name, it));
    Ok(Snapshot::list(home)?.into_iter().filter_map(each).collect())
}

fn link(home: &Home, name: &str) -> Result<PathBuf> {
    check_name("snapshot", name).map(|()| home.snapshots().join(name))
}

/// A snapshot's directory that a user has copied there under a name is its own.
fn resolve(home: &Home, name: &str) -> Result<PathBuf> {
    let link = link(home, name)?;
    match fs::read_link(&link) {
        Ok(target) => Ok(home.snapshots().join(target)),
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(link),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(Error::UnknownSnapshot(name.into()))
        }
        Err(error) => Err(Error::file("read", &link)(error)),
    }
}

/// Reads the snapshot again if a save has replaced it meanwhile.
fn with_directory<T>(home: &Home, name: &str, read: impl Fn(&Path) -> Result<T>) -> Result<T> {
    loop {
        let directory = resolve(home, name)?;
        let result = read(&directory);
        if result.is_ok() || resolve(home, name)? == directory {
            return result;
        }
    }
}

/// Whether `path` is one of ours, and not where a user's own link leads.
fn is_hidden(store: &Path, path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    path.parent() == Some(store) && name.as_encoded_bytes().starts_with(b".")
}

/// Removes what killed saves have left: all of it if the caller `is_alone`, or else the old.
fn sweep(store: &Path, is_alone: bool) {
    let Ok(entries) = fs::read_dir(store).and_then(Iterator::collect::<std::io::Result<Vec<_>>>)
    else {
        return;
    };
    let (hidden, names): (Vec<_>, Vec<_>) =
        (entries.iter().map(fs::DirEntry::path)).partition(|path| is_hidden(store, path));
    let mut in_use = Vec::new();
    for name in names.iter().filter(|name| name.is_symlink()) {
        match fs::read_link(name) {
            Ok(target) => in_use.push(store.join(target)),
            Err(_) => return,
        }
    }
    for path in hidden.into_iter().filter(|path| !in_use.contains(path)) {
        let changed = path.symlink_metadata().and_then(|status| status.modified());
        if is_alone || changed.is_ok_and(|it| it.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)) {
            let _ = remove_tree(&path);
        }
    }
}

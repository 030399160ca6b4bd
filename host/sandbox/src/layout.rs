//! Which of the host's directories a guest sees, and where.
//!
//! A saved guest has its layout in its mount table and its open files, so a copy of it can add to
//! that layout and otherwise only say where the same directories are now.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Component, Path, PathBuf};

use keiki_protocol::Arrange;
use keiki_workspace::{MAX_MOUNTS, mount_name};
use serde::{Deserialize, Serialize};

use crate::{Error, Masks, Options, Quota, Result, WorkspaceMode};

pub(crate) const DEFAULT_PATH: &str = "/workspace";
/// The guest cannot do without what is there.
const RESERVED: [&str; 4] = ["/dev", "/proc", "/sys", "/run/keiki"];

/// Paths are `OsString`s because serde refuses a `PathBuf` that is not UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub(crate) directory: Option<OsString>,
    pub(crate) mode: WorkspaceMode,
    /// `None` is the default one.
    path: Option<OsString>,
    /// Each directory of the host, and its path in the guest.
    pub(crate) mounts: Vec<(OsString, OsString)>,
    pub(crate) quota: Quota,
    pub(crate) masks: Masks,
    /// Whether the guest had files of its own in the workspace when it was saved.
    pub(crate) has_files: bool,
}

impl Layout {
    pub(crate) fn path(&self) -> &Path {
        Path::new(self.path.as_deref().unwrap_or(DEFAULT_PATH.as_ref()))
    }

    /// The workspace's path, unless it is the one that the guest takes for granted.
    pub(crate) fn chosen_path(&self) -> Option<&Path> {
        self.path.as_deref().map(Path::new)
    }

    pub(crate) fn shows_the_host(&self) -> bool {
        self.directory.is_some() || !self.mounts.is_empty()
    }

    /// Whether a copy of the guest can be given any workspace.
    pub(crate) fn is_blank(&self) -> bool {
        !self.shows_the_host() && !self.has_files
    }

    /// The host's directory for the workspace, or for mount number `mount`.
    pub(crate) fn host_directory(&self, mount: Option<usize>) -> Option<&Path> {
        match mount {
            None => self.directory.as_deref().map(Path::new),
            Some(index) => self.mounts.get(index).map(|it| Path::new(&it.0)),
        }
    }

    /// Where the guest sees the same.
    pub(crate) fn guest_directory(&self, mount: Option<usize>) -> Option<&Path> {
        match mount {
            None => Some(self.path()),
            Some(index) => self.mounts.get(index).map(|it| Path::new(&it.1)),
        }
    }

    /// The layout of a copy, with `options`, of a guest that was saved with this one.
    pub(crate) fn with(&self, options: &Options) -> Result<Self> {
        let mut new = self.clone();
        if let Some(directory) = &options.workspace {
            refuse_if(self.has_files && self.directory.is_none(), || {
                "the snapshot's guest has files of its own in the workspace, so it cannot be given \
                 a directory there; mount the directory elsewhere"
                    .into()
            })?;
            new.directory = Some(on_host(directory)?);
        }
        new.mode = self.mode_with(options)?;
        refuse_if(
            new.directory.is_none() && new.mode != WorkspaceMode::Copy,
            || format!("the mode {} needs a workspace directory", new.mode),
        )?;
        if let Some(path) = &options.workspace_path {
            new.path = Some(in_guest(path)?).filter(|path| path != DEFAULT_PATH);
            refuse_if(new.path != self.path && !self.is_blank(), || {
                format!("the snapshot has its workspace at {:?}", self.path())
            })?;
        }
        for mount in &options.mounts {
            let mount = (on_host(&mount.directory)?, in_guest(&mount.path)?);
            let mut saved = new.mounts.iter_mut().take(self.mounts.len());
            match saved.find(|saved| saved.1 == mount.1) {
                Some(saved) => *saved = mount,
                None => new.add_mount(mount)?,
            }
        }
        new.quota.bytes = options.quota_bytes.unwrap_or(self.quota.bytes);
        new.quota.inodes = options.inodes.unwrap_or(self.quota.inodes);
        if !self.shows_the_host() {
            new.masks = options.masks.clone();
        }
        refuse_if(
            new.masks != options.masks && options.masks != Masks::stock(),
            || "a snapshot keeps the masks that it was saved with".into(),
        )?;
        let shows_more = (&new.directory, &new.mounts) != (&self.directory, &self.mounts);
        refuse_if(
            shows_more && new.masks != options.masks && !new.masks.includes_stock(),
            || {
                "the snapshot was saved with fewer masks than usual; ask for the same ones to show \
                 it another directory"
                    .into()
            },
        )?;
        Ok(new)
    }

    /// Only a caller who asks for it gets a guest that writes to the host.
    fn mode_with(&self, options: &Options) -> Result<WorkspaceMode> {
        match (self.mode, options.workspace_mode) {
            (_, asked) if self.directory.is_none() => Ok(asked),
            (saved, asked) if saved == asked => Ok(saved),
            (WorkspaceMode::ReadOnly, WorkspaceMode::Copy) => Ok(WorkspaceMode::ReadOnly),
            (saved, _) => Err(Error::Invalid(format!(
                "the snapshot's workspace has the mode {saved}; ask for that mode to resume it"
            ))),
        }
    }

    fn add_mount(&mut self, (directory, path): (OsString, OsString)) -> Result<()> {
        refuse_if(self.mounts.len() == MAX_MOUNTS, || {
            format!("a sandbox has at most {MAX_MOUNTS} mounts")
        })?;
        refuse_if(self.path().starts_with(&path), || {
            format!("a mount at {path:?} would hide the workspace")
        })?;
        refuse_if(self.mounts.iter().any(|other| other.1 == path), || {
            format!("two directories are mounted at {path:?}")
        })?;
        self.mounts.push((directory, path));
        Ok(())
    }

    /// What a guest that has the `earlier` layout must do to have this one, if anything.
    pub(crate) fn arrangement(&self, earlier: &Self) -> Option<Arrange> {
        let added = self.mounts.iter().enumerate().skip(earlier.mounts.len());
        let mut mounts = Vec::from_iter(added.map(|(index, (_, path))| keiki_protocol::Mount {
            name: mount_name(index),
            path: path.as_bytes().into(),
        }));
        // One that lies in another comes after it.
        mounts.sort_by_key(|mount| mount.path.len());
        let workspace = self.path().as_os_str().as_bytes().into();
        (self.path != earlier.path || !mounts.is_empty()).then_some(Arrange { workspace, mounts })
    }
}

fn on_host(directory: &Path) -> Result<OsString> {
    let absolute = path::absolute(directory).map_err(Error::file("find", directory))?;
    Ok(absolute.components().collect::<PathBuf>().into())
}

pub(crate) fn in_guest(path: &Path) -> Result<OsString> {
    let is_plain = path.components().all(|it| it != Component::ParentDir);
    refuse_if(!path.is_absolute() || !is_plain, || {
        format!("a path in the guest must be absolute and have no `..`, unlike {path:?}")
    })?;
    let is_reserved = |it: &&str| path.starts_with(it) || Path::new(it).starts_with(path);
    refuse_if(RESERVED.iter().any(is_reserved), || {
        format!("the guest needs what it has at {path:?}; choose another path")
    })?;
    Ok(path.components().collect::<PathBuf>().into())
}

fn refuse_if(is_refused: bool, why: impl FnOnce() -> String) -> Result<()> {
    match is_refused {
        true => Err(Error::Invalid(why())),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mount;

    fn options(workspace: Option<&str>, mounts: &[(&str, &str)]) -> Options {
        let mounts = mounts.iter().map(|(directory, path)| Mount {
            directory: directory.into(),
            path: path.into(),
        });
        Options {
            workspace: workspace.map(Into::into),
            mounts: mounts.collect(),
            ..Options::default()
        }
    }

    #[test]
    fn paths_that_would_break_the_guest_are_refused() {
        for path in ["data", "/a/../b", "/", "/proc/x", "/run", "/workspace/"] {
            let refused = Layout::default().with(&options(None, &[("/d", path)]));
            assert!(refused.is_err(), "{path}");
        }
        let twice = options(None, &[("/a", "/data"), ("/b", "/data/")]);
        assert!(Layout::default().with(&twice).is_err());
    }

    #[test]
    fn a_copy_moves_saved_directories_and_mounts_only_new_ones() {
        let first = options(Some("/project"), &[("/a", "/data")]);
        let saved = Layout::default().with(&first).unwrap();
        assert_eq!(saved.with(&Options::default()).unwrap(), saved);
        assert_eq!(saved.arrangement(&saved), None);

        let second = options(Some("/moved"), &[("/c", "/more"), ("/b", "/data")]);
        let copy = saved.with(&second).unwrap();
        assert_eq!(copy.host_directory(None), Some(Path::new("/moved")));
        assert_eq!(copy.host_directory(Some(0)), Some(Path::new("/b")));
        let mounts = copy.arrangement(&saved).unwrap().mounts;
        assert_eq!((mounts.len(), &mounts[0].name), (1, &mount_name(1)));
    }

    #[test]
    fn write_through_is_resumed_only_when_asked_for() {
        let mut asked = options(Some("/project"), &[]);
        asked.workspace_mode = WorkspaceMode::WriteThrough;
        let saved = Layout::default().with(&asked).unwrap();
        assert!(saved.with(&Options::default()).is_err());
        asked.workspace = None;
        assert_eq!(saved.with(&asked).unwrap(), saved);
    }

    #[test]
    fn a_new_directory_is_masked_whatever_the_snapshot_was_saved_with() {
        let mut unmasked = options(None, &[]);
        unmasked.masks = Masks::none();
        let saved = Layout::default().with(&unmasked).unwrap();
        let copy = saved.with(&options(Some("/project"), &[])).unwrap();
        assert_eq!(copy.masks, Masks::stock());

        unmasked.workspace = Some("/project".into());
        let saved = Layout::default().with(&unmasked).unwrap();
        assert_eq!(saved.with(&Options::default()).unwrap(), saved);
        for mut more in [options(Some("/other"), &[]), options(None, &[("/a", "/a")])] {
            assert!(saved.with(&more).is_err());
            more.masks = Masks::none();
            assert!(saved.with(&more).is_ok());
        }
    }

    #[test]
    fn each_half_of_the_quota_is_kept_unless_it_is_given() {
        let quota = |quota_bytes, inodes| Options {
            quota_bytes,
            inodes,
            ..Options::default()
        };
        let saved = Layout::default().with(&quota(Some(1), Some(2))).unwrap();
        let Quota { bytes, inodes, .. } = saved.with(&quota(None, Some(3))).unwrap().quota;
        assert_eq!((bytes, inodes), (1, 3));
        let usual = Quota::default().bytes;
        assert_eq!(
            saved.with(&quota(Some(usual), None)).unwrap().quota.bytes,
            usual
        );
    }
}

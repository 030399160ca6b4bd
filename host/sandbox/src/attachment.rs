//! A layout's directories, held open for as long as a sandbox or one of its forks may need them.

use std::borrow::Cow;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keiki_snapshot::Part;
use keiki_vmm::Workspace;
use rustix::fs::{Mode, OFlags};

use crate::layout::Layout;
use crate::metadata::Surroundings;
use crate::{Build, Error, Masks, Options, Result, Snapshot, WorkspaceMode, served};

#[derive(Default)]
pub(crate) struct Attachment {
    pub(crate) layout: Layout,
    pub(crate) directory: Option<OwnedFd>,
    pub(crate) mounts: Vec<OwnedFd>,
    /// The files that the caller has accepted to find changed since the snapshot was saved.
    pub(crate) changed: Vec<PathBuf>,
}

impl Attachment {
    pub(crate) fn open(layout: Layout) -> Result<Self> {
        let workspace = layout.host_directory(None);
        let mounts = layout.mounts.iter();
        Ok(Self {
            directory: (workspace.map(|path| open_directory("open the workspace", path)))
                .transpose()?,
            mounts: (mounts.map(|(path, _)| open_directory("mount", path.as_ref())))
                .collect::<Result<_>>()?,
            changed: Vec::new(),
            layout,
        })
    }

    /// The workspace's directory, or that of mount number `mount`.
    pub(crate) fn root(&self, mount: Option<usize>) -> Option<BorrowedFd<'_>> {
        match mount {
            None => self.directory.as_ref().map(AsFd::as_fd),
            Some(index) => self.mounts.get(index).map(AsFd::as_fd),
        }
    }

    pub(crate) fn for_monitor<'a>(&'a self, packs: &'a [Part]) -> Workspace<'a> {
        Workspace {
            mode: self.layout.mode,
            directory: self.root(None),
            mounts: &self.mounts,
            packs,
            quota: self.layout.quota,
            masks: &self.layout.masks,
        }
    }
}

impl Snapshot {
    /// Opens the directories for a copy, and checks that they have the files that the guest knows.
    pub(crate) fn attach(&self, options: &Options) -> Result<Arc<Attachment>> {
        let Surroundings {
            layout: saved,
            served,
        } = &self.0.surroundings;
        let layout = saved.with(&*self.seeded(options)?)?;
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

    /// A seed is a directory of the host like any other, once it has been copied out of the image.
    fn seeded<'a>(&self, options: &'a Options) -> Result<Cow<'a, Options>> {
        let root = &self.0.metadata.root;
        let is_free = options.workspace.is_none()
            && options.workspace_mode == WorkspaceMode::Copy
            && self.0.surroundings.layout.is_blank();
        match (
            options.workspace_from.as_ref().or(root.seed.as_ref()),
            is_free,
        ) {
            (Some(seed), true) => {
                let mut options = options.clone();
                options.workspace = Some(
                    root.image(&self.0.home)?
                        .extract(seed, &Build::unattended())?,
                );
                options.workspace_path.get_or_insert_with(|| seed.clone());
                // The guest has the image anyway.
                if options.mounts.is_empty() && options.masks == Masks::stock() {
                    options.masks = Masks::none();
                }
                Ok(Cow::Owned(options))
            }
            _ if options.workspace_from.is_none() => Ok(Cow::Borrowed(options)),
            _ => Err(Error::Invalid(
                "only an empty workspace in the mode copy can be seeded from the image".into(),
            )),
        }
    }
}

pub(crate) fn open_directory(action: &'static str, path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).map_err(Error::file(action, path))
}

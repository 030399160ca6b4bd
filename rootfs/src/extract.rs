//! Copies a directory of an image to the host, to seed a workspace.
//!
//! The tree is already merged, so every file is made once, and only beneath directories that were
//! made here. No link is ever on the way to one.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use keiki_toolchain::{IoContext, Job};
use rustix::fs::{self as at, AtFlags, Mode, OFlags, Timespec, Timestamps};

use crate::entry::{Content, join};
use crate::merge::merge;
use crate::store::name_for;
use crate::tree::{Node, NodeId};
use crate::{Image, Result, Tree, piece};

/// The copy is one level down, in a private directory, since its own mode is the image's.
const COPY: &str = "root";

impl Image {
    /// The image's directory `path` as a directory of the host, which belongs to the caller. It is
    /// made once and pruned with the image, and must not be written to.
    ///
    /// Times, links and modes are kept, but nothing is set-user-ID or set-group-ID, and the owner
    /// can read every file and change every directory. Devices and FIFOs are left out.
    pub fn extract(&self, path: &Path, job: &Job<'_>) -> Result<PathBuf> {
        let place = self.path(&format!("tree-{}", name_for(path.as_os_str().as_bytes())));
        if !place.join(COPY).is_dir() {
            let staging = self.store.stage()?;
            staging.make_private()?;
            let (tree, _) = merge(&self.store, self.layers(), job)?;
            let top = tree.find_directory(path)?;
            job.step("copying a directory out of the image");
            let root = staging.path().join(COPY);
            let directory = fs::create_dir(&root).and_then(|()| File::open(&root));
            let copy = Extraction {
                tree: &tree,
                directory: directory.cannot("create", &root)?,
                root,
                job,
            };
            copy.fill(top)?;
            staging.commit(&place, &[], || true)?;
        }
        Ok(place.join(COPY))
    }
}

struct Extraction<'a> {
    tree: &'a Tree,
    root: PathBuf,
    /// Paths are taken from here, since with `root` before them they could be too long.
    directory: File,
    job: &'a Job<'a>,
}

impl Extraction<'_> {
    fn fill(&self, top: NodeId) -> Result<()> {
        let mut pending = Vec::from_iter(self.tree.nodes.get(top).map(|it| (Vec::new(), it)));
        let mut first_names: HashMap<NodeId, Vec<u8>> = HashMap::new();
        while let Some((directory, parent)) = pending.pop() {
            for (name, id, node) in self.tree.children(parent) {
                self.job.check()?;
                let (root, path) = (&self.directory, join(&directory, name));
                match (&node.content, first_names.get(&id)) {
                    (Content::Character(_) | Content::Block(_) | Content::Fifo, _) => {}
                    (Content::Directory, _) => {
                        self.made(&path, at::mkdirat(root, &path, Mode::RWXU))?;
                        pending.push((path, node));
                    }
                    (_, Some(first)) => {
                        self.made(
                            &path,
                            at::linkat(root, first, root, &path, AtFlags::empty()),
                        )?;
                    }
                    (Content::Symlink(target), None) => {
                        self.made(&path, at::symlinkat(target, root, &path))?;
                        self.describe(&path, node)?;
                        first_names.insert(id, path);
                    }
                    (&Content::File { offset, size }, None) => {
                        self.write(&path, offset, size)?;
                        self.describe(&path, node)?;
                        first_names.insert(id, path);
                    }
                }
            }
            self.describe(
                if directory.is_empty() {
                    b"."
                } else {
                    &directory
                },
                parent,
            )?;
        }
        // One flush for all is far quicker than one for each file.
        self.made(b"", at::syncfs(&self.directory))
    }

    fn write(&self, path: &[u8], offset: u64, size: u64) -> Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = at::openat(&self.directory, path, flags, Mode::RUSR | Mode::WUSR);
        let file = File::from(self.made(path, file)?);
        self.tree.stream(offset, size, self.job, |done, chunk| {
            self.made(path, piece::write_sparse(&file, done, chunk))
        })?;
        self.made(path, file.set_len(size))
    }

    fn describe(&self, path: &[u8], node: &Node) -> Result<()> {
        let owner = match node.content {
            Content::Directory => Some(Mode::RWXU),
            Content::Symlink(_) => None,
            _ => Some(Mode::RUSR),
        };
        if let Some(owner) = owner {
            let mode = Mode::from_raw_mode(node.attributes.mode.into()) - Mode::SUID - Mode::SGID;
            let changed = at::chmodat(&self.directory, path, mode | owner, AtFlags::empty());
            self.made(path, changed)?;
        }
        let time = Timespec {
            tv_sec: node.attributes.mtime.seconds,
            tv_nsec: node.attributes.mtime.nanoseconds.into(),
        };
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        let changed = at::utimensat(&self.directory, path, &times, AtFlags::SYMLINK_NOFOLLOW);
        self.made(path, changed)
    }

    fn made<T>(&self, path: &[u8], result: Result<T, impl Into<io::Error>>) -> Result<T> {
        // The name is the image's, so it may hold anything.
        let shown = || self.root.join(path.escape_ascii().to_string());
        result.or_else(|error| Ok(Err(error.into()).cannot("write", shown())?))
    }
}

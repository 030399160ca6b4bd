//! The owner's view of a sandbox's tree beside the host's directory, from which patches are made.
//!
//! It reads through the same `tree` as the guest does, so the same masks apply. Both sides are
//! reached by path from their roots, so nothing in a state can lead outside the directory.

mod changes;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use crate::attributes::Attributes;
use crate::data::{DataId, Source};
use crate::descriptors::Access;
use crate::host::{Directory, Status};
use crate::inodes::{NodeId, Place};
use crate::name::Name;
use crate::paths::HostPath;
use crate::secrets::Verdict;
use crate::tree::{Found, Tree};
use crate::{Binding, Error, Limits, Mode, Server, State};

/// The most directories above anything in a state.
const MAX_DEPTH: usize = 2048;
/// The longest path, which is also the longest that `git apply` can write to.
const MAX_PATH_BYTES: usize = libc::PATH_MAX as usize - 1;
/// Memory for the paths that one review looks at: some two million of them.
const MAX_PATHS_BYTES: usize = 256 << 20;
/// About what a path takes besides its bytes.
const PATH_ENTRY_BYTES: usize = 64;

/// What git can hold at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file that its owner may not execute.
    File,
    /// A regular file that its owner may execute.
    Executable,
    /// A symbolic link.
    Link,
}

impl Kind {
    fn of(attributes: &Attributes) -> Option<Self> {
        let may_execute = attributes.permissions.bits() & libc::S_IXUSR != 0;
        match attributes.kind {
            FileType::RegularFile if may_execute => Some(Self::Executable),
            FileType::RegularFile => Some(Self::File),
            FileType::Symlink => Some(Self::Link),
            _ => None,
        }
    }
}

/// A path at which the guest's tree may differ from the host's directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// From the workspace's root.
    pub path: Vec<u8>,
    /// What the host has there.
    pub before: Option<Kind>,
    /// What the guest has there.
    pub after: Option<Kind>,
}

/// One of the two trees that a [`Review`] compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The host's directory, with each file that the guest wrote to as it was then.
    Before,
    /// The guest's tree.
    After,
}

/// A saved `copy` workspace, open for reading. Nothing is written, not even to scratch.
#[derive(Debug)]
pub struct Review {
    tree: Tree,
    /// The kept originals, by their paths on the host.
    originals: BTreeMap<Vec<u8>, (DataId, Option<Kind>)>,
    /// The host's names for the hard-linked files that the layer has taken over.
    twins: Vec<Vec<u8>>,
    withheld: Vec<Vec<u8>>,
}

/// What the host has at a path.
struct OnHost {
    directory: Directory,
    name: Name,
    status: Status,
    verdict: Verdict,
}

impl Review {
    /// Opens `state` over the directory, scratch directory, packs and masks of `binding`. The
    /// server that saved it must stay [sealed](Server::seal) for as long as this is read.
    ///
    /// A tree that is more than 2,048 directories deep is refused.
    pub fn open(state: State, binding: Binding) -> std::result::Result<Self, Error> {
        if binding.mode != Mode::Copy {
            return Err(Error::NothingToReview(binding.mode));
        }
        let mut server = Server::restore_within(state, &Limits::default(), MAX_DEPTH)?;
        server.attach(binding)?;
        let mut review = Self {
            tree: server.tree,
            originals: BTreeMap::new(),
            twins: Vec::new(),
            withheld: Vec::new(),
        };
        review.index_records().map_err(Error::Data)?;
        Ok(review)
    }

    /// The size and the bytes of the file at `path`, or the target of the link. There is nothing
    /// for anything else, or for what is hidden. A masked file reads as its stand-in.
    pub fn read(
        &mut self,
        side: Side,
        path: &[u8],
    ) -> io::Result<Option<(u64, Box<dyn Read + '_>)>> {
        let source = match side {
            Side::Before => self.source_before(path),
            Side::After => self.source_after(path),
        };
        self.tree.settle();
        let Some(source) = source? else {
            return Ok(None);
        };
        let size = source.footprint()?.size;
        Ok(Some((size, Box::new(source.into_reader(size)))))
    }

    /// The masked or hidden paths that the guest changed, which the last call of
    /// [`Review::changes`] left out, in order.
    pub fn withheld(&self) -> Vec<Vec<u8>> {
        self.withheld.clone()
    }

    fn index_records(&mut self) -> io::Result<()> {
        let mut budget = Budget::new();
        for (node, record) in self.tree.layer.records() {
            let Some(base) = record.base.filter(|it| !it.kind.is_dir()) else {
                continue;
            };
            let places = self.tree.inodes.get(node)?.places().iter();
            for path in places.filter_map(|place| self.tree.inodes.host_path(place).ok()) {
                budget.spend(&path.bytes)?;
                if let Some(id) = record.original {
                    let original = (id, Kind::of(&base));
                    self.originals.insert(path.bytes.clone(), original);
                }
                // A file that the host has renamed has no entry either.
                if base.is_hard_linked() || !self.tree.inodes.get(node)?.is_mentioned() {
                    self.twins.push(path.bytes);
                }
            }
        }
        Ok(())
    }

    fn source_before(&mut self, path: &[u8]) -> io::Result<Option<Source>> {
        let on_host = self.on_host(path)?;
        if on_host.as_ref().is_none_or(|it| !it.verdict.withholds())
            && let Some(&(id, _)) = self.originals.get(path)
        {
            return self.data(id);
        }
        let Some(it) = on_host else { return Ok(None) };
        let name = it.name.as_bytes();
        Ok(match (it.verdict, it.status.attributes.kind) {
            (Verdict::Cleared(bytes) | Verdict::Masked(bytes), _) => Some(Source::Memory(bytes)),
            (Verdict::Plain, FileType::RegularFile) => {
                let file = it.status.open(&it.directory, name, Access::Read)?;
                Some(Source::File(Arc::new(file)))
            }
            (Verdict::Plain, FileType::Symlink) => {
                Some(Source::Memory(it.directory.read_link(name)?.into()))
            }
            _ => None,
        })
    }

    fn source_after(&mut self, path: &[u8]) -> io::Result<Option<Source>> {
        let Some(Found { node, attributes }) = self.in_guest(path)? else {
            return Ok(None);
        };
        if let Some(id) = self.tree.layer.data(node) {
            return self.data(id);
        }
        let source = match attributes.kind {
            FileType::RegularFile => self.tree.source(node),
            FileType::Symlink => self
                .tree
                .read_link(node)
                .map(|it| Source::Memory(it.into())),
            _ => return Ok(None),
        };
        Ok(unless_stale(source)?)
    }

    fn data(&mut self, id: DataId) -> io::Result<Option<Source>> {
        let source = self.tree.store.inherited(id);
        source.map(Some).map_err(io::Error::other)
    }

    fn on_host(&mut self, path: &[u8]) -> Result<Option<OnHost>> {
        let path = HostPath::in_workspace(path);
        let (Some(host), true) = (&self.tree.hosts.workspace, path.is_valid()) else {
            return Ok(None);
        };
        let mut names = path.names();
        let name = Name::new(names.pop().unwrap_or_default())?;
        let Some(directory) = unless_stale(host.directory(&names))? else {
            return Ok(None);
        };
        let Some(status) = host.find(&directory, name.as_bytes())? else {
            return Ok(None);
        };
        let verdict = self.tree.secrets.judge(host, &directory, path, &status)?;
        Ok(Some(OnHost {
            directory,
            name,
            status,
            verdict,
        }))
    }

    /// What the guest has at `path`. The inode is known until the tree next settles.
    fn in_guest(&mut self, path: &[u8]) -> Result<Option<Found>> {
        let mut found: Option<Found> = None;
        for name in path.split(|&byte| byte == b'/') {
            let (Ok(name), true) = (
                Name::new(name),
                found.is_none_or(|it| it.attributes.kind.is_dir()),
            ) else {
                return Ok(None);
            };
            let parent = found.map_or(NodeId::ROOT, |it| it.node);
            found = unless_stale(self.tree.find(&Place { parent, name }))?.flatten();
            if found.is_none() {
                break;
            }
        }
        Ok(found)
    }
}

/// What the host has taken away is absent.
fn unless_stale<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Errno::STALE) => Ok(None),
        other => other.map(Some),
    }
}

/// Bounds the paths that a state can make a review hold.
struct Budget {
    spare_bytes: usize,
}

impl Budget {
    fn new() -> Self {
        Self {
            spare_bytes: MAX_PATHS_BYTES,
        }
    }

    fn spend(&mut self, path: &[u8]) -> io::Result<()> {
        if path.len() > MAX_PATH_BYTES {
            let complaint = format!("a changed path is longer than {MAX_PATH_BYTES} bytes");
            return Err(io::Error::other(complaint));
        }
        let spare = self.spare_bytes.checked_sub(PATH_ENTRY_BYTES + path.len());
        self.spare_bytes = spare.ok_or_else(|| io::Error::other("too many paths have changed"))?;
        Ok(())
    }
}

//! The tree that an image's layers come to, in memory.
//!
//! Paths are resolved here and never by the host, so no link can lead out of an image.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use keiki_toolchain::Job;

use crate::entry::{Attributes, Content, names};
use crate::limits::{LINKS_FOLLOWED, NAMES_FOLLOWED, within};
use crate::piece::Piece;
use crate::{Error, Result};

/// What is at a path, once links have been followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A device or a FIFO.
    Other,
}

/// A node's place in [`Tree::nodes`]. The names of a hard link have the same one.
pub(crate) type NodeId = usize;
pub(crate) const ROOT: NodeId = 0;

#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) attributes: Attributes,
    /// A file's offset is in all of [`Tree::data`], one piece after the other.
    pub(crate) content: Content,
    pub(crate) children: BTreeMap<Vec<u8>, NodeId>,
    /// Only a directory has but one place.
    pub(crate) place: Place,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Place {
    pub(crate) parent: NodeId,
    pub(crate) depth: usize,
    pub(crate) path_bytes: usize,
}

/// The files of an image. A path is taken from the image's root, and links are followed inside it.
#[derive(Debug)]
pub struct Tree {
    /// Those that were replaced or removed are still here, but no directory names them.
    pub(crate) nodes: Vec<Node>,
    /// The data of each layer, once however often the image has it.
    pub(crate) data: Vec<Piece>,
}

/// A walk along a path, which can stop at a name that is missing and go on once it has been made.
pub(crate) struct Walk {
    pub(crate) at: NodeId,
    /// The names still to go, the next one last.
    pending: Vec<Vec<u8>>,
    links: usize,
    names: usize,
}

pub(crate) enum Stop {
    Arrived,
    /// [`Walk::at`] has no such name, or it is not a directory though the path goes on.
    Blocked(Vec<u8>),
    /// There are too many links on the way, as in a loop.
    Lost,
}

impl Walk {
    pub(crate) fn new(path: &[u8]) -> Self {
        Self {
            at: ROOT,
            pending: names(path).rev().map(<[u8]>::to_vec).collect(),
            links: 0,
            names: 0,
        }
    }

    /// A walk that must end in a directory.
    pub(crate) fn to_directory(path: &[u8]) -> Self {
        let mut walk = Self::new(path);
        walk.pending.insert(0, b".".to_vec());
        walk
    }

    pub(crate) fn go(&mut self, tree: &Tree) -> Stop {
        while let Some(name) = self.pending.pop() {
            self.names += 1;
            if self.names > NAMES_FOLLOWED || self.links > LINKS_FOLLOWED {
                return Stop::Lost;
            }
            let next = match &*name {
                b"." => Some(self.at),
                b".." => tree.nodes.get(self.at).map(|node| node.place.parent),
                _ => tree.child(self.at, &name),
            };
            match next.and_then(|id| Some((id, tree.content(id)?))) {
                Some((_, Content::Symlink(target))) => {
                    self.links += 1;
                    if target.starts_with(b"/") {
                        self.at = ROOT;
                    }
                    let target = names(target).rev().map(<[u8]>::to_vec);
                    self.pending.extend(target);
                }
                Some((id, Content::Directory)) => self.at = id,
                Some((id, _)) if self.pending.is_empty() => self.at = id,
                _ => return Stop::Blocked(name),
            }
        }
        Stop::Arrived
    }
}

impl Tree {
    /// What is at `path`, if anything is.
    pub fn kind(&self, path: &Path) -> Option<Kind> {
        Some(match self.node(path)?.content {
            Content::File { .. } => Kind::File,
            Content::Directory => Kind::Directory,
            _ => Kind::Other,
        })
    }

    /// Whether there is nothing beneath `directory`, as is also so if it is not one.
    pub fn is_empty(&self, directory: &Path) -> bool {
        (self.node(directory)).is_none_or(|node| node.children.is_empty())
    }

    /// The contents of `path`, if it is a regular file. More than `max_bytes` is an error.
    pub fn read(&self, path: &Path, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let Some(&Content::File { offset, size }) = self.node(path).map(|it| &it.content) else {
            return Ok(None);
        };
        within(&format!("the image's {path:?}"), size, max_bytes, "bytes")?;
        let mut contents = Vec::new();
        self.stream(offset, size, &Job::unattended(), |_, chunk| {
            contents.extend_from_slice(chunk);
            Ok(())
        })?;
        Ok(Some(contents))
    }

    /// As [`Piece::stream`], for the contents of a file.
    pub(crate) fn stream(
        &self,
        mut offset: u64,
        size: u64,
        job: &Job<'_>,
        take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        for piece in &self.data {
            if offset < piece.seal.bytes {
                return piece.stream(offset, size, job, take);
            }
            offset -= piece.seal.bytes;
        }
        // Only an empty file can lie at the very end.
        Ok(())
    }

    fn node(&self, path: &Path) -> Option<&Node> {
        self.nodes.get(self.find(path.as_os_str().as_bytes())?)
    }

    pub(crate) fn find(&self, path: &[u8]) -> Option<NodeId> {
        let mut walk = Walk::new(path);
        matches!(walk.go(self), Stop::Arrived).then_some(walk.at)
    }

    pub(crate) fn find_directory(&self, path: &Path) -> Result<NodeId> {
        let found = self.find(path.as_os_str().as_bytes());
        (found.filter(|&id| self.is_directory(id))).ok_or_else(|| Error::NoDirectory(path.into()))
    }

    pub(crate) fn child(&self, directory: NodeId, name: &[u8]) -> Option<NodeId> {
        self.nodes.get(directory)?.children.get(name).copied()
    }

    pub(crate) fn content(&self, id: NodeId) -> Option<&Content> {
        self.nodes.get(id).map(|node| &node.content)
    }

    pub(crate) fn is_directory(&self, id: NodeId) -> bool {
        matches!(self.content(id), Some(Content::Directory))
    }

    /// What `directory` holds, in the order of the names.
    pub(crate) fn children<'a>(
        &'a self,
        directory: &'a Node,
    ) -> impl Iterator<Item = (&'a [u8], NodeId, &'a Node)> {
        let children = directory.children.iter();
        children.filter_map(|(name, &id)| Some((&**name, id, self.nodes.get(id)?)))
    }
}

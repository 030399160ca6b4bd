//! The host's descriptors for the files that the guest has open.
//!
//! There is at most one per inode, however many handles the guest has. It can be closed at any
//! time and opened again by name, unless it is pinned.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::inodes::NodeId;
use crate::limits::Limits;

/// An open regular file, which stays open while a request uses it.
pub(crate) type File = Arc<OwnedFd>;

/// What a descriptor or a handle allows. Writing includes reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Access {
    pub(crate) fn flags(self) -> OFlags {
        match self {
            Self::Read => OFlags::RDONLY,
            Self::Write => OFlags::RDWR,
        }
    }
}

#[derive(Debug)]
struct Descriptor {
    file: File,
    access: Access,
    last_use: u64,
}

#[derive(Debug)]
pub(crate) struct Descriptors {
    cached: BTreeMap<NodeId, Descriptor>,
    pinned: BTreeMap<NodeId, Descriptor>,
    uses: u64,
    max_cached: usize,
    max_pinned: usize,
}

impl Descriptors {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            cached: BTreeMap::new(),
            pinned: BTreeMap::new(),
            uses: 0,
            max_cached: limits.cached_descriptors,
            max_pinned: limits.pinned_descriptors,
        }
    }

    pub(crate) fn get(&mut self, node: NodeId, access: Access) -> Option<File> {
        let descriptor = self.pinned.get_mut(&node).or(self.cached.get_mut(&node))?;
        self.uses = self.uses.wrapping_add(1);
        descriptor.last_use = self.uses;
        (descriptor.access >= access).then(|| descriptor.file.clone())
    }

    /// Takes `file` in place of whatever was held for `node`.
    pub(crate) fn insert(&mut self, node: NodeId, file: OwnedFd, access: Access) -> File {
        let file = Arc::new(file);
        let descriptor = Descriptor {
            file: file.clone(),
            access,
            last_use: self.uses,
        };
        if let Some(pinned) = self.pinned.get_mut(&node) {
            *pinned = descriptor;
        } else {
            self.cache(node, descriptor);
        }
        file
    }

    pub(crate) fn ensure_room_to_pin(&self) -> Result<()> {
        if self.pinned.len() >= self.max_pinned {
            return Err(Errno::NFILE);
        }
        Ok(())
    }

    /// Keeps the descriptor that is held for `node` until [`Self::close`].
    pub(crate) fn pin(&mut self, node: NodeId) -> Result<()> {
        if self.cached.contains_key(&node) {
            self.ensure_room_to_pin()?;
            self.pinned.extend(self.cached.remove_entry(&node));
        }
        Ok(())
    }

    /// Lets the descriptor for `node` be closed to make room again.
    pub(crate) fn unpin(&mut self, node: NodeId) {
        if let Some(descriptor) = self.pinned.remove(&node) {
            self.cache(node, descriptor);
        }
    }

    pub(crate) fn is_pinned(&self, node: NodeId) -> bool {
        self.pinned.contains_key(&node)
    }

    pub(crate) fn pinned(&self) -> impl Iterator<Item = NodeId> {
        self.pinned.keys().copied()
    }

    pub(crate) fn held(&self) -> impl Iterator<Item = NodeId> {
        self.pinned().chain(self.cached.keys().copied())
    }

    pub(crate) fn close(&mut self, node: NodeId) {
        self.cached.remove(&node);
        self.pinned.remove(&node);
    }

    fn cache(&mut self, node: NodeId, descriptor: Descriptor) {
        if self.cached.len() >= self.max_cached {
            self.evict();
        }
        self.cached.insert(node, descriptor);
    }

    fn evict(&mut self) {
        let oldest = self.cached.iter().min_by_key(|(_, it)| it.last_use);
        if let Some((&node, _)) = oldest {
            self.cached.remove(&node);
        }
    }
}

//! The table of inodes that the guest or the layer refers to.
//!
//! An inode of the host is remembered by where it was seen, as a parent and a name, and not by a
//! descriptor. So the table can be far larger than the descriptor limit, and moving a directory
//! changes one entry.

use std::collections::BTreeMap;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use crate::attributes::{Attributes, Permissions};
use crate::host::{Identity, Status};
use crate::name::Name;

/// How many names of one hard-linked file are remembered. The guest finds the others again.
const MAX_PLACES: usize = 64;

/// How the guest refers to an inode. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeId(pub(crate) u64);

impl NodeId {
    pub(crate) const ROOT: Self = Self(1);
    pub(crate) const FIRST_FREE: Self = Self(2);
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) parent: NodeId,
    pub(crate) name: Name,
}

/// Permissions that the guest set, shown for as long as the host has those that were set instead.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Substitute {
    pub(crate) on_host: Permissions,
    pub(crate) shown: Permissions,
}

#[derive(Debug)]
pub(crate) struct Inode {
    pub(crate) kind: FileType,
    pub(crate) substitute: Option<Substitute>,
    /// What it looked like when the guest removed it from the host. The guest may still have a
    /// directory or a FIFO open, for which there is no descriptor to ask.
    pub(crate) remains: Option<Box<Attributes>>,
    /// How often the guest has been given the id, less what it has forgotten.
    pub(crate) lookups: u64,
    /// The guest's open handles.
    pub(crate) handles: usize,
    /// Those of the handles that may write.
    pub(crate) writers: usize,
    /// The places and layer entries that mention this inode.
    mentions: usize,
    identity: Option<Identity>,
    /// Its names on the host, the most recently seen last. A directory has at most one.
    places: Vec<Place>,
}

impl Inode {
    fn new(kind: FileType) -> Self {
        Self {
            kind,
            substitute: None,
            remains: None,
            lookups: 0,
            handles: 0,
            writers: 0,
            mentions: 0,
            identity: None,
            places: Vec::new(),
        }
    }

    pub(crate) fn places(&self) -> &[Place] {
        &self.places
    }

    /// Whether what was found at one of the places is this inode.
    pub(crate) fn matches(&self, found: &Status) -> bool {
        match self.identity {
            Some(identity) => identity == found.identity,
            None => self.kind == found.attributes.kind,
        }
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.lookups > 0
            || self.handles > 0
            || self.mentions > 0
            || (self.substitute.is_some() && !self.places.is_empty())
    }
}

#[derive(Debug)]
pub(crate) struct Inodes {
    table: BTreeMap<NodeId, Inode>,
    by_identity: BTreeMap<Identity, NodeId>,
    /// Where restored inodes were. Each takes the identity of what is first found there, since the
    /// directory may be a copy of the one that was saved.
    restored: BTreeMap<Place, NodeId>,
    next: NodeId,
    places: usize,
    limit: usize,
    /// Inodes that may have fallen out of use during this request.
    doubtful: Vec<NodeId>,
}

impl Inodes {
    pub(crate) fn new(next: NodeId, limit: usize) -> Self {
        Self {
            table: BTreeMap::from([(NodeId::ROOT, Inode::new(FileType::Directory))]),
            by_identity: BTreeMap::new(),
            restored: BTreeMap::new(),
            next,
            places: 0,
            limit,
            doubtful: Vec::new(),
        }
    }

    pub(crate) fn next_id(&self) -> NodeId {
        self.next
    }

    pub(crate) fn get(&self, node: NodeId) -> Result<&Inode> {
        self.table.get(&node).ok_or(Errno::STALE)
    }

    pub(crate) fn get_mut(&mut self, node: NodeId) -> Result<&mut Inode> {
        self.table.get_mut(&node).ok_or(Errno::STALE)
    }

    pub(crate) fn ensure_room(&self) -> Result<()> {
        if self.table.len().max(self.places) >= self.limit {
            return Err(Errno::NFILE);
        }
        Ok(())
    }

    /// Adds an inode, which lasts only if something refers to it by the end of the request.
    pub(crate) fn add(&mut self, kind: FileType) -> Result<NodeId> {
        self.ensure_room()?;
        let node = self.next;
        self.next = NodeId(node.0.checked_add(1).ok_or(Errno::NFILE)?);
        self.table.insert(node, Inode::new(kind));
        self.doubt(node);
        Ok(node)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (NodeId, &Inode)> {
        self.table.iter().map(|(node, inode)| (*node, inode))
    }

    /// Adds a saved inode under its old id, as yet without its places.
    pub(crate) fn restore(&mut self, node: NodeId, kind: FileType) -> Result<&mut Inode> {
        self.ensure_room()?;
        if !(NodeId::FIRST_FREE..self.next).contains(&node) || self.table.contains_key(&node) {
            return Err(Errno::INVAL);
        }
        Ok(self.table.entry(node).or_insert(Inode::new(kind)))
    }

    /// Gives a restored inode one of its places, if the table stays a tree.
    pub(crate) fn restore_place(&mut self, node: NodeId, place: Place) -> Result<()> {
        let inode = self.get(node)?;
        if !self.get(place.parent)?.kind.is_dir()
            || (inode.kind.is_dir() && !inode.places.is_empty())
        {
            return Err(Errno::INVAL);
        }
        self.ensure_outside(place.parent, node)?;
        self.add_place(node, &place)?;
        self.restored.insert(place, node);
        Ok(())
    }

    /// Notes that the host has `found` at `place`, and returns its id.
    pub(crate) fn observe(&mut self, place: &Place, found: &Status) -> Result<NodeId> {
        let node = match self.by_identity.get(&found.identity) {
            Some(&node) => node,
            None => {
                let is_its_heir = |it: &Inode| {
                    it.identity.is_none() && it.matches(found) && it.places.contains(place)
                };
                let node = match self.restored.remove(place) {
                    Some(node) if self.table.get(&node).is_some_and(is_its_heir) => node,
                    _ => self.add(found.attributes.kind)?,
                };
                self.get_mut(node)?.identity = Some(found.identity);
                self.by_identity.insert(found.identity, node);
                node
            }
        };
        if !self.get(node)?.places.contains(place) {
            if !found.attributes.is_hard_linked() {
                self.ensure_outside(place.parent, node)?;
                self.remove_places(node, |_| true);
            }
            self.add_place(node, place)?;
        }
        Ok(node)
    }

    /// Notes that the host's inode `identity` is gone, so that its number may come back as
    /// another file's.
    pub(crate) fn retire(&mut self, identity: Identity) {
        if let Some(node) = self.by_identity.remove(&identity) {
            self.remove_places(node, |_| true);
        }
    }

    /// Makes `node` stand for whatever the host has at its place from now on, even if the host
    /// replaces that, and for nothing that the host has elsewhere.
    pub(crate) fn tie_to_place(&mut self, node: NodeId) {
        let identity = self.table.get_mut(&node).and_then(|it| it.identity.take());
        self.unindex(node, identity);
    }

    pub(crate) fn remove_place(&mut self, node: NodeId, place: &Place) {
        self.remove_places(node, |known| known == place);
    }

    /// Notes a rename. If the table cannot follow it, the inode is stale until it is seen again.
    pub(crate) fn moved(&mut self, node: NodeId, from: &Place, to: &Place) {
        self.remove_places(node, |known| known == from || known == to);
        let _ = self
            .ensure_outside(to.parent, node)
            .and_then(|()| self.add_place(node, to));
    }

    /// The names that lead from the host's root to the directory `node`.
    pub(crate) fn path(&self, mut node: NodeId) -> Result<Vec<&Name>> {
        let mut path = Vec::new();
        while node != NodeId::ROOT {
            let place = self.get(node)?.places.last().ok_or(Errno::STALE)?;
            path.push(&place.name);
            node = place.parent;
        }
        path.reverse();
        Ok(path)
    }

    /// Keeps `node` in the table until a matching [`Self::unmention`].
    pub(crate) fn mention(&mut self, node: NodeId) {
        if let Some(inode) = self.table.get_mut(&node) {
            inode.mentions += 1;
        }
    }

    pub(crate) fn unmention(&mut self, node: NodeId) {
        if let Some(inode) = self.table.get_mut(&node) {
            inode.mentions = inode.mentions.saturating_sub(1);
            self.doubt(node);
        }
    }

    pub(crate) fn forget(&mut self, node: NodeId, lookups: u64) {
        if let Some(inode) = self.table.get_mut(&node) {
            inode.lookups = inode.lookups.saturating_sub(lookups);
            self.doubt(node);
        }
    }

    pub(crate) fn forget_all(&mut self) {
        for (&node, inode) in &mut self.table {
            inode.lookups = 0;
            self.doubtful.push(node);
        }
    }

    /// Has `node` looked at when the request ends.
    pub(crate) fn doubt(&mut self, node: NodeId) {
        self.doubtful.push(node);
    }

    pub(crate) fn pop_doubtful(&mut self) -> Option<NodeId> {
        self.doubtful.pop()
    }

    pub(crate) fn remove(&mut self, node: NodeId) {
        self.remove_places(node, |_| true);
        let identity = self.table.remove(&node).and_then(|inode| inode.identity);
        self.unindex(node, identity);
    }

    fn unindex(&mut self, node: NodeId, identity: Option<Identity>) {
        if let Some(identity) = identity
            && self.by_identity.get(&identity) == Some(&node)
        {
            self.by_identity.remove(&identity);
        }
    }

    /// Keeps the table free of cycles when the host moves a directory into its former child.
    fn ensure_outside(&self, mut directory: NodeId, node: NodeId) -> Result<()> {
        while directory != node {
            match self.get(directory)?.places.last() {
                Some(place) => directory = place.parent,
                None => return Ok(()),
            }
        }
        Err(Errno::STALE)
    }

    fn add_place(&mut self, node: NodeId, place: &Place) -> Result<()> {
        if self.places >= self.limit {
            return Err(Errno::NFILE);
        }
        let places = &mut self.get_mut(node)?.places;
        let oldest = places.first().filter(|_| places.len() >= MAX_PLACES);
        let oldest = oldest.cloned();
        places.reserve_exact(1);
        places.push(place.clone());
        self.places += 1;
        self.mention(place.parent);
        if let Some(oldest) = oldest {
            self.remove_place(node, &oldest);
        }
        Ok(())
    }

    fn remove_places(&mut self, node: NodeId, unwanted: impl Fn(&Place) -> bool) {
        let Some(inode) = self.table.get_mut(&node) else {
            return;
        };
        let removed: Vec<_> = inode.places.extract_if(.., |it| unwanted(it)).collect();
        for place in removed {
            self.places -= 1;
            self.unmention(place.parent);
            self.doubt(node);
        }
    }
}

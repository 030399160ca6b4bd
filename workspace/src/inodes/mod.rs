//! The table of inodes that the guest or the layer refers to.
//!
//! An inode of the host is remembered by where it was seen, as a parent and a name, and not by a
//! descriptor. So the table can be far larger than the descriptor limit, and moving a directory
//! changes one entry.

mod saved;

use std::collections::BTreeMap;

pub(crate) use saved::SavedInode;

use foldhash::HashMap;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::attributes::{Attributes, Permissions, Time};
use crate::host::{Identity, Status};
use crate::name::Name;
use crate::paths::HostPath;
use crate::volume::Volume;

/// How many names of one hard-linked file are remembered. The guest finds the others again.
const MAX_PLACES: usize = 64;
/// More ids than a guest could use up in years. A node id has its volume above this.
pub(crate) const MAX_SERIAL: u64 = 1 << 47;
const VOLUME_SHIFT: u32 = 56;

/// How the guest refers to an inode. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct NodeId(pub(crate) u64);

impl NodeId {
    pub(crate) const ROOT: Self = Self(1);
    pub(crate) const FIRST_FREE: Self = Self(2);

    pub(crate) fn root_of(volume: Volume) -> Self {
        Self::new(volume, Self::ROOT.0)
    }

    pub(crate) fn volume(self) -> Volume {
        Volume((self.0 >> VOLUME_SHIFT) as u8)
    }

    /// Whether this is the root of the workspace or of a mount.
    pub(crate) fn is_root(self) -> bool {
        self.serial() == Self::ROOT.0
    }

    fn new(volume: Volume, serial: u64) -> Self {
        Self(u64::from(volume.0) << VOLUME_SHIFT | serial)
    }

    fn serial(self) -> u64 {
        self.0 % (1 << VOLUME_SHIFT)
    }
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) parent: NodeId,
    pub(crate) name: Name,
}

/// Permissions that the guest set, shown for as long as the host has those that were set instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Substitute {
    pub(crate) on_host: Permissions,
    pub(crate) shown: Permissions,
}

/// Which of the host's inodes one of ours stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Tie {
    /// Whatever is at its place.
    Place,
    Identity(Identity),
    /// It was restored, and takes the identity of what is first found at one of its places.
    Awaited,
}

#[derive(Debug)]
pub(crate) struct Inode {
    pub(crate) kind: FileType,
    pub(crate) substitute: Option<Substitute>,
    /// What it looked like when the guest removed it from the host. The guest may still have a
    /// directory or a FIFO open, for which there is no descriptor to ask.
    pub(crate) remains: Option<Box<Attributes>>,
    /// The host file's ctime when the guest last opened it, or zero if that was too recent to trust.
    pub(crate) opened_as: Option<Time>,
    /// How often the guest has been given the id, less what it has forgotten.
    pub(crate) lookups: u64,
    /// The guest's open handles.
    pub(crate) handles: usize,
    /// Those of the handles that may write.
    pub(crate) writers: usize,
    /// The places and layer entries that mention this inode.
    mentions: usize,
    tie: Tie,
    /// Whether it had several names on the host when it was last seen.
    is_hard_linked: bool,
    /// Its names on the host, the most recently seen last. A directory has at most one.
    places: Vec<Place>,
}

impl Inode {
    fn new(kind: FileType) -> Self {
        Self {
            kind,
            substitute: None,
            remains: None,
            opened_as: None,
            lookups: 0,
            handles: 0,
            writers: 0,
            mentions: 0,
            tie: Tie::Place,
            is_hard_linked: false,
            places: Vec::new(),
        }
    }

    pub(crate) fn places(&self) -> &[Place] {
        &self.places
    }

    pub(crate) fn identity(&self) -> Option<Identity> {
        match self.tie {
            Tie::Identity(identity) => Some(identity),
            Tie::Place | Tie::Awaited => None,
        }
    }

    /// For a file, whether the layer has an entry for it.
    pub(crate) fn is_mentioned(&self) -> bool {
        self.mentions > 0
    }

    /// Whether what was found at one of the places is this inode.
    pub(crate) fn matches(&self, found: &Status) -> bool {
        match self.identity() {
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
    table: HashMap<NodeId, Inode>,
    by_identity: HashMap<Identity, NodeId>,
    /// Where the inodes that await an identity were.
    awaited: BTreeMap<Place, NodeId>,
    /// Those of them that are hard-linked, and so may first be met under another name.
    pub(crate) awaited_twins: Vec<NodeId>,
    next: u64,
    places: usize,
    limit: usize,
    /// Inodes that may have fallen out of use during this request.
    doubtful: Vec<NodeId>,
}

impl Inodes {
    pub(crate) fn new(next: u64, limit: usize) -> Self {
        Self {
            table: HashMap::from_iter([(NodeId::ROOT, Inode::new(FileType::Directory))]),
            by_identity: HashMap::default(),
            awaited: BTreeMap::new(),
            awaited_twins: Vec::new(),
            next,
            places: 0,
            limit,
            doubtful: Vec::new(),
        }
    }

    pub(crate) fn next_serial(&self) -> u64 {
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
    pub(crate) fn add(&mut self, volume: Volume, kind: FileType) -> Result<NodeId> {
        self.ensure_room()?;
        let node = NodeId::new(volume, self.next);
        self.next += 1;
        self.table.insert(node, Inode::new(kind));
        self.doubt(node);
        Ok(node)
    }

    /// In no order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (NodeId, &Inode)> {
        self.table.iter().map(|(node, inode)| (*node, inode))
    }

    /// Adds the root of a mount, which then stays.
    pub(crate) fn add_root(&mut self, volume: Volume) -> Result<NodeId> {
        let node = NodeId::root_of(volume);
        if !self.table.contains_key(&node) {
            self.ensure_room()?;
            self.table.insert(node, Inode::new(FileType::Directory));
        }
        Ok(node)
    }

    /// Gives `node` the identity of what was found at its place, if it awaits one.
    pub(crate) fn recognise(&mut self, node: NodeId, found: &Status) {
        if self
            .table
            .get(&node)
            .is_some_and(|it| it.tie == Tie::Awaited)
            && !self.by_identity.contains_key(&found.identity)
        {
            self.tie_to_identity(node, found.identity);
        }
    }

    pub(crate) fn tie_to_identity(&mut self, node: NodeId, identity: Identity) {
        self.tie_to_place(node);
        if let Some(inode) = self.table.get_mut(&node) {
            inode.tie = Tie::Identity(identity);
            self.by_identity.insert(identity, node);
        }
    }

    /// Notes that the host has `found` at `place`, and returns its id.
    pub(crate) fn observe(&mut self, place: &Place, found: &Status) -> Result<NodeId> {
        let node = match self.by_identity.get(&found.identity) {
            Some(&node) => node,
            None => {
                let is_its_heir = |it: &Inode| {
                    it.tie == Tie::Awaited && it.matches(found) && it.places.contains(place)
                };
                let node = match self.awaited.remove(place) {
                    Some(node) if self.table.get(&node).is_some_and(is_its_heir) => node,
                    _ => self.add(place.parent.volume(), found.attributes.kind)?,
                };
                self.tie_to_identity(node, found.identity);
                node
            }
        };
        let inode = self.get_mut(node)?;
        inode.is_hard_linked = found.attributes.is_hard_linked();
        if !inode.places.contains(place) {
            let has_moved = !inode.is_hard_linked && !inode.places.is_empty();
            if inode.kind.is_dir() {
                self.ensure_outside(place.parent, node)?;
            }
            if has_moved {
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
        if let Some(inode) = self.table.get_mut(&node)
            && let Tie::Identity(identity) = std::mem::replace(&mut inode.tie, Tie::Place)
            && self.by_identity.get(&identity) == Some(&node)
        {
            self.by_identity.remove(&identity);
        }
    }

    /// Makes `node` stand for nothing on the host.
    pub(crate) fn detach(&mut self, node: NodeId) {
        self.tie_to_place(node);
        self.remove_places(node, |_| true);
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
    pub(crate) fn path(&self, mut node: NodeId) -> Result<Vec<&[u8]>> {
        let mut path = Vec::new();
        while !node.is_root() {
            let place = self.get(node)?.places.last().ok_or(Errno::STALE)?;
            path.push(place.name.as_bytes());
            node = place.parent;
        }
        path.reverse();
        Ok(path)
    }

    /// The names that lead from the host's root to `place`.
    pub(crate) fn path_to<'a>(&'a self, place: &'a Place) -> Result<Vec<&'a [u8]>> {
        let mut path = self.path(place.parent)?;
        path.push(place.name.as_bytes());
        Ok(path)
    }

    pub(crate) fn host_path(&self, place: &Place) -> Result<HostPath> {
        Ok(HostPath {
            volume: place.parent.volume(),
            bytes: self.path_to(place)?.join(&b'/'),
        })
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
        self.detach(node);
        self.table.remove(&node);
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

//! The tree that the guest sees, and every way of reading it.
//!
//! Reading is the same in all modes: the layer answers if it can, and the host otherwise. Outside
//! `copy` mode the layer holds only rescued files, and until a directory is bound there is no host.

mod content;
mod masking;
mod quota;
mod rescue;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

pub(crate) use quota::{Growth, Usage};

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use crate::attributes::{Attributes, InodeNumber, Permissions, Time};
use crate::data::{Footprint, Store};
use crate::descriptors::{Access, Descriptors};
use crate::handles::{Listed, Listing};
use crate::host::{Directory, Host, Hosts, Status};
use crate::inodes::{Inodes, NodeId, Place};
use crate::layer::{Content, Entry, Layer};
use crate::paths::PathTable;
use crate::secrets::{Secrets, Stamp, Verdict};
use crate::{Limits, Quota};

/// What a name leads to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    pub(crate) node: NodeId,
    pub(crate) attributes: Attributes,
}

/// Where one of the host's inodes is right now.
#[derive(Debug)]
pub(crate) struct Location {
    pub(crate) directory: Directory,
    /// The root has none.
    pub(crate) place: Option<Place>,
    pub(crate) status: Status,
}

impl Location {
    /// The inode's name relative to `directory`.
    pub(crate) fn name(&self) -> &[u8] {
        self.place.as_ref().map_or(b".", |it| it.name.as_bytes())
    }

    /// Only for a regular file or a directory.
    pub(crate) fn open(&self, access: Access) -> Result<OwnedFd> {
        self.status.open(&self.directory, self.name(), access)
    }
}

#[derive(Debug)]
pub(crate) struct Tree {
    pub(crate) inodes: Inodes,
    pub(crate) layer: Layer,
    pub(crate) descriptors: Descriptors,
    pub(crate) hosts: Hosts,
    pub(crate) store: Store,
    pub(crate) secrets: Secrets,
    /// Each with what it was like, if this server itself has served it.
    pub(crate) served: PathTable<Option<Stamp>>,
    pub(crate) quota: Quota,
    /// What `write-through` has added to the host.
    pub(crate) through: Usage,
    /// The layer's inodes that are removed and closed, but that the guest has not forgotten. It
    /// may be about to open one, so they are kept unless the room is needed.
    pub(crate) lingering: BTreeSet<NodeId>,
    /// The files with a secret's name that this request may have changed on the host.
    claimed: Vec<NodeId>,
    /// The directory that this request last walked to.
    visited: Option<(NodeId, Directory)>,
}

impl Tree {
    /// A tree with nothing but an empty root.
    pub(crate) fn new(next_serial: u64, limits: &Limits) -> Self {
        Self {
            inodes: Inodes::new(next_serial, limits.inodes),
            layer: Layer::new(limits.layer_bytes),
            descriptors: Descriptors::new(limits),
            hosts: Hosts::default(),
            store: Store::default(),
            secrets: Secrets::new(),
            served: PathTable::new(limits.served_bytes),
            quota: Quota::NONE,
            through: Usage::default(),
            lingering: BTreeSet::new(),
            claimed: Vec::new(),
            visited: None,
        }
    }

    /// Takes over what `old` was bound to.
    pub(crate) fn succeed(&mut self, old: &mut Self) {
        std::mem::swap(&mut self.hosts, &mut old.hosts);
        std::mem::swap(&mut self.secrets.masks, &mut old.secrets.masks);
        self.store.succeed(&mut old.store);
        self.quota = old.quota;
    }

    /// The directory that `node` belongs to.
    pub(crate) fn host(&self, node: NodeId) -> Result<&Host> {
        self.hosts.get(node.volume())
    }

    pub(crate) fn find(&mut self, place: &Place) -> Result<Option<Found>> {
        match self.layer.entry(place) {
            Some(Entry::Node(node)) => {
                self.follow_replacement(node);
                self.describe(node).map(Some)
            }
            Some(Entry::Removed) => Ok(None),
            None => match self.find_unhidden(place)? {
                Some(status) => self.observe(place, &status).map(Some),
                None => Ok(None),
            },
        }
    }

    /// What the host has at `place`, unless a mask hides it.
    pub(crate) fn find_unhidden(&mut self, place: &Place) -> Result<Option<Status>> {
        match self.find_on_host(place)? {
            Some(status) if self.judge(place, &status)? != Verdict::Hidden => Ok(Some(status)),
            _ => Ok(None),
        }
    }

    /// What the host has at `place`, whether or not anything hides it.
    pub(crate) fn find_on_host(&mut self, place: &Place) -> Result<Option<Status>> {
        match self.directory_behind(place.parent)? {
            Some(directory) => self
                .host(place.parent)?
                .find(&directory, place.name.as_bytes()),
            None => Ok(None),
        }
    }

    /// Takes note that the host has `status` at `place`.
    pub(crate) fn observe(&mut self, place: &Place, status: &Status) -> Result<Found> {
        if status.attributes.is_hard_linked() {
            // This may be another name for a restored inode, so those must have their identities.
            while let Some(twin) = self.inodes.awaited_twins.pop() {
                let _ = self.locate(twin);
            }
        }
        let node = self.inodes.observe(place, status)?;
        if self.layer.record(node).is_some() {
            return self.describe(node);
        }
        let attributes = self.as_shown(node, status)?;
        Ok(Found { node, attributes })
    }

    pub(crate) fn describe(&mut self, node: NodeId) -> Result<Found> {
        let attributes = self.attributes(node)?;
        Ok(Found { node, attributes })
    }

    pub(crate) fn attributes(&mut self, node: NodeId) -> Result<Attributes> {
        let Some(record) = self.layer.record(node) else {
            if node == NodeId::ROOT && self.hosts.workspace.is_none() {
                return Ok(empty_root());
            }
            return match self.host_status(node) {
                Ok(status) => self.as_shown(node, &status),
                Err(errno) => self
                    .inodes
                    .get(node)?
                    .remains
                    .as_deref()
                    .copied()
                    .ok_or(errno),
            };
        };
        let (mut attributes, base) = (record.attributes, record.base);
        match record.content {
            Content::Data(id) => attributes.set_footprint(self.store.footprint(id)),
            // The host may have edited the content since the layer took the inode over.
            Content::Host if !attributes.kind.is_dir() => {
                if let Ok(on_host) = self
                    .host_status(node)
                    .and_then(|it| self.as_shown(node, &it))
                {
                    attributes.size = on_host.size;
                    attributes.blocks = on_host.blocks;
                    if base.is_some_and(|base| base.modified != on_host.modified) {
                        attributes.modified = attributes.modified.max(on_host.modified);
                        attributes.changed = attributes.changed.max(on_host.changed);
                    }
                }
            }
            Content::Host | Content::Symlink(_) | Content::None => {}
        }
        Ok(attributes)
    }

    /// The inode's number, without asking the host if that can be helped.
    pub(crate) fn number(&mut self, node: NodeId) -> Result<InodeNumber> {
        match (self.layer.record(node), self.inodes.get(node)?.identity()) {
            (Some(record), _) => Ok(record.attributes.number),
            (None, Some(identity)) => Ok(self.host(node)?.number_of(identity)),
            (None, None) => Ok(self.attributes(node)?.number),
        }
    }

    /// The directory in which the guest sees the directory `node`. The root is its own.
    pub(crate) fn parent(&self, node: NodeId) -> Result<NodeId> {
        if let Some(record) = self.layer.record(node) {
            return Ok(record.parent);
        }
        let place = self.inodes.get(node)?.places().last();
        Ok(place.map_or(node, |place| place.parent))
    }

    pub(crate) fn list(&mut self, parent: NodeId, max_bytes: usize) -> Result<Listing> {
        let mut listing = Listing::default();
        self.visit_entries(parent, |entry| listing.push(entry, max_bytes))?;
        Ok(listing)
    }

    /// Passes each entry of the directory `parent` to `visit`, until that fails.
    pub(crate) fn visit_entries(
        &mut self,
        parent: NodeId,
        mut visit: impl FnMut(Listed) -> Result<()>,
    ) -> Result<()> {
        if let Some(directory) = self.directory_behind(parent)? {
            let mut suspects = Vec::new();
            self.host(parent)?.list(&directory, |entry| {
                let name = entry.name.clone();
                let place = Place { parent, name };
                match self.layer.entry(&place) {
                    Some(_) => {}
                    None if self.may_be_secret(&place) => suspects.push((place, entry)),
                    None => visit(entry)?,
                }
                Ok(())
            })?;
            for (place, entry) in suspects {
                if self.find_unhidden(&place)?.is_some() {
                    visit(entry)?;
                }
            }
        }
        for (place, entry) in self.layer.entries(parent) {
            if let Entry::Node(node) = entry
                && let Some(record) = self.layer.record(node)
            {
                visit(Listed {
                    name: place.name.clone(),
                    number: record.attributes.number,
                    kind: record.attributes.kind,
                })?;
            }
        }
        Ok(())
    }

    pub(crate) fn ensure_directory(&self, node: NodeId) -> Result<()> {
        match self.inodes.get(node)?.kind {
            FileType::Directory => Ok(()),
            _ => Err(Errno::NOTDIR),
        }
    }

    /// Finds `node` on the host, under any of the names that it is known by.
    pub(crate) fn locate(&mut self, node: NodeId) -> Result<Location> {
        if node.is_root() {
            let host = self.host(node)?;
            return Ok(Location {
                directory: host.root().clone(),
                place: None,
                status: host.status(host.root())?,
            });
        }
        for place in self.inodes.get(node)?.places().to_vec().into_iter().rev() {
            let directory = match self.host_directory(place.parent) {
                Err(Errno::STALE) => continue,
                other => other?,
            };
            if let Some(status) = self.host(node)?.find(&directory, place.name.as_bytes())?
                && self.inodes.get(node)?.matches(&status)
            {
                self.inodes.recognise(node, &status);
                return Ok(Location {
                    directory,
                    place: Some(place),
                    status,
                });
            }
        }
        Err(Errno::STALE)
    }

    /// Walks to the host's directory for `node`.
    pub(crate) fn host_directory(&mut self, node: NodeId) -> Result<Directory> {
        if let Some((visited, directory)) = &self.visited
            && *visited == node
        {
            return Ok(directory.clone());
        }
        self.ensure_directory(node)?;
        let (path, masks) = (self.inodes.path(node)?, &self.secrets.masks);
        // A restored inode may be one that the masks would never have let the guest find.
        if path.iter().any(|name| masks.may_match(name)) && masks.rule(&path, true).is_some() {
            return Err(Errno::STALE);
        }
        let directory = self.host(node)?.directory(&path)?;
        self.visited = Some((node, directory.clone()));
        Ok(directory)
    }

    /// Ends a request: lets go of all that neither the guest nor the layer refers to.
    pub(crate) fn settle(&mut self) {
        self.stamp_claimed();
        self.visited = None;
        while let Some(node) = self.inodes.pop_doubtful() {
            let Ok(inode) = self.inodes.get(node) else {
                continue;
            };
            let (is_closed, is_in_use) = (inode.handles == 0, inode.is_in_use());
            let is_removed = self.layer.record(node).is_some_and(|it| it.is_removed());
            if is_closed && is_removed && inode.kind.is_file() && !inode.is_mentioned() {
                self.lingering.insert(node);
            }
            if is_closed {
                self.close(node);
            }
            if !node.is_root() && !is_in_use {
                self.let_go(node);
            }
        }
    }

    /// Closes the descriptor for `node`, which frees the blocks of a file that the guest deleted.
    fn close(&mut self, node: NodeId) {
        if self.inodes.get(node).is_ok_and(|it| it.remains.is_some())
            && self.descriptors.is_pinned(node)
            && let Some(file) = self.descriptors.get(node, Access::Read)
        {
            self.through
                .free(Footprint::of(file).unwrap_or_default().allocated, 1);
        }
        self.descriptors.close(node);
    }

    /// Drops as much of an unused inode as the layer can do without.
    fn let_go(&mut self, node: NodeId) {
        if let Some(record) = self.layer.record(node) {
            // The host may have another name for it, which is still to be looked up.
            if !record.is_removed() {
                return;
            }
            let has_original = record.original.is_some();
            self.release(node);
            if has_original {
                return self.inodes.tie_to_place(node);
            }
            self.layer.remove_record(node);
        }
        self.inodes.remove(node);
    }

    /// Gives back what a removed inode of the layer takes of the quota.
    pub(crate) fn release(&mut self, node: NodeId) {
        self.lingering.remove(&node);
        if let Some(id) = self.layer.data(node) {
            self.store.discard(id);
        }
        let _ = self.layer.recount(node, |record| {
            record.is_charged = false;
            if record.content.data().is_some() {
                record.content = Content::None;
            }
        });
    }

    /// An entry of the layer shows whatever file the host now has where the old one was, so a
    /// descriptor of the old one has to go.
    fn follow_replacement(&mut self, node: NodeId) {
        if self.layer.data(node).is_none()
            && let Some(file) = self.descriptors.get(node, Access::Read)
            && let Ok(location) = self.locate(node)
            && let Ok(held) = self.host(node).and_then(|host| host.status(file))
            && held.identity != location.status.identity
        {
            self.descriptors.close(node);
        }
    }

    /// The host's directory whose entries show through the directory `node`, if there is one.
    fn directory_behind(&mut self, node: NodeId) -> Result<Option<Directory>> {
        self.ensure_directory(node)?;
        match self.layer.record(node).map(|record| &record.content) {
            _ if self.host(node).is_err() => Ok(None),
            None => self.host_directory(node).map(Some),
            // What the guest has put in a directory stays when the host takes its own away.
            Some(Content::Host) => match self.host_directory(node) {
                Err(Errno::STALE) => Ok(None),
                other => other.map(Some),
            },
            Some(_) => Ok(None),
        }
    }

    fn host_status(&mut self, node: NodeId) -> Result<Status> {
        match self.descriptors.get(node, Access::Read) {
            Some(file) => self.host(node)?.status(file),
            None => Ok(self.locate(node)?.status),
        }
    }

    fn as_shown(&mut self, node: NodeId, status: &Status) -> Result<Attributes> {
        let mut attributes = status.attributes;
        if let Some(substitute) = self.inodes.get(node)?.substitute
            && substitute.on_host == attributes.permissions
        {
            attributes.permissions = substitute.shown;
        }
        if let Verdict::Masked(stand_in) = self.verdict(node)? {
            attributes.set_footprint(Footprint::dense(stand_in.len() as u64));
        }
        Ok(attributes)
    }
}

/// The root of a workspace that has no directory.
pub(crate) fn empty_root() -> Attributes {
    let permissions = Permissions::of_mode(0o755);
    let number = InodeNumber(NodeId::ROOT.0);
    Attributes::new(number, FileType::Directory, permissions, Time::default())
}

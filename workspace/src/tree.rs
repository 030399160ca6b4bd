//! The tree that the guest sees, and every way of reading it.
//!
//! Reading is the same in all modes: the layer answers if it can, and the host otherwise. Outside
//! `copy` mode the layer stays empty, and until a directory is bound there is no host.

use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::attributes::{Attributes, InodeNumber, Permissions, Time};
use crate::descriptors::{Access, Descriptors, File};
use crate::handles::{Listed, Listing};
use crate::host::{Directory, Host, Status, open_beneath};
use crate::inodes::{Inodes, NodeId, Place};
use crate::layer::{Content, Entry, Layer, Store};
use crate::limits::Limits;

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
}

#[derive(Debug)]
pub(crate) struct Tree {
    pub(crate) inodes: Inodes,
    pub(crate) layer: Layer,
    pub(crate) descriptors: Descriptors,
    pub(crate) host: Option<Host>,
    pub(crate) store: Option<Store>,
    /// The directory that this request last walked to.
    visited: Option<(NodeId, Directory)>,
}

impl Tree {
    /// A tree with nothing but an empty root.
    pub(crate) fn new(next: NodeId, limits: &Limits) -> Self {
        Self {
            inodes: Inodes::new(next, limits.inodes),
            layer: Layer::new(limits.layer_bytes),
            descriptors: Descriptors::new(limits),
            host: None,
            store: None,
            visited: None,
        }
    }

    pub(crate) fn host(&self) -> Result<&Host> {
        self.host.as_ref().ok_or(Errno::STALE)
    }

    pub(crate) fn store(&mut self) -> Result<&mut Store> {
        self.store.as_mut().ok_or(Errno::ROFS)
    }

    pub(crate) fn find(&mut self, place: &Place) -> Result<Option<Found>> {
        match self.layer.entry(place) {
            Some(Entry::Node(node)) => self.describe(node).map(Some),
            Some(Entry::Removed) => Ok(None),
            None => match self.find_on_host(place)? {
                Some(status) => self.observe(place, &status).map(Some),
                None => Ok(None),
            },
        }
    }

    /// What the host has at `place`, whether or not the layer hides it.
    pub(crate) fn find_on_host(&mut self, place: &Place) -> Result<Option<Status>> {
        match self.directory_behind(place.parent)? {
            Some(directory) => self.host()?.find(&directory, place.name.as_bytes()),
            None => Ok(None),
        }
    }

    /// Takes note that the host has `status` at `place`.
    pub(crate) fn observe(&mut self, place: &Place, status: &Status) -> Result<Found> {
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
            if node == NodeId::ROOT && self.host.is_none() {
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
            Content::Data(id) => {
                let stat = self.store()?.stat(id)?;
                attributes.size = stat.st_size.try_into().unwrap_or(0);
                attributes.blocks = stat.st_blocks.try_into().unwrap_or(0);
            }
            // The host may have edited the content since the layer took the inode over.
            Content::Host => {
                if let Ok(Status {
                    attributes: on_host,
                    ..
                }) = self.host_status(node)
                {
                    attributes.size = on_host.size;
                    attributes.blocks = on_host.blocks;
                    if base.is_some_and(|base| base.modified != on_host.modified) {
                        attributes.modified = attributes.modified.max(on_host.modified);
                        attributes.changed = attributes.changed.max(on_host.changed);
                    }
                }
            }
            Content::Symlink(_) | Content::None => {}
        }
        Ok(attributes)
    }

    pub(crate) fn read_link(&mut self, node: NodeId) -> Result<Box<[u8]>> {
        if !self.inodes.get(node)?.kind.is_symlink() {
            return Err(Errno::INVAL);
        }
        if let Some(Content::Symlink(target)) = self.layer.record(node).map(|it| &it.content) {
            return Ok(target.clone());
        }
        let location = self.locate(node)?;
        let target = fs::readlinkat(&location.directory, location.name(), Vec::new())?;
        Ok(target.into_bytes().into())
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
            self.host()?.list(&directory, |entry| {
                let name = entry.name.clone();
                match self.layer.entry(&Place { parent, name }) {
                    Some(_) => Ok(()),
                    None => visit(entry),
                }
            })?;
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

    /// The regular file that holds `node`'s bytes now. Only a writer may ask for write access.
    pub(crate) fn file(&mut self, node: NodeId, access: Access) -> Result<File> {
        if let Some(file) = self.descriptors.get(node, access) {
            return Ok(file);
        }
        self.ensure_regular(node)?;
        let file = match self.layer.record(node).map(|record| &record.content) {
            Some(&Content::Data(id)) => self.store()?.open(id, access)?,
            _ => self.open_on_host(node, access)?,
        };
        Ok(self.keep_open(node, file, access))
    }

    /// Uses `file` for `node` until the request ends or, if later, the guest closes it.
    pub(crate) fn keep_open(&mut self, node: NodeId, file: OwnedFd, access: Access) -> File {
        self.inodes.doubt(node);
        self.descriptors.insert(node, file, access)
    }

    pub(crate) fn ensure_regular(&self, node: NodeId) -> Result<()> {
        match self.inodes.get(node)?.kind {
            FileType::RegularFile => Ok(()),
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::INVAL),
        }
    }

    pub(crate) fn ensure_directory(&self, node: NodeId) -> Result<()> {
        match self.inodes.get(node)?.kind {
            FileType::Directory => Ok(()),
            _ => Err(Errno::NOTDIR),
        }
    }

    /// Finds `node` on the host, under any of the names that it is known by.
    pub(crate) fn locate(&mut self, node: NodeId) -> Result<Location> {
        if node == NodeId::ROOT {
            let host = self.host()?;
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
            if let Some(status) = self.host()?.find(&directory, place.name.as_bytes())?
                && self.inodes.get(node)?.matches(&status)
            {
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
        let directory = self.host()?.directory(&self.inodes.path(node)?)?;
        self.visited = Some((node, directory.clone()));
        Ok(directory)
    }

    /// Ends a request: lets go of all that neither the guest nor the layer refers to.
    pub(crate) fn settle(&mut self) {
        self.visited = None;
        while let Some(node) = self.inodes.pop_doubtful() {
            let Ok(inode) = self.inodes.get(node) else {
                continue;
            };
            if inode.handles == 0 {
                self.descriptors.close(node);
            }
            if node != NodeId::ROOT && !inode.is_in_use() {
                self.let_go(node);
            }
        }
    }

    /// Drops as much of an unused inode as the layer can do without.
    fn let_go(&mut self, node: NodeId) {
        if let Ok(record) = self.layer.record_mut(node) {
            // The host may have another name for it, which is still to be looked up.
            if !record.is_removed() {
                return;
            }
            if let (&Content::Data(id), Some(store)) = (&record.content, &self.store) {
                store.discard(id);
                record.content = Content::None;
            }
            if record.original.is_some() {
                return self.inodes.tie_to_place(node);
            }
            self.layer.remove_record(node);
        }
        self.inodes.remove(node);
    }

    /// The host's directory whose entries show through the directory `node`, if there is one.
    fn directory_behind(&mut self, node: NodeId) -> Result<Option<Directory>> {
        self.ensure_directory(node)?;
        match self.layer.record(node).map(|record| &record.content) {
            _ if self.host.is_none() => Ok(None),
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
            Some(file) => self.host()?.status(file),
            None => Ok(self.locate(node)?.status),
        }
    }

    fn as_shown(&self, node: NodeId, status: &Status) -> Result<Attributes> {
        let mut attributes = status.attributes;
        if let Some(substitute) = self.inodes.get(node)?.substitute
            && substitute.on_host == attributes.permissions
        {
            attributes.permissions = substitute.shown;
        }
        Ok(attributes)
    }

    /// Opens only what has just been seen to be a regular file. If the host swaps in something
    /// else between the two calls, the flags keep that from blocking and it is closed unused.
    fn open_on_host(&mut self, node: NodeId, access: Access) -> Result<OwnedFd> {
        let location = self.locate(node)?;
        let flags = access.flags() | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = open_beneath(&location.directory, location.name(), flags, Mode::empty())?;
        if self.host()?.status(&file)?.identity != location.status.identity {
            return Err(Errno::STALE);
        }
        Ok(file)
    }
}

fn empty_root() -> Attributes {
    let permissions = Permissions::of_mode(0o755);
    let number = InodeNumber(NodeId::ROOT.0);
    Attributes::new(number, FileType::Directory, permissions, Time::default())
}

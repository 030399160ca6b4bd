//! The files and directories that the guest has open.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};

use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::attributes::{InodeNumber, kind_as_mode};
use crate::descriptors::Access;
use crate::inodes::{Inodes, NodeId};
use crate::limits::Limits;
use crate::name::Name;

/// How the guest refers to something that it has open. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct HandleId(pub(crate) u64);

impl HandleId {
    pub(crate) const FIRST: Self = Self(1);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Handle {
    pub(crate) node: NodeId,
    pub(crate) access: Access,
}

/// One entry of a directory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub(crate) name: Name,
    pub(crate) number: InodeNumber,
    #[serde(with = "kind_as_mode")]
    pub(crate) kind: FileType,
}

/// A directory's entries at one moment. The guest reads it by position, so removing entries from
/// the directory meanwhile makes it neither skip nor repeat any other.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    entries: Vec<Listed>,
    bytes: usize,
}

impl Listing {
    /// Adds an entry, unless the listing would then take more than `max_bytes`.
    pub(crate) fn push(&mut self, entry: Listed, max_bytes: usize) -> Result<()> {
        self.bytes += size_of::<Listed>() + entry.name.as_bytes().len();
        if self.bytes > max_bytes {
            return Err(Errno::NOMEM);
        }
        self.entries.push(entry);
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct Handles {
    open: BTreeMap<HandleId, Handle>,
    listings: BTreeMap<HandleId, Listing>,
    next: HandleId,
    max_open: usize,
    spare_listing_bytes: usize,
}

impl Handles {
    pub(crate) fn new(next: HandleId, limits: &Limits) -> Self {
        Self {
            open: BTreeMap::new(),
            listings: BTreeMap::new(),
            next,
            max_open: limits.handles,
            spare_listing_bytes: limits.listing_bytes,
        }
    }

    pub(crate) fn next_id(&self) -> HandleId {
        self.next
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (HandleId, Handle)> {
        self.open.iter().map(|(&id, &handle)| (id, handle))
    }

    pub(crate) fn get(&self, id: HandleId) -> Result<Handle> {
        self.open.get(&id).copied().ok_or(Errno::BADF)
    }

    pub(crate) fn ensure_room(&self) -> Result<()> {
        if self.open.len() >= self.max_open {
            return Err(Errno::NFILE);
        }
        Ok(())
    }

    pub(crate) fn open(&mut self, inodes: &mut Inodes, handle: Handle) -> Result<HandleId> {
        let id = self.next;
        self.next = HandleId(id.0.checked_add(1).ok_or(Errno::NFILE)?);
        self.open_as(id, inodes, handle)?;
        Ok(id)
    }

    /// Opens a handle under an id that is not in use.
    pub(crate) fn open_as(
        &mut self,
        id: HandleId,
        inodes: &mut Inodes,
        handle: Handle,
    ) -> Result<()> {
        self.ensure_room()?;
        let inode = inodes.get_mut(handle.node)?;
        inode.handles += 1;
        inode.writers += usize::from(handle.access == Access::Write);
        self.open.insert(id, handle);
        Ok(())
    }

    pub(crate) fn close(&mut self, inodes: &mut Inodes, id: HandleId) -> Result<()> {
        let handle = self.open.remove(&id).ok_or(Errno::BADF)?;
        self.drop_listing(id);
        let inode = inodes.get_mut(handle.node)?;
        inode.handles -= 1;
        inode.writers -= usize::from(handle.access == Access::Write);
        inodes.doubt(handle.node);
        Ok(())
    }

    pub(crate) fn close_all(&mut self, inodes: &mut Inodes) -> Result<()> {
        while let Some((&id, _)) = self.open.first_key_value() {
            self.close(inodes, id)?;
        }
        Ok(())
    }

    /// The listing of an open directory. If there is none, `list` is asked for one of at most
    /// so many bytes.
    pub(crate) fn listing(
        &mut self,
        id: HandleId,
        list: impl FnOnce(usize) -> Result<Listing>,
    ) -> Result<&[Listed]> {
        let listing = match self.listings.entry(id) {
            Occupied(known) => known.into_mut(),
            Vacant(slot) => {
                let mut listing = list(self.spare_listing_bytes)?;
                listing.entries.shrink_to_fit();
                self.spare_listing_bytes -= listing.bytes;
                slot.insert(listing)
            }
        };
        Ok(&listing.entries)
    }

    pub(crate) fn save_listings(&self) -> Vec<(HandleId, Vec<Listed>)> {
        let listings = self.listings.iter();
        listings.map(|(&id, it)| (id, it.entries.clone())).collect()
    }

    pub(crate) fn restore_listing(&mut self, id: HandleId, entries: Vec<Listed>) -> Result<()> {
        self.get(id)?;
        let list = |max_bytes| {
            let mut listing = Listing::default();
            for entry in entries {
                listing.push(entry, max_bytes)?;
            }
            Ok(listing)
        };
        self.listing(id, list).map(drop)
    }

    pub(crate) fn drop_listing(&mut self, id: HandleId) {
        if let Some(listing) = self.listings.remove(&id) {
            self.spare_listing_bytes += listing.bytes;
        }
    }
}

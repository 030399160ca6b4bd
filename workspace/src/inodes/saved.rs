//! The table of inodes as a state holds it.
//!
//! The host's own inode numbers are left out, since a restored server may be bound to a copy of
//! the directory. A restored inode takes the identity of what is first found at one of its places.

use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::{Inode, Inodes, MAX_PLACES, NodeId, Place, Substitute, Tie};
use crate::attributes::{Attributes, kind_as_mode};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SavedInode {
    id: NodeId,
    #[serde(with = "kind_as_mode")]
    kind: FileType,
    lookups: u64,
    substitute: Option<Substitute>,
    remains: Option<Box<Attributes>>,
    /// Whether it is one particular inode of the host, rather than whatever is at its place.
    has_identity: bool,
    is_hard_linked: bool,
    places: Vec<Place>,
}

impl SavedInode {
    /// The host's names for `node`, in a table that is in the order of its ids.
    pub(crate) fn places(table: &[Self], node: NodeId) -> &[Place] {
        let index = table.binary_search_by_key(&node, |it| it.id).ok();
        let inode = index.and_then(|index| table.get(index));
        inode.map_or(&[], |it| &it.places)
    }
}

impl Inodes {
    pub(crate) fn save(&self) -> Vec<SavedInode> {
        let inodes = self.iter();
        let inodes = inodes.filter(|(id, it)| *id != NodeId::ROOT || it.substitute.is_some());
        let save = |(id, inode): (NodeId, &Inode)| SavedInode {
            id,
            kind: inode.kind,
            lookups: inode.lookups,
            substitute: inode.substitute,
            remains: inode.remains.clone(),
            has_identity: inode.tie != Tie::Place,
            is_hard_linked: inode.is_hard_linked,
            places: inode.places.clone(),
        };
        let mut saved = Vec::from_iter(inodes.map(save));
        saved.sort_unstable_by_key(|it| it.id);
        saved
    }

    /// Fills a new table. It is for the caller to check that the places form no cycle.
    pub(crate) fn restore(&mut self, saved: Vec<SavedInode>) -> Result<()> {
        if saved.len() > self.limit || !saved.is_sorted_by(|a, b| a.id < b.id) {
            return Err(Errno::INVAL);
        }
        for it in &saved {
            let is_sound = match it.kind {
                FileType::Directory if it.id.is_root() => it.places.is_empty(),
                _ if !(NodeId::FIRST_FREE.0..self.next).contains(&it.id.serial()) => false,
                FileType::Directory => it.places.len() <= 1,
                _ => it.places.len() <= MAX_PLACES,
            };
            if !is_sound || !it.id.volume().is_valid() {
                return Err(Errno::INVAL);
            }
            self.table.insert(it.id, Inode::new(it.kind));
        }
        for it in saved {
            let inode = self.get_mut(it.id)?;
            inode.lookups = it.lookups;
            inode.substitute = it.substitute;
            inode.remains = it.remains;
            inode.is_hard_linked = it.is_hard_linked;
            if it.has_identity {
                inode.tie = Tie::Awaited;
                self.awaited_twins
                    .extend(it.is_hard_linked.then_some(it.id));
            }
            for place in it.places {
                if !self.get(place.parent)?.kind.is_dir() || place.parent.volume() != it.id.volume()
                {
                    return Err(Errno::INVAL);
                }
                self.add_place(it.id, &place)?;
                if it.has_identity {
                    self.awaited.insert(place, it.id);
                }
            }
        }
        Ok(())
    }
}

//! The copy-on-write layer: all that the guest has changed in `copy` mode.
//!
//! It is a table of inodes and one of directory entries, both in memory, with the files' contents
//! in a [`Store`](crate::data::Store). An entry hides whatever the host has under the same name. A directory goes on
//! showing the host's directory that it began as, wherever the guest moves it, so a rename costs
//! the same for any size of tree.

use std::collections::BTreeMap;

use foldhash::HashMap;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::attributes::Attributes;
use crate::data::DataId;
use crate::inodes::{Inodes, NodeId, Place};
use crate::name::Name;
use crate::xattrs::Xattrs;

/// What a name in a directory stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Entry {
    Node(NodeId),
    /// The host has this name, and the guest has removed it.
    Removed,
}

/// Where an inode's bytes or entries are.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Content {
    /// In the host's file or directory.
    Host,
    Data(DataId),
    Symlink(Box<[u8]>),
    /// Nowhere: a FIFO, a socket, a directory with only the layer's entries, or something removed.
    None,
}

impl Content {
    pub(crate) fn data(&self) -> Option<DataId> {
        match self {
            Self::Data(id) => Some(*id),
            _ => None,
        }
    }
}

/// An inode that the guest has made or changed, or a directory on the way to one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) attributes: Attributes,
    pub(crate) content: Content,
    /// For a directory, the one that the guest sees it in.
    pub(crate) parent: NodeId,
    /// The host's attributes when the layer took the inode over.
    pub(crate) base: Option<Attributes>,
    /// The host's bytes when the guest first wrote to the file, kept for patches.
    pub(crate) original: Option<DataId>,
    /// Whether the guest has set the times itself.
    pub(crate) times_set: bool,
    /// Whether it counts towards the quota of inodes.
    pub(crate) is_charged: bool,
    /// The host's show through until the guest changes one.
    xattrs: Option<Xattrs>,
}

impl Record {
    pub(crate) fn new(attributes: Attributes, content: Content, parent: NodeId) -> Self {
        Self {
            attributes,
            content,
            parent,
            base: None,
            original: None,
            times_set: false,
            is_charged: false,
            xattrs: None,
        }
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.attributes.links == 0
    }

    pub(crate) fn xattrs(&self) -> Option<&Xattrs> {
        self.xattrs.as_ref()
    }

    /// The data files that it needs.
    pub(crate) fn data(&self) -> impl Iterator<Item = DataId> {
        self.content.data().into_iter().chain(self.original)
    }

    pub(crate) fn differs_from_host(&self) -> bool {
        let permissions = self.attributes.permissions;
        self.times_set
            || self.xattrs.is_some()
            || self.attributes.owner.is_some()
            || self.content.data().is_some()
            || self.base.is_none_or(|base| base.permissions != permissions)
    }

    /// Whether it has a name, under which it shows something else than the host does.
    pub(crate) fn is_change(&self) -> bool {
        !self.is_removed() && self.differs_from_host()
    }

    fn bytes(&self) -> usize {
        let target = match &self.content {
            Content::Symlink(target) => target.len(),
            _ => 0,
        };
        size_of::<Self>() + target + self.xattrs.as_ref().map_or(0, Xattrs::memory_bytes)
    }
}

#[derive(Debug)]
pub(crate) struct Layer {
    records: HashMap<NodeId, Record>,
    entries: BTreeMap<Place, Entry>,
    bytes: usize,
    max_bytes: usize,
    /// How many of the records count towards the quota.
    charged: u64,
}

impl Layer {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self {
            records: HashMap::default(),
            entries: BTreeMap::new(),
            bytes: 0,
            max_bytes,
            charged: 0,
        }
    }

    /// To be asked before a new name is made. Other changes are bounded by the size of the host's
    /// tree, and are let through so that a guest that has filled the layer can tidy up.
    pub(crate) fn ensure_room(&self) -> Result<()> {
        if self.bytes >= self.max_bytes {
            return Err(Errno::NOSPC);
        }
        Ok(())
    }

    pub(crate) fn record(&self, node: NodeId) -> Option<&Record> {
        self.records.get(&node)
    }

    /// In no order.
    pub(crate) fn records(&self) -> impl Iterator<Item = (NodeId, &Record)> {
        self.records.iter().map(|(&node, record)| (node, record))
    }

    /// The data file that holds `node`'s bytes, if one does.
    pub(crate) fn data(&self, node: NodeId) -> Option<DataId> {
        self.record(node)?.content.data()
    }

    pub(crate) fn charged(&self) -> u64 {
        self.charged
    }

    /// Makes a change to what a record is counted for.
    pub(crate) fn recount(&mut self, node: NodeId, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.remove_record(node).ok_or(Errno::STALE)?;
        change(&mut record);
        self.add_record(node, record);
        Ok(())
    }

    pub(crate) fn set_xattrs(&mut self, node: NodeId, xattrs: Xattrs) -> Result<()> {
        self.recount(node, |record| record.xattrs = Some(xattrs))
    }

    pub(crate) fn record_mut(&mut self, node: NodeId) -> Result<&mut Record> {
        self.records.get_mut(&node).ok_or(Errno::STALE)
    }

    pub(crate) fn add_record(&mut self, node: NodeId, record: Record) {
        self.bytes += record.bytes();
        self.charged += u64::from(record.is_charged);
        self.records.insert(node, record);
    }

    pub(crate) fn remove_record(&mut self, node: NodeId) -> Option<Record> {
        let record = self.records.remove(&node)?;
        self.bytes -= record.bytes();
        self.charged -= u64::from(record.is_charged);
        Some(record)
    }

    pub(crate) fn all_entries(&self) -> impl Iterator<Item = (&Place, Entry)> {
        self.entries.iter().map(|(place, &entry)| (place, entry))
    }

    pub(crate) fn entry(&self, place: &Place) -> Option<Entry> {
        // Most directories have no record, and so no entries.
        self.record(place.parent)?;
        self.entries.get(place).copied()
    }

    pub(crate) fn entries(&self, parent: NodeId) -> impl Iterator<Item = (&Place, Entry)> {
        let name = Name::lower_bound();
        self.entries
            .range(Place { parent, name }..)
            .take_while(move |(place, _)| place.parent == parent)
            .map(|(place, &entry)| (place, entry))
    }

    /// Sets or clears the entry at `place`. An entry keeps its inode in `inodes`.
    pub(crate) fn set_entry(&mut self, inodes: &mut Inodes, place: &Place, entry: Option<Entry>) {
        let bytes = size_of::<(Place, Entry)>() + place.name.as_bytes().len();
        if let Some(old) = self.entries.remove(place) {
            self.bytes -= bytes;
            if let Entry::Node(node) = old {
                inodes.unmention(node);
            }
        }
        if let Some(new) = entry {
            self.bytes += bytes;
            if let Entry::Node(node) = new {
                inodes.mention(node);
            }
            self.entries.insert(place.clone(), new);
        }
    }

    /// The number of paths that differ from the host's. What lies in a moved or removed directory
    /// is not counted again.
    pub(crate) fn changes(&self, inodes: &Inodes) -> u64 {
        let differs = |node| self.record(node).is_some_and(Record::differs_from_host);
        let is_home = |node, place| inodes.get(node).is_ok_and(|it| it.places().contains(place));
        let entries = self.entries.iter().filter(|&(place, &entry)| match entry {
            Entry::Node(node) => differs(node) || !is_home(node, place),
            Entry::Removed => true,
        });
        let paths = entries.count() + usize::from(differs(NodeId::ROOT));
        // A file that the host renamed while the guest had it open has a record and no entry.
        let changed = self.records.values().filter(|it| it.is_change());
        paths.max(changed.count()) as u64
    }
}

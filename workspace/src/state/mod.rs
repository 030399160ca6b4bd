//! A saved server: all that it knows, less the bytes of its files.

mod restore;

use serde::{Deserialize, Serialize};

use crate::data::{DataId, Footprint};
use crate::handles::{Handle, HandleId, Listed};
use crate::inodes::{NodeId, Place, SavedInode};
use crate::layer::{Content, Entry, Record};
use crate::paths::HostPath;
use crate::secrets::Stamp;
use crate::tree::{Tree, Usage, empty_root};
use crate::{Error, Owner, Server, Treatment};

const VERSION: u32 = 2;

/// A saved [`Server`]. Whatever takes one checks it first, so it may come from anywhere.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    version: u32,
    owner: Owner,
    /// The guest may still hold ids of what it has removed, which must not come to mean new files.
    next_node: u64,
    next_handle: u64,
    next_data: u64,
    inodes: Vec<SavedInode>,
    /// In ascending order.
    handles: Vec<(HandleId, Handle)>,
    /// The guest reads an open directory by position in these.
    listings: Vec<(HandleId, Vec<Listed>)>,
    records: Vec<(NodeId, Record)>,
    entries: Vec<(Place, Entry)>,
    /// The data files that the records name.
    data: Vec<(DataId, Footprint)>,
    /// What `write-through` has added to the host.
    usage: Usage,
    served: Vec<(HostPath, Option<Stamp>)>,
    served_is_complete: bool,
    masked: Vec<(HostPath, Treatment)>,
    own_secrets: Vec<(HostPath, Stamp)>,
}

impl State {
    /// Whether it has files whose bytes must be kept with it, in packs.
    pub fn needs_data(&self) -> bool {
        !self.data.is_empty()
    }

    /// Whether a server restored from it would have any [changes](Server::changes). A deleted
    /// file that is still open is none, though it [needs data](Self::needs_data).
    pub fn has_files(&self) -> bool {
        let is_home = |node, place| SavedInode::places(&self.inodes, node).contains(place);
        self.records.iter().any(|(_, record)| record.is_change())
            || self.entries.iter().any(|(place, entry)| match *entry {
                Entry::Node(node) => !is_home(node, place),
                Entry::Removed => true,
            })
    }

    /// The host's files and links whose content the guest was given or the layer depends on: the
    /// index of the mount, or `None` for the workspace, and a path that leads strictly down.
    ///
    /// They are bounded by [`Limits::served_bytes`](crate::Limits::served_bytes).
    pub fn served(&self) -> impl Iterator<Item = (Option<usize>, &[u8])> {
        let valid = self.served.iter().filter(|(path, _)| path.is_valid());
        valid.map(|(path, _)| (path.volume.mount(), path.bytes.as_slice()))
    }

    /// The size and time of modification that one of those had when the guest last opened it,
    /// unless that was before the server was restored.
    pub fn as_served(&self, mount: Option<usize>, path: &[u8]) -> Option<(u64, (i64, i64))> {
        let Stamp { size, modified } = (*entry(&self.served, mount, path)?)?;
        Some((size, (modified.seconds, modified.nanoseconds.into())))
    }

    /// What the guest got of a file with a secret's name, if there was a secret in it.
    pub fn treatment(&self, mount: Option<usize>, path: &[u8]) -> Option<Treatment> {
        entry(&self.masked, mount, path).copied()
    }

    /// False if the limit has kept a path out of [`State::served`].
    pub fn served_is_complete(&self) -> bool {
        self.served_is_complete
    }

    pub(crate) fn data(&self) -> impl Iterator<Item = (DataId, Footprint)> {
        self.data.iter().copied()
    }
}

impl Server {
    /// Describes the server, bound or not, without a system call.
    ///
    /// If the state [needs data](State::needs_data), call [`Server::seal`] first. It fails only if
    /// a file is open that [`Server::tend`] has not rescued, or could not.
    pub fn save(&self) -> Result<State, Error> {
        let tree = &self.tree;
        let is_lost = |node| {
            let has_name = tree
                .inodes
                .get(node)
                .is_ok_and(|it| !it.places().is_empty());
            !has_name || tree.store.scratch.is_none()
        };
        if tree.descriptors.pinned().any(is_lost) {
            return Err(Error::SaveWithPinnedFile);
        }
        let records = saved_records(tree);
        let data = records.iter().flat_map(|(_, record)| record.data());
        let entries = tree.layer.all_entries();
        Ok(State {
            version: VERSION,
            owner: self.owner,
            next_node: tree.inodes.next_serial(),
            next_handle: self.handles.next_id().0,
            next_data: tree.store.next_id().0,
            inodes: tree.inodes.save(),
            handles: self.handles.iter().collect(),
            listings: self.handles.save_listings(),
            data: data.map(|id| (id, tree.store.footprint(id))).collect(),
            records,
            entries: entries.map(|(place, it)| (place.clone(), it)).collect(),
            usage: tree.through,
            served: tree.served.iter().collect(),
            served_is_complete: !tree.served.has_overflowed,
            masked: tree.secrets.report.iter().collect(),
            own_secrets: tree.secrets.own.iter().collect(),
        })
    }
}

/// Looks in a table that was saved in order.
fn entry<'a, T>(table: &'a [(HostPath, T)], mount: Option<usize>, path: &[u8]) -> Option<&'a T> {
    let index =
        table.binary_search_by(|(it, _)| (it.volume.mount(), &*it.bytes).cmp(&(mount, path)));
    Some(&table.get(index.ok()?)?.1)
}

fn saved_records(tree: &Tree) -> Vec<(NodeId, Record)> {
    // An emptied workspace with no directory, as a template's is, may be bound to any directory,
    // whose own attributes must then show.
    let is_emptied = tree.layer.all_entries().next().is_none();
    let is_blank = |it: &Record| it.base == Some(empty_root()) && !it.differs_from_host();
    let records = tree.layer.records();
    let records = records.filter(|&(_, record)| !(is_emptied && is_blank(record)));
    let save = |(node, record): (NodeId, &Record)| {
        let mut record = record.clone();
        if tree.lingering.contains(&node) {
            record.content = Content::None;
            record.is_charged = false;
        }
        (node, record)
    };
    let mut saved = Vec::from_iter(records.map(save));
    saved.sort_unstable_by_key(|(node, _)| *node);
    saved
}

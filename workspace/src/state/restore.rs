//! Making a server's tables from a state that is not trusted.
//!
//! The checks are those that keep every later walk finite and every count in range. They take
//! time in proportion to the state's size.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;

use rustix::fs::FileType;

use super::{State, VERSION};
use crate::data::{DataId, Store};
use crate::handles::{HandleId, Handles};
use crate::inodes::{MAX_SERIAL, NodeId, Place};
use crate::layer::{Content, Entry, Record};
use crate::tree::Tree;
use crate::volume::Volume;
use crate::{Error, Limits, Server};

impl State {
    /// The checks that need no tables.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.version != VERSION {
            return Err(Error::StateVersion {
                found: self.version,
                supported: VERSION,
            });
        }
        ensure(
            (NodeId::FIRST_FREE.0..MAX_SERIAL).contains(&self.next_node)
                && (HandleId::FIRST.0..MAX_SERIAL).contains(&self.next_handle)
                && self.next_data < MAX_SERIAL,
            "an id is out of range",
        )?;
        let issued = HandleId::FIRST.0..self.next_handle;
        ensure(
            self.handles.is_sorted_by(|a, b| a.0 < b.0)
                && self.handles.iter().all(|(id, _)| issued.contains(&id.0)),
            "a handle is repeated or was never issued",
        )?;
        let named = self.records.iter().flat_map(|(_, record)| record.data());
        let mut seen = BTreeSet::new();
        ensure(
            named.eq(self.data().map(|(id, _)| id))
                && self.data().all(|(id, it)| {
                    id.0 < self.next_data && seen.insert(id) && i64::try_from(it.size).is_ok()
                }),
            "its data files are not those of its layer",
        )?;
        let secrets = self.masked.iter().map(|it| &it.0);
        let secrets = secrets.chain(self.own_secrets.iter().map(|it| &it.0));
        ensure(
            self.served
                .iter()
                .map(|it| &it.0)
                .chain(secrets)
                .all(|it| it.is_valid()),
            "a path does not lead down from the root",
        )
    }
}

impl Server {
    /// Makes an unbound server that carries on from `state`.
    ///
    /// It is to be bound with the state's packs, an empty scratch directory, and directories that
    /// have the same files as before. The guest gets `ESTALE` for any that is missing.
    pub fn restore(state: State) -> Result<Self, Error> {
        Self::restore_within(state, &Limits::default(), usize::MAX)
    }

    /// Goes back to `state`, all of whose data is in `packs`, and keeps the binding. It makes no
    /// system call but `close`. If it fails, nothing has changed.
    pub fn revert(&mut self, state: State, packs: Vec<OwnedFd>) -> Result<(), Error> {
        let mut new = Self::restore_within(state, &self.limits, usize::MAX)?;
        new.ensure_bindable(self.mode, &packs)?;
        new.mode = self.mode;
        new.tree.succeed(&mut self.tree);
        new.tree.store.offer_packs(packs);
        *self = new;
        Ok(())
    }

    pub(crate) fn restore_within(
        state: State,
        limits: &Limits,
        max_depth: usize,
    ) -> Result<Self, Error> {
        state.validate()?;
        let mut tree = Tree::new(state.next_node, limits);
        tree.store = Store::restore(DataId(state.next_data), state.data());
        tree.through = state.usage;
        // The directory may be a copy, with other times.
        tree.served
            .extend(state.served.into_iter().map(|(path, _)| (path, None)));
        tree.served.has_overflowed |= !state.served_is_complete;
        tree.secrets.report.extend(state.masked);
        tree.secrets.own.extend(state.own_secrets);

        ensure(tree.inodes.restore(state.inodes).is_ok(), NOT_A_TREE)?;
        restore_layer(&mut tree, state.records, state.entries)?;
        let on_host = |node| Some(tree.inodes.get(node).ok()?.places().last()?.parent);
        let in_guest = |node| tree.parent(node).ok().filter(|&parent| parent != node);
        ensure_forest(&tree, on_host, max_depth)?;
        ensure_forest(&tree, in_guest, max_depth)?;

        let mut handles = Handles::new(HandleId(state.next_handle), limits);
        for (id, handle) in state.handles {
            ensure(
                handles.open_as(id, &mut tree.inodes, handle).is_ok(),
                "it has too many handles, or one of no inode",
            )?;
        }
        for (id, entries) in state.listings {
            ensure(
                handles.restore_listing(id, entries).is_ok(),
                "its listings are too long, or one is of no handle",
            )?;
        }
        Ok(Self::assemble(state.owner, limits, tree, handles))
    }
}

const NOT_A_TREE: &str = "its inodes do not form a tree";

fn restore_layer(
    tree: &mut Tree,
    records: Vec<(NodeId, Record)>,
    entries: Vec<(Place, Entry)>,
) -> Result<(), Error> {
    for (node, record) in records {
        let kind = tree.inodes.get(node).map(|inode| inode.kind);
        ensure(
            kind == Ok(record.attributes.kind)
                && is_coherent(&record)
                && (node.volume() == Volume::WORKSPACE || record.is_removed())
                && tree.layer.record(node).is_none(),
            "a record of its layer does not fit its inode",
        )?;
        tree.layer.add_record(node, record);
    }
    let mut named = BTreeSet::new();
    for (place, entry) in entries {
        let record = |node: NodeId| {
            let record = tree.layer.record(node);
            record.filter(|_| node.volume() == Volume::WORKSPACE)
        };
        let fits = match entry {
            Entry::Removed => true,
            Entry::Node(node) => record(node).is_some_and(|it| {
                let is_its_place = it.parent == place.parent && node != place.parent;
                !it.attributes.kind.is_dir()
                    || (is_its_place && !node.is_root() && named.insert(node))
            }),
        };
        let parent = record(place.parent);
        ensure(
            fits && parent.is_some_and(|it| it.attributes.kind.is_dir()),
            NOT_A_TREE,
        )?;
        tree.layer.set_entry(&mut tree.inodes, &place, Some(entry));
    }
    Ok(())
}

fn is_coherent(record: &Record) -> bool {
    let kind = record.attributes.kind;
    let content_fits = match &record.content {
        Content::Host => matches!(kind, FileType::RegularFile | FileType::Directory),
        Content::Data(_) => kind.is_file(),
        Content::Symlink(target) => {
            kind.is_symlink() && (1..libc::PATH_MAX as usize).contains(&target.len())
        }
        Content::None => true,
    };
    content_fits && (record.original.is_none() || kind.is_file())
}

/// Checks that going up from any inode ends within `max_depth` steps.
fn ensure_forest(
    tree: &Tree,
    parent: impl Fn(NodeId) -> Option<NodeId>,
    max_depth: usize,
) -> Result<(), Error> {
    // An inode on the way up from the present one has no depth yet.
    let mut depths = BTreeMap::<NodeId, Option<usize>>::new();
    let mut trail = Vec::new();
    for (start, _) in tree.inodes.iter() {
        let (mut next, mut depth) = (parent(start), 0);
        while let Some(node) = next {
            if let Some(known) = depths.get(&node) {
                depth = known.ok_or(Error::StateDamaged(NOT_A_TREE))?;
                break;
            }
            depths.insert(node, None);
            trail.push(node);
            next = parent(node);
        }
        while let Some(node) = trail.pop() {
            depth += 1;
            depths.insert(node, Some(depth));
        }
        if depth > max_depth {
            return Err(Error::TooDeep(max_depth));
        }
    }
    Ok(())
}

fn ensure(is_sound: bool, complaint: &'static str) -> Result<(), Error> {
    is_sound.then_some(()).ok_or(Error::StateDamaged(complaint))
}

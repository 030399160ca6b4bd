//! Applies layers to one another, by the OCI image specification's `layer.md`.
//!
//! Whiteouts and opaque marks concern only the layers below, so all of a layer's are applied before
//! its other entries. Those follow in order. A directory over a directory changes its attributes,
//! and anything else replaces what was there. Links on the way to an entry are followed, and the
//! directories that are missing there are made.

use std::collections::{BTreeMap, HashMap, HashSet};

use keiki_toolchain::Job;

use crate::entry::{self, Attributes, Change, Content, Device, Entry, split};
use crate::error::shown;
use crate::layer::Layer;
use crate::limits::Budget;
use crate::tree::{Node, NodeId, Place, ROOT, Stop, Walk};
use crate::{Error, LayerId, Result, Store, Tree};

/// Returns the tree, and the layer that each piece of its data belongs to.
pub(crate) fn merge(
    store: &Store,
    layers: &[LayerId],
    job: &Job<'_>,
) -> Result<(Tree, Vec<LayerId>)> {
    let root = new_node(implied(), Content::Directory, Place::default());
    let mut merger = Merger {
        tree: Tree {
            nodes: vec![root],
            data: Vec::new(),
        },
        budget: Budget::new("the image", store.limits()),
        job,
    };
    let mut distinct = Vec::new();
    for (done, id) in (0..).zip(layers) {
        job.count("merging layers", done, layers.len() as u64);
        let layer = Layer::open(store, id)?;
        let entries = layer.entries()?;
        let earlier = distinct.iter().take_while(|other| *other != id).count();
        if earlier == distinct.len() {
            distinct.push(layer.id);
            merger.tree.data.push(layer.data);
        }
        let before = merger.tree.data.iter().take(earlier);
        merger.apply(entries, before.map(|piece| piece.seal.bytes).sum())?;
    }
    Ok((merger.finish(), distinct))
}

/// The attributes of a directory that no entry names.
fn implied() -> Attributes {
    Attributes {
        mode: 0o755,
        ..Attributes::default()
    }
}

fn new_node(attributes: Attributes, content: Content, place: Place) -> Node {
    Node {
        attributes,
        content,
        children: BTreeMap::new(),
        place,
    }
}

struct Merger<'a> {
    tree: Tree,
    budget: Budget,
    job: &'a Job<'a>,
}

impl Merger<'_> {
    /// Applies a layer whose data starts at `base`.
    fn apply(&mut self, entries: Vec<Entry>, base: u64) -> Result<()> {
        // A layer may rename a file by linking to it and deleting its old name.
        let mut linked_below = HashMap::new();
        for entry in &entries {
            self.job.check()?;
            self.budget.spend_entry(entry.table_bytes())?;
            if let Change::HardLink(_, target) = &entry.change {
                linked_below.extend(self.named(target).map(|id| (target.clone(), id)));
            }
        }
        self.apply_marks(&entries)?;

        for Entry { path, change } in entries {
            self.job.check()?;
            match change {
                Change::Add(attributes, mut content) => {
                    if let Content::File { offset, .. } = &mut content {
                        *offset += base;
                    }
                    self.add(&path, attributes, content)?;
                }
                Change::HardLink(_, target) => {
                    let found = (self.named(&target)).or(linked_below.get(&target).copied());
                    let Some(id) = found.filter(|&id| !self.tree.is_directory(id)) else {
                        let target = shown(&target);
                        let problem = format!("it is a hard link to {target:?}, which is no file");
                        return Err(Error::entry(&path, problem));
                    };
                    let parent = self.make_parent(&path)?;
                    self.place(parent, split(&path).1, &path)?;
                    self.link(parent, split(&path).1, id);
                }
                Change::Whiteout | Change::Opaque => {}
            }
        }
        Ok(())
    }

    /// The node that `path` names, which may be a link.
    fn named(&self, path: &[u8]) -> Option<NodeId> {
        let (directory, name) = split(path);
        self.tree.child(self.tree.find(directory)?, name)
    }

    fn apply_marks(&mut self, entries: &[Entry]) -> Result<()> {
        let paths = |wanted: fn(&Change) -> bool| -> HashSet<&[u8]> {
            let entries = entries.iter().filter(|entry| wanted(&entry.change));
            entries.map(|entry| &*entry.path).collect()
        };
        let whiteouts = paths(|change| matches!(change, Change::Whiteout));
        let opaque = paths(|change| matches!(change, Change::Opaque));
        if whiteouts.is_empty() && opaque.is_empty() {
            return Ok(());
        }
        let added = paths(|change| matches!(change, Change::Add(..) | Change::HardLink(..)));

        // Where a layer turns the link `lib` into an opaque directory, `usr/lib` must stay full.
        let is_link = |id| matches!(self.tree.content(id), Some(Content::Symlink(_)));
        let is_replaced = |path: &[u8]| {
            whiteouts.contains(path)
                || opaque.contains(split(path).0)
                || (added.contains(path) && self.named(path).is_some_and(is_link))
        };
        // All are found before any is applied, so that their order makes no difference.
        let mut removals = Vec::new();
        let deleted = whiteouts.iter().map(|path| split(path));
        let deleted = deleted.map(|(directory, name)| (directory, Some(name)));
        for (directory, name) in deleted.chain(opaque.iter().map(|&path| (path, None))) {
            self.job.check()?;
            let ancestors = std::iter::successors(Some(directory), |path| Some(split(path).0));
            if !(ancestors.take_while(|path| !path.is_empty())).any(is_replaced) {
                removals.extend(self.tree.find(directory).map(|id| (id, name)));
            }
        }
        for (id, name) in removals {
            match (self.tree.nodes.get_mut(id), name) {
                (Some(directory), Some(name)) => drop(directory.children.remove(name)),
                (Some(directory), None) => directory.children.clear(),
                (None, _) => {}
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &[u8], attributes: Attributes, content: Content) -> Result<()> {
        let (parent, name) = (self.make_parent(path)?, split(path).1);
        let existing = match name {
            [] => Some(ROOT),
            _ => self.tree.child(parent, name),
        };
        match existing.and_then(|id| self.tree.nodes.get_mut(id)) {
            Some(old)
                if matches!(
                    (&old.content, &content),
                    (Content::Directory, Content::Directory)
                ) =>
            {
                old.attributes = attributes;
            }
            _ => {
                let place = self.place(parent, name, path)?;
                self.insert(name, new_node(attributes, content, place));
            }
        }
        Ok(())
    }

    /// Finds or makes the directory that `path` is in.
    fn make_parent(&mut self, path: &[u8]) -> Result<NodeId> {
        let mut walk = Walk::to_directory(split(path).0);
        loop {
            match walk.go(&self.tree) {
                Stop::Arrived => return Ok(walk.at),
                Stop::Blocked(name) => {
                    self.budget.spend_entry(name.len())?;
                    let place = self.place(walk.at, &name, path)?;
                    walk.at = self.insert(&name, new_node(implied(), Content::Directory, place));
                }
                Stop::Lost => {
                    let problem = "the symbolic links on the way to it loop, or are too many";
                    return Err(Error::entry(path, problem));
                }
            }
        }
    }

    /// The place of `name` in `parent`. Links can make that deeper than the entry's `path` says.
    fn place(&self, parent: NodeId, name: &[u8], path: &[u8]) -> Result<Place> {
        let above = self.tree.nodes.get(parent).map(|node| node.place);
        let above = above.unwrap_or_default();
        let place = Place {
            parent,
            depth: above.depth + 1,
            path_bytes: above.path_bytes + usize::from(parent != ROOT) + name.len(),
        };
        entry::check_extent(path, place.path_bytes, place.depth)?;
        if name.len() > crate::limits::NAME_BYTES {
            let problem = "a symbolic link on the way to it has too long a name in its target";
            return Err(Error::entry(path, problem));
        }
        Ok(place)
    }

    fn insert(&mut self, name: &[u8], node: Node) -> NodeId {
        let id = self.tree.nodes.len();
        self.link(node.place.parent, name, id);
        self.tree.nodes.push(node);
        id
    }

    fn link(&mut self, parent: NodeId, name: &[u8], id: NodeId) {
        if let Some(parent) = self.tree.nodes.get_mut(parent) {
            parent.children.insert(name.to_vec(), id);
        }
    }

    /// Drops the character devices 0:0, which the guest's overlay would take for its whiteouts.
    /// Until now they could replace files and be linked to, like any other entry.
    fn finish(mut self) -> Tree {
        let is_null =
            |node: &Node| matches!(node.content, Content::Character(it) if it == Device::default());
        let nodes = self.tree.nodes.iter().enumerate();
        let dropped: HashSet<_> = nodes.filter(|it| is_null(it.1)).map(|it| it.0).collect();
        if !dropped.is_empty() {
            for node in &mut self.tree.nodes {
                node.children.retain(|_, id| !dropped.contains(id));
            }
        }
        self.tree
    }
}

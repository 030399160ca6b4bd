//! `copy` mode: each change goes to the layer, and the host's directory is only ever read.
//!
//! No kernel checks these operations, so the rules of the file system are enforced here. Each one
//! does all that can fail before it changes anything that the guest can see.

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use super::{Making, New, NewTime, Rename, Writer};
use crate::Owner;
use crate::attributes::{Attributes, InodeNumber, Permissions, Time};
use crate::data::{Footprint, Source};
use crate::descriptors::{Access, File};
use crate::inodes::{MAX_SERIAL, NodeId, Place};
use crate::layer::{Content, Entry, Record};
use crate::tree::{Found, Tree};
use crate::volume::Volume;
use crate::xattrs::{XattrChange, XattrName};

/// Sets the layer's inode numbers apart from the host's, while a double can still hold them.
const LAYER_NUMBERS: u64 = MAX_SERIAL;

pub(crate) struct CopyOnWrite;

impl Writer for CopyOnWrite {
    fn create(
        &self,
        tree: &mut Tree,
        place: &Place,
        new: New<'_>,
        making: Making,
    ) -> Result<Found> {
        prepare_new_name(tree, place)?;
        let node = make(tree, place.parent, new, making)?;
        attach(tree, place, node)?;
        tree.describe(node)
    }

    fn create_unnamed(&self, tree: &mut Tree, parent: NodeId, making: Making) -> Result<Found> {
        tree.layer.ensure_room()?;
        prepare_directory(tree, parent)?;
        let node = make(tree, parent, New::File, making)?;
        tree.layer.record_mut(node)?.attributes.links = 0;
        tree.describe(node)
    }

    fn link(&self, tree: &mut Tree, node: NodeId, place: &Place) -> Result<Found> {
        prepare_new_name(tree, place)?;
        let is_open = tree.inodes.get(node)?.handles > 0;
        let record = take_over(tree, node)?;
        // The guest's kernel asks this for no removed file but one made with `O_TMPFILE`.
        if record.is_removed()
            && !(is_open && record.base.is_none() && record.content.data().is_some())
        {
            return Err(Errno::NOENT);
        }
        record.attributes.links = record.attributes.links.checked_add(1).ok_or(Errno::MLINK)?;
        attach(tree, place, node)?;
        tree.describe(node)
    }

    fn remove(&self, tree: &mut Tree, place: &Place, found: &Found) -> Result<()> {
        ensure_removable(tree, found)?;
        let vacancy = vacancy(tree, place)?;
        take_over(tree, place.parent)?;
        take_over(tree, found.node)?;
        detach(tree, place, found.node, vacancy)?;
        drop_link(tree, found.node)
    }

    fn rename(&self, tree: &mut Tree, from: &Place, to: &Place, how: Rename) -> Result<()> {
        let source = tree.find(from)?.ok_or(Errno::NOENT)?;
        let target = tree.find(to)?;
        match (target, how) {
            (None, Rename::Exchange) => return Err(Errno::NOENT),
            (Some(_), Rename::NoReplace) => return Err(Errno::EXIST),
            (Some(target), _) if target.node == source.node => return Ok(()),
            _ => {}
        }
        take_over(tree, from.parent)?;
        prepare_directory(tree, to.parent)?;
        if is_within(tree, to.parent, &source)? {
            return Err(Errno::INVAL);
        }
        if let Some(target) = &target {
            match (how, is_within(tree, from.parent, target)?) {
                (Rename::Exchange, true) => return Err(Errno::INVAL),
                (Rename::Exchange, false) => {}
                (_, true) => return Err(Errno::NOTEMPTY),
                (_, false) => ensure_replaceable(tree, &source, target)?,
            }
            take_over(tree, target.node)?;
        }
        let vacancy = vacancy(tree, from)?;
        take_over(tree, source.node)?;

        detach(tree, from, source.node, vacancy)?;
        if let Some(target) = target {
            detach(tree, to, target.node, None)?;
            match how {
                Rename::Exchange => attach(tree, from, target.node)?,
                _ => drop_link(tree, target.node)?,
            }
        }
        attach(tree, to, source.node)
    }

    fn set_permissions(&self, tree: &mut Tree, node: NodeId, new: Permissions) -> Result<()> {
        let attributes = &mut take_over(tree, node)?.attributes;
        attributes.permissions = new;
        attributes.changed = Time::now();
        Ok(())
    }

    fn set_owner(&self, tree: &mut Tree, node: NodeId, new: Option<Owner>) -> Result<()> {
        let attributes = &mut take_over(tree, node)?.attributes;
        attributes.owner = new;
        attributes.changed = Time::now();
        Ok(())
    }

    fn disarm(&self, tree: &mut Tree, node: NodeId) -> Result<()> {
        let Attributes {
            kind, permissions, ..
        } = tree.attributes(node)?;
        if kind.is_dir() || permissions == permissions.disarmed() {
            return Ok(());
        }
        self.set_permissions(tree, node, permissions.disarmed())
    }

    fn change_xattr(
        &self,
        tree: &mut Tree,
        node: NodeId,
        name: &XattrName,
        change: XattrChange<'_>,
    ) -> Result<()> {
        if let XattrChange::Set(..) = change {
            tree.layer.ensure_room()?;
        }
        let xattrs = tree.xattrs(node)?.changed(name, change)?;
        take_over(tree, node)?.attributes.changed = Time::now();
        tree.layer.set_xattrs(node, xattrs)
    }

    fn set_times(
        &self,
        tree: &mut Tree,
        node: NodeId,
        accessed: NewTime,
        modified: NewTime,
    ) -> Result<()> {
        let now = Time::now();
        let resolve = |new, old| match new {
            NewTime::Unchanged => old,
            NewTime::Now => now,
            NewTime::At(time) => time,
        };
        let record = take_over(tree, node)?;
        record.times_set = true;
        let attributes = &mut record.attributes;
        attributes.accessed = resolve(accessed, attributes.accessed);
        attributes.modified = resolve(modified, attributes.modified);
        attributes.changed = now;
        Ok(())
    }

    /// Copying waits for the first write, since many programs open for writing and only read.
    fn allow_writing(&self, tree: &mut Tree, node: NodeId) -> Result<()> {
        tree.source(node).map(drop)
    }

    fn file_to_change(&self, tree: &mut Tree, node: NodeId, keep: u64) -> Result<File> {
        let thawed = match take_over(tree, node)?.content.data() {
            Some(id) => tree.store.thaw(id)?,
            None => None,
        };
        let file = match thawed {
            Some(id) => {
                tree.layer.record_mut(node)?.content = Content::Data(id);
                tree.file(node, Access::Write)?
            }
            None => copy_up(tree, node, keep)?,
        };
        let attributes = &mut tree.layer.record_mut(node)?.attributes;
        attributes.modified = Time::now();
        attributes.changed = attributes.modified;
        Ok(file)
    }

    /// Only a save makes the layer outlive the monitor, so there is nothing to make durable.
    fn sync(&self, _tree: &mut Tree, _node: NodeId) -> Result<()> {
        Ok(())
    }
}

/// Adds an inode to the layer, as yet without a name in `parent`.
fn make(tree: &mut Tree, parent: NodeId, new: New<'_>, making: Making) -> Result<NodeId> {
    tree.ensure_quota(0, 1)?;
    let node = tree.inodes.add(Volume::WORKSPACE, new.kind())?;
    let number = InodeNumber(LAYER_NUMBERS | node.0);
    let mut attributes = Attributes::new(number, new.kind(), making.permissions, Time::now());
    let (mut owner, above) = (making.creator, tree.layer.record_mut(parent)?.attributes);
    if above.permissions.bits() & libc::S_ISGID != 0 {
        owner.gid = above.owner.unwrap_or(making.usual).gid;
        if new.kind().is_dir() {
            attributes.permissions = attributes.permissions.with(libc::S_ISGID);
        }
    }
    attributes.owner = (owner != making.usual).then_some(owner);
    let content = match new {
        New::File => {
            let (id, file) = tree.store.create()?;
            tree.keep_open(node, file, Access::Write);
            Content::Data(id)
        }
        New::Symlink(target) => {
            attributes.size = target.len() as u64;
            Content::Symlink(target.into())
        }
        New::Directory | New::Fifo | New::Socket => Content::None,
    };
    let mut record = Record::new(attributes, content, parent);
    record.is_charged = true;
    tree.layer.add_record(node, record);
    Ok(node)
}

/// Gives `node` a record in the layer, which changes nothing that the guest can see.
///
/// The directories above it get records and entries too, so that the guest's changes stay in
/// view whatever the host does to the path afterwards.
fn take_over(tree: &mut Tree, node: NodeId) -> Result<&mut Record> {
    let mut pending = Vec::new();
    let mut next = Some(node);
    while let Some(node) = next.filter(|&node| tree.layer.record(node).is_none()) {
        let (record, place) = record_from_host(tree, node)?;
        next = place.as_ref().map(|place| place.parent);
        pending.push((node, record, place));
    }
    for (node, record, place) in pending.into_iter().rev() {
        // Unless the host has a name for the inode that is still to be found, its number must not
        // lead to the record: the host may give that number to another file.
        if record.is_removed() || (place.is_some() && !record.attributes.is_hard_linked()) {
            tree.inodes.tie_to_place(node);
        }
        tree.layer.add_record(node, record);
        let Some(place) = place else { continue };
        let parent_exists = !tree.layer.record_mut(place.parent)?.is_removed();
        if parent_exists && tree.layer.entry(&place).is_none() {
            set_entry(tree, &place, Some(Entry::Node(node)));
        }
    }
    tree.layer.record_mut(node)
}

/// Describes the host's inode, and says where it is unless it is the root or has been deleted.
fn record_from_host(tree: &mut Tree, node: NodeId) -> Result<(Record, Option<Place>)> {
    let attributes = tree.attributes(node)?;
    let content = match attributes.kind {
        FileType::RegularFile | FileType::Directory => Content::Host,
        FileType::Symlink => Content::Symlink(tree.read_link(node)?),
        _ => Content::None,
    };
    let mut record = Record::new(attributes, content, tree.parent(node)?);
    record.base = Some(attributes);
    let location = tree.locate(node).ok();
    if let Some(location) = location.as_ref().filter(|_| attributes.kind.is_file()) {
        tree.note_served(location)?;
    }
    Ok((record, location.and_then(|it| it.place)))
}

/// Gives `node` a data file of its own, with the first `keep` of its bytes.
///
/// The host's bytes are kept too, for patches, unless they are masked.
fn copy_up(tree: &mut Tree, node: NodeId, keep: u64) -> Result<File> {
    let (mut source, old) = (tree.source(node)?, tree.layer.data(node));
    let Footprint { size, allocated } = source.footprint()?;
    let mut original = None;
    // A sealed file's copy takes its place in the quota.
    if old.is_none() {
        let is_kept = !tree.verdict(node)?.withholds();
        let kept_bytes = if is_kept { allocated } else { 0 };
        tree.ensure_quota(kept_bytes.saturating_add(allocated.min(keep)), 0)?;
        if is_kept {
            let (id, kept) = tree.store.copy(&source, size)?;
            (original, source) = (Some(id), Source::File(kept.into()));
        }
    }
    let copy = tree.store.copy(&source, size.min(keep));
    if let Some(id) = if copy.is_ok() { old } else { original } {
        tree.store.discard(id);
    }
    let (id, file) = copy?;
    let record = tree.layer.record_mut(node)?;
    record.content = Content::Data(id);
    record.original = record.original.or(original);
    Ok(tree.keep_open(node, file, Access::Write))
}

fn prepare_new_name(tree: &mut Tree, place: &Place) -> Result<()> {
    if tree.find(place)?.is_some() {
        return Err(Errno::EXIST);
    }
    tree.layer.ensure_room()?;
    prepare_directory(tree, place.parent)
}

/// Readies a directory to take entries.
fn prepare_directory(tree: &mut Tree, directory: NodeId) -> Result<()> {
    if take_over(tree, directory)?.is_removed() {
        return Err(Errno::NOENT);
    }
    Ok(())
}

fn ensure_removable(tree: &mut Tree, found: &Found) -> Result<()> {
    if found.attributes.kind.is_dir() {
        tree.visit_entries(found.node, |_| Err(Errno::NOTEMPTY))?;
    }
    Ok(())
}

fn ensure_replaceable(tree: &mut Tree, source: &Found, target: &Found) -> Result<()> {
    match (
        source.attributes.kind.is_dir(),
        target.attributes.kind.is_dir(),
    ) {
        (true, false) => Err(Errno::NOTDIR),
        (false, true) => Err(Errno::ISDIR),
        _ => ensure_removable(tree, target),
    }
}

/// Whether `directory` is `ancestor` or lies beneath it.
fn is_within(tree: &Tree, mut directory: NodeId, ancestor: &Found) -> Result<bool> {
    if !ancestor.attributes.kind.is_dir() {
        return Ok(false);
    }
    while directory != ancestor.node {
        match tree.parent(directory)? {
            parent if parent == directory => return Ok(false),
            parent => directory = parent,
        }
    }
    Ok(true)
}

/// The entry that makes `place` empty.
fn vacancy(tree: &mut Tree, place: &Place) -> Result<Option<Entry>> {
    Ok(tree.find_unhidden(place)?.map(|_| Entry::Removed))
}

fn set_entry(tree: &mut Tree, place: &Place, entry: Option<Entry>) {
    tree.layer.set_entry(&mut tree.inodes, place, entry);
}

fn attach(tree: &mut Tree, place: &Place, node: NodeId) -> Result<()> {
    set_entry(tree, place, Some(Entry::Node(node)));
    tree.layer.record_mut(node)?.parent = place.parent;
    note_entry_change(tree, place.parent, node, 1)
}

fn detach(tree: &mut Tree, place: &Place, node: NodeId, vacancy: Option<Entry>) -> Result<()> {
    set_entry(tree, place, vacancy);
    note_entry_change(tree, place.parent, node, -1)
}

/// Updates times and link counts after `parent` has gained (1) or lost (-1) an entry for `node`.
fn note_entry_change(tree: &mut Tree, parent: NodeId, node: NodeId, gain: i32) -> Result<()> {
    let now = Time::now();
    let child = &mut tree.layer.record_mut(node)?.attributes;
    child.changed = now;
    let is_directory = child.kind.is_dir();
    let parent = &mut tree.layer.record_mut(parent)?.attributes;
    parent.modified = now;
    parent.changed = now;
    // A count of one is how btrfs says that it does not count subdirectories.
    if is_directory && parent.links > 1 {
        parent.links = parent.links.saturating_add_signed(gain).max(2);
    }
    Ok(())
}

/// Counts one name fewer for `node`.
fn drop_link(tree: &mut Tree, node: NodeId) -> Result<()> {
    let record = tree.layer.record_mut(node)?;
    let kind = record.attributes.kind;
    if kind.is_dir() {
        record.attributes.links = 0;
        record.content = Content::None;
    } else {
        record.attributes.links = record.attributes.links.saturating_sub(1);
    }
    if record.is_removed() && !kind.is_file() {
        tree.release(node);
    }
    let hidden: Vec<_> = tree.layer.entries(node).map(|it| it.0.clone()).collect();
    for place in hidden {
        set_entry(tree, &place, None);
    }
    Ok(())
}

//! `O_TMPFILE` in `write-through` mode.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::through::{give_to_owner, note_written};
use super::{NewTime, WriteThrough, Writer};
use crate::data::Footprint;
use crate::descriptors::Access;
use crate::host::{Directory, open_beneath};
use crate::inodes::{NodeId, Place};
use crate::tree::{Found, Tree};
use crate::volume::Volume;

const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

/// Makes a file that is as if the guest had deleted it while it was open.
pub(super) fn create(tree: &mut Tree, parent: NodeId) -> Result<NodeId> {
    tree.ensure_quota(0, 1)?;
    tree.descriptors.ensure_room_to_pin()?;
    let flags = OFlags::RDWR | OFlags::TMPFILE;
    let file = open_beneath(tree.host_directory(parent)?, b".", flags, PRIVATE)?;
    let status = tree.host(parent)?.status(&file)?;
    let node = tree.inodes.add(Volume::WORKSPACE, FileType::RegularFile)?;
    tree.inodes.get_mut(node)?.remains = Some(Box::new(status.attributes));
    tree.keep_open(node, file, Access::Write);
    tree.descriptors.pin(node)?;
    tree.through.add(0, 1);
    Ok(node)
}

/// Gives such a file a name.
///
/// Before Linux 6.10, linking a descriptor takes `/proc` or a privilege. Then, and if a save has
/// moved the file into the layer, the name gets a copy, which the guest's handles go on with.
pub(super) fn link(tree: &mut Tree, node: NodeId, place: &Place) -> Result<Found> {
    let inode = tree.inodes.get(node)?;
    if inode.handles == 0 || !inode.kind.is_file() {
        return Err(Errno::NOENT);
    }
    let (directory, name) = (tree.host_directory(place.parent)?, place.name.as_bytes());
    let (shown, xattrs) = (tree.attributes(node)?, tree.xattrs(node)?);
    let held = tree.descriptors.get(node, Access::Read);
    let linked = match held.filter(|_| tree.layer.record(node).is_none()) {
        Some(file) => fs::linkat(file, c"", &directory, name, AtFlags::EMPTY_PATH),
        None => Err(Errno::NOENT),
    };
    match linked {
        Err(Errno::NOENT | Errno::PERM) => {
            let file = copy(tree, node, &directory, name)?;
            tree.keep_open(node, file, Access::Write);
        }
        other => other?,
    }
    tree.inodes.get_mut(node)?.remains = None;
    let file = tree.file(node, Access::Read)?;
    let status = tree.host(node)?.status(&file)?;
    give_to_owner(tree, &file, b"", &status)?;
    tree.inodes.retire(status.identity);
    tree.inodes.tie_to_identity(node, status.identity);
    note_written(tree, place, &status)?;
    tree.observe(place, &status)?;
    if linked.is_err() {
        xattrs.put_on(&file)?;
        let times = [shown.accessed, shown.modified].map(NewTime::At);
        WriteThrough.set_times(tree, node, times[0], times[1])?;
        tree.stamp_claimed();
    }
    tree.descriptors.unpin(node);
    WriteThrough.set_permissions(tree, node, shown.permissions)?;
    tree.describe(node)
}

/// Makes a file with the bytes of `node`, which takes the old one's place in the quota.
fn copy(tree: &mut Tree, node: NodeId, directory: &Directory, name: &[u8]) -> Result<OwnedFd> {
    let source = tree.source(node)?;
    let old = source.footprint()?;
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
    let file = open_beneath(directory, name, flags, PRIVATE)?;
    let copied = source.copy_to(file.as_fd(), old.size);
    let new = copied
        .and_then(|()| Footprint::of(&file))
        .inspect_err(|_| {
            let _ = fs::unlinkat(directory, name, AtFlags::empty());
        })?;
    tree.release(node);
    if tree.layer.remove_record(node).is_none() {
        tree.through.free(old.allocated, 1);
    }
    tree.through.add(new.allocated, 1);
    Ok(file)
}

//! `write-through` mode: each change is made in the host's directory at once.
//!
//! The host's kernel enforces the rules of the file system. What is left to do here is to keep
//! the inode table in step, and to hold on to files that a change would put out of reach.

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps};
use rustix::io::{Errno, Result};

use super::{New, NewTime, Rename, Writer, git};
use crate::attributes::{Attributes, Permissions};
use crate::descriptors::{Access, File};
use crate::host::{Status, open_beneath, open_directory};
use crate::inodes::{NodeId, Place, Substitute};
use crate::tree::{Found, Tree};

pub(crate) struct WriteThrough;

impl Writer for WriteThrough {
    fn create(
        &self,
        tree: &mut Tree,
        place: &Place,
        new: New<'_>,
        permissions: Permissions,
    ) -> Result<Found> {
        let kind = new.kind();
        match new {
            New::Symlink(_) => git::guard_move(&tree.inodes, place, kind)?,
            _ => git::guard_place(&tree.inodes, place)?,
        }
        tree.inodes.ensure_room()?;
        if kind.is_file() && !permissions.owner_may_write() {
            tree.descriptors.ensure_room_to_pin()?;
        }

        let (directory, name) = (tree.host_directory(place.parent)?, place.name.as_bytes());
        let mode = Mode::from_raw_mode(reachable(permissions, kind).bits());
        let mut file = None;
        match new {
            New::File => {
                let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
                file = Some(open_beneath(&directory, name, flags, mode)?);
            }
            New::Directory => fs::mkdirat(&directory, name, mode)?,
            New::Symlink(target) => fs::symlinkat(target, &directory, name)?,
            New::Fifo | New::Socket => fs::mknodat(&directory, name, kind, mode, 0)?,
        }
        let status = match &file {
            Some(file) => tree.host()?.status(file)?,
            None => tree.find_on_host(place)?.ok_or(Errno::STALE)?,
        };
        give_to_owner(tree, place, &status)?;

        tree.inodes.retire(status.identity);
        let found = tree.observe(place, &status)?;
        if let Some(file) = file {
            tree.keep_open(found.node, file, Access::Write);
        }
        // The guest has applied its own umask, and the host's must not add to it.
        let made = status.attributes.permissions;
        let wanted = permissions.with(made.bits() & libc::S_ISGID);
        if made == wanted || kind.is_symlink() {
            return Ok(found);
        }
        match self.set_permissions(tree, found.node, wanted) {
            // Some file systems have one mode for all their files.
            Ok(()) | Err(Errno::PERM | Errno::OPNOTSUPP) => tree.describe(found.node),
            Err(errno) => Err(errno),
        }
    }

    fn link(&self, tree: &mut Tree, node: NodeId, place: &Place) -> Result<Found> {
        git::guard_node(&tree.inodes, node)?;
        let source = tree.locate(node)?;
        let (kind, permissions) = (
            source.status.attributes.kind,
            source.status.attributes.permissions,
        );
        git::guard_move(&tree.inodes, place, kind)?;
        let is_device = kind.is_block_device() || kind.is_char_device();
        if is_device || permissions != permissions.unprivileged(kind) {
            return Err(Errno::PERM);
        }
        tree.inodes.ensure_room()?;
        let (directory, name) = (tree.host_directory(place.parent)?, place.name.as_bytes());
        fs::linkat(
            &source.directory,
            source.name(),
            directory,
            name,
            AtFlags::empty(),
        )?;
        tree.find(place)?.ok_or(Errno::STALE)
    }

    fn remove(&self, tree: &mut Tree, place: &Place, found: &Found) -> Result<()> {
        git::guard_place(&tree.inodes, place)?;
        pin_if_open(tree, found.node)?;
        let flags = match found.attributes.kind {
            FileType::Directory => AtFlags::REMOVEDIR,
            _ => AtFlags::empty(),
        };
        fs::unlinkat(
            tree.host_directory(place.parent)?,
            place.name.as_bytes(),
            flags,
        )?;
        note_removal(tree, place, found)
    }

    fn rename(&self, tree: &mut Tree, from: &Place, to: &Place, how: Rename) -> Result<()> {
        let source = tree.find(from)?.ok_or(Errno::NOENT)?;
        let from_directory = tree.host_directory(from.parent)?;
        let target = tree.find(to)?;
        let to_directory = tree.host_directory(to.parent)?;
        for found in [Some(source), target].iter().flatten() {
            git::guard_move(&tree.inodes, from, found.attributes.kind)?;
            git::guard_move(&tree.inodes, to, found.attributes.kind)?;
        }
        let flags = match how {
            Rename::Replace => RenameFlags::empty(),
            Rename::NoReplace => RenameFlags::NOREPLACE,
            Rename::Exchange => RenameFlags::EXCHANGE,
        };
        if let (Some(target), Rename::Replace) = (target, how) {
            pin_if_open(tree, target.node)?;
        }
        let (old, new) = (from.name.as_bytes(), to.name.as_bytes());
        fs::renameat_with(from_directory, old, to_directory, new, flags)?;

        match target {
            Some(target) if target.node == source.node => return Ok(()),
            Some(target) if how == Rename::Exchange => tree.inodes.moved(target.node, to, from),
            Some(target) => note_removal(tree, to, &target)?,
            None => {}
        }
        tree.inodes.moved(source.node, from, to);
        Ok(())
    }

    fn set_permissions(&self, tree: &mut Tree, node: NodeId, new: Permissions) -> Result<()> {
        git::guard_node(&tree.inodes, node)?;
        let inode = tree.inodes.get(node)?;
        let (kind, has_writers) = (inode.kind, inode.writers > 0);
        let mut on_host = reachable(new, kind);
        let mode = Mode::from_raw_mode(on_host.bits());
        match kind {
            FileType::RegularFile => {
                if has_writers && !new.owner_may_write() {
                    pin_if_open(tree, node)?;
                }
                fs::fchmod(tree.file(node, Access::Read)?, mode)?;
            }
            FileType::Directory => {
                let location = tree.locate(node)?;
                fs::fchmod(open_directory(&location.directory, location.name())?, mode)?;
            }
            // These are never opened, so their mode changes for the guest alone.
            _ => on_host = tree.locate(node)?.status.attributes.permissions,
        }
        let substitute = Substitute {
            on_host,
            shown: new,
        };
        tree.inodes.get_mut(node)?.substitute = (on_host != new).then_some(substitute);
        Ok(())
    }

    fn set_times(
        &self,
        tree: &mut Tree,
        node: NodeId,
        accessed: NewTime,
        modified: NewTime,
    ) -> Result<()> {
        git::guard_node(&tree.inodes, node)?;
        let times = Timestamps {
            last_access: timespec(accessed),
            last_modification: timespec(modified),
        };
        if let Some(file) = tree.descriptors.get(node, Access::Read) {
            return fs::futimens(file, &times);
        }
        let location = tree.locate(node)?;
        let flags = AtFlags::SYMLINK_NOFOLLOW;
        fs::utimensat(&location.directory, location.name(), &times, flags)
    }

    fn allow_writing(&self, tree: &mut Tree, node: NodeId) -> Result<()> {
        git::guard_node(&tree.inodes, node)?;
        let file = tree.file(node, Access::Write)?;
        let permissions = tree.host()?.status(&file)?.attributes.permissions;
        // The host's kernel would leave these bits on a file that root writes to.
        let unprivileged = permissions.unprivileged(FileType::RegularFile);
        if permissions != unprivileged {
            fs::fchmod(&file, Mode::from_raw_mode(unprivileged.bits()))?;
        }
        if !permissions.owner_may_write() {
            tree.descriptors.pin(node)?;
        }
        Ok(())
    }

    fn file_to_change(&self, tree: &mut Tree, node: NodeId, _keep: u64) -> Result<File> {
        tree.file(node, Access::Write)
    }

    fn sync(&self, tree: &mut Tree, node: NodeId) -> Result<()> {
        if tree.inodes.get(node)?.kind.is_dir() {
            fs::fsync(open_directory(&tree.host_directory(node)?, b".")?)
        } else {
            fs::fsync(tree.file(node, Access::Read)?)
        }
    }
}

/// The permissions to set on the host when the guest asks for `permissions`.
///
/// Without `/proc`, the only `chmod` that cannot be led astray by a link is `fchmod`, on an open
/// descriptor. So the owner keeps the right to open the inode, or a change could not be undone.
fn reachable(permissions: Permissions, kind: FileType) -> Permissions {
    match kind {
        FileType::RegularFile => permissions.with(libc::S_IRUSR),
        FileType::Directory => permissions.with(libc::S_IRUSR | libc::S_IXUSR),
        _ => permissions,
    }
}

/// Hands what root has just made to the owner of the workspace.
fn give_to_owner(tree: &mut Tree, place: &Place, made: &Status) -> Result<()> {
    let (uid, gid) = tree.host()?.owner();
    if !made.owner.0.is_root() || made.owner == (uid, gid) {
        return Ok(());
    }
    let (directory, name) = (tree.host_directory(place.parent)?, place.name.as_bytes());
    match fs::chownat(
        directory,
        name,
        Some(uid),
        Some(gid),
        AtFlags::SYMLINK_NOFOLLOW,
    ) {
        // The root of a user namespace is an ordinary user, who keeps what it makes.
        Err(Errno::PERM | Errno::INVAL) => Ok(()),
        other => other,
    }
}

/// Secures a descriptor for the guest's handles before `node` becomes impossible to open.
fn pin_if_open(tree: &mut Tree, node: NodeId) -> Result<()> {
    let inode = tree.inodes.get(node)?;
    if inode.handles == 0 || !inode.kind.is_file() {
        return Ok(());
    }
    let access = if inode.writers > 0 {
        Access::Write
    } else {
        Access::Read
    };
    tree.file(node, access)?;
    tree.descriptors.pin(node)
}

fn note_removal(tree: &mut Tree, place: &Place, found: &Found) -> Result<()> {
    tree.inodes.remove_place(found.node, place);
    if !found.attributes.is_hard_linked() {
        tree.inodes.tie_to_place(found.node);
        let remains = Attributes {
            links: 0,
            ..found.attributes
        };
        tree.inodes.get_mut(found.node)?.remains = Some(Box::new(remains));
    }
    Ok(())
}

fn timespec(time: NewTime) -> Timespec {
    let (tv_sec, tv_nsec) = match time {
        NewTime::Unchanged => (0, fs::UTIME_OMIT),
        NewTime::Now => (0, fs::UTIME_NOW),
        NewTime::At(time) => (time.seconds, time.nanoseconds.into()),
    };
    Timespec { tv_sec, tv_nsec }
}

//! `write-through` mode: each change is made in the host's directory at once.
//!
//! The host's kernel enforces the rules of the file system. What is left to do here is to keep
//! the inode table in step, and to hold on to files that a change would put out of reach.

use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps};
use rustix::io::{Errno, Result};

use super::{Making, New, NewTime, Rename, Writer, git, unnamed};
use crate::Owner;
use crate::attributes::{Attributes, Permissions};
use crate::data::Source;
use crate::descriptors::{Access, File};
use crate::host::{Status, open_beneath, open_directory};
use crate::inodes::{NodeId, Place, Substitute};
use crate::secrets::Stamp;
use crate::tree::{Found, Growth, Tree};
use crate::xattrs::{XattrChange, XattrName, Xattrs};

pub(crate) struct WriteThrough;

impl Writer for WriteThrough {
    fn create(
        &self,
        tree: &mut Tree,
        place: &Place,
        new: New<'_>,
        making: Making,
    ) -> Result<Found> {
        let kind = new.kind();
        let permissions = making.permissions.unprivileged(kind);
        match new {
            New::Symlink(_) => git::guard_move(&tree.inodes, place, kind)?,
            _ => git::guard_place(&tree.inodes, place)?,
        }
        tree.guard_secret_place(place, kind.is_dir())?;
        tree.ensure_quota(0, 1)?;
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
        tree.through.add(0, 1);
        let status = match &file {
            Some(file) => tree.host(NodeId::ROOT)?.status(file)?,
            None => tree.find_on_host(place)?.ok_or(Errno::STALE)?,
        };
        give_to_owner(tree, &directory, name, &status)?;

        tree.inodes.retire(status.identity);
        note_written(tree, place, &status)?;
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

    fn create_unnamed(&self, tree: &mut Tree, parent: NodeId, making: Making) -> Result<Found> {
        let permissions = making.permissions.unprivileged(FileType::RegularFile);
        let node = unnamed::create(tree, parent)?;
        self.set_permissions(tree, node, permissions)?;
        tree.describe(node)
    }

    fn link(&self, tree: &mut Tree, node: NodeId, place: &Place) -> Result<Found> {
        guard(tree, node)?;
        tree.guard_secret_place(place, false)?;
        tree.inodes.ensure_room()?;
        if tree.inodes.get(node)?.remains.is_some() || tree.layer.record(node).is_some() {
            git::guard_place(&tree.inodes, place)?;
            return unnamed::link(tree, node, place);
        }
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
        tree.ensure_quota(0, 1)?;
        let (directory, name) = (tree.host_directory(place.parent)?, place.name.as_bytes());
        fs::linkat(
            &source.directory,
            source.name(),
            directory,
            name,
            AtFlags::empty(),
        )?;
        tree.through.add(0, 1);
        let status = tree.find_on_host(place)?.ok_or(Errno::STALE)?;
        note_written(tree, place, &status)?;
        tree.observe(place, &status)
    }

    fn remove(&self, tree: &mut Tree, place: &Place, found: &Found) -> Result<()> {
        git::guard_place(&tree.inodes, place)?;
        tree.guard_secret_place(place, false)?;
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
            let kind = found.attributes.kind;
            tree.guard_secret(found.node)?;
            for place in [from, to] {
                git::guard_move(&tree.inodes, place, kind)?;
                tree.guard_secret_place(place, kind.is_dir())?;
                if kind.is_dir() {
                    tree.guard_anchor(place)?;
                }
            }
        }
        let flags = match how {
            Rename::Replace => RenameFlags::empty(),
            Rename::NoReplace => RenameFlags::NOREPLACE,
            Rename::Exchange => RenameFlags::EXCHANGE,
        };
        if let (Some(target), Rename::Replace) = (target, how) {
            pin_if_open(tree, target.node)?;
        }
        let paths = (tree.inodes.host_path(from)?, tree.inodes.host_path(to)?);
        let (old, new) = (from.name.as_bytes(), to.name.as_bytes());
        fs::renameat_with(from_directory, old, to_directory, new, flags)?;

        match target {
            Some(target) if target.node == source.node => return Ok(()),
            Some(target) if how == Rename::Exchange => tree.inodes.moved(target.node, to, from),
            Some(target) => note_removal(tree, to, &target)?,
            None => {}
        }
        tree.inodes.moved(source.node, from, to);
        let is_exchange = how == Rename::Exchange;
        tree.served.rename(&paths.0, &paths.1, is_exchange);
        tree.secrets.own.rename(&paths.0, &paths.1, is_exchange);
        tree.claim(source.node);
        if let Some(target) = target.filter(|_| is_exchange) {
            tree.claim(target.node);
        }
        Ok(())
    }

    fn set_permissions(&self, tree: &mut Tree, node: NodeId, new: Permissions) -> Result<()> {
        guard(tree, node)?;
        let inode = tree.inodes.get(node)?;
        let (kind, has_writers) = (inode.kind, inode.writers > 0);
        let new = new.unprivileged(kind);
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

    /// It succeeds and does nothing, so that `tar` and `cp -p` work as root.
    fn set_owner(&self, _tree: &mut Tree, _node: NodeId, _new: Option<Owner>) -> Result<()> {
        Ok(())
    }

    /// A file loses these bits when it is opened for writing, and its owner never changes.
    fn disarm(&self, _tree: &mut Tree, _node: NodeId) -> Result<()> {
        Ok(())
    }

    fn change_xattr(
        &self,
        tree: &mut Tree,
        node: NodeId,
        name: &XattrName,
        change: XattrChange<'_>,
    ) -> Result<()> {
        guard(tree, node)?;
        let is_file = tree.inodes.get(node)?.kind.is_file();
        let file = match is_file {
            true => tree.file(node, Access::Read)?,
            false => tree.locate(node)?.open(Access::Read)?.into(),
        };
        Xattrs::of(&file)?.changed(name, change)?;
        let apply = || match change {
            XattrChange::Set(value, flags) => fs::fsetxattr(&file, name.as_bytes(), value, flags),
            XattrChange::Remove => fs::fremovexattr(&file, name.as_bytes()),
        };
        if let XattrChange::Set(value, _) = change {
            tree.ensure_quota(value.len() as u64, 0)?;
        }
        match is_file {
            true => tree.metered(node, &file, Growth::None, apply),
            false => apply(),
        }
    }

    fn set_times(
        &self,
        tree: &mut Tree,
        node: NodeId,
        accessed: NewTime,
        modified: NewTime,
    ) -> Result<()> {
        guard(tree, node)?;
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
        guard(tree, node)?;
        let file = tree.file(node, Access::Write)?;
        let permissions = tree
            .host(NodeId::ROOT)?
            .status(&file)?
            .attributes
            .permissions;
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
        tree.guard_secret(node)?;
        tree.file(node, Access::Write)
    }

    fn sync(&self, tree: &mut Tree, node: NodeId) -> Result<()> {
        if tree.inodes.get(node)?.kind.is_dir() {
            fs::fsync(open_directory(&tree.host_directory(node)?, b".")?)
        } else if let Source::File(file) = tree.source(node)? {
            fs::fsync(file)
        } else {
            Ok(())
        }
    }
}

/// Refuses a change to one of git's settings, or to a masked file.
fn guard(tree: &mut Tree, node: NodeId) -> Result<()> {
    git::guard_node(&tree.inodes, node)?;
    tree.guard_secret(node)
}

/// Notes that the guest has put `made` at `place`, and so knows what is in it.
pub(super) fn note_written(tree: &mut Tree, place: &Place, made: &Status) -> Result<()> {
    let (kind, path) = (made.attributes.kind, tree.inodes.host_path(place)?);
    if kind.is_file() && tree.may_be_secret(place) {
        tree.secrets
            .own
            .insert(path.clone(), Stamp::of(&made.attributes));
    }
    if kind.is_file() || kind.is_symlink() {
        tree.served.insert(path, None);
    }
    Ok(())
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

/// Hands what root has just made to the owner of the workspace. An empty `name` means that
/// `directory` is the thing itself.
pub(super) fn give_to_owner(
    tree: &Tree,
    directory: impl AsFd,
    name: &[u8],
    made: &Status,
) -> Result<()> {
    let (uid, gid) = tree.host(NodeId::ROOT)?.owner();
    if !made.owner.0.is_root() || made.owner == (uid, gid) {
        return Ok(());
    }
    match fs::chownat(
        directory,
        name,
        Some(uid),
        Some(gid),
        AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH,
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
    let path = tree.inodes.host_path(place)?;
    tree.served.remove(&path);
    tree.secrets.own.remove(&path);
    tree.inodes.remove_place(found.node, place);
    let attributes = &found.attributes;
    if attributes.is_hard_linked() || !attributes.kind.is_file() {
        tree.through.free(0, 1);
    } else if !tree.descriptors.is_pinned(found.node) {
        // An open file is freed when it is closed.
        tree.through.free(attributes.allocated_bytes(), 1);
    }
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

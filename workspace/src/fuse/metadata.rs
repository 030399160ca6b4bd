//! Reading and setting attributes, and how long the guest may rely on them.

use std::os::fd::AsFd;

use rustix::fs;
use rustix::io::{Errno, Result};

use super::Exchange;
use super::abi::{Attr, AttrOut, EntryOut, SetattrIn, StatfsOut, fattr};
use crate::attributes::{Attributes, BLOCK_BYTES, Permissions, Time};
use crate::name::Name;
use crate::tree::Found;
use crate::write::NewTime;
use crate::{Mode, Owner, Server};

/// How long the guest may go without noticing a change that the host has made.
const CACHE_SECONDS: u64 = 1;
/// Programs size their buffers by this, and each write is a round trip.
const PREFERRED_IO_BYTES: u32 = 64 << 10;
const NANOSECONDS_PER_SECOND: u32 = 1_000_000_000;

impl Server {
    /// Describes `found` to the guest, which then holds one more reference to it.
    pub(super) fn hand_out(&mut self, found: &Found) -> Result<EntryOut> {
        let inode = self.tree.inodes.get_mut(found.node)?;
        inode.lookups = inode.lookups.saturating_add(1);
        Ok(EntryOut {
            nodeid: found.node.0,
            entry_valid: self.cache_seconds(),
            attr_valid: self.cache_seconds(),
            attr: self.encode(&found.attributes),
            ..EntryOut::default()
        })
    }

    /// Says that a name does not exist. A server with no directory may yet be saved and bound to
    /// one that has the name, so it lets the guest remember nothing.
    pub(super) fn absence(&self) -> EntryOut {
        EntryOut {
            entry_valid: if self.tree.hosts.workspace.is_some() {
                CACHE_SECONDS
            } else {
                0
            },
            ..EntryOut::default()
        }
    }

    fn cache_seconds(&self) -> u64 {
        if self.mode.is_some() {
            CACHE_SECONDS
        } else {
            0
        }
    }

    /// The host's device numbers mean something else in the guest, and are left out.
    fn encode(&self, attributes: &Attributes) -> Attr {
        let owner = attributes.owner.unwrap_or(self.owner);
        Attr {
            ino: attributes.number.0,
            size: attributes.size,
            blocks: attributes.blocks,
            atime: attributes.accessed.seconds,
            mtime: attributes.modified.seconds,
            ctime: attributes.changed.seconds,
            atimensec: attributes.accessed.nanoseconds,
            mtimensec: attributes.modified.nanoseconds,
            ctimensec: attributes.changed.nanoseconds,
            mode: attributes.kind.as_raw_mode() | attributes.permissions.bits(),
            nlink: attributes.links,
            uid: owner.uid,
            gid: owner.gid,
            blksize: PREFERRED_IO_BYTES,
            ..Attr::default()
        }
    }
}

impl Exchange<'_> {
    pub(super) fn getattr(&mut self) -> Result<()> {
        let attributes = self.server.tree.attributes(self.node)?;
        self.answer.put(&AttrOut {
            attr_valid: self.server.cache_seconds(),
            attr: self.server.encode(&attributes),
            ..AttrOut::default()
        })
    }

    pub(super) fn setattr(&mut self) -> Result<()> {
        let new: SetattrIn = self.arguments.fixed()?;
        let writer = self.writer(self.node)?;
        let has = |bit| new.valid & bit != 0;
        let time = |given, now, seconds, nanoseconds| match (has(given), has(now)) {
            (_, true) => Ok(NewTime::Now),
            (false, _) => Ok(NewTime::Unchanged),
            _ if nanoseconds >= NANOSECONDS_PER_SECOND => Err(Errno::INVAL),
            _ => Ok(NewTime::At(Time {
                seconds,
                nanoseconds,
            })),
        };
        let accessed = time(fattr::ATIME, fattr::ATIME_NOW, new.atime, new.atimensec)?;
        let modified = time(fattr::MTIME, fattr::MTIME_NOW, new.mtime, new.mtimensec)?;

        if has(fattr::SIZE) {
            self.truncate(self.node, new.size)?;
        }
        let tree = &mut self.server.tree;
        // The guest asks for nothing at all if it leaves only the mode's bits to be dropped.
        if has(fattr::KILL_SUIDGID) || new.valid & !fattr::FH == 0 {
            writer.disarm(tree, self.node)?;
        }
        if has(fattr::UID | fattr::GID) {
            let usual = self.server.owner;
            let old = tree
                .layer
                .record(self.node)
                .and_then(|it| it.attributes.owner)
                .unwrap_or(usual);
            let owner = Owner {
                uid: if has(fattr::UID) { new.uid } else { old.uid },
                gid: if has(fattr::GID) { new.gid } else { old.gid },
            };
            writer.set_owner(tree, self.node, (owner != usual).then_some(owner))?;
        }
        if has(fattr::MODE) {
            let kind = tree.inodes.get(self.node)?.kind;
            if kind.is_symlink() {
                return Err(Errno::OPNOTSUPP);
            }
            writer.set_permissions(tree, self.node, Permissions::of_mode(new.mode))?;
        }
        if (accessed, modified) != (NewTime::Unchanged, NewTime::Unchanged) {
            writer.set_times(tree, self.node, accessed, modified)?;
        }
        self.getattr()
    }

    pub(super) fn readlink(&mut self) -> Result<()> {
        let target = self.server.tree.read_link(self.node)?;
        self.answer.put(&*target)
    }

    /// Describes the file system that the guest's writes would go to, or the quota if that is less.
    pub(super) fn statfs(&mut self) -> Result<()> {
        let is_writable = self.writer(self.node).is_ok();
        let tree = &mut self.server.tree;
        tree.reclaim();
        let directory = match tree.host(self.node) {
            Ok(host) if !is_writable || self.server.mode != Some(Mode::Copy) => {
                Some(host.root().as_fd())
            }
            _ => tree.store.scratch.as_ref().map(AsFd::as_fd),
        };
        let mut out = StatfsOut {
            bsize: BLOCK_BYTES as u32,
            frsize: BLOCK_BYTES as u32,
            namelen: Name::MAX_BYTES as u32,
            ..StatfsOut::default()
        };
        if let Some(directory) = directory {
            let host = fs::fstatfs(directory)?;
            let unit = host.f_frsize.try_into().unwrap_or(BLOCK_BYTES);
            let blocks = |count: u64| count.saturating_mul(unit) / BLOCK_BYTES;
            out.blocks = blocks(host.f_blocks);
            out.bfree = blocks(host.f_bfree);
            out.bavail = blocks(host.f_bavail);
            out.files = host.f_files;
            out.ffree = host.f_ffree;
        }
        let (quota, used) = (tree.quota, tree.usage());
        if is_writable && quota.bytes != u64::MAX {
            out.blocks = quota.bytes / BLOCK_BYTES;
            out.bfree = quota.bytes.saturating_sub(used.bytes) / BLOCK_BYTES;
            out.bavail = out.bavail.min(out.bfree);
        }
        if is_writable && quota.inodes != u64::MAX {
            out.files = quota.inodes;
            out.ffree = quota.inodes.saturating_sub(used.inodes);
        }
        self.answer.put(&out)
    }
}

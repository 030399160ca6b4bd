//! Finding, making, moving and removing names.

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use super::Exchange;
use super::abi::{MkdirIn, MknodIn, Rename2In};
use crate::attributes::Permissions;
use crate::inodes::{NodeId, Place};
use crate::name::Name;
use crate::tree::Found;
use crate::volume::Volume;
use crate::write::{Making, New, Rename};

const SYMLINK_MODE: u32 = 0o777;

impl Exchange<'_> {
    pub(super) fn lookup(&mut self) -> Result<()> {
        let name = self.arguments.strings()?;
        let found = match Volume::named(&name) {
            Some(volume) if self.node == NodeId::ROOT => Some(self.mount_root(volume)?),
            _ => {
                let place = self.place_in(self.node, Name::new(&name)?)?;
                self.server.tree.find(&place)?
            }
        };
        match found {
            Some(found) => self.put_entry(&found),
            None => self.answer.put(&self.server.absence()),
        }
    }

    pub(super) fn mknod(&mut self) -> Result<()> {
        let MknodIn { mode, .. } = self.arguments.fixed()?;
        let place = self.place()?;
        let new = match FileType::from_raw_mode(mode) {
            FileType::RegularFile => New::File,
            FileType::Fifo => New::Fifo,
            FileType::Socket => New::Socket,
            _ => return self.writer(self.node).and(Err(Errno::PERM)),
        };
        let found = self.make(&place, new, mode)?;
        self.put_entry(&found)
    }

    pub(super) fn mkdir(&mut self) -> Result<()> {
        let MkdirIn { mode, .. } = self.arguments.fixed()?;
        let place = self.place()?;
        let found = self.make(&place, New::Directory, mode)?;
        self.put_entry(&found)
    }

    pub(super) fn symlink(&mut self) -> Result<()> {
        let (name, target) = self.arguments.name_and_string()?;
        if target.is_empty() {
            return Err(Errno::NOENT);
        }
        if target.len() >= libc::PATH_MAX as usize {
            return Err(Errno::NAMETOOLONG);
        }
        let place = self.place_in(self.node, name)?;
        let found = self.make(&place, New::Symlink(&target), SYMLINK_MODE)?;
        self.put_entry(&found)
    }

    pub(super) fn link(&mut self) -> Result<()> {
        let node = NodeId(self.arguments.fixed()?);
        let place = self.place()?;
        let writer = self.writer(place.parent)?;
        if node.volume() != place.parent.volume() {
            return Err(Errno::XDEV);
        }
        if self.server.tree.inodes.get(node)?.kind.is_dir() {
            return Err(Errno::PERM);
        }
        let found = writer.link(&mut self.server.tree, node, &place)?;
        self.put_entry(&found)
    }

    pub(super) fn unlink(&mut self) -> Result<()> {
        self.remove(|kind| kind.is_dir().then_some(Errno::ISDIR))
    }

    pub(super) fn rmdir(&mut self) -> Result<()> {
        self.remove(|kind| (!kind.is_dir()).then_some(Errno::NOTDIR))
    }

    pub(super) fn rename(&mut self) -> Result<()> {
        let directory = NodeId(self.arguments.fixed()?);
        self.rename_into(directory, Rename::Replace)
    }

    /// `RENAME_WHITEOUT` is refused, since it leaves a device node behind.
    pub(super) fn rename2(&mut self) -> Result<()> {
        let Rename2In { newdir, flags, .. } = self.arguments.fixed()?;
        let how = match flags {
            0 => Rename::Replace,
            libc::RENAME_NOREPLACE => Rename::NoReplace,
            libc::RENAME_EXCHANGE => Rename::Exchange,
            _ => return Err(Errno::INVAL),
        };
        self.rename_into(NodeId(newdir), how)
    }

    /// The request's last argument, as a name in the request's directory.
    pub(super) fn place(&mut self) -> Result<Place> {
        let name = self.arguments.name()?;
        self.place_in(self.node, name)
    }

    pub(super) fn make(&mut self, place: &Place, new: New<'_>, mode: u32) -> Result<Found> {
        let making = self.making(mode);
        self.writer(place.parent)?
            .create(&mut self.server.tree, place, new, making)
    }

    /// What the guest's root makes belongs to the usual owner, so that both can go on with it.
    pub(super) fn making(&self, mode: u32) -> Making {
        let usual = self.server.owner;
        Making {
            permissions: Permissions::of_mode(mode),
            usual,
            creator: if self.caller.uid == 0 {
                usual
            } else {
                self.caller
            },
        }
    }

    pub(super) fn put_entry(&mut self, found: &Found) -> Result<()> {
        let entry = self.server.hand_out(found)?;
        self.answer.put(&entry)
    }

    /// An error, unlike an absence, is not cached, and the mount may yet be bound.
    fn mount_root(&mut self, volume: Volume) -> Result<Found> {
        let tree = &mut self.server.tree;
        tree.hosts.get(volume).map_err(|_| Errno::NOENT)?;
        let root = tree.inodes.add_root(volume)?;
        tree.describe(root)
    }

    fn place_in(&self, parent: NodeId, name: Name) -> Result<Place> {
        self.server.tree.ensure_directory(parent)?;
        Ok(Place { parent, name })
    }

    fn remove(&mut self, objection: fn(FileType) -> Option<Errno>) -> Result<()> {
        let place = self.place()?;
        let writer = self.writer(self.node)?;
        let found = self.server.tree.find(&place)?.ok_or(Errno::NOENT)?;
        match objection(found.attributes.kind) {
            Some(errno) => Err(errno),
            None => writer.remove(&mut self.server.tree, &place, &found),
        }
    }

    fn rename_into(&mut self, directory: NodeId, how: Rename) -> Result<()> {
        let (old, new) = self.arguments.name_and_string()?;
        let from = self.place_in(self.node, old)?;
        let to = self.place_in(directory, Name::new(&new)?)?;
        self.writer(from.parent)?;
        self.writer(to.parent)?
            .rename(&mut self.server.tree, &from, &to, how)
    }
}

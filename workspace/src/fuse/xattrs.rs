//! Reading and changing extended attributes.
//!
//! The guest asks for `security.capability` before it writes to a file. That is refused by its
//! name alone, with no system call.

use rustix::fs::XattrFlags;
use rustix::io::{Errno, Result};

use super::Exchange;
use super::abi::{SetxattrIn, XattrSize};
use crate::xattrs::{MAX_XATTR_BYTES, XattrChange, XattrName};

impl Exchange<'_> {
    pub(super) fn getxattr(&mut self) -> Result<()> {
        let XattrSize { size, .. } = self.arguments.fixed()?;
        let name = self.arguments.strings()?.try_into()?;
        let xattrs = self.server.tree.xattrs(self.node)?;
        self.put_sized(xattrs.get(&name)?, size)
    }

    pub(super) fn listxattr(&mut self) -> Result<()> {
        let XattrSize { size, .. } = self.arguments.fixed()?;
        let list = self.server.tree.xattrs(self.node)?.list();
        self.put_sized(&list, size)
    }

    pub(super) fn setxattr(&mut self) -> Result<()> {
        let SetxattrIn { size, flags } = self.arguments.fixed()?;
        if size as usize > MAX_XATTR_BYTES {
            return Err(Errno::TOOBIG);
        }
        let flags = XattrFlags::from_bits_retain(flags);
        if !(XattrFlags::CREATE | XattrFlags::REPLACE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let (name, value) = self.arguments.string_and_bytes(size as usize)?;
        self.change_xattr(name, XattrChange::Set(&value, flags))
    }

    pub(super) fn removexattr(&mut self) -> Result<()> {
        let name = self.arguments.strings()?;
        self.change_xattr(name, XattrChange::Remove)
    }

    fn change_xattr(&mut self, name: Vec<u8>, change: XattrChange<'_>) -> Result<()> {
        let writer = self.writer(self.node)?;
        let name = XattrName::try_from(name)?;
        let tree = &mut self.server.tree;
        let kind = tree.inodes.get(self.node)?.kind;
        if !kind.is_file() && !kind.is_dir() {
            return Err(Errno::PERM);
        }
        writer.change_xattr(tree, self.node, &name, change)
    }

    /// With no room, the guest is asking how much it needs.
    fn put_sized(&mut self, bytes: &[u8], room: u32) -> Result<()> {
        let size = bytes.len() as u32;
        match room {
            0 => self.answer.put(&XattrSize { size, padding: 0 }),
            _ if size > room => Err(Errno::RANGE),
            _ => self.answer.put(bytes),
        }
    }
}

//! Changing the tree. Each writable mode is one [`Writer`]; a read-only server has none, so no
//! request can reach code that writes.

mod copy;
mod git;
mod through;
mod unnamed;

pub(crate) use copy::CopyOnWrite;
pub(crate) use through::WriteThrough;

use rustix::fs::FileType;
use rustix::io::Result;

use crate::Owner;
use crate::attributes::{Permissions, Time};
use crate::descriptors::File;
use crate::inodes::{NodeId, Place};
use crate::tree::{Found, Tree};
use crate::xattrs::{XattrChange, XattrName};

/// What a guest can make. Device nodes are not among them.
#[derive(Clone, Copy, Debug)]
pub(crate) enum New<'a> {
    File,
    Directory,
    Symlink(&'a [u8]),
    Fifo,
    Socket,
}

impl New<'_> {
    pub(crate) fn kind(self) -> FileType {
        match self {
            Self::File => FileType::RegularFile,
            Self::Directory => FileType::Directory,
            Self::Symlink(_) => FileType::Symlink,
            Self::Fifo => FileType::Fifo,
            Self::Socket => FileType::Socket,
        }
    }
}

/// What a new inode is to be like.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Making {
    pub(crate) permissions: Permissions,
    /// The server's usual owner, and the one that the caller would give it.
    pub(crate) usual: Owner,
    pub(crate) creator: Owner,
}

/// What a rename does about an existing target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rename {
    Replace,
    NoReplace,
    Exchange,
}

/// A new value for one of an inode's times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NewTime {
    Unchanged,
    Now,
    At(Time),
}

/// The changes that a guest can ask for.
pub(crate) trait Writer {
    /// Makes an inode at `place`, which must be free.
    fn create(&self, tree: &mut Tree, place: &Place, new: New<'_>, making: Making)
    -> Result<Found>;

    /// Makes a regular file with no name, which [`Self::link`] may give it later.
    fn create_unnamed(&self, tree: &mut Tree, parent: NodeId, making: Making) -> Result<Found>;

    /// Gives `node`, which is not a directory, another name.
    fn link(&self, tree: &mut Tree, node: NodeId, place: &Place) -> Result<Found>;

    /// Takes its name from `found`, which is at `place`. A directory must be empty.
    fn remove(&self, tree: &mut Tree, place: &Place, found: &Found) -> Result<()>;

    fn rename(&self, tree: &mut Tree, from: &Place, to: &Place, how: Rename) -> Result<()>;

    fn set_permissions(&self, tree: &mut Tree, node: NodeId, new: Permissions) -> Result<()>;

    /// `None` stands for the server's usual owner.
    fn set_owner(&self, tree: &mut Tree, node: NodeId, new: Option<Owner>) -> Result<()>;

    /// Drops setuid and setgid, as a write or a change of owner does.
    fn disarm(&self, tree: &mut Tree, node: NodeId) -> Result<()>;

    /// Only for a regular file or a directory.
    fn change_xattr(
        &self,
        tree: &mut Tree,
        node: NodeId,
        name: &XattrName,
        change: XattrChange<'_>,
    ) -> Result<()>;

    fn set_times(
        &self,
        tree: &mut Tree,
        node: NodeId,
        accessed: NewTime,
        modified: NewTime,
    ) -> Result<()>;

    /// Decides whether the regular file `node` may be opened for writing or truncated.
    fn allow_writing(&self, tree: &mut Tree, node: NodeId) -> Result<()>;

    /// The file to which a change of `node`'s bytes must go. Bytes from `keep` on are about to be
    /// cut off, and need not be in it.
    fn file_to_change(&self, tree: &mut Tree, node: NodeId, keep: u64) -> Result<File>;

    /// Makes an open file or directory durable.
    fn sync(&self, tree: &mut Tree, node: NodeId) -> Result<()>;
}

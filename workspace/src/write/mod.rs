//! Changing the tree. Each writable mode is one [`Writer`]; a read-only server has none, so no
//! request can reach code that writes.

mod copy;
mod git;
mod through;

pub(crate) use copy::CopyOnWrite;
pub(crate) use through::WriteThrough;

use rustix::fs::FileType;
use rustix::io::Result;

use crate::attributes::{Permissions, Time};
use crate::descriptors::File;
use crate::inodes::{NodeId, Place};
use crate::tree::{Found, Tree};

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

/// The changes that a guest can ask for. Permissions arrive with their privileged bits dropped.
pub(crate) trait Writer {
    /// Makes an inode at `place`, which must be free.
    fn create(
        &self,
        tree: &mut Tree,
        place: &Place,
        new: New<'_>,
        permissions: Permissions,
    ) -> Result<Found>;

    /// Gives `node`, which is not a directory, another name.
    fn link(&self, tree: &mut Tree, node: NodeId, place: &Place) -> Result<Found>;

    /// Takes its name from `found`, which is at `place`. A directory must be empty.
    fn remove(&self, tree: &mut Tree, place: &Place, found: &Found) -> Result<()>;

    fn rename(&self, tree: &mut Tree, from: &Place, to: &Place, how: Rename) -> Result<()>;

    fn set_permissions(&self, tree: &mut Tree, node: NodeId, new: Permissions) -> Result<()>;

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

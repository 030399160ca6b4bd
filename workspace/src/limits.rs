//! Bounds on everything that a guest can make the server remember.

/// The sizes of a server's tables. A request that would exceed one fails, and no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Inodes known at once, and host names known for them. Beyond it: `ENFILE`.
    pub inodes: usize,
    /// Open files and directories. Beyond it: `ENFILE`.
    pub handles: usize,
    /// Memory for the listings of open directories. Beyond it: `ENOMEM`.
    pub listing_bytes: usize,
    /// Memory for the names and inodes in the copy-on-write layer. Beyond it: `ENOSPC`.
    pub layer_bytes: usize,
    /// Memory for the paths of the host's files that were served. Beyond it, no request fails, but
    /// the state says that its list is [incomplete](crate::State::served_is_complete).
    pub served_bytes: usize,
    /// Host descriptors kept for open files. Beyond it, the least recently used one is closed.
    pub cached_descriptors: usize,
    /// Host descriptors kept because they cannot be reopened. Beyond it: `ENFILE`.
    pub pinned_descriptors: usize,
}

impl Limits {
    /// About the most memory that a server within these limits takes.
    pub fn memory_bytes(&self) -> usize {
        /// An inode's entries in the tables, with a name of the usual length.
        const INODE_BYTES: usize = 256;
        self.inodes * INODE_BYTES + self.listing_bytes + self.layer_bytes + self.served_bytes
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            inodes: 1 << 21,
            handles: 1 << 16,
            listing_bytes: 128 << 20,
            layer_bytes: 512 << 20,
            served_bytes: 64 << 20,
            cached_descriptors: 128,
            pinned_descriptors: 512,
        }
    }
}

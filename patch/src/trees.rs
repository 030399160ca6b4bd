//! What the caller provides: two trees, and the paths at which they may differ.

use std::io::{self, Read};

/// What a path holds, as far as git tells things apart. Directories are implied by their files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A regular file that its owner cannot execute.
    File,
    /// A regular file that its owner can execute.
    Executable,
    /// A symbolic link.
    Link,
}

/// One of the two trees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// The host's directory.
    Before,
    /// What the guest made of it.
    After,
}

/// A path, and what each tree holds there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// Relative to the root, with `/` between its parts.
    pub path: Vec<u8>,
    /// `None` if the host has nothing there, or a directory.
    pub before: Option<Kind>,
    /// `None` if the guest has nothing there, or a directory.
    pub after: Option<Kind>,
}

/// The two trees to compare. A file may be read more than once, and must be the same each time.
pub trait Trees {
    /// Sorted by path; a superset of the paths that differ.
    fn changes(&mut self) -> io::Result<Vec<Change>>;

    /// Size and bytes of any file, or a link's target; `None` if there is none.
    fn read(&mut self, side: Side, path: &[u8]) -> io::Result<Option<(u64, Box<dyn Read + '_>)>>;
}

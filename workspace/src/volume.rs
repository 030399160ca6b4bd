//! The workspace and the read-only mounts beside it.
//!
//! They are separate trees in one table of inodes, told apart by a tag in each node id. So they
//! share every limit, the one on descriptors included.

use serde::{Deserialize, Serialize};

use crate::name::Name;

/// The most read-only mounts that one server has.
pub const MAX_MOUNTS: usize = 16;

/// The name under which the root of mount `index` is found in the workspace's root.
///
/// It is never listed, and is too long for any real file to have. FUSE allows 1,024 bytes.
pub fn mount_name(index: usize) -> Vec<u8> {
    format!("mount-{index:0>width$}", width = Name::MAX_BYTES).into_bytes()
}

/// The workspace, or one of the mounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Volume(pub(crate) u8);

impl Volume {
    pub(crate) const WORKSPACE: Self = Self(0);

    pub(crate) fn mounts() -> impl Iterator<Item = Self> {
        (1..=MAX_MOUNTS as u8).map(Self)
    }

    /// The mount that has this [`mount_name`].
    pub(crate) fn named(name: &[u8]) -> Option<Self> {
        if name.len() <= Name::MAX_BYTES {
            return None;
        }
        let mut mounts = Self::mounts().enumerate();
        mounts.find_map(|(index, it)| (mount_name(index) == name).then_some(it))
    }

    /// Its index among the mounts.
    pub(crate) fn mount(self) -> Option<usize> {
        usize::from(self.0).checked_sub(1)
    }

    pub(crate) fn is_valid(self) -> bool {
        usize::from(self.0) <= MAX_MOUNTS
    }
}

//! What the guest is told about an inode.

use std::time::UNIX_EPOCH;

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::Owner;
use crate::data::Footprint;

/// The unit in which disk space is given out.
pub(crate) const BLOCK_BYTES: u64 = 4096;
/// The unit in which `stat` counts it.
pub(crate) const SECTOR_BYTES: u64 = 512;

/// A moment, counted from the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Time {
    pub(crate) seconds: i64,
    pub(crate) nanoseconds: u32,
}

impl Time {
    pub(crate) fn nanoseconds_since(self, earlier: Self) -> i128 {
        let whole = |it: Self| i128::from(it.seconds) * 1_000_000_000 + i128::from(it.nanoseconds);
        whole(self) - whole(earlier)
    }

    /// Not from rustix, whose first look for the vDSO makes calls that the filter does not allow.
    pub(crate) fn now() -> Self {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            seconds: now.as_secs().cast_signed(),
            nanoseconds: now.subsec_nanos(),
        }
    }
}

/// The low twelve bits of a mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "u32")]
pub(crate) struct Permissions(u32);

impl From<u32> for Permissions {
    fn from(mode: u32) -> Self {
        Self::of_mode(mode)
    }
}

impl Permissions {
    const ALL: u32 = 0o7777;

    pub(crate) fn of_mode(mode: u32) -> Self {
        Self(mode & Self::ALL)
    }

    /// Drops the bits that would lend a program somebody's rights. On a directory, setgid only
    /// chooses the group of new files.
    pub(crate) fn unprivileged(self, kind: FileType) -> Self {
        match kind {
            FileType::Directory => Self(self.0 & !libc::S_ISUID),
            _ => Self(self.0 & !(libc::S_ISUID | libc::S_ISGID)),
        }
    }

    /// What Linux leaves of a file's mode when its content or its owner changes. Setgid without
    /// the group's execute bit lends no rights.
    pub(crate) fn disarmed(self) -> Self {
        match self.0 & libc::S_IXGRP {
            0 => Self(self.0 & !libc::S_ISUID),
            _ => self.unprivileged(FileType::RegularFile),
        }
    }

    pub(crate) fn with(self, bits: u32) -> Self {
        Self::of_mode(self.0 | bits)
    }

    pub(crate) fn owner_may_write(self) -> bool {
        self.0 & libc::S_IWUSR != 0
    }

    pub(crate) fn bits(self) -> u32 {
        self.0
    }
}

/// The inode number that programs in the guest see. Unlike a node id, it stays the same when the
/// guest forgets the inode and looks it up again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct InodeNumber(pub(crate) u64);

/// The result of `stat`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attributes {
    pub(crate) number: InodeNumber,
    #[serde(with = "kind_as_mode")]
    pub(crate) kind: FileType,
    /// There is one only where it is not the server's usual one.
    pub(crate) owner: Option<Owner>,
    pub(crate) permissions: Permissions,
    pub(crate) links: u32,
    pub(crate) size: u64,
    /// In units of 512 bytes.
    pub(crate) blocks: u64,
    pub(crate) accessed: Time,
    pub(crate) modified: Time,
    pub(crate) changed: Time,
}

impl Attributes {
    /// Those of an empty inode that got its first name at `time`.
    pub(crate) fn new(
        number: InodeNumber,
        kind: FileType,
        permissions: Permissions,
        time: Time,
    ) -> Self {
        Self {
            number,
            kind,
            owner: None,
            permissions,
            links: if kind.is_dir() { 2 } else { 1 },
            size: 0,
            blocks: 0,
            accessed: time,
            modified: time,
            changed: time,
        }
    }

    pub(crate) fn set_footprint(&mut self, footprint: Footprint) {
        self.size = footprint.size;
        self.blocks = footprint.allocated / SECTOR_BYTES;
    }

    pub(crate) fn allocated_bytes(&self) -> u64 {
        self.blocks.saturating_mul(SECTOR_BYTES)
    }

    /// Whether the inode has a name besides the one that it was found by.
    pub(crate) fn is_hard_linked(&self) -> bool {
        !self.kind.is_dir() && self.links > 1
    }
}

/// Saves an inode's type as the bits that it has in a mode.
pub(crate) mod kind_as_mode {
    use rustix::fs::FileType;
    use serde::{Deserialize, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(kind: &FileType, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u32(kind.as_raw_mode())
    }

    pub(crate) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<FileType, D::Error> {
        u32::deserialize(from).map(FileType::from_raw_mode)
    }
}

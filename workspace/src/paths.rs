//! Tables of the host's paths, which outlast the inodes that were found there.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::name::Name;
use crate::volume::Volume;

/// About what an entry takes besides its path.
const ENTRY_BYTES: usize = 64;

/// A path from the root of one of the host's directories.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct HostPath {
    pub(crate) volume: Volume,
    pub(crate) bytes: Vec<u8>,
}

impl HostPath {
    pub(crate) fn in_workspace(bytes: &[u8]) -> Self {
        Self {
            volume: Volume::WORKSPACE,
            bytes: bytes.to_vec(),
        }
    }

    pub(crate) fn names(&self) -> Vec<&[u8]> {
        self.bytes.split(|&byte| byte == b'/').collect()
    }

    /// Whether it leads strictly down from the root.
    pub(crate) fn is_valid(&self) -> bool {
        self.volume.is_valid() && self.bytes.split(|&it| it == b'/').all(Name::is_valid)
    }

    fn followed_by(&self, rest: &[u8]) -> Self {
        Self {
            volume: self.volume,
            bytes: [&self.bytes, rest].concat(),
        }
    }
}

/// A value for each of some paths, within a bound on memory.
#[derive(Debug)]
pub(crate) struct PathTable<T> {
    entries: BTreeMap<HostPath, T>,
    spare_bytes: usize,
    /// Whether a path has been left out for want of room.
    pub(crate) has_overflowed: bool,
}

impl<T: Copy> PathTable<T> {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self {
            entries: BTreeMap::new(),
            spare_bytes: max_bytes,
            has_overflowed: false,
        }
    }

    pub(crate) fn get(&self, path: &HostPath) -> Option<T> {
        self.entries.get(path).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (HostPath, T)> {
        self.entries.iter().map(|(path, &it)| (path.clone(), it))
    }

    pub(crate) fn insert(&mut self, path: HostPath, value: T) {
        if let Some(known) = self.entries.get_mut(&path) {
            *known = value;
        } else if let Some(spare) = self.spare_bytes.checked_sub(ENTRY_BYTES + path.bytes.len()) {
            self.spare_bytes = spare;
            self.entries.insert(path, value);
        } else {
            self.has_overflowed = true;
        }
    }

    pub(crate) fn remove(&mut self, path: &HostPath) -> Option<T> {
        let value = self.entries.remove(path)?;
        self.spare_bytes += ENTRY_BYTES + path.bytes.len();
        Some(value)
    }

    /// Follows a rename. What was at `to` is dropped, unless the two were exchanged.
    pub(crate) fn rename(&mut self, from: &HostPath, to: &HostPath, is_exchange: bool) {
        let (moved, displaced) = (self.take_tree(from), self.take_tree(to));
        for (rest, value) in moved {
            self.insert(to.followed_by(&rest), value);
        }
        for (rest, value) in displaced.into_iter().filter(|_| is_exchange) {
            self.insert(from.followed_by(&rest), value);
        }
    }

    /// Removes `top` and all beneath it, and returns what follows `top` in each path.
    fn take_tree(&mut self, top: &HostPath) -> Vec<(Vec<u8>, T)> {
        // `0` is the byte after `/`.
        let beneath = self
            .entries
            .range(top.followed_by(b"/")..top.followed_by(b"0"));
        let paths: Vec<_> = beneath.map(|it| it.0).chain([top]).cloned().collect();
        let take = |mut path: HostPath| {
            let value = self.remove(&path)?;
            Some((path.bytes.split_off(top.bytes.len()), value))
        };
        paths.into_iter().filter_map(take).collect()
    }
}

impl<T: Copy> Extend<(HostPath, T)> for PathTable<T> {
    fn extend<I: IntoIterator<Item = (HostPath, T)>>(&mut self, entries: I) {
        for (path, value) in entries {
            self.insert(path, value);
        }
    }
}

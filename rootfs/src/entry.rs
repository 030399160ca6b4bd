//! One entry of a layer. These types are the index's format, so a change needs a new version.
//!
//! A path is relative to the root, which is the empty path, and has no `.`, `..` or empty name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::limits::{DEPTH, NAME_BYTES, PATH_BYTES, XATTR_BYTES, XATTRS_BYTES};
use crate::{Error, Result};

pub(crate) const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
pub(crate) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

/// What an extended attribute takes in memory beside its name and value.
const XATTR_OVERHEAD_BYTES: usize = 96;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) path: Vec<u8>,
    pub(crate) change: Change,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    Add(Attributes, Content),
    /// Another name for the file at this path, in this layer or below. The attributes are only
    /// kept for export, since other runtimes apply them to the file.
    HardLink(Attributes, Vec<u8>),
    /// Removes the path from the layers below.
    Whiteout,
    /// Removes what the layers below have in the directory.
    Opaque,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Content {
    /// The offset is in the layer's data, and a multiple of a page.
    File {
        offset: u64,
        size: u64,
    },
    Directory,
    Symlink(Vec<u8>),
    Character(Device),
    Block(Device),
    Fifo,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Device {
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Attributes {
    /// Without the bits for the file's type.
    pub(crate) mode: u16,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) mtime: Time,
    /// In the order of their names.
    pub(crate) xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// The nanoseconds count forwards, also before 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Time {
    pub(crate) seconds: i64,
    pub(crate) nanoseconds: u32,
}

/// The number that EROFS has for an attribute's prefix, and the rest of its name. There is none
/// for what Linux could not read there, or what the guest's overlay would take for its own.
pub(crate) fn xattr_namespace(name: &[u8]) -> Option<(u8, &[u8])> {
    match name {
        ACCESS_ACL => Some((2, b"")),
        DEFAULT_ACL => Some((3, b"")),
        _ if name.starts_with(b"trusted.overlay.") || name.contains(&0) => None,
        _ => [(1, "user."), (4, "trusted."), (6, "security.")]
            .into_iter()
            .find_map(|(number, prefix)| Some((number, name.strip_prefix(prefix.as_bytes())?)))
            .filter(|(_, rest)| !rest.is_empty()),
    }
}

/// Those of `xattrs` that an image keeps.
pub(crate) fn kept_xattrs(xattrs: BTreeMap<Vec<u8>, Vec<u8>>) -> Vec<(Vec<u8>, Vec<u8>)> {
    let is_kept = |(name, _): &(Vec<u8>, _)| xattr_namespace(name).is_some();
    xattrs.into_iter().filter(is_kept).collect()
}

pub(crate) fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|it| !it.is_empty())
}

/// A path's directory and its last name.
pub(crate) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = path.rsplitn(2, |&byte| byte == b'/');
    let name = parts.next().unwrap_or_default();
    (parts.next().unwrap_or_default(), name)
}

pub(crate) fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    match directory {
        [] => name.to_vec(),
        _ => [directory, b"/", name].concat(),
    }
}

/// An archive's name as a path. As in Docker, neither `/` nor `..` leads above the root.
pub(crate) fn clamp(name: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    for name in names(name) {
        match name {
            b"." => {}
            b".." => drop(kept.pop()),
            _ => kept.push(name),
        }
    }
    kept.join(&b'/')
}

pub(crate) fn check_extent(path: &[u8], bytes: usize, depth: usize) -> Result<()> {
    let problem = if bytes > PATH_BYTES {
        format!("its path is longer than {PATH_BYTES} bytes")
    } else if depth > DEPTH {
        format!("its path is more than {DEPTH} names deep")
    } else {
        return Ok(());
    };
    Err(Error::entry(path, problem))
}

impl Entry {
    fn xattrs(&self) -> &[(Vec<u8>, Vec<u8>)] {
        match &self.change {
            Change::Add(attributes, _) | Change::HardLink(attributes, _) => &attributes.xattrs,
            Change::Whiteout | Change::Opaque => &[],
        }
    }

    fn target(&self) -> Option<&[u8]> {
        match &self.change {
            Change::Add(_, Content::Symlink(target)) | Change::HardLink(_, target) => Some(target),
            _ => None,
        }
    }

    /// What it counts for in [`Limits::table_bytes`](crate::Limits::table_bytes).
    pub(crate) fn table_bytes(&self) -> usize {
        let xattrs = self.xattrs().iter();
        let xattrs = xattrs.map(|(name, value)| name.len() + value.len() + XATTR_OVERHEAD_BYTES);
        self.path.len() + self.target().map_or(0, <[u8]>::len) + xattrs.sum::<usize>()
    }

    /// Refuses what Linux, EROFS or an exported layer could not hold.
    pub(crate) fn check(&self) -> Result<()> {
        let path = &self.path;
        check_extent(path, path.len(), names(path).count())?;
        let may_be_root = matches!(
            self.change,
            Change::Add(_, Content::Directory) | Change::Opaque
        );
        let is_unsound = |it: &[u8]| it.is_empty() || it.len() > PATH_BYTES || it.contains(&0);
        let xattrs = || self.xattrs().iter().map(|it| (it.0.len(), it.1.len()));
        let problem = if path.is_empty() && !may_be_root {
            "the root must be a directory".into()
        } else if names(path).any(|name| name.len() > NAME_BYTES || name.contains(&0)) {
            format!("a name in its path has a NUL, or more than {NAME_BYTES} bytes")
        } else if names(path).any(|name| name.starts_with(crate::tar::WHITEOUT)) {
            "a name that starts with .wh. marks a deletion in a layer".into()
        } else if self.target().is_some_and(is_unsound) {
            format!("its target is empty, or has a NUL or more than {PATH_BYTES} bytes")
        } else if xattrs().any(|(name, value)| name > NAME_BYTES || value > XATTR_BYTES) {
            format!(
                "an extended attribute has more than {NAME_BYTES} bytes in its name, or \
                 {XATTR_BYTES} in its value"
            )
        } else if xattrs().map(|(name, value)| name + value).sum::<usize>() > XATTRS_BYTES {
            format!("its extended attributes have more than {XATTRS_BYTES} bytes")
        } else if let Change::Add(_, Content::Character(it) | Content::Block(it)) = &self.change
            && (it.major >= 1 << 12 || it.minor >= 1 << 20)
        {
            "its device number is larger than any in Linux".into()
        } else {
            return Ok(());
        };
        Err(Error::entry(path, problem))
    }
}

//! Extended attributes, of which there are only those in the `user` namespace.

use std::collections::BTreeMap;
use std::os::fd::AsFd;

use rustix::fs::{self, XattrFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

const NAMESPACE: &[u8] = b"user.";
const MAX_NAME_BYTES: usize = 255;
/// The most that one inode's names and values take together. It is also Linux's limit on a value
/// and on a list of names.
pub(crate) const MAX_XATTR_BYTES: usize = 64 << 10;
/// About what an attribute takes in memory besides its name and value.
const ENTRY_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>")]
pub(crate) struct XattrName(Vec<u8>);

impl TryFrom<Vec<u8>> for XattrName {
    type Error = Errno;

    /// `ls -l` stops asking for labels and ACLs once it has had `EOPNOTSUPP`.
    fn try_from(name: Vec<u8>) -> Result<Self> {
        match name.strip_prefix(NAMESPACE) {
            None => Err(Errno::OPNOTSUPP),
            Some(_) if name.len() > MAX_NAME_BYTES => Err(Errno::RANGE),
            Some(rest) if rest.is_empty() || rest.contains(&0) => Err(Errno::INVAL),
            Some(_) => Ok(Self(name)),
        }
    }
}

impl XattrName {
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// A change to one attribute.
#[derive(Clone, Copy, Debug)]
pub(crate) enum XattrChange<'a> {
    Set(&'a [u8], XattrFlags),
    Remove,
}

/// All of one inode's attributes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Pairs", into = "Pairs")]
pub(crate) struct Xattrs(BTreeMap<XattrName, Vec<u8>>);

/// Not every format has keys that are bytes.
type Pairs = Vec<(XattrName, Vec<u8>)>;

impl From<Pairs> for Xattrs {
    fn from(pairs: Pairs) -> Self {
        Self(pairs.into_iter().collect())
    }
}

impl From<Xattrs> for Pairs {
    fn from(xattrs: Xattrs) -> Self {
        xattrs.0.into_iter().collect()
    }
}

impl Xattrs {
    /// Those of one of the host's files. A file system that has none is no error.
    pub(crate) fn of(file: impl AsFd) -> Result<Self> {
        let mut xattrs = Self::default();
        if let Ok(0) | Err(Errno::OPNOTSUPP) = fs::flistxattr_query(&file) {
            return Ok(xattrs);
        }
        let (mut list, mut value) = (vec![0; MAX_XATTR_BYTES], vec![0; MAX_XATTR_BYTES]);
        let len = fs::flistxattr(&file, list.as_mut_slice())?;
        list.truncate(len);
        let names = list.split(|&byte| byte == 0);
        for name in names.filter_map(|name| XattrName::try_from(name.to_vec()).ok()) {
            match fs::fgetxattr(&file, name.as_bytes(), value.as_mut_slice()) {
                Err(Errno::NODATA) => None,
                len => xattrs.0.insert(name, value.split_at(len?).0.to_vec()),
            };
        }
        Ok(xattrs)
    }

    pub(crate) fn put_on(&self, file: impl AsFd) -> Result<()> {
        let mut all = self.0.iter();
        all.try_for_each(|(name, it)| {
            fs::fsetxattr(&file, name.as_bytes(), it, XattrFlags::empty())
        })
    }

    pub(crate) fn get(&self, name: &XattrName) -> Result<&[u8]> {
        self.0.get(name).map(Vec::as_slice).ok_or(Errno::NODATA)
    }

    /// The names, each ended by a NUL.
    pub(crate) fn list(&self) -> Vec<u8> {
        let names = self.0.keys();
        names.flat_map(|it| [&it.0[..], b"\0"].concat()).collect()
    }

    /// The same attributes after `change`, if Linux's rules and the limit allow it.
    pub(crate) fn changed(mut self, name: &XattrName, change: XattrChange<'_>) -> Result<Self> {
        let existed = self.0.remove(name).is_some();
        let XattrChange::Set(value, flags) = change else {
            return existed.then_some(self).ok_or(Errno::NODATA);
        };
        if flags.contains(XattrFlags::CREATE) && existed {
            return Err(Errno::EXIST);
        }
        if flags.contains(XattrFlags::REPLACE) && !existed {
            return Err(Errno::NODATA);
        }
        self.0.insert(name.clone(), value.to_vec());
        let fits = self.payload_bytes() <= MAX_XATTR_BYTES;
        fits.then_some(self).ok_or(Errno::NOSPC)
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.payload_bytes() + self.0.len() * ENTRY_BYTES
    }

    fn payload_bytes(&self) -> usize {
        let sizes = self.0.iter().map(|(name, it)| name.0.len() + 1 + it.len());
        sizes.sum()
    }
}

//! One component of a path.

use rustix::io::{Errno, Result};

/// A name that leads exactly one step down from a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Name(Box<[u8]>);

impl Name {
    /// The longest name that Linux file systems take.
    pub(crate) const MAX_BYTES: usize = 255;

    pub(crate) fn new(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > Self::MAX_BYTES {
            return Err(Errno::NAMETOOLONG);
        }
        if matches!(bytes, b"" | b"." | b"..") || bytes.contains(&b'/') || bytes.contains(&0) {
            return Err(Errno::INVAL);
        }
        Ok(Self(bytes.into()))
    }

    /// A value that sorts before every name, to start a range with.
    pub(crate) fn lower_bound() -> Self {
        Self(Box::default())
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

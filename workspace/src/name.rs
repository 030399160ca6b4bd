//! One component of a path.

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

/// A name that leads exactly one step down from a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Box<[u8]>")]
pub(crate) struct Name(Box<[u8]>);

impl Name {
    /// The longest name that Linux file systems take.
    pub(crate) const MAX_BYTES: usize = 255;

    pub(crate) fn new(bytes: &[u8]) -> Result<Self> {
        Self::check(bytes).map(|()| Self(bytes.into()))
    }

    pub(crate) fn is_valid(bytes: &[u8]) -> bool {
        Self::check(bytes).is_ok()
    }

    fn check(bytes: &[u8]) -> Result<()> {
        if bytes.len() > Self::MAX_BYTES {
            return Err(Errno::NAMETOOLONG);
        }
        if matches!(bytes, b"" | b"." | b"..") || bytes.contains(&b'/') || bytes.contains(&0) {
            return Err(Errno::INVAL);
        }
        Ok(())
    }

    /// A value that sorts before every name, to start a range with.
    pub(crate) fn lower_bound() -> Self {
        Self(Box::default())
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl TryFrom<Box<[u8]>> for Name {
    type Error = &'static str;

    fn try_from(bytes: Box<[u8]>) -> std::result::Result<Self, Self::Error> {
        match Self::check(&bytes) {
            Ok(()) => Ok(Self(bytes)),
            Err(_) => Err("a name does not lead one step down"),
        }
    }
}

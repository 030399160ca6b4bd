//! What a server is told about the directory that it serves.

use std::fmt;
use std::os::fd::OwnedFd;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// What becomes of the guest's writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// They go to a layer of the sandbox's own, and the directory is never changed.
    #[default]
    Copy,
    /// They fail with `EROFS`.
    ReadOnly,
    /// They change the directory at once.
    WriteThrough,
}

impl Mode {
    fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::ReadOnly => "read-only",
            Self::WriteThrough => "write-through",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        [Self::Copy, Self::ReadOnly, Self::WriteThrough]
            .into_iter()
            .find(|mode| mode.name() == text)
            .ok_or_else(|| Error::UnknownMode(text.to_owned()))
    }
}

/// Whom the guest sees as the owner of the files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// A user id in the guest.
    pub uid: u32,
    /// A group id in the guest.
    pub gid: u32,
}

/// A directory to serve, and how. Both descriptors may be `O_PATH`.
#[derive(Debug)]
pub struct Binding {
    /// What becomes of the guest's writes.
    pub mode: Mode,
    /// The host's directory. Without one, the workspace starts out empty.
    pub directory: Option<OwnedFd>,
    /// An empty directory for the layer's data files, which `copy` mode needs. The server never
    /// cleans it up: whoever made it removes it once the server is gone.
    pub scratch: Option<OwnedFd>,
}

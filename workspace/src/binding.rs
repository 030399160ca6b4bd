//! What a server is told about the directory that it serves.

use std::fmt;
use std::os::fd::OwnedFd;
use std::str::FromStr;

use keiki_masks::Masks;
use serde::{Deserialize, Serialize};

use crate::Error;

/// What becomes of the guest's writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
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

/// Whom the guest sees as the owner of the files, unless it has given one to somebody else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// A user id in the guest.
    pub uid: u32,
    /// A group id in the guest.
    pub gid: u32,
}

/// How much a guest may add to the host's disk. Beyond it, the guest gets `ENOSPC`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Quota {
    /// The blocks of regular files, in bytes.
    pub bytes: u64,
    /// New files, directories and links.
    pub inodes: u64,
}

impl Quota {
    /// No limit but the disk's.
    pub const NONE: Self = Self::new(u64::MAX, u64::MAX);

    /// So many bytes, and so many new files.
    pub const fn new(bytes: u64, inodes: u64) -> Self {
        Self { bytes, inodes }
    }
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            bytes: 16 << 30,
            inodes: 1 << 20,
        }
    }
}

/// A directory to serve, and how. The directories' descriptors may be `O_PATH`.
#[derive(Debug)]
pub struct Binding {
    /// What becomes of the guest's writes.
    pub mode: Mode,
    /// The host's directory. Without one, the workspace starts out empty.
    pub directory: Option<OwnedFd>,
    /// An empty directory for the layer's data files, which `copy` mode needs. The other modes
    /// use it only to save a deleted file. Whoever made it removes it once the server is gone.
    pub scratch: Option<OwnedFd>,
    /// At most [`MAX_PACKS`](crate::MAX_PACKS), open for reading, with a restored state's data.
    pub packs: Vec<OwnedFd>,
    /// At most [`MAX_MOUNTS`](crate::MAX_MOUNTS) further directories, served read-only.
    pub mounts: Vec<OwnedFd>,
    /// How much the guest may add.
    pub quota: Quota,
    /// Which of the host's files are masked or hidden, in the mounts too.
    pub masks: Masks,
}

/// No directories, no quota and no masks.
impl Default for Binding {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            directory: None,
            scratch: None,
            packs: Vec::new(),
            mounts: Vec::new(),
            quota: Quota::NONE,
            masks: Masks::none(),
        }
    }
}

//! The host's directory, and the only ways into it.
//!
//! No descriptor of a subdirectory outlives a request, because the host may move that directory
//! out of the workspace. Each request walks down from the root again with `openat2`, which
//! follows no link, and then acts on a single name without following that either.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, RawDir, ResolveFlags, Stat, Uid};
use rustix::io::{Errno, Result};

use crate::attributes::{Attributes, InodeNumber, Permissions, Time};
use crate::descriptors::Access;
use crate::handles::Listed;
use crate::name::Name;
use crate::volume::Volume;

/// This many names of any length fit in one path.
const NAMES_PER_STEP: usize = libc::PATH_MAX as usize / (Name::MAX_BYTES + 1);
const LISTING_BUFFER_BYTES: usize = 16 << 10;
/// Where a mount's tag goes in an inode number, which a double can then still hold.
const VOLUME_SHIFT: u32 = 48;

/// What tells one of the host's inodes from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    /// One directory may be both in the workspace and in a mount.
    volume: Volume,
    device: u64,
    inode: u64,
    /// The host reuses inode numbers, and the guest cannot have an inode change its type.
    kind: u32,
}

impl Identity {
    fn new(volume: Volume, stat: &Stat) -> Self {
        Self {
            volume,
            device: stat.st_dev,
            inode: stat.st_ino,
            kind: stat.st_mode & libc::S_IFMT,
        }
    }
}

/// One of the host's inodes, as it was just now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Status {
    pub(crate) identity: Identity,
    pub(crate) attributes: Attributes,
    pub(crate) owner: (Uid, Gid),
}

impl Status {
    /// Opens the regular file or directory that has just been seen under `name`. If the host swaps
    /// in something else meanwhile, the flags keep that from blocking and it is closed unused.
    pub(crate) fn open(
        &self,
        directory: &Directory,
        name: &[u8],
        access: Access,
    ) -> Result<OwnedFd> {
        let flags = access.flags() | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = open_beneath(directory, name, flags, Mode::empty())?;
        let stat = fs::statat(&file, c"", AtFlags::EMPTY_PATH)?;
        if Identity::new(self.identity.volume, &stat) != self.identity {
            return Err(Errno::STALE);
        }
        Ok(file)
    }
}

/// A directory within the workspace, held for the length of one request.
#[derive(Clone, Debug)]
pub(crate) struct Directory(Arc<OwnedFd>);

impl Directory {
    pub(crate) fn read_link(&self, name: &[u8]) -> Result<Box<[u8]>> {
        Ok(fs::readlinkat(self, name, Vec::new())?.into_bytes().into())
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// All the directories that the guest was given.
#[derive(Debug, Default)]
pub(crate) struct Hosts {
    pub(crate) workspace: Option<Host>,
    pub(crate) mounts: Vec<Host>,
}

impl Hosts {
    pub(crate) fn get(&self, volume: Volume) -> Result<&Host> {
        let host = match volume.mount() {
            None => self.workspace.as_ref(),
            Some(index) => self.mounts.get(index),
        };
        host.ok_or(Errno::STALE)
    }
}

/// One of those directories.
#[derive(Debug)]
pub(crate) struct Host {
    volume: Volume,
    root: Directory,
    device: u64,
    owner: (Uid, Gid),
}

impl Host {
    pub(crate) fn new(volume: Volume, root: OwnedFd) -> Result<Self> {
        let stat = fs::statat(&root, c"", AtFlags::EMPTY_PATH)?;
        if !FileType::from_raw_mode(stat.st_mode).is_dir() {
            return Err(Errno::NOTDIR);
        }
        Ok(Self {
            volume,
            root: Directory(Arc::new(root)),
            device: stat.st_dev,
            owner: owner_of(&stat),
        })
    }

    pub(crate) fn root(&self) -> &Directory {
        &self.root
    }

    pub(crate) fn owner(&self) -> (Uid, Gid) {
        self.owner
    }

    /// Walks down from the root. Fails with `ESTALE` if the path no longer leads to a directory,
    /// which makes the guest look the path up afresh.
    pub(crate) fn directory(&self, path: &[&[u8]]) -> Result<Directory> {
        let mut directory = self.root.clone();
        for names in path.chunks(NAMES_PER_STEP) {
            let flags = OFlags::PATH | OFlags::DIRECTORY;
            match open_beneath(&directory, &names.join(&b'/'), flags, Mode::empty()) {
                Ok(next) => directory = Directory(Arc::new(next)),
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Err(Errno::STALE),
                Err(errno) => return Err(errno),
            }
        }
        Ok(directory)
    }

    /// Describes what has `name` in `directory`, if anything does.
    pub(crate) fn find(&self, directory: &Directory, name: &[u8]) -> Result<Option<Status>> {
        match fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => Ok(Some(self.describe(&stat))),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    pub(crate) fn status(&self, file: impl AsFd) -> Result<Status> {
        fs::statat(file, c"", AtFlags::EMPTY_PATH).map(|stat| self.describe(&stat))
    }

    /// Passes each of `directory`'s entries to `visit`, until that fails.
    pub(crate) fn list(
        &self,
        directory: &Directory,
        mut visit: impl FnMut(Listed) -> Result<()>,
    ) -> Result<()> {
        let directory = open_directory(directory, b".")?;
        let device = self.status(&directory)?.identity.device;
        let mut buffer = [MaybeUninit::uninit(); LISTING_BUFFER_BYTES];
        let mut entries = RawDir::new(&directory, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            if let Ok(name) = Name::new(entry.file_name().to_bytes()) {
                visit(Listed {
                    name,
                    number: self.number(device, entry.ino()),
                    kind: entry.file_type(),
                })?;
            }
        }
        Ok(())
    }

    fn describe(&self, stat: &Stat) -> Status {
        let time = |seconds, nanoseconds| Time {
            seconds,
            nanoseconds: nanoseconds as u32,
        };
        Status {
            identity: Identity::new(self.volume, stat),
            attributes: Attributes {
                number: self.number(stat.st_dev, stat.st_ino),
                kind: FileType::from_raw_mode(stat.st_mode),
                owner: None,
                permissions: Permissions::of_mode(stat.st_mode),
                links: stat.st_nlink.try_into().unwrap_or(u32::MAX),
                size: stat.st_size.try_into().unwrap_or(0),
                blocks: stat.st_blocks.try_into().unwrap_or(0),
                accessed: time(stat.st_atime, stat.st_atime_nsec),
                modified: time(stat.st_mtime, stat.st_mtime_nsec),
                changed: time(stat.st_ctime, stat.st_ctime_nsec),
            },
            owner: owner_of(stat),
        }
    }

    pub(crate) fn number_of(&self, identity: Identity) -> InodeNumber {
        self.number(identity.device, identity.inode)
    }

    /// The guest sees a single device, so inodes of other devices (submounts, btrfs subvolumes)
    /// and of mounts carry theirs in the high bits.
    fn number(&self, device: u64, inode: u64) -> InodeNumber {
        let tag = u64::from(self.volume.0) << VOLUME_SHIFT;
        InodeNumber(inode ^ tag ^ (device ^ self.device).reverse_bits())
    }
}

fn owner_of(stat: &Stat) -> (Uid, Gid) {
    (
        Uid::from_raw_unchecked(stat.st_uid),
        Gid::from_raw_unchecked(stat.st_gid),
    )
}

/// Opens a path that stays beneath `directory` and passes through no link of any kind.
pub(crate) fn open_beneath(
    directory: impl AsFd,
    path: &[u8],
    flags: OFlags,
    mode: Mode,
) -> Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_MAGICLINKS;
    fs::openat2(directory, path, flags | OFlags::CLOEXEC, mode, resolve)
}

/// Opens a directory for more than walking through it.
pub(crate) fn open_directory(parent: &Directory, name: &[u8]) -> Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY;
    open_beneath(parent, name, flags, Mode::empty())
}

//! The host's files that a saved guest has seen, and whether they are still the same.
//!
//! A guest holds parts of those files in its memory. Resuming it on others would mix the two.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use keiki_masks::{Format, Rule};
use keiki_workspace::State;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2, readlinkat};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::attachment::Attachment;
use crate::{Treatment, WorkspaceMode};

/// Larger files are known by their inode and times alone, so that a data set is not read again.
const MAX_HASHED_BYTES: u64 = 16 << 20;
/// A file that has changed more recently can change again and keep its times.
const SETTLING_SECONDS: i64 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Served {
    mount: Option<usize>,
    path: Vec<u8>,
    /// `None` if it was gone at the save.
    identity: Option<Identity>,
    /// Whether it had changed between the guest's opening it and the save.
    was_stale: bool,
    /// Whether the guest saw it masked. Nothing of it is then recorded but the stand-in's hash.
    is_masked: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Identity {
    stamp: Stamp,
    /// Whether any later change will show in the stamp.
    is_settled: bool,
    /// Lets a file pass that has only been copied, or checked out again.
    xxh3: Option<u128>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
    kind: u32,
    size: u64,
    inode: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

/// Describes the files that the guest with this `state` has seen, as they are now.
pub(crate) fn record(state: &State, attachment: &Attachment) -> Vec<Served> {
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs() as i64;
    let describe = |(mount, path): (Option<usize>, &[u8])| {
        let is_tracked = state.treatment(mount, path) == Some(Treatment::Tracked);
        let mask = mask_for(attachment, path).filter(|_| !is_tracked);
        let file = Found::at(attachment.root(mount)?, path, mask);
        // What a guest writes through changes by its own doing.
        let is_live = mount.is_none() && attachment.layout.mode == WorkspaceMode::WriteThrough;
        let then = (state.as_served(mount, path)).filter(|_| !is_live && mask.is_none());
        let was_stale = (then.zip(file.as_ref()))
            .is_some_and(|(then, now)| then != (now.stamp.size, now.stamp.modified));
        let identity = file.map(|file| Identity {
            stamp: mask.map_or(file.stamp, |_| Stamp::default()),
            is_settled: file.stamp.changed.0 < now - SETTLING_SECONDS,
            xxh3: file.hash(),
        });
        let path = path.into();
        Some(Served {
            mount,
            path,
            identity,
            was_stale,
            is_masked: mask.is_some(),
        })
    };
    state.served().filter_map(describe).collect()
}

/// The paths on the host of those that are no longer as they were recorded.
pub(crate) fn changed(served: &[Served], attachment: &Attachment) -> Vec<PathBuf> {
    let has_changed = |served: &&Served| {
        let root = attachment.root(served.mount);
        let mask = mask_for(attachment, &served.path).filter(|_| served.is_masked);
        let file = root.and_then(|it| Found::at(it, &served.path, mask));
        match (&served.identity, file) {
            _ if served.was_stale => true,
            (Some(identity), Some(file)) if served.is_masked => identity.xxh3 != file.hash(),
            (Some(identity), Some(file)) => !identity.matches(&file),
            (then, now) => then.is_some() != now.is_some(),
        }
    };
    let on_host = |served: &Served| {
        let root = attachment.layout.host_directory(served.mount)?;
        Some(root.join(OsStr::from_bytes(&served.path)))
    };
    served
        .iter()
        .filter(has_changed)
        .filter_map(on_host)
        .collect()
}

fn mask_for(attachment: &Attachment, path: &[u8]) -> Option<Format> {
    let names = Vec::from_iter(path.split(|byte| *byte == b'/'));
    match attachment.layout.masks.rule(&names, false)? {
        Rule::Mask(format) => Some(format),
        Rule::Hide => None,
    }
}

impl Identity {
    fn matches(&self, file: &Found<'_>) -> bool {
        let (then, now) = (self.stamp, file.stamp);
        match self.xxh3 {
            None => then == now,
            Some(_) if then == now && self.is_settled => true,
            Some(_) => (then.kind, then.size) == (now.kind, now.size) && self.xxh3 == file.hash(),
        }
    }
}

/// Something beneath a directory. Its path came from a monitor, so no link is followed.
struct Found<'a> {
    root: BorrowedFd<'a>,
    path: &'a [u8],
    mask: Option<Format>,
    handle: File,
    stamp: Stamp,
}

impl<'a> Found<'a> {
    fn at(root: BorrowedFd<'a>, path: &'a [u8], mask: Option<Format>) -> Option<Self> {
        let handle = open(root, path, OFlags::PATH).ok()?;
        let status = handle.metadata().ok()?;
        let stamp = Stamp {
            kind: status.mode() & libc::S_IFMT,
            size: status.size(),
            inode: status.ino(),
            modified: (status.mtime(), status.mtime_nsec()),
            changed: (status.ctime(), status.ctime_nsec()),
        };
        Some(Self {
            root,
            path,
            mask,
            handle,
            stamp,
        })
    }

    fn hash(&self) -> Option<u128> {
        let mut bytes = Vec::new();
        match self.stamp.kind {
            libc::S_IFLNK => bytes = readlinkat(&self.handle, "", bytes).ok()?.into_bytes(),
            libc::S_IFREG if self.stamp.size <= MAX_HASHED_BYTES => {
                let file = open(self.root, self.path, OFlags::NONBLOCK | OFlags::NOCTTY).ok()?;
                bytes.reserve(self.stamp.size as usize);
                file.take(self.stamp.size).read_to_end(&mut bytes).ok()?;
                if let Some(format) = self.mask {
                    bytes = format.mask(&bytes);
                }
            }
            _ => return None,
        }
        Some(xxh3_128(&bytes))
    }
}

fn open(root: BorrowedFd<'_>, path: &[u8], flags: OFlags) -> io::Result<File> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat2(root, path, flags, Mode::empty(), resolve)?.into())
}

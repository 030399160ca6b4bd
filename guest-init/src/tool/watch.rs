//! Reports the changes to a file or beneath a directory, by inotify.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use keiki_protocol::{Change, ChangeKind, Message};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::files::children;

const KINDS: [(ReadFlags, ChangeKind); 6] = [
    (
        ReadFlags::CREATE.union(ReadFlags::MOVED_TO),
        ChangeKind::Created,
    ),
    (ReadFlags::MODIFY, ChangeKind::Written),
    (
        ReadFlags::DELETE.union(ReadFlags::DELETE_SELF),
        ChangeKind::Removed,
    ),
    (
        ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF),
        ChangeKind::Moved,
    ),
    (ReadFlags::ATTRIB, ChangeKind::Attributes),
    (ReadFlags::QUEUE_OVERFLOW, ChangeKind::Overflow),
];

struct Watcher<'a, W> {
    inotify: &'a OwnedFd,
    /// Each watched path, and how many levels beneath it are watched too.
    watched: BTreeMap<i32, (PathBuf, u32)>,
    output: W,
}

/// Returns when `root` itself has gone.
pub(super) fn main(root: &Path, depth: u32, output: impl Write) -> io::Result<()> {
    let inotify = &inotify::init(CreateFlags::CLOEXEC)?;
    let watched = BTreeMap::new();
    let mut watcher = Watcher {
        inotify,
        watched,
        output,
    };
    watcher.add(root, depth, false)?;
    watcher.report(ChangeKind::Ready, root)?;

    let mut buffer = vec![MaybeUninit::uninit(); super::COPY_BYTES];
    let mut events = inotify::Reader::new(inotify, &mut buffer);
    loop {
        let event = match events.next() {
            Err(Errno::INTR) => continue,
            event => event?,
        };
        let flags = event.events();
        let kind = KINDS
            .iter()
            .find(|it| flags.intersects(it.0))
            .map(|it| it.1);
        let place = watcher.watched.get(&event.wd()).cloned();
        match (kind, place, event.file_name()) {
            (Some(ChangeKind::Overflow), ..) => watcher.report(ChangeKind::Overflow, root)?,
            (Some(kind), Some((directory, depth)), Some(name)) => {
                let path = directory.join(OsStr::from_bytes(name.to_bytes()));
                watcher.report(kind, &path)?;
                if flags.contains(ReadFlags::ISDIR) && depth > 0 {
                    watcher.follow(kind, &path, depth - 1)?;
                }
            }
            // The others are reported by their parents.
            (Some(kind), Some((path, _)), None) if path == root => {
                watcher.report(kind, root)?;
                if matches!(kind, ChangeKind::Removed | ChangeKind::Moved) {
                    return Ok(());
                }
            }
            _ if flags.contains(ReadFlags::IGNORED) => _ = watcher.watched.remove(&event.wd()),
            _ => {}
        }
    }
}

impl<W: Write> Watcher<'_, W> {
    fn report(&mut self, kind: ChangeKind, path: &Path) -> io::Result<()> {
        let (kind, path) = (kind.into(), path.as_os_str().as_bytes().into());
        (self.output).write_all(&Change { kind, path }.encode_length_delimited_to_vec())
    }

    /// What is in a directory that `is_new` may have come before its watch, so it is reported.
    fn add(&mut self, path: &Path, depth: u32, is_new: bool) -> io::Result<()> {
        let flags = KINDS.iter().fold(0, |all, it| all | it.0.bits());
        let flags = WatchFlags::from_bits_truncate(flags) & WatchFlags::ALL_EVENTS;
        let id = inotify::add_watch(self.inotify, path, flags)?;
        self.watched.insert(id, (path.into(), depth));
        if depth == 0 && !is_new {
            return Ok(());
        }
        for child in children(path).unwrap_or_default() {
            if is_new {
                self.report(ChangeKind::Created, &child)?;
            }
            if depth > 0 && child.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                self.add_if_possible(&child, depth - 1, is_new)?;
            }
        }
        Ok(())
    }

    /// One that has vanished or may not be read is passed over. Running out of watches is not.
    fn add_if_possible(&mut self, path: &Path, depth: u32, is_new: bool) -> io::Result<()> {
        match self.add(path, depth, is_new) {
            Err(error) if error.raw_os_error() != Some(libc::ENOSPC) => Ok(()),
            added => added,
        }
    }

    /// Keeps up with a directory that has come or gone.
    fn follow(&mut self, kind: ChangeKind, path: &Path, depth: u32) -> io::Result<()> {
        match kind {
            ChangeKind::Created => return self.add_if_possible(path, depth, true),
            ChangeKind::Moved => {
                let gone = (self.watched).extract_if(.., |_, it| it.0.starts_with(path));
                gone.for_each(|(id, _)| _ = inotify::remove_watch(self.inotify, id));
            }
            _ => {}
        }
        Ok(())
    }
}

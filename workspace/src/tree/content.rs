//! Getting at the bytes of files and links, and at extended attributes.

use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, Mode};
use rustix::io::{Errno, Result};

use super::{Location, Tree};
use crate::attributes::Time;
use crate::data::Source;
use crate::descriptors::{Access, File};
use crate::inodes::NodeId;
use crate::layer::Content;
use crate::secrets::{Stamp, Verdict};
use crate::xattrs::Xattrs;

/// Twice the longest that Linux goes on giving files the same time.
const TIMESTAMP_TICK_NANOSECONDS: i128 = 20_000_000;

impl Tree {
    pub(crate) fn read_link(&mut self, node: NodeId) -> Result<Box<[u8]>> {
        if !self.inodes.get(node)?.kind.is_symlink() {
            return Err(Errno::INVAL);
        }
        if let Some(Content::Symlink(target)) = self.layer.record(node).map(|it| &it.content) {
            return Ok(target.clone());
        }
        let location = self.locate(node)?;
        self.note_served(&location)?;
        location.directory.read_link(location.name())
    }

    /// What the guest reads in the regular file `node`.
    pub(crate) fn source(&mut self, node: NodeId) -> Result<Source> {
        match self.layer.data(node) {
            Some(id) if self.store.is_loose(id) => self.file(node, Access::Read).map(Source::File),
            Some(id) => self.store.inherited(id).map_err(|_| Errno::IO),
            None => self.source_on_host(node),
        }
    }

    /// The host's file or the loose data file that holds `node`'s bytes. Only a writer may ask
    /// for write access. A masked file is refused.
    pub(crate) fn file(&mut self, node: NodeId, access: Access) -> Result<File> {
        if let Some(file) = self.descriptors.get(node, access) {
            return Ok(file);
        }
        if let Some(id) = self.layer.data(node) {
            let file = self.store.open(id, access)?;
            return Ok(self.keep_open(node, file, access));
        }
        let location = self.locate_file(node)?;
        if self.judge_at(node, &location)?.withholds() {
            return Err(Errno::PERM);
        }
        self.serve(node, &location, access)
    }

    /// A masked file has none, and neither has anything but a regular file or a directory.
    pub(crate) fn xattrs(&mut self, node: NodeId) -> Result<Xattrs> {
        let (kind, record) = (self.inodes.get(node)?.kind, self.layer.record(node));
        if let Some(xattrs) = record.and_then(|it| it.xattrs()) {
            return Ok(xattrs.clone());
        }
        if record.is_some_and(|it| it.base.is_none()) || !(kind.is_file() || kind.is_dir()) {
            return Ok(Xattrs::default());
        }
        if self.layer.data(node).is_none()
            && !self.is_suspect(node)
            && let Some(file) = self.descriptors.get(node, Access::Read)
        {
            return Xattrs::of(file);
        }
        let location = match self.locate(node) {
            Err(Errno::STALE) => return Ok(Xattrs::default()),
            other => other?,
        };
        if self.judge_at(node, &location)?.withholds() {
            return Ok(Xattrs::default());
        }
        match location.open(Access::Read) {
            Err(Errno::ACCESS) => Ok(Xattrs::default()),
            other => Xattrs::of(other?),
        }
    }

    /// Uses `file` for `node` until the request ends or, if later, the guest closes it.
    pub(crate) fn keep_open(&mut self, node: NodeId, file: OwnedFd, access: Access) -> File {
        self.inodes.doubt(node);
        self.descriptors.insert(node, file, access)
    }

    /// Notes that the guest opens `node`, and says whether the pages that it has cached still hold.
    ///
    /// It looks at the size and mtime itself, which an edit can leave as they were.
    pub(crate) fn is_as_last_opened(&mut self, node: NodeId) -> Result<bool> {
        let held = self.descriptors.get(node, Access::Read);
        let Some(file) = held.filter(|_| self.layer.data(node).is_none()) else {
            return Ok(true);
        };
        let changed = self.host(node)?.status(file)?.attributes.changed;
        let is_settled = Time::now().nanoseconds_since(changed).abs() > TIMESTAMP_TICK_NANOSECONDS;
        let mark = if is_settled { changed } else { Time::default() };
        let last = self.inodes.get_mut(node)?.opened_as.replace(mark);
        Ok(last.is_none_or(|last| last == changed))
    }

    pub(crate) fn ensure_regular(&self, node: NodeId) -> Result<()> {
        match self.inodes.get(node)?.kind {
            FileType::RegularFile => Ok(()),
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::INVAL),
        }
    }

    /// Notes that the guest or the layer now depends on the host's file or link.
    pub(crate) fn note_served(&mut self, location: &Location) -> Result<()> {
        if let Some(place) = &location.place {
            let stamp = Stamp::of(&location.status.attributes);
            self.served
                .insert(self.inodes.host_path(place)?, Some(stamp));
        }
        Ok(())
    }

    /// A file with a secret's name is judged at every read, since the host may add a secret to it.
    fn source_on_host(&mut self, node: NodeId) -> Result<Source> {
        let held = self.descriptors.get(node, Access::Read).map(Source::File);
        let location = match held {
            Some(held) if !self.is_suspect(node) => return Ok(held),
            _ => match self.locate_file(node) {
                Err(Errno::STALE) if !self.was_covered(node) => return held.ok_or(Errno::STALE),
                other => other?,
            },
        };
        match (self.judge_at(node, &location)?, held) {
            (Verdict::Hidden, _) => Err(Errno::STALE),
            (Verdict::Cleared(bytes) | Verdict::Masked(bytes), _) => {
                if self.inodes.get(node)?.writers == 0 {
                    self.descriptors.close(node);
                }
                self.note_served(&location)?;
                Ok(Source::Memory(bytes))
            }
            (Verdict::Plain, Some(held)) => Ok(held),
            (Verdict::Plain, None) => self.serve(node, &location, Access::Read).map(Source::File),
        }
    }

    fn locate_file(&mut self, node: NodeId) -> Result<Location> {
        self.ensure_regular(node)?;
        match self.layer.record(node).map(|record| &record.content) {
            Some(Content::None) => Err(Errno::STALE),
            _ => self.locate(node),
        }
    }

    fn serve(&mut self, node: NodeId, location: &Location, access: Access) -> Result<File> {
        let is_resumed = access == Access::Write && self.inodes.get(node)?.writers > 0;
        let file = match location.open(access) {
            Err(Errno::ACCESS) if is_resumed => return self.resume_writer(node, location),
            other => other?,
        };
        self.note_served(location)?;
        Ok(self.keep_open(node, file, access))
    }

    /// Reopens a file that was being written without write permission when the server was saved.
    fn resume_writer(&mut self, node: NodeId, location: &Location) -> Result<File> {
        self.descriptors.ensure_room_to_pin()?;
        let (reader, permissions) = (
            location.open(Access::Read)?,
            location.status.attributes.permissions,
        );
        let chmod = |bits| fs::fchmod(&reader, Mode::from_raw_mode(bits));
        chmod(permissions.with(libc::S_IWUSR).bits())?;
        let writer = location.open(Access::Write);
        chmod(permissions.bits())?;
        let file = self.keep_open(node, writer?, Access::Write);
        self.descriptors.pin(node).map(|()| file)
    }
}

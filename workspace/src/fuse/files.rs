//! Opening regular files, and moving their bytes.

use std::os::fd::AsFd;

use rustix::fs::{self, FallocateFlags, OFlags};
use rustix::io::{Errno, Result};

use super::abi::{
    self, CreateIn, FallocateIn, LseekIn, OpenIn, OpenOut, TransferIn, WriteOut, fopen,
};
use super::{Exchange, MAX_TRANSFER_BYTES};
use crate::data::Source;
use crate::descriptors::{Access, File};
use crate::handles::{Handle, HandleId};
use crate::inodes::NodeId;
use crate::tree::{Found, Growth};
use crate::write::New;

/// The guest drops its cached pages when it sees a new size or time, so they can outlast a close;
/// and every write has reached the host by then, so there is nothing to flush.
const OPEN_FLAGS: u32 = fopen::KEEP_CACHE | fopen::NOFLUSH;
/// What is only written need not pass through the guest's cache, which the new time would empty
/// anyway. That saves a copy, and the request for `security.capability` before a write.
const WRITE_ONLY_FLAGS: u32 = OPEN_FLAGS | fopen::DIRECT_IO;
const FALLOCATE_FLAGS: FallocateFlags = FallocateFlags::KEEP_SIZE
    .union(FallocateFlags::PUNCH_HOLE)
    .union(FallocateFlags::ZERO_RANGE);

impl Exchange<'_> {
    pub(super) fn create(&mut self) -> Result<()> {
        let CreateIn { flags, mode, .. } = self.arguments.fixed()?;
        let flags = OFlags::from_bits_retain(flags);
        let place = self.place()?;
        self.server.handles.ensure_room()?;
        let found = match self.make(&place, New::File, mode) {
            // The host has made the file since the guest last looked. This has the guest look
            // again, and open it with the usual checks.
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => return Err(Errno::STALE),
            other => other?,
        };
        self.open_created(&found, flags)
    }

    pub(super) fn tmpfile(&mut self) -> Result<()> {
        let CreateIn { flags, mode, .. } = self.arguments.fixed()?;
        let (writer, making) = (self.writer(self.node)?, self.making(mode));
        self.server.tree.ensure_directory(self.node)?;
        self.server.handles.ensure_room()?;
        let found = writer.create_unnamed(&mut self.server.tree, self.node, making)?;
        self.open_created(&found, OFlags::from_bits_retain(flags))
    }

    pub(super) fn open(&mut self) -> Result<()> {
        let OpenIn { flags, open_flags } = self.arguments.fixed()?;
        let (node, flags) = (self.node, OFlags::from_bits_retain(flags));
        self.server.handles.ensure_room()?;
        match access_of(flags) {
            Access::Write => self
                .writer(node)?
                .allow_writing(&mut self.server.tree, node)?,
            Access::Read => self.server.tree.source(node).map(drop)?,
        }
        if flags.contains(OFlags::TRUNC) {
            self.truncate(node, 0)?;
            if open_flags & abi::OPEN_KILL_SUIDGID != 0 {
                self.writer(node)?.disarm(&mut self.server.tree, node)?;
            }
        }
        let is_cache_sound = self.server.tree.is_as_last_opened(node)?;
        let mut opened = self.add_handle(node, flags)?;
        if !is_cache_sound {
            opened.open_flags &= !fopen::KEEP_CACHE;
        }
        self.answer.put(&opened)
    }

    pub(super) fn read(&mut self) -> Result<()> {
        let transfer = self.transfer()?;
        let source = self.source(transfer.fh)?;
        self.answer
            .read_from(&source, transfer.offset, transfer.size as usize)
    }

    /// An append needs nothing special: the guest sends the offset of the end.
    pub(super) fn write(&mut self) -> Result<()> {
        let TransferIn {
            fh,
            offset,
            size,
            transfer_flags,
            ..
        } = self.transfer()?;
        self.arguments.claim(size as usize)?;
        ensure_in_range(offset, size.into())?;
        let (node, file) = self.file_to_change(fh)?;
        if transfer_flags & abi::WRITE_KILL_SUIDGID != 0 {
            self.writer(node)?.disarm(&mut self.server.tree, node)?;
        }
        let growth = Growth::Write(offset..offset + u64::from(size));
        let write = || self.arguments.write_to(file.as_fd(), offset, size as usize);
        let written = self.server.tree.metered(node, &file, growth, write)?;
        self.answer.put(&WriteOut {
            size: written as u32,
            padding: 0,
        })
    }

    pub(super) fn fallocate(&mut self) -> Result<()> {
        let FallocateIn {
            fh,
            offset,
            length,
            mode,
            ..
        } = self.arguments.fixed()?;
        let flags = FallocateFlags::from_bits_retain(mode);
        if !FALLOCATE_FLAGS.contains(flags) {
            return Err(Errno::OPNOTSUPP);
        }
        ensure_in_range(offset, length)?;
        let growth = match flags.contains(FallocateFlags::PUNCH_HOLE) {
            true => Growth::None,
            false => Growth::Allocate(offset..offset + length),
        };
        let (node, file) = self.file_to_change(fh)?;
        let allocate = || fs::fallocate(&file, flags, offset, length);
        self.server.tree.metered(node, &file, growth, allocate)
    }

    pub(super) fn lseek(&mut self) -> Result<()> {
        let LseekIn {
            fh, offset, whence, ..
        } = self.arguments.fixed()?;
        let source = self.source(fh)?;
        if offset >= source.footprint()?.size {
            return Err(Errno::NXIO);
        }
        let position = match (whence.cast_signed(), source.next_data(offset)?) {
            (libc::SEEK_DATA, data) => data.ok_or(Errno::NXIO)?.start,
            (libc::SEEK_HOLE, Some(data)) if data.start == offset => data.end,
            (libc::SEEK_HOLE, _) => offset,
            _ => return Err(Errno::INVAL),
        };
        self.answer.put(&position)
    }

    pub(super) fn fsync(&mut self) -> Result<()> {
        let handle = self.server.handles.get(HandleId(self.arguments.fixed()?))?;
        match self.writer(handle.node) {
            Ok(writer) => writer.sync(&mut self.server.tree, handle.node),
            Err(_) => Ok(()),
        }
    }

    pub(super) fn release(&mut self) -> Result<()> {
        let id = HandleId(self.arguments.fixed()?);
        self.server.handles.close(&mut self.server.tree.inodes, id)
    }

    pub(super) fn truncate(&mut self, node: NodeId, size: u64) -> Result<()> {
        let writer = self.writer(node)?;
        let tree = &mut self.server.tree;
        tree.ensure_regular(node)?;
        ensure_in_range(0, size)?;
        writer.allow_writing(tree, node)?;
        let file = writer.file_to_change(tree, node, size)?;
        tree.metered(node, &file, Growth::None, || fs::ftruncate(&file, size))
    }

    /// A file that has just been made is open already, and needs none of the usual checks.
    fn open_created(&mut self, found: &Found, flags: OFlags) -> Result<()> {
        let opened = self.add_handle(found.node, flags)?;
        let tree = &mut self.server.tree;
        // Without write permission on the host, it could not be opened again.
        if tree.layer.data(found.node).is_none() && !found.attributes.permissions.owner_may_write()
        {
            tree.descriptors.pin(found.node)?;
        }
        self.put_entry(found)?;
        self.answer.put(&opened)
    }

    fn add_handle(&mut self, node: NodeId, flags: OFlags) -> Result<OpenOut> {
        let (tree, access) = (&mut self.server.tree, access_of(flags));
        let id = self
            .server
            .handles
            .open(&mut tree.inodes, Handle { node, access })?;
        tree.lingering.remove(&node);
        let is_write_only = flags & OFlags::ACCMODE == OFlags::WRONLY;
        Ok(OpenOut {
            fh: id.0,
            open_flags: if is_write_only {
                WRITE_ONLY_FLAGS
            } else {
                OPEN_FLAGS
            },
            ..OpenOut::default()
        })
    }

    fn transfer(&mut self) -> Result<TransferIn> {
        let transfer: TransferIn = self.arguments.fixed()?;
        if transfer.size > MAX_TRANSFER_BYTES || i64::try_from(transfer.offset).is_err() {
            return Err(Errno::INVAL);
        }
        Ok(transfer)
    }

    fn source(&mut self, handle: u64) -> Result<Source> {
        let handle = self.server.handles.get(HandleId(handle))?;
        self.server.tree.source(handle.node)
    }

    fn file_to_change(&mut self, handle: u64) -> Result<(NodeId, File)> {
        let Handle { node, access } = self.server.handles.get(HandleId(handle))?;
        let writer = self.writer(node)?;
        if access != Access::Write {
            return Err(Errno::BADF);
        }
        let file = writer.file_to_change(&mut self.server.tree, node, u64::MAX)?;
        Ok((node, file))
    }
}

fn access_of(flags: OFlags) -> Access {
    match flags.intersects(OFlags::WRONLY | OFlags::RDWR) {
        true => Access::Write,
        false => Access::Read,
    }
}

/// Checks that a range ends within the largest file that Linux can describe.
fn ensure_in_range(offset: u64, len: u64) -> Result<()> {
    let end = offset
        .checked_add(len)
        .and_then(|end| i64::try_from(end).ok());
    end.map(drop).ok_or(Errno::FBIG)
}

//! Opening regular files, and moving their bytes.

use std::os::fd::AsFd;

use rustix::fs::{self, FallocateFlags, OFlags, SeekFrom};
use rustix::io::{Errno, Result};

use super::abi::{CreateIn, FallocateIn, LseekIn, OpenIn, OpenOut, TransferIn, WriteOut, fopen};
use super::{Exchange, MAX_TRANSFER_BYTES};
use crate::descriptors::{Access, File};
use crate::handles::{Handle, HandleId};
use crate::inodes::NodeId;
use crate::write::New;

/// The guest drops its cached pages when it sees a new size or time, so they can outlast a close;
/// and every write has reached the host by then, so there is nothing to flush.
const OPEN_FLAGS: u32 = fopen::KEEP_CACHE | fopen::NOFLUSH;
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
        let opened = self.open_node(found.node, flags - OFlags::TRUNC)?;
        self.put_entry(&found)?;
        self.answer.put(&opened)
    }

    pub(super) fn open(&mut self) -> Result<()> {
        let OpenIn { flags, .. } = self.arguments.fixed()?;
        let opened = self.open_node(self.node, OFlags::from_bits_retain(flags))?;
        self.answer.put(&opened)
    }

    pub(super) fn read(&mut self) -> Result<()> {
        let transfer = self.transfer()?;
        let file = self.file_to_read(transfer.fh)?;
        self.answer
            .read_from(file.as_fd(), transfer.offset, transfer.size as usize)
    }

    /// An append needs nothing special: the guest sends the offset of the end.
    pub(super) fn write(&mut self) -> Result<()> {
        let transfer = self.transfer()?;
        let len = transfer.size as usize;
        self.arguments.claim(len)?;
        let file = self.file_to_change(transfer.fh)?;
        let written = self
            .arguments
            .write_to(file.as_fd(), transfer.offset, len)?;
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
        fs::fallocate(self.file_to_change(fh)?, flags, offset, length)
    }

    pub(super) fn lseek(&mut self) -> Result<()> {
        let LseekIn {
            fh, offset, whence, ..
        } = self.arguments.fixed()?;
        let target = match whence.cast_signed() {
            libc::SEEK_DATA => SeekFrom::Data(offset),
            libc::SEEK_HOLE => SeekFrom::Hole(offset),
            _ => return Err(Errno::INVAL),
        };
        let position = fs::seek(self.file_to_read(fh)?, target)?;
        self.answer.put(&position)
    }

    pub(super) fn fsync(&mut self) -> Result<()> {
        let handle = self.server.handles.get(HandleId(self.arguments.fixed()?))?;
        match self.writer() {
            Ok(writer) => writer.sync(&mut self.server.tree, handle.node),
            Err(_) => Ok(()),
        }
    }

    pub(super) fn release(&mut self) -> Result<()> {
        let id = HandleId(self.arguments.fixed()?);
        self.server.handles.close(&mut self.server.tree.inodes, id)
    }

    pub(super) fn truncate(&mut self, node: NodeId, size: u64) -> Result<()> {
        let writer = self.writer()?;
        let tree = &mut self.server.tree;
        tree.ensure_regular(node)?;
        ensure_in_range(0, size)?;
        writer.allow_writing(tree, node)?;
        fs::ftruncate(writer.file_to_change(tree, node, size)?, size)
    }

    fn open_node(&mut self, node: NodeId, flags: OFlags) -> Result<OpenOut> {
        self.server.handles.ensure_room()?;
        let access = if flags.intersects(OFlags::WRONLY | OFlags::RDWR) {
            self.writer()?.allow_writing(&mut self.server.tree, node)?;
            Access::Write
        } else {
            self.server.tree.file(node, Access::Read)?;
            Access::Read
        };
        if flags.contains(OFlags::TRUNC) {
            self.truncate(node, 0)?;
        }
        let inodes = &mut self.server.tree.inodes;
        let id = self.server.handles.open(inodes, Handle { node, access })?;
        Ok(OpenOut {
            fh: id.0,
            open_flags: OPEN_FLAGS,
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

    fn file_to_read(&mut self, handle: u64) -> Result<File> {
        let handle = self.server.handles.get(HandleId(handle))?;
        self.server.tree.file(handle.node, Access::Read)
    }

    fn file_to_change(&mut self, handle: u64) -> Result<File> {
        let writer = self.writer()?;
        let handle = self.server.handles.get(HandleId(handle))?;
        if handle.access != Access::Write {
            return Err(Errno::BADF);
        }
        writer.file_to_change(&mut self.server.tree, handle.node, u64::MAX)
    }
}

/// Checks that a range ends within the largest file that Linux can describe.
fn ensure_in_range(offset: u64, len: u64) -> Result<()> {
    let end = offset
        .checked_add(len)
        .and_then(|end| i64::try_from(end).ok());
    end.map(drop).ok_or(Errno::FBIG)
}

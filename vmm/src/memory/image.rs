//! A file that a guest sees as persistent memory.

use std::fs::File;
use std::io::{Seek, SeekFrom};

use keiki_snapshot::PAGE_SIZE;
use kvm_ioctls::VmFd;
use vm_memory::GuestAddress;

use super::mapping::Mapping;
use super::ram::RAM_SLOTS;
use crate::error::{Context, Error, Result};
use crate::x86::layout::GIB;

/// The guest maps persistent memory in units of this size.
pub(super) const UNIT_BYTES: usize = 2 << 20;

pub(crate) struct Image {
    pub(super) mapping: Mapping,
    pub(crate) start: GuestAddress,
}

impl Image {
    /// Maps `file`, with zeros after it up to a whole unit, for the guest to see at `start`.
    pub(crate) fn new(mut file: &File, writable: bool, start: GuestAddress) -> Result<Self> {
        let len = file.seek(SeekFrom::End(0)).context("measure an image")? as usize;
        if len == 0 {
            return Err(Error::Config("a pmem image cannot be empty".into()));
        }
        let mapping = Mapping::of_file(file, len, len.next_multiple_of(UNIT_BYTES), writable);
        Ok(Self {
            mapping: mapping.context("map an image")?,
            start,
        })
    }

    /// Maps `pieces` one after the other, read-only. Images that have a piece in common share its
    /// pages in the host's cache.
    pub(crate) fn of_pieces(pieces: &[File], start: GuestAddress) -> Result<Self> {
        let measure = |file| Ok((file, File::metadata(file)?.len() as usize));
        let pieces: std::io::Result<Vec<_>> = pieces.iter().map(measure).collect();
        let pieces = pieces.context("examine the root image")?;
        let len: usize = pieces.iter().map(|(_, bytes)| bytes).sum();
        if len == 0 || pieces.iter().any(|(_, bytes)| bytes % PAGE_SIZE != 0) {
            return Err(Error::Config(
                "the root image is empty, or has a piece that is not whole pages".into(),
            ));
        }
        let mapping = Mapping::of_pieces(&pieces, len.next_multiple_of(UNIT_BYTES));
        Ok(Self {
            mapping: mapping.context("map the root image")?,
            start,
        })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.mapping.len() as u64
    }

    pub(crate) fn end(&self) -> u64 {
        self.start.0 + self.bytes()
    }

    /// Where another image can start.
    pub(crate) fn next_start(&self) -> GuestAddress {
        GuestAddress(self.end().next_multiple_of(GIB as u64))
    }

    /// Gives it to KVM as the machine's image number `index`.
    pub(crate) fn install(&self, vm: &VmFd, index: u32) -> Result<()> {
        (self
            .mapping
            .install(vm, RAM_SLOTS + index, self.start, 0..self.mapping.len(), 0))
        .context("give KVM an image")
    }
}

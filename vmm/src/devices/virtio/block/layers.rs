//! What is behind a scratch disk: a snapshot's layers, and one file on top that takes all writes.
//!
//! Every file has each block at its offset in the disk, so all that must be known of a block is
//! which file holds it. One that none holds is zero.

use std::fs::File;
use std::io;
use std::ops::Range;

use keiki_snapshot::{Layer, MemoryMap, PAGE_SIZE, PageSet, byte_range};
use rangemap::RangeMap;
use rustix::fs::{FallocateFlags, fallocate};

use crate::error::{Error, Result};

/// The smallest scratch disk.
pub const MIN_DISK_BYTES: u64 = 16 << 20;
/// The largest scratch disk.
pub const MAX_DISK_BYTES: u64 = 1 << 40;
/// A disk in so many separate pieces takes no more changes, which bounds the monitor's memory.
const MAX_PIECES: usize = 1 << 22;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Layer(u8),
    Top,
}

/// A disk's layers, which a launcher prepares once for all its monitors.
pub(crate) struct Layers {
    blocks: usize,
    files: Vec<File>,
    holders: RangeMap<usize, Holder>,
    /// The blocks that the layers hold.
    filled: PageSet,
}

/// One machine's disk.
pub(crate) struct Store {
    layers: Layers,
    top: File,
}

impl Layers {
    pub(crate) fn new(map: &MemoryMap, files: Vec<File>) -> Result<Self> {
        let bytes = (map.pages as u64).saturating_mul(PAGE_SIZE as u64);
        if !(MIN_DISK_BYTES..=MAX_DISK_BYTES).contains(&bytes) {
            return Err(Error::InvalidState("its disk has a wrong size".into()));
        }
        let extents = map.extents().into_iter();
        Ok(Self {
            blocks: map.pages,
            files,
            holders: (extents.map(|it| (it.pages, Holder::Layer(it.layer as u8)))).collect(),
            filled: map.filled(),
        })
    }

    /// `top` must be empty.
    pub(crate) fn beneath(self, top: File) -> Store {
        Store { layers: self, top }
    }
}

impl Store {
    pub(super) fn blocks(&self) -> usize {
        self.layers.blocks
    }

    /// Calls `read` for each stretch of `blocks`, with the file that holds it unless it is zero.
    pub(super) fn read(
        &self,
        blocks: Range<usize>,
        mut read: impl FnMut(Range<usize>, Option<&File>) -> io::Result<()>,
    ) -> io::Result<()> {
        let Layers { files, holders, .. } = &self.layers;
        for (run, holder) in holders.overlapping(&blocks) {
            let file = match *holder {
                Holder::Layer(index) => files.get(usize::from(index)),
                Holder::Top => Some(&self.top),
            };
            let shared = run.start.max(blocks.start)..run.end.min(blocks.end);
            read(shared, Some(file.ok_or(io::ErrorKind::NotFound)?))?;
        }
        holders.gaps(&blocks).try_for_each(|gap| read(gap, None))
    }

    /// Has `write` put `blocks`, of which there must be some, in the top. If it fails, each is as it
    /// was or as it should be.
    pub(super) fn write(
        &mut self,
        blocks: Range<usize>,
        write: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        self.check_room()?;
        write(&self.top)?;
        self.layers.holders.insert(blocks, Holder::Top);
        Ok(())
    }

    /// Makes `blocks`, of which there must be some, zero and gives their space back.
    pub(super) fn erase(&mut self, blocks: Range<usize>) -> io::Result<()> {
        self.check_room()?;
        let (bytes, punch) = (byte_range(&blocks), FallocateFlags::PUNCH_HOLE);
        let (start, len) = (bytes.start as u64, bytes.len() as u64);
        // Where the host cannot make holes, the space is used again by the next write there.
        let _ = fallocate(&self.top, punch | FallocateFlags::KEEP_SIZE, start, len);
        self.layers.holders.remove(blocks);
        Ok(())
    }

    fn check_room(&self) -> io::Result<()> {
        match self.layers.holders.len() {
            ..MAX_PIECES => Ok(()),
            _ => Err(io::ErrorKind::StorageFull.into()),
        }
    }

    /// How the disk differs from its layers.
    pub(super) fn changes(&self) -> Layer {
        let (mut data, mut held) = (PageSet::default(), PageSet::default());
        for (run, holder) in self.layers.holders.iter() {
            held.push(run.clone());
            if *holder == Holder::Top {
                data.push(run.clone());
            }
        }
        let zero = self.layers.filled.difference(&held);
        Layer { data, zero }
    }
}

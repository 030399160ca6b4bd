//! Counting what the guest has added to the host's disk.
//!
//! The layer's use is the sum of its data files and new inodes. In `write-through` it is the net
//! growth of the directory, which never goes below zero.

use std::ops::Range;

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::Tree;
use crate::attributes::BLOCK_BYTES;
use crate::data::{Footprint, Source};
use crate::descriptors::File;
use crate::inodes::NodeId;

/// How far past the quota a file with no holes may still be overwritten. The host's own metadata
/// for a file can take the count a little past it.
const OVERWRITE_SLACK_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub(crate) bytes: u64,
    pub(crate) inodes: u64,
}

impl Usage {
    pub(crate) fn add(&mut self, bytes: u64, inodes: u64) {
        self.bytes = self.bytes.saturating_add(bytes);
        self.inodes = self.inodes.saturating_add(inodes);
    }

    pub(crate) fn free(&mut self, bytes: u64, inodes: u64) {
        self.bytes = self.bytes.saturating_sub(bytes);
        self.inodes = self.inodes.saturating_sub(inodes);
    }
}

/// What a change does to the blocks of a range.
#[derive(Clone, Debug)]
pub(crate) enum Growth {
    None,
    Write(Range<u64>),
    Allocate(Range<u64>),
}

impl Tree {
    pub(crate) fn usage(&self) -> Usage {
        let mut usage = self.through;
        usage.add(self.store.allocated(), self.layer.charged());
        usage
    }

    /// Fails with `ENOSPC` unless the quota has room for so much more.
    pub(crate) fn ensure_quota(&mut self, bytes: u64, inodes: u64) -> Result<()> {
        let fits = |tree: &Self| {
            let (used, quota) = (tree.usage(), tree.quota);
            bytes <= quota.bytes.saturating_sub(used.bytes)
                && inodes <= quota.inodes.saturating_sub(used.inodes)
        };
        if !fits(self) {
            self.reclaim();
        }
        fits(self).then_some(()).ok_or(Errno::NOSPC)
    }

    /// Frees the removed files that are closed, without waiting for the guest to forget them.
    pub(crate) fn reclaim(&mut self) {
        while let Some(node) = self.lingering.pop_first() {
            self.release(node);
        }
    }

    /// Lets `change` alter `file`, which holds `node`'s bytes, if the quota has room for `growth`.
    pub(crate) fn metered<T>(
        &mut self,
        node: NodeId,
        file: &File,
        growth: Growth,
        change: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let data = self.layer.data(node);
        let before = match data {
            Some(id) => self.store.footprint(id),
            None if self.quota.bytes == u64::MAX => return change(),
            None => Footprint::of(file)?,
        };
        self.admit(file, before, growth)?;
        let outcome = change();
        let after = Footprint::of(file)?;
        match data {
            Some(id) => self.store.resize(id, after),
            None => {
                self.through.add(after.allocated, 0);
                self.through.free(before.allocated, 0);
            }
        }
        outcome
    }

    fn admit(&mut self, file: &File, footprint: Footprint, growth: Growth) -> Result<()> {
        let (Growth::Write(range) | Growth::Allocate(range)) = &growth else {
            return Ok(());
        };
        let blocks = whole_blocks(range);
        let mut holes = blocks.end - blocks.start;
        if self.ensure_quota(holes, 0).is_ok() {
            return Ok(());
        }
        // Blocks that `fallocate` has reserved look like holes, but are paid for.
        if matches!(growth, Growth::Write(_))
            && range.end <= footprint.allocated
            && footprint.size <= footprint.allocated
            && self.usage().bytes <= self.quota.bytes.saturating_add(OVERWRITE_SLACK_BYTES)
        {
            return Ok(());
        }
        let (source, mut position) = (Source::File(file.clone()), blocks.start);
        while position < blocks.end
            && let Some(run) = source.next_data(position)?
        {
            let run = whole_blocks(&run);
            holes -= run.end.min(blocks.end).saturating_sub(run.start);
            position = run.end;
        }
        self.ensure_quota(holes, 0)
    }
}

fn whole_blocks(range: &Range<u64>) -> Range<u64> {
    range.start - range.start % BLOCK_BYTES..range.end.next_multiple_of(BLOCK_BYTES)
}

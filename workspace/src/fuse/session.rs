//! Mounting, unmounting, and the guest letting go of inodes.

use rustix::io::{Errno, Result};

use super::abi::{self, BatchForgetIn, ForgetOne, InitIn, InitOut, feature};
use super::{Exchange, MAX_TRANSFER_BYTES};
use crate::inodes::NodeId;

/// The same in every mode, since they are agreed on in the template, before the mode is known.
///
/// Writeback caching is left out because the guest would then ignore the host's sizes, and remote
/// locks because virtio-fs cannot interrupt a request that waits for one. With atomic `O_TRUNC`, a
/// running program would be emptied before the guest had refused that with `ETXTBSY`.
const FEATURES: u32 = feature::ASYNC_READ
    | feature::BIG_WRITES
    | feature::AUTO_INVAL_DATA
    | feature::DO_READDIRPLUS
    | feature::ASYNC_DIO
    | feature::PARALLEL_DIROPS
    | feature::MAX_PAGES
    | feature::HANDLE_KILLPRIV_V2;

const GUEST_PAGE_BYTES: u32 = 4096;
/// How many requests the guest may have under way for readahead and writeback.
const MAX_BACKGROUND: u16 = 64;

impl Exchange<'_> {
    pub(super) fn init(&mut self) -> Result<()> {
        let offer: InitIn = self.arguments.fixed()?;
        if offer.major != abi::MAJOR || offer.minor < abi::OLDEST_MINOR {
            return Err(Errno::PROTO);
        }
        self.destroy()?;
        self.answer.put(&InitOut {
            major: abi::MAJOR,
            minor: offer.minor.min(abi::MINOR),
            max_readahead: offer.max_readahead,
            flags: offer.flags & FEATURES,
            max_background: MAX_BACKGROUND,
            congestion_threshold: MAX_BACKGROUND / 4 * 3,
            max_write: MAX_TRANSFER_BYTES,
            time_gran: 1,
            max_pages: (MAX_TRANSFER_BYTES / GUEST_PAGE_BYTES) as u16,
            ..InitOut::default()
        })
    }

    /// Drops all that the last mount held. The layer stays, for the next one.
    pub(super) fn destroy(&mut self) -> Result<()> {
        let inodes = &mut self.server.tree.inodes;
        inodes.forget_all();
        self.server.handles.close_all(inodes)
    }

    pub(super) fn forget(&mut self) -> Result<()> {
        let lookups = self.arguments.fixed()?;
        self.server.tree.inodes.forget(self.node, lookups);
        Ok(())
    }

    pub(super) fn batch_forget(&mut self) -> Result<()> {
        let batch: BatchForgetIn = self.arguments.fixed()?;
        for _ in 0..batch.count {
            let ForgetOne { nodeid, nlookup } = self.arguments.fixed()?;
            self.server.tree.inodes.forget(NodeId(nodeid), nlookup);
            self.server.tree.settle();
        }
        Ok(())
    }
}

//! RAM as one file that has each byte at its own offset, as Firecracker's tools expect.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use keiki_snapshot::{PAGE_SIZE, PageSet, byte_range};
use kvm_ioctls::VmFd;

use super::Ram;
use super::ram::PAGES_PER_WORD;
use crate::error::{Context, Error, Result};

impl Ram {
    /// Maps `file` privately over all of it.
    pub(crate) fn load_flat(&mut self, file: &File) -> Result<()> {
        let (held, needed) = (
            file.metadata().context("examine the memory file")?.len(),
            self.len(),
        );
        if held != needed as u64 {
            return Err(Error::Config(format!(
                "the memory file has {held} bytes, and the saved machine has {needed}"
            )));
        }
        self.mapping
            .overlay(file, 0..needed)
            .context("map the memory file")
    }

    /// Writes all pages or, unless `whole`, those that have changed since the last call that
    /// succeeded. The file's other bytes stay, so that changes can be merged into an earlier save.
    ///
    /// # Safety
    ///
    /// No vCPU or device may be running.
    #[expect(unsafe_code, reason = "reads guest memory as plain bytes")]
    pub(crate) unsafe fn write_flat(&self, vm: &VmFd, file: &File, whole: bool) -> Result<()> {
        let pages = match (self.tracked_changes(vm)?, whole) {
            (_, true) => PageSet::from(0..self.len() / PAGE_SIZE),
            (Some(changed), false) => changed,
            (None, false) => self.mapping.resident().context("find the pages in use")?,
        };
        // SAFETY: by the caller's promise, nothing writes to RAM while the slice lives.
        let ram = unsafe { self.mapping.as_slice() };
        let write = || {
            // A file of the right size may be the one that this RAM is mapped from.
            if file.metadata()?.len() != ram.len() as u64 {
                file.set_len(0)?;
                file.set_len(ram.len() as u64)?;
            }
            for bytes in pages.runs().iter().map(byte_range) {
                file.write_all_at(
                    ram.get(bytes.clone()).unwrap_or_default(),
                    bytes.start as u64,
                )?;
            }
            file.sync_all()
        };
        write().context("write the memory file")
    }

    /// Starts a new set of changes, once a save is complete.
    pub(crate) fn forget_changes(&self) {
        self.dirty
            .iter()
            .flatten()
            .for_each(|word| word.store(0, Relaxed));
    }

    /// Moves KVM's log, which a reading clears, into ours, and returns that.
    fn tracked_changes(&self, vm: &VmFd) -> Result<Option<PageSet>> {
        let Some(dirty) = &self.dirty else {
            return Ok(None);
        };
        for (slot, region) in self.slots() {
            let log = vm
                .get_dirty_log(slot, region.bytes.len())
                .context("read KVM's dirty log")?;
            let ours = dirty
                .iter()
                .skip(region.bytes.start / PAGE_SIZE / PAGES_PER_WORD);
            ours.zip(log)
                .for_each(|(word, bits)| _ = word.fetch_or(bits, Relaxed));
        }
        let mut changed = PageSet::default();
        for (first, word) in (0..).step_by(PAGES_PER_WORD).zip(dirty) {
            let mut bits = word.load(Relaxed);
            while bits != 0 {
                let page = first + bits.trailing_zeros() as usize;
                changed.push(page..page + 1);
                bits &= bits - 1;
            }
        }
        Ok(Some(changed))
    }
}

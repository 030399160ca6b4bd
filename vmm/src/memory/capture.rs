//! Copying what a sandbox has changed into a layer in memory, in as short a pause as possible.
//!
//! Allocating and mapping a page costs twenty times as much as copying it. So both are done while
//! the guest runs, and so is the copying of the unchanged pages that a layer takes along.

#![expect(unsafe_code, reason = "copies guest memory")]

use std::fs::File;
use std::io;

use keiki_snapshot::{Layer, PageSet, byte_range};

use super::window::Window;
use super::{FEW_PAGES, Memory};
use crate::error::{Context, Result};
use crate::threads::lock;

/// A layer's file that is ready to be filled.
pub(crate) struct Stage {
    file: File,
    window: Window,
    /// The pages that it must hold whether or not the guest has changed them.
    also: PageSet,
    /// The pages that have been copied, and that the guest had not changed by then.
    copied: PageSet,
}

impl Memory {
    /// Readies `file`, which is as large as RAM, for the `pages` that a layer is expected to cover.
    pub(crate) fn stage(
        &self,
        file: File,
        pages: &PageSet,
        also: PageSet,
        pagemap: &File,
    ) -> Result<Stage> {
        let window = Window::new(&file, self.ram.len(), true).context("map a new layer")?;
        (pages.runs().iter()).for_each(|run| window.populate(&byte_range(run)));
        // One that the guest changes from here on is found changed in the pause, and copied again.
        // If it has been dropped by then it is free, and any bytes will do.
        let copied = pages.difference(&self.changed(pagemap)?);
        (self.copy_out(&window, &copied)).context("copy the guest's memory")?;
        Ok(Stage {
            file,
            window,
            also,
            copied,
        })
    }

    /// Fills the layer. A large one then takes the place of the guest's own pages, so that those
    /// are not held twice and the next layer is small; the flag says so.
    ///
    /// # Safety
    ///
    /// No vCPU or device may be running.
    pub(crate) unsafe fn capture(&self, stage: &Stage, pagemap: &File) -> Result<(Layer, bool)> {
        let changed = self.changed(pagemap)?;
        let data = Layer::cover(&changed.union(&stage.also));
        let due = data.difference(&stage.copied).union(&changed);
        (self.copy_out(&stage.window, &due)).context("copy the guest's memory")?;

        let is_large = changed.len() > FEW_PAGES;
        if is_large {
            lock(&self.ram.dropped).start_afresh();
        }
        for run in data.runs().iter().filter(|_| is_large) {
            // SAFETY: the contents stay the same.
            let mapped = unsafe { self.ram.mapping.replace(Some(&stage.file), byte_range(run)) };
            if let Err(error) = mapped {
                // The owner would lose track of the runs that have been replaced.
                crate::fatal::exit(format_args!("the monitor cannot map a layer: {error}"));
            }
        }
        let zero = PageSet::default();
        Ok((Layer { data, zero }, is_large))
    }

    fn copy_out(&self, window: &Window, pages: &PageSet) -> io::Result<()> {
        for bytes in pages.runs().iter().map(byte_range) {
            let (from, to) = (self.ram.mapping.pointer(&bytes)?, window.pointer(&bytes)?);
            // SAFETY: each range lies inside its own mapping. No reference is made to either, and
            // nothing depends on the bytes, so a guest that writes meanwhile only tears the copy.
            unsafe {
                to.cast::<u8>()
                    .copy_from_nonoverlapping(from.cast(), bytes.len())
            };
        }
        Ok(())
    }
}

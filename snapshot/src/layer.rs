//! One immutable layer of memory, or of a disk.
//!
//! Every run of memory becomes a mapping in each clone, and a process gets about 65,000 of
//! those. So a layer trades a few unchanged pages for fewer runs.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::part::Span;
use crate::{PAGE_SIZE, PageSet, byte_range};

/// Changed pages this close together share a run.
const BRIDGED_PAGES: usize = 16;
/// The most runs of changed pages that a layer keeps apart.
const MAX_RUNS: usize = 1024;
/// Shorter stretches of zeros stay inside a run of data, as holes in the file.
pub(crate) const MIN_ZERO_PAGES: usize = 512;

/// The pages that a layer lays over those beneath it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    /// The pages that come from the layer's file.
    pub data: PageSet,
    /// The pages that are zero, whatever lower layers hold.
    pub zero: PageSet,
}

impl Layer {
    /// Writes the `changed` pages of `memory` to the empty `file`, each at its own offset.
    pub fn write(file: &File, memory: &[u8], changed: &PageSet) -> io::Result<Self> {
        let covered = Self::cover(changed);
        let bytes = |run: &Range<usize>| {
            memory
                .get(byte_range(run))
                .ok_or(io::ErrorKind::InvalidInput)
        };
        let mut filled = PageSet::default();
        for run in covered.runs() {
            for (number, page) in run.clone().zip(bytes(run)?.chunks_exact(PAGE_SIZE)) {
                if page != [0; PAGE_SIZE] {
                    filled.push(number..number + 1);
                }
            }
        }
        for run in filled.runs() {
            file.write_all_at(bytes(run)?, byte_range(run).start as u64)?;
        }
        let data = filled.bridged(MIN_ZERO_PAGES - 1).intersection(&covered);
        let zero = covered.difference(&data);
        Ok(Self { data, zero })
    }

    /// Says what is wrong with a layer that came from outside, for a RAM of `pages` pages.
    pub(crate) fn check(&self, pages: usize) -> Result<(), &'static str> {
        if self.data.end().max(self.zero.end()) > pages {
            return Err("has a layer that reaches past its end");
        }
        if !self.data.intersection(&self.zero).is_empty() {
            return Err("has pages that are both data and zero");
        }
        Ok(())
    }

    /// The bytes that the layer takes from its file.
    pub(crate) fn span(&self) -> Span {
        Span(self.data.runs().iter().map(byte_range).collect())
    }

    /// The pages that a layer covers in order to hold those that have `changed`.
    pub fn cover(changed: &PageSet) -> PageSet {
        let mut gap = BRIDGED_PAGES;
        loop {
            let covered = changed.bridged(gap);
            if covered.runs().len() <= MAX_RUNS {
                return covered;
            }
            gap *= 2;
        }
    }
}

//! The record of the RAM that a guest has given back.
//!
//! A dropped page shows its layer's bytes again, and the page map then takes it for unchanged. That
//! is no matter to the guest, which expects nothing of a free page, but it is to a rollback.

use std::collections::BTreeSet;
use std::ops::Range;

use keiki_snapshot::{PAGE_SIZE, PageSet};

/// A sandbox's guest reports no smaller piece. Counting in these bounds the record by RAM's size.
const PIECE_PAGES: usize = 1 << super::REPORTING_ORDER;
const PIECE_BYTES: usize = PIECE_PAGES * PAGE_SIZE;

#[derive(Default)]
pub(super) struct Dropped {
    /// The pieces of which any page has ever been dropped.
    touched: BTreeSet<usize>,
    /// Those that have been dropped whole since RAM was last replaced.
    whole: BTreeSet<usize>,
}

impl Dropped {
    pub(super) fn note(&mut self, bytes: &Range<usize>) {
        (self.touched).extend(bytes.start / PIECE_BYTES..bytes.end.div_ceil(PIECE_BYTES));
        (self.whole).extend(bytes.start.div_ceil(PIECE_BYTES)..bytes.end / PIECE_BYTES);
    }

    /// At least the pages that have ever been dropped.
    pub(super) fn ever(&self) -> PageSet {
        pages_of(&self.touched)
    }

    /// Pages that hold nothing of worth, unless they are private again.
    pub(super) fn lately(&self) -> PageSet {
        pages_of(&self.whole)
    }

    /// From now on a page may be in use without being private.
    pub(super) fn start_afresh(&mut self) {
        self.whole.clear();
    }
}

fn pages_of(pieces: &BTreeSet<usize>) -> PageSet {
    let mut pages = PageSet::default();
    for piece in pieces {
        pages.push(piece * PIECE_PAGES..(piece + 1) * PIECE_PAGES);
    }
    pages
}

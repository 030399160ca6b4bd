//! Sets of page numbers, kept as runs.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The size of a page, in bytes.
pub const PAGE_SIZE: usize = 4096;

/// No page number reaches this (it is 16 TiB), so a byte offset cannot overflow.
const PAGE_LIMIT: usize = 1 << 32;

/// The bytes that a run of pages covers.
pub fn byte_range(pages: &Range<usize>) -> Range<usize> {
    pages.start * PAGE_SIZE..pages.end * PAGE_SIZE
}

/// A set of pages: ascending runs that neither touch nor overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Range<usize>>")]
pub struct PageSet(Vec<Range<usize>>);

impl PageSet {
    /// The runs, in ascending order.
    pub fn runs(&self) -> &[Range<usize>] {
        &self.0
    }

    /// The number of pages.
    pub fn len(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    /// Whether the set holds no page.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// One past the highest page.
    pub fn end(&self) -> usize {
        self.0.last().map_or(0, |run| run.end)
    }

    /// Adds a run that starts no lower than any run added before it.
    pub fn push(&mut self, run: Range<usize>) {
        self.push_bridging(run, 0);
    }

    fn push_bridging(&mut self, run: Range<usize>, gap: usize) {
        match self.0.last_mut() {
            _ if run.is_empty() => {}
            Some(last) if run.start <= last.end + gap => last.end = last.end.max(run.end),
            _ => self.0.push(run),
        }
    }

    /// This set with every gap of at most `gap` pages filled.
    pub(crate) fn bridged(&self, gap: usize) -> Self {
        let mut bridged = Self::default();
        for run in &self.0 {
            bridged.push_bridging(run.clone(), gap);
        }
        bridged
    }

    /// The pages in either set.
    pub fn union(&self, other: &Self) -> Self {
        self.0.iter().chain(&other.0).cloned().collect()
    }

    /// The pages in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        self.difference(&self.difference(other))
    }

    /// The pages of this set that are not in `other`.
    pub fn difference(&self, other: &Self) -> Self {
        let mut rest = Self::default();
        let mut holes = other.0.iter().peekable();
        for run in &self.0 {
            let mut start = run.start;
            while let Some(hole) = holes.peek().filter(|hole| hole.start < run.end) {
                rest.push(start..hole.start);
                start = start.max(hole.end);
                if hole.end > run.end {
                    break;
                }
                holes.next();
            }
            rest.push(start..run.end);
        }
        rest
    }
}

impl From<Range<usize>> for PageSet {
    fn from(run: Range<usize>) -> Self {
        std::iter::once(run).collect()
    }
}

impl FromIterator<Range<usize>> for PageSet {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(runs: I) -> Self {
        let mut runs: Vec<_> = runs.into_iter().collect();
        runs.sort_by_key(|run| run.start);
        Self(runs).bridged(0)
    }
}

impl TryFrom<Vec<Range<usize>>> for PageSet {
    type Error = &'static str;

    fn try_from(runs: Vec<Range<usize>>) -> Result<Self, Self::Error> {
        let sound = |run: &Range<usize>| run.start < run.end && run.end < PAGE_LIMIT;
        if runs.iter().all(sound) && runs.is_sorted_by(|low, high| low.end < high.start) {
            Ok(Self(runs))
        } else {
            Err("page runs must ascend and not overlap")
        }
    }
}

//! A machine's RAM or disk as open files, and how one such stack of layers leads to another.

use std::fs::File;
use std::path::Path;

use crate::layer::MIN_ZERO_PAGES;
use crate::{Error, Layer, MAX_LAYERS, MemoryMap, PageSet, Part, Result};

/// A [`MemoryMap`] with its layers' files. Copies share the files.
#[derive(Clone, Debug)]
pub struct Stack {
    pub(crate) map: MemoryMap,
    pub(crate) parts: Vec<Part>,
}

impl Stack {
    /// `pages` pages of zeros.
    pub fn zeroed(pages: usize) -> Self {
        let layers = Vec::new();
        Self {
            map: MemoryMap { pages, layers },
            parts: Vec::new(),
        }
    }

    /// Which pages each layer holds.
    pub fn map(&self) -> &MemoryMap {
        &self.map
    }

    /// The layers' files, lowest first.
    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.parts.iter().map(Part::file)
    }

    /// The layers that a new snapshot can keep beneath its own, and the pages of the others, which
    /// its own must therefore hold.
    ///
    /// A full stack starts again from its lowest layer, which is the template's. A snapshot that
    /// is to be `stored` keeps only layers that are.
    pub fn foundation(&self, stored: bool) -> (Self, PageSet) {
        let usable = self.parts.iter().take_while(|it| it.is_stored() || !stored);
        let count = match usable.count() {
            MAX_LAYERS => 1,
            count => count,
        };
        let mut kept = self.clone();
        kept.map.layers.truncate(count);
        kept.parts.truncate(count);
        let mut others = self.pages_from(count);
        if !others.is_empty() {
            others = others.intersection(&self.map.filled().union(&kept.map.filled()));
        }
        (kept, others)
    }

    /// Has `layer`, which is to go on top, hide what the layers above the template's hold of the
    /// `free` pages. The next merge then leaves that behind.
    pub fn hide(&self, free: &PageSet, layer: &mut Layer) {
        let extents = self.map.extents().into_iter().filter(|it| it.layer > 0);
        let held = PageSet::from_iter(extents.map(|it| it.pages));
        let stale = held.intersection(free).difference(&layer.data);
        let long = stale.runs().iter().filter(|it| it.len() >= MIN_ZERO_PAGES);
        layer.zero = layer.zero.union(&long.cloned().collect());
    }

    /// Lays a layer on top, if it is sound.
    pub fn push(&mut self, layer: Layer, part: Part) -> Result<()> {
        (layer.check(self.map.pages)).map_err(|it| Error::damaged(Path::new("memory"), it))?;
        self.map.layers.push(layer);
        self.parts.push(part);
        Ok(())
    }

    /// The pages in which the two may differ.
    pub fn differences(&self, other: &Self) -> PageSet {
        let shared = (self.layers().zip(other.layers()))
            .take_while(|(ours, theirs)| ours.1.is_same_as(theirs.1) && ours.0 == theirs.0)
            .count();
        self.pages_from(shared).union(&other.pages_from(shared))
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = (&Layer, &Part)> {
        self.map.layers.iter().zip(&self.parts)
    }

    fn pages_from(&self, lowest: usize) -> PageSet {
        let layers = self.map.layers.iter().skip(lowest);
        let sets = layers.flat_map(|layer| [&layer.data, &layer.zero]);
        sets.flat_map(PageSet::runs).cloned().collect()
    }
}

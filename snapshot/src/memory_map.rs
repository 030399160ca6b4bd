//! How layers stack up into a machine's RAM, or its disk.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Layer, PageSet};

/// The most layers that a snapshot has. The save after that starts again from the lowest.
pub const MAX_LAYERS: usize = 8;

/// A machine's RAM or disk as a stack of layers. Pages that no layer holds are zero.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryMap {
    /// Its size, in pages.
    pub pages: usize,
    /// The layers, lowest first.
    pub layers: Vec<Layer>,
}

/// A run of RAM that comes from one layer's file, at the same offset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The index of the layer.
    pub layer: usize,
    /// The pages.
    pub pages: Range<usize>,
}

impl MemoryMap {
    /// Where each page that is not known to be zero comes from. No two extents overlap.
    pub fn extents(&self) -> Vec<Extent> {
        let mut hidden = PageSet::default();
        let mut extents = Vec::new();
        for (index, layer) in self.layers.iter().enumerate().rev() {
            let visible = layer.data.difference(&hidden);
            extents.extend(visible.runs().iter().map(|pages| Extent {
                layer: index,
                pages: pages.clone(),
            }));
            hidden = hidden.union(&layer.data).union(&layer.zero);
        }
        extents
    }

    /// The pages that come from some layer's file.
    pub fn filled(&self) -> PageSet {
        self.extents().into_iter().map(|it| it.pages).collect()
    }

    /// Says what is wrong with a map that came from outside.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if self.layers.len() > MAX_LAYERS {
            return Err("has too many layers");
        }
        self.layers
            .iter()
            .try_for_each(|layer| layer.check(self.pages))
    }
}

//! The pages that a fresh clone is expected to touch.

use serde::{Deserialize, Serialize};

use crate::PageSet;

/// Pages worth mapping before a clone runs, since one fault at a time costs far more.
/// It is a hint: a clone behaves the same with any working set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// Pages of RAM that are written.
    pub written: PageSet,
    /// Pages of RAM that are only read.
    pub read: PageSet,
    /// Pages of the root image.
    pub image: PageSet,
}

impl WorkingSet {
    /// The pages that both recordings touched, which leaves out what a stray timer did in one.
    pub fn shared_with(&self, other: &Self) -> Self {
        let touched = |set: &Self| set.written.union(&set.read);
        let written = self.written.intersection(&other.written);
        Self {
            read: touched(self)
                .intersection(&touched(other))
                .difference(&written),
            image: self.image.intersection(&other.image),
            written,
        }
    }
}

//! Pairing deleted files with new ones of the same content and mode.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::Kind;
use crate::blob::Blob;
use crate::selection::Entry;

#[derive(Default)]
pub(super) struct Renames<'a> {
    source_by_target: HashMap<&'a [u8], &'a [u8]>,
    sources: HashSet<&'a [u8]>,
}

impl<'a> Renames<'a> {
    /// Equal files are paired in the order of their paths, which keeps a moved directory's apart.
    pub(super) fn find(entries: &'a [Entry]) -> Self {
        let mut deleted: HashMap<&Blob, VecDeque<&[u8]>> = HashMap::new();
        for entry in entries {
            // A rename states no mode, so git would not know that a link is gone, and would refuse
            // the files of a directory that takes its place. Empty files are alike by chance.
            if let (Some(blob), None) = (&entry.before, &entry.after)
                && blob.kind != Kind::Link
                && blob.size > 0
            {
                deleted.entry(blob).or_default().push_back(&entry.path);
            }
        }
        let mut renames = Self::default();
        for entry in entries {
            if let (None, Some(blob)) = (&entry.before, &entry.after)
                && let Some(source) = deleted.get_mut(blob).and_then(VecDeque::pop_front)
            {
                renames.source_by_target.insert(&entry.path, source);
                renames.sources.insert(source);
            }
        }
        renames
    }

    pub(super) fn source_of(&self, target: &[u8]) -> Option<&'a [u8]> {
        self.source_by_target.get(target).copied()
    }

    pub(super) fn is_source(&self, path: &[u8]) -> bool {
        self.sources.contains(path)
    }
}

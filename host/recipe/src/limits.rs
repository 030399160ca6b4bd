//! The bounds on what a recipe can make the host read, hold and compute.

use std::cell::Cell;

/// A recipe, a Dockerfile or an ignore file.
pub(crate) const FILE_BYTES: u64 = 1 << 20;

/// As many as a machine can have.
pub(crate) const VCPUS: u8 = 32;

/// Steps and settings in one recipe.
pub(crate) const INSTRUCTIONS: usize = 1000;

/// One argument, variable or expanded word. Linux passes no longer string to a program.
pub(crate) const WORD_BYTES: usize = (128 << 10) - 1;

/// `${…}` inside `${…}`.
pub(crate) const NESTING: usize = 16;

/// The bytes that variables expand to and the comparisons that their patterns make, in one recipe.
/// Each command's environment counts.
pub(crate) const EXPANSION: u64 = 64 << 20;

/// Names that one recipe's copies look at. Each archive may hold as many again.
pub(crate) const CONTEXT_ENTRIES: u64 = 1_000_000;

/// The files that one recipe copies, holes included. Each archive may unpack to as much again.
pub(crate) const CONTEXT_BYTES: u64 = 32 << 30;

/// Directories inside one another in a copied directory.
pub(crate) const CONTEXT_DEPTH: usize = 256;

/// One line of an ignore file. No path is longer.
pub(crate) const RULE_BYTES: usize = 4096;

/// Comparisons that ignore rules and wildcards make in one recipe.
pub(crate) const MATCH_STEPS: u64 = 1_000_000_000;

/// The names and attributes of one member of an archive, which are held in memory.
pub(crate) const ARCHIVE_HEADER_BYTES: u64 = 1 << 20;

/// What is left of one limit.
#[derive(Debug)]
pub(crate) struct Budget {
    left: Cell<u64>,
    complaint: String,
}

impl Budget {
    pub(crate) fn new(limit: u64, complaint: impl Into<String>) -> Self {
        Self {
            left: Cell::new(limit),
            complaint: complaint.into(),
        }
    }

    pub(crate) fn expansion() -> Self {
        let mib = EXPANSION >> 20;
        let complaint =
            format!("variables expand to over {mib} MiB in all; move long values into files");
        Self::new(EXPANSION, complaint)
    }

    pub(crate) fn entries(fix: &str) -> Self {
        let complaint = format!("there are over {CONTEXT_ENTRIES} files to copy; {fix}");
        Self::new(CONTEXT_ENTRIES, complaint)
    }

    pub(crate) fn bytes(fix: &str) -> Self {
        let complaint = format!("there is over {} GiB to copy; {fix}", CONTEXT_BYTES >> 30);
        Self::new(CONTEXT_BYTES, complaint)
    }

    pub(crate) fn matching() -> Self {
        let complaint =
            "wildcards and .dockerignore take too long to match; use fewer or simpler ones";
        Self::new(MATCH_STEPS, complaint)
    }

    pub(crate) fn spend(&self, amount: u64) -> Result<(), String> {
        let left = self.left.get().checked_sub(amount);
        self.left.set(left.ok_or_else(|| self.complaint.clone())?);
        Ok(())
    }
}

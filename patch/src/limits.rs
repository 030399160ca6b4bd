//! The bounds on what a guest can make the host read, hold and write.

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// `git apply` refuses a patch of this size or more. No file in a patch may be larger either,
/// since git holds each in memory.
pub const PATCH_BYTES: u64 = 1023 * MIB;

/// The candidates for a patch, both versions of each counted, holes included.
pub const PATCH_INPUT_BYTES: u64 = 4 * GIB;

/// The candidates for an output directory, counted in the same way.
pub const FILES_INPUT_BYTES: u64 = 16 * GIB;

/// A larger file is streamed as a binary hunk, and never held in memory.
pub const TEXT_BYTES: u64 = 16 * MIB;

/// So is a file with more lines, since each line takes memory to compare.
pub const TEXT_LINES: u64 = 200_000;

/// The ignore files that apply to one path, together.
pub const IGNORE_BYTES_PER_PATH: u64 = MIB;

/// All ignore files that are read.
pub const IGNORE_BYTES: u64 = 64 * MIB;

/// Comparisons that ignore rules may make, besides [`IGNORE_STEPS_PER_PATH`].
pub const IGNORE_STEPS: u64 = 20_000_000;

/// Further comparisons allowed for each new file, and each directory on the way to one.
pub const IGNORE_STEPS_PER_PATH: u64 = 50_000;

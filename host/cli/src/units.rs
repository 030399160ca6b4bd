//! Sizes and durations as people write them.

pub(crate) use keiki_text::{parse_duration as duration, parse_size as size};

/// A size for a table.
pub(crate) fn show_size(bytes: u64) -> String {
    match bytes >> 20 {
        mib @ ..1024 => format!("{mib} MiB"),
        mib => format!("{:.1} GiB", mib as f64 / 1024.0),
    }
}

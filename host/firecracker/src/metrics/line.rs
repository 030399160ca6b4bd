//! Writes a line of metrics into a buffer that is made once.

use std::fmt::Display;
use std::io::Write;

/// An object of sections, each an object of numbers. Keys must need no escaping.
pub(super) struct Line(Vec<u8>);

/// The least, the most and the sum of some times, in microseconds.
#[derive(Clone, Copy, Default)]
pub(super) struct Times(pub(super) [u64; 3]);

impl Line {
    pub(super) fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    pub(super) fn begin(&mut self, milliseconds: u64) {
        self.0.clear();
        // Writing to a vector cannot fail.
        let _ = write!(self.0, "{{\"utc_timestamp_ms\":{milliseconds}");
    }

    /// Each value is followed by a comma, and the last of a section gives way to the brace.
    fn close_section(&mut self) {
        if self.0.pop_if(|byte| *byte == b',').is_some() {
            self.0.push(b'}');
        }
    }

    pub(super) fn section(&mut self, name: impl Display) -> &mut Self {
        self.close_section();
        let _ = write!(self.0, ",\"{name}\":{{");
        self
    }

    pub(super) fn put(&mut self, key: impl Display, value: u64) -> &mut Self {
        let _ = write!(self.0, "\"{key}\":{value},");
        self
    }

    pub(super) fn times(&mut self, key: impl Display, Times([min, max, sum]): Times) -> &mut Self {
        let _ = write!(
            self.0,
            "\"{key}\":{{\"min_us\":{min},\"max_us\":{max},\"sum_us\":{sum}}},"
        );
        self
    }

    /// The keys, with spaces between them, of events that keiki does not have or does not count.
    pub(super) fn zeros(&mut self, keys: &str) -> &mut Self {
        for key in keys.split_whitespace() {
            match key.ends_with("_agg") {
                true => self.times(key, Times::default()),
                false => self.put(key, 0),
            };
        }
        self
    }

    pub(super) fn end(&mut self) -> &[u8] {
        self.close_section();
        self.0.extend(b"}\n");
        &self.0
    }
}

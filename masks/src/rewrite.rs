//! Text that is read by lines, and copied with some of its parts replaced.
//!
//! A part is a slice of the text itself, so readers use `str`'s methods and keep no offsets.

use std::ops::Range;

/// Stands in for lines that cannot be parsed. It is a comment in every format.
pub(crate) const MASKED_LINE: &str = "# masked-by-keiki";
pub(crate) const LINE_ENDS: [char; 2] = ['\r', '\n'];
pub(crate) const QUOTES: [char; 3] = ['"', '\'', '`'];

pub(crate) struct Rewrite<'a> {
    text: &'a str,
    output: String,
    /// How much of the text has been copied or replaced.
    done: usize,
    after_masked_line: bool,
}

impl<'a> Rewrite<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        Self {
            text,
            output: String::new(),
            done: 0,
            after_masked_line: false,
        }
    }

    pub(crate) fn text(&self) -> &'a str {
        self.text
    }

    pub(crate) fn lines(&self) -> Lines<'a> {
        Lines(self.text)
    }

    /// The lines after the one in which `part` ends.
    pub(crate) fn lines_after(&self, part: &str) -> Lines<'a> {
        let mut lines = Lines(self.after(part));
        lines.next();
        lines
    }

    pub(crate) fn before(&self, part: &str) -> &'a str {
        self.slice(0..self.range(part).start)
    }

    pub(crate) fn after(&self, part: &str) -> &'a str {
        self.slice(self.range(part).end..self.text.len())
    }

    /// From the start of `first` to the end of `last`.
    pub(crate) fn span(&self, first: &str, last: &str) -> &'a str {
        self.slice(self.range(first).start..self.range(last).end)
    }

    /// From the start of `first` to the start of `next`.
    pub(crate) fn until(&self, first: &str, next: &str) -> &'a str {
        self.slice(self.range(first).start..self.range(next).start)
    }

    /// Replaces `part`, which lies after every part that was replaced before.
    pub(crate) fn replace(&mut self, part: &str, with: &str) {
        if part != with {
            let range = self.range(part);
            self.output.push_str(self.slice(self.done..range.start));
            self.output.push_str(with);
            self.done = range.end;
            self.after_masked_line = false;
        }
    }

    /// Masks a line, or the rest of one. Lines in a row become one, to hide how many there were.
    pub(crate) fn mask_line(&mut self, line: &str) {
        if self.follows_masked_line(line) {
            self.done = self.range(line).end;
        } else {
            self.replace(line, MASKED_LINE);
            self.after_masked_line = true;
        }
    }

    pub(crate) fn follows_masked_line(&self, line: &str) -> bool {
        let between = self.slice(self.done..self.range(line).start);
        self.after_masked_line && between.trim_ascii_end().is_empty()
    }

    pub(crate) fn finish(mut self) -> String {
        self.output.push_str(self.slice(self.done..self.text.len()));
        self.output
    }

    fn range(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr().wrapping_sub(self.text.as_ptr().addr());
        debug_assert!(start <= self.text.len(), "not a part of the text");
        start..start.saturating_add(part.len())
    }

    fn slice(&self, range: Range<usize>) -> &'a str {
        self.text.get(range).unwrap_or_default()
    }
}

/// Lines without their ends, which are LF, CRLF or a lone CR.
#[derive(Clone)]
pub(crate) struct Lines<'a>(&'a str);

impl<'a> Iterator for Lines<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        if self.0.is_empty() {
            return None;
        }
        let (line, end) = split_while(self.0, |c| !LINE_ENDS.contains(&c));
        let rest = end.strip_prefix("\r\n").or(end.strip_prefix(LINE_ENDS));
        self.0 = rest.unwrap_or(end);
        Some(line)
    }
}

/// The leading characters that pass `test`, and the rest.
pub(crate) fn split_while(text: &str, mut test: impl FnMut(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !test(c)).unwrap_or(text.len()))
}

/// What lies between a pair of quotes that enclose `text`, or else all of it.
pub(crate) fn unquoted(text: &str) -> &str {
    let inside = |&quote| text.strip_prefix(quote)?.strip_suffix(quote);
    QUOTES.iter().find_map(inside).unwrap_or(text)
}

/// Where `quote` stands in `text` without a backslash to escape it.
pub(crate) fn unescaped(text: &str, quote: char) -> impl Iterator<Item = usize> {
    let mut escaped = false;
    text.char_indices().filter_map(move |(index, c)| {
        let found = c == quote && !escaped;
        escaped = c == '\\' && !escaped;
        found.then_some(index)
    })
}

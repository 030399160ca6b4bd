//! Files of `name=value` lines whose values may be quoted or run on: `.env` and `.npmrc`.

use crate::STAND_IN;
use crate::rewrite::{LINE_ENDS, QUOTES, Rewrite, split_while, unescaped, unquoted};
use crate::secret::{Care, is_shouted, mask_prose};

/// Words that declare a variable in a shell.
const DECLARERS: &[&str] = &["export", "set", "declare", "readonly", "local", "-x"];
/// Words that head a remark, which `# NAME: value` would otherwise match.
const REMARKS: &[&str] = &["TODO", "NOTE", "FIXME", "WARNING", "IMPORTANT"];

/// What differs between these files.
pub(super) struct Dialect {
    pub(super) comment_marks: &'static [char],
    /// What a name may have besides letters and digits.
    pub(super) name_punctuation: &'static str,
    pub(super) backslash_continues: bool,
    /// Whether a line that assigns nothing can stay.
    pub(super) is_harmless_line: fn(&str) -> bool,
    pub(super) mask_name: fn(&str) -> String,
    /// Masks a value of one line, given its name.
    pub(super) mask_value: fn(&str, &str) -> String,
}

struct Assignment<'a> {
    name: &'a str,
    by_colon: bool,
    /// The rest of the line.
    value: &'a str,
}

impl Assignment<'_> {
    /// Whether this may be the last line of some base64, with the padding taken for a sign.
    fn may_be_padding(&self) -> bool {
        self.value.trim_matches(['=', '"', '\'']).is_empty() && !self.name.contains('_')
    }

    /// Whether this is surely a new variable, and no part of the value above it.
    fn is_evident(&self) -> bool {
        is_shouted(self.name) && !self.by_colon && !self.may_be_padding()
    }
}

impl Dialect {
    pub(super) fn mask(&self, file: &mut Rewrite) {
        let mut lines = file.lines();
        while let Some(line) = lines.next().map(str::trim_ascii) {
            let below = lines.clone().map(str::trim_ascii);
            let last = if let Some(comment) = self.uncomment(line) {
                let below = below.map_while(|line| self.uncomment(line));
                self.mask_comment(file, comment, below)
            } else if let Some(assignment) = self.parse(line)
                && !is_stray(file, line, &assignment)
            {
                self.mask_assignment(file, &assignment, below)
            } else {
                if !line.is_empty() && !(self.is_harmless_line)(line) {
                    file.mask_line(line);
                }
                line
            };
            lines = file.lines_after(last);
        }
    }

    fn uncomment<'a>(&self, line: &'a str) -> Option<&'a str> {
        let text = line.strip_prefix(self.comment_marks)?;
        Some(text.trim_start_matches(self.comment_marks).trim_ascii())
    }

    fn parse<'a>(&self, mut line: &'a str) -> Option<Assignment<'a>> {
        let in_name = |c: char| c.is_ascii_alphanumeric() || self.name_punctuation.contains(c);
        loop {
            let (name, rest) = split_while(line, in_name);
            line = rest.trim_ascii_start();
            let by_colon = line == ":" || line.starts_with(": ") || line.starts_with(":\t");
            if name.is_empty() {
                return None;
            } else if by_colon || line.starts_with('=') {
                let value = line.get(1..)?.trim_ascii_start();
                return Some(Assignment {
                    name,
                    by_colon,
                    value,
                });
            } else if !DECLARERS.contains(&name) {
                return None;
            }
        }
    }

    /// Returns the last part of the file that was dealt with.
    fn mask_comment<'a>(
        &self,
        file: &mut Rewrite<'a>,
        comment: &'a str,
        below: impl Iterator<Item = &'a str> + Clone,
    ) -> &'a str {
        if let Some(found) = self.parse(comment)
            && (!found.by_colon || (is_shouted(found.name) && !REMARKS.contains(&found.name)))
            && (is_shouted(found.name) || !found.may_be_padding())
            && !found.value.starts_with('=')
        {
            return self.mask_assignment(file, &found, below);
        }
        if opens_pem(comment) {
            let block = file.span(comment, self.spill(comment, below));
            file.replace(block, STAND_IN);
            return block;
        }
        file.replace(comment, &mask_prose(comment, Care::Wary));
        comment
    }

    /// Returns the last part of the file that was dealt with.
    fn mask_assignment<'a>(
        &self,
        file: &mut Rewrite<'a>,
        &Assignment { name, value, .. }: &Assignment<'a>,
        below: impl Iterator<Item = &'a str> + Clone,
    ) -> &'a str {
        file.replace(name, &(self.mask_name)(name));
        let value = file.span(value, self.end_of_value(file, name, value, below));
        let inside = unquoted(value);
        if inside.contains(LINE_ENDS) || inside.starts_with(QUOTES) || opens_pem(inside) {
            file.replace(inside, STAND_IN);
        } else {
            file.replace(inside, &(self.mask_value)(name, inside));
        }
        let (rest, _) = split_while(file.after(value), |c| !LINE_ENDS.contains(&c));
        if let Some(comment) = self.uncomment(rest.trim_ascii()) {
            file.replace(comment, &mask_prose(comment, Care::Wary));
        }
        rest
    }

    /// The last piece of the value that starts with `first`. At most a comment follows it.
    fn end_of_value<'a>(
        &self,
        file: &Rewrite<'a>,
        name: &str,
        first: &'a str,
        mut below: impl Iterator<Item = &'a str> + Clone,
    ) -> &'a str {
        if let Some(quote) = first.chars().next().filter(|c| QUOTES.contains(c)) {
            let inside = first.strip_prefix(quote).unwrap_or(first);
            if let Some(closed) = self.until_closed(inside, quote) {
                return closed;
            }
            if unescaped(inside, quote).count().is_multiple_of(2) {
                // Stopping where the next value opens this quote also keeps the search linear.
                let opens = |value: &str| value.strip_prefix(quote).is_some_and(|v| !v.is_empty());
                let mut inner = below
                    .clone()
                    .take_while(|line| !self.parse(line).is_some_and(|next| opens(next.value)));
                let closed = inner.find_map(|line| self.until_closed(line, quote));
                return closed.unwrap_or_else(|| self.spill(first, below));
            }
        }
        if opens_pem(first) || matches!(first, "|" | "|-" | ">" | ">-") {
            return self.spill(first, below);
        }
        let mut last = first;
        while self.backslash_continues
            && self.before_comment(file, name, last).ends_with('\\')
            && let Some(line) = below.next()
        {
            last = line;
        }
        self.before_comment(file, name, last)
    }

    /// `line` up to and with the quote that ends a value. One with more text after it does not.
    fn until_closed<'a>(&self, line: &'a str, quote: char) -> Option<&'a str> {
        unescaped(line, quote).find_map(|index| {
            let (closed, rest) = line.split_at_checked(index + 1)?;
            let next = rest.trim_ascii_start();
            let commented = next.len() < rest.len() && next.starts_with(self.comment_marks);
            (next.is_empty() || commented).then_some(closed)
        })
    }

    /// A password may hold a `#`, so after a secret only one that stands alone starts a comment.
    fn before_comment<'a>(&self, file: &Rewrite<'a>, name: &str, line: &'a str) -> &'a str {
        let words = line.split_ascii_whitespace();
        let mut marks = words.filter(|word| {
            word.starts_with(self.comment_marks) && file.before(word).ends_with([' ', '\t'])
        });
        let before = |mark| file.until(line, mark).trim_ascii_end();
        let ends_openly =
            |value: &&str| !value.is_empty() && !(self.mask_value)(name, value).ends_with(STAND_IN);
        let open = marks.clone().next().map(before).filter(ends_openly);
        let is_alone = |word: &&str| word.trim_matches(self.comment_marks).is_empty();
        open.or(marks.find(is_alone).map(before)).unwrap_or(line)
    }

    /// The last line of a value with no clear end: a PEM block's own, or that above the next
    /// evident assignment.
    fn spill<'a>(&self, first: &'a str, below: impl Iterator<Item = &'a str>) -> &'a str {
        let mut last = first;
        for line in below.filter(|line| !line.is_empty()) {
            if last.contains("-----END") || self.parse(line).is_some_and(|next| next.is_evident()) {
                break;
            }
            last = line;
        }
        last
    }
}

/// Whether what looks like a name is more likely a piece of a secret that was wrapped.
fn is_stray(file: &Rewrite, line: &str, found: &Assignment) -> bool {
    let random = !is_shouted(found.name) && Care::Wary.finds_token(found.name);
    let signs = [
        random,
        found.may_be_padding(),
        file.follows_masked_line(line),
    ];
    let padded = found.may_be_padding() && found.value.starts_with('=');
    padded || signs.iter().filter(|&&sign| sign).count() >= 2
}

fn opens_pem(text: &str) -> bool {
    text.contains("-----BEGIN") && !text.contains("-----END")
}

//! Tells a generated token from words, by its looks alone.

/// The length of a UUID's digits, and of the shortest run that is a token whatever it holds.
const LONG_RUN: usize = 32;
/// Few words are this long.
const LONG_WORD: usize = 20;
/// In a token the kind of character changes at least once in this many.
const CHARACTERS_PER_CHANGE: usize = 4;

/// How readily text is taken for a secret.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Care {
    /// Where secrets are expected, or a mistake costs only a comment.
    Wary,
    /// In a tool's settings, where masking a repository's name would break the tool.
    Lenient,
}

impl Care {
    pub(crate) fn finds_token(self, text: &str) -> bool {
        let mut runs = text.split(|c: char| !c.is_ascii_alphanumeric());
        let mut hex_runs = text.split(|c: char| !c.is_ascii_hexdigit() && c != '-');
        runs.any(|run| self.is_token(run.as_bytes()))
            || hex_runs.any(|run| run.matches(|c| c != '-').count() >= LONG_RUN)
    }

    fn is_token(self, run: &[u8]) -> bool {
        let changes = run.array_windows().filter(|[a, b]| {
            a.is_ascii_digit() != b.is_ascii_digit()
                || (a.is_ascii_lowercase() && b.is_ascii_uppercase())
        });
        let jumbled = changes.count() * CHARACTERS_PER_CHANGE >= run.len();
        let has_digit = run.iter().any(u8::is_ascii_digit);
        match (self, run.len()) {
            (_, LONG_RUN..) | (Self::Wary, LONG_WORD..) => true,
            (Self::Wary, 8..) | (Self::Lenient, LONG_WORD..) => jumbled || has_digit,
            (Self::Lenient, 12..) => jumbled,
            _ => false,
        }
    }
}

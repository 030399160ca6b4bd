//! Wildcards, in Docker's three dialects: a source's name, an ignore rule, and `${name#pattern}`.
//!
//! The glob crates read `**`, `[^a]` and braces otherwise than Docker does. Matching carries the
//! set of positions reached from token to token, so it never backtracks, and one pass tells which
//! prefixes of a text match: a path's parents, or the shortest and longest part to trim.

use std::iter::Peekable;
use std::ops::RangeInclusive;
use std::str::Chars;

use crate::limits::Budget;
use crate::text::quoted;

/// About how many bytes are compared in the time of one step of a [`Budget`].
const BYTES_PER_STEP: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    /// One component of a source: `*`, `?` and `[a-z]`.
    Name,
    /// A line of `.dockerignore`: the same, and `**`.
    Rule,
    /// In a variable: `*` and `?`, to which a slash is like any character.
    Value,
}

#[derive(Debug)]
enum Token {
    Text(String),
    One {
        negated: bool,
        ranges: Vec<RangeInclusive<char>>,
    },
    /// Any text without a slash.
    Star,
    /// Nothing, or any text that ends in a slash.
    Directories,
    Anything,
}

#[derive(Debug)]
pub(crate) struct Pattern(Vec<Token>);

impl Pattern {
    pub(crate) fn new(text: &str, dialect: Dialect) -> Result<Self, String> {
        let malformed = || {
            let text = quoted(text);
            format!("{text} is not a valid pattern; close each [ with ], or write [[] for a [")
        };
        let mut tokens = Vec::new();
        let mut chars = text.chars().peekable();
        while let Some(c) = chars.next() {
            let token = match (c, dialect) {
                ('*', Dialect::Value) => Token::Anything,
                ('*', Dialect::Rule) if chars.next_if_eq(&'*').is_some() => {
                    let slash = chars.next_if_eq(&'/').is_some();
                    // Docker takes a leading `**` before plain text, as in `**.pyc`, as a suffix.
                    let suffix =
                        tokens.is_empty() && !slash && !chars.clone().any(|c| "*?[]\\".contains(c));
                    if suffix || chars.peek().is_none() {
                        Token::Anything
                    } else {
                        Token::Directories
                    }
                }
                ('*', _) => Token::Star,
                ('?', _) => Token::One {
                    negated: true,
                    ranges: Vec::from_iter((dialect != Dialect::Value).then_some('/'..='/')),
                },
                ('[', Dialect::Name | Dialect::Rule) => class(&mut chars).ok_or_else(malformed)?,
                _ => {
                    let c = if c == '\\' {
                        chars.next().unwrap_or(c)
                    } else {
                        c
                    };
                    if let Some(Token::Text(text)) = tokens.last_mut() {
                        text.push(c);
                        continue;
                    }
                    Token::Text(c.into())
                }
            };
            tokens.push(token);
        }
        Ok(Self(tokens))
    }

    /// The pattern that matches the same texts written backwards.
    pub(crate) fn reversed(self) -> Self {
        let reverse = |token| match token {
            Token::Text(text) => Token::Text(text.chars().rev().collect()),
            other => other,
        };
        Self(self.0.into_iter().rev().map(reverse).collect())
    }

    fn texts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|token| match token {
            Token::Text(text) => Some(text.as_str()),
            _ => None,
        })
    }

    /// Whether the pattern matches `path` or a directory above it.
    pub(crate) fn covers(&self, path: &str, budget: &Budget) -> Result<bool, String> {
        budget.spend((self.0.len() * (1 + path.len() / BYTES_PER_STEP)) as u64)?;
        // Most rules miss most paths, and this finds that out far sooner.
        if !self.texts().all(|text| path.contains(text)) {
            return Ok(false);
        }
        let at_boundary = |end: &usize| matches!(path.as_bytes().get(*end), None | Some(b'/'));
        Ok(self.ends(path, budget)?.iter().any(at_boundary))
    }

    /// False if the pattern can match no path that begins with `directory`, which ends in a slash.
    pub(crate) fn may_reach_into(&self, directory: &str) -> bool {
        if let Some(Token::Text(start)) = self.0.first()
            && !(start.starts_with(directory) || directory.starts_with(start))
        {
            return false;
        }
        let slashes = |text: &str| text.matches('/').count();
        self.0
            .iter()
            .any(|token| matches!(token, Token::Directories | Token::Anything))
            || self.texts().map(slashes).sum::<usize>() >= slashes(directory)
    }

    /// The lengths of the prefixes of `text` that match, shortest first.
    pub(crate) fn ends(&self, text: &str, budget: &Budget) -> Result<Vec<usize>, String> {
        let rest = |at: usize| text.get(at..).unwrap_or_default();
        let mut ends = vec![0];
        for token in &self.0 {
            let Some(&first) = ends.first() else { break };
            let cost = match token {
                Token::Text(text) => ends.len() * (1 + text.len() / BYTES_PER_STEP),
                Token::One { ranges, .. } => ends.len() * (1 + ranges.len()),
                _ => 1 + rest(first).len(),
            };
            budget.spend(cost as u64)?;
            let starts = ends.into_iter();
            ends = match token {
                Token::Text(text) => starts
                    .filter_map(|at| rest(at).starts_with(text).then_some(at + text.len()))
                    .collect(),
                Token::One { negated, ranges } => starts
                    .filter_map(|at| {
                        let c = rest(at).chars().next()?;
                        let listed = ranges.iter().any(|range| range.contains(&c));
                        (listed != *negated).then_some(at + c.len_utf8())
                    })
                    .collect(),
                _ => stretch(token, starts, first, rest(first)),
            };
        }
        Ok(ends)
    }
}

/// Where a wildcard of any length can end. `rest` is the text from `first`, the first of `starts`.
fn stretch(
    token: &Token,
    starts: impl Iterator<Item = usize>,
    first: usize,
    rest: &str,
) -> Vec<usize> {
    let mut starts = starts.peekable();
    let mut ends = Vec::new();
    let (mut reached, mut after_slash) = (false, false);
    for (offset, c) in rest.char_indices().chain([(rest.len(), '\0')]) {
        let at = first + offset;
        reached = starts.next_if_eq(&at).is_some()
            || match token {
                Token::Star => reached && !after_slash,
                Token::Directories => after_slash,
                _ => true,
            };
        ends.extend(reached.then_some(at));
        after_slash = c == '/';
    }
    ends
}

/// What follows a `[`, in the grammar of Go's `filepath.Match`.
fn class(chars: &mut Peekable<Chars<'_>>) -> Option<Token> {
    let member = |chars: &mut Peekable<Chars<'_>>| match chars.next()? {
        '\\' => chars.next(),
        '-' | ']' => None,
        c => Some(c),
    };
    let negated = chars.next_if_eq(&'^').is_some();
    let mut ranges = Vec::from_iter(negated.then_some('/'..='/'));
    loop {
        let low = member(chars)?;
        let high = match chars.next_if_eq(&'-') {
            Some(_) => member(chars)?,
            None => low,
        };
        ranges.push(low..=high);
        if chars.next_if_eq(&']').is_some() {
            return Some(Token::One { negated, ranges });
        }
    }
}

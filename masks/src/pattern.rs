//! One pattern in the manner of `.gitignore`.
//!
//! A path is matched by keeping the set of segments that could come next in one word, so that
//! `**` needs no backtracking, and a half-matched pattern shows which directories anchor it.

use serde::{Deserialize, Serialize, Serializer};

use crate::MAX_PATTERNS;

/// The length of the longest pattern.
pub const MAX_PATTERN_BYTES: usize = 512;
/// The most names, between slashes, that a pattern has.
pub const MAX_PATTERN_DEPTH: usize = 32;

/// Why a pattern was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The list is full.
    #[error("there are more than {MAX_PATTERNS} mask patterns; combine some with `*`")]
    TooMany,
    /// The pattern is over a limit.
    #[error(
        "a mask pattern is longer than {MAX_PATTERN_BYTES} bytes or {MAX_PATTERN_DEPTH} names; \
         shorten it with `*` or `**`"
    )]
    TooLong,
    /// The pattern could never match, or uses syntax that masks lack.
    #[error("the mask pattern {pattern:?} {reason}")]
    Invalid {
        /// The pattern as given.
        pattern: String,
        /// What is wrong, and what to write instead.
        reason: &'static str,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Segment {
    AnyDirectories,
    Name(Box<[u8]>),
}

/// Bit `n` is set if the first `n` segments match the names seen so far.
type Progress = u64;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Pattern {
    text: Box<str>,
    /// Ends with a name, and never has `**` twice in a row.
    segments: Vec<Segment>,
}

impl Pattern {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        let names = text.split('/').filter(|name| !matches!(*name, "" | "."));
        if text.len() > MAX_PATTERN_BYTES || names.clone().count() > MAX_PATTERN_DEPTH {
            return Err(Error::TooLong);
        }
        if let Some(reason) = fault(text) {
            let pattern = text.to_owned();
            return Err(Error::Invalid { pattern, reason });
        }
        let floats = !text.trim_end_matches('/').contains('/');
        let mut segments = Vec::new();
        for name in floats.then_some("**").into_iter().chain(names) {
            if name != "**" {
                segments.push(Segment::Name(name.as_bytes().into()));
            } else if segments.last() != Some(&Segment::AnyDirectories) {
                segments.push(Segment::AnyDirectories);
            }
        }
        if segments.last() == Some(&Segment::AnyDirectories) {
            segments.push(Segment::Name(b"*".as_slice().into()));
        }
        let text = text.into();
        Ok(Self { text, segments })
    }

    pub(crate) fn may_match(&self, name: &[u8]) -> bool {
        matches!(self.segments.last(), Some(Segment::Name(glob)) if glob_matches(glob, name))
    }

    /// The length of the shortest leading part of `path` that matches.
    pub(crate) fn first_match(&self, path: &[&[u8]], is_directory: bool) -> Option<usize> {
        let mut progress = self.start();
        for (depth, name) in (1..).zip(path) {
            progress = self.step(progress, name);
            if progress >> self.segments.len() != 0 {
                let fits = is_directory || depth < path.len() || !self.text.ends_with('/');
                return fits.then_some(depth);
            }
        }
        None
    }

    /// Whether `directory` has matched a part of the pattern that not every directory matches.
    pub(crate) fn anchors(&self, directory: &[&[u8]]) -> bool {
        let anywhere = match self.segments.first() {
            Some(Segment::AnyDirectories) => self.start(),
            _ => 0,
        };
        let step = |progress, name: &&[u8]| self.step(progress, name);
        directory.iter().fold(self.start(), step) != anywhere
            || self.first_match(directory, true).is_some()
    }

    fn start(&self) -> Progress {
        self.reach(0)
    }

    /// Being at segment `index`, and past it if it can match nothing.
    fn reach(&self, index: usize) -> Progress {
        match self.segments.get(index) {
            Some(Segment::AnyDirectories) => 0b11 << index,
            _ => 1 << index,
        }
    }

    fn step(&self, progress: Progress, name: &[u8]) -> Progress {
        let segments = self.segments.iter().enumerate();
        let live = segments.filter(|(index, _)| progress >> index & 1 == 1);
        live.fold(0, |next, (index, segment)| match segment {
            Segment::AnyDirectories => next | self.reach(index),
            Segment::Name(glob) if glob_matches(glob, name) => next | self.reach(index + 1),
            Segment::Name(_) => next,
        })
    }
}

/// A pattern that silently matched nothing would leave a secret in view, so these are refused.
fn fault(text: &str) -> Option<&'static str> {
    Some(if text.split('/').all(|name| matches!(name, "" | ".")) {
        "names nothing; give a name or a path, such as `*.pem` or `config/keys/`"
    } else if text.split('/').any(|name| name == "..") || text.starts_with("~/") {
        "leads out of the workspace; write the path from the workspace's root"
    } else if text.starts_with('!') {
        "starts with `!`; exempt the pattern instead, or write `?` for a literal `!`"
    } else if text.contains(['[', '{', '\\']) {
        "has `[`, `{` or `\\`; use several patterns, `/` between names, or `?` for the character"
    } else if text.contains(char::is_control) || text.trim() != text {
        "has a control character, or a space at one end; remove it, or write `?` for it"
    } else {
        return None;
    })
}

/// Only the last `*` is ever retried, so the time is at most the product of the two lengths.
fn glob_matches(mut glob: &[u8], mut name: &[u8]) -> bool {
    let mut retry = None;
    loop {
        (glob, name) = match (glob, name) {
            ([], []) => return true,
            ([b'*', glob @ ..], _) => {
                retry = Some((glob, name));
                (glob, name)
            }
            ([b'?', glob @ ..], [_, ..]) => (glob, after_character(name)),
            ([a, glob @ ..], [b, name @ ..]) if a.eq_ignore_ascii_case(b) => (glob, name),
            _ => match &mut retry {
                Some((glob, name)) if !name.is_empty() => {
                    *name = after_character(name);
                    (*glob, *name)
                }
                _ => return false,
            },
        };
    }
}

/// What follows the first character of UTF-8, or the first byte of anything else.
fn after_character(name: &[u8]) -> &[u8] {
    match name {
        [
            0xf0..=0xf4,
            0x80..=0xbf,
            0x80..=0xbf,
            0x80..=0xbf,
            rest @ ..,
        ]
        | [0xe0..=0xef, 0x80..=0xbf, 0x80..=0xbf, rest @ ..]
        | [0xc2..=0xdf, 0x80..=0xbf, rest @ ..]
        | [_, rest @ ..] => rest,
        [] => name,
    }
}

impl TryFrom<String> for Pattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        Self::parse(&text)
    }
}

impl Serialize for Pattern {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

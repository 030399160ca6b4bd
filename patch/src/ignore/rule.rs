//! The lines of an ignore file, as gitignore(5) defines them.

use super::glob::{Exhausted, Glob, Steps};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub(super) struct Rule {
    pub(super) negated: bool,
    directories_only: bool,
    /// Whether it applies to the whole path, and not to the last name at any depth.
    anchored: bool,
    glob: Glob,
}

/// The rules in a file. A malformed line matches nothing in git, so it is dropped.
pub(super) fn parse(text: &[u8]) -> Vec<Rule> {
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    text.split(|&byte| byte == b'\n')
        .filter_map(Rule::parse)
        .collect()
}

impl Rule {
    fn parse(line: &[u8]) -> Option<Self> {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let line = trim_unescaped_spaces(line.split(|&byte| byte == 0).next()?);
        if *line.first()? == b'#' {
            return None;
        }
        let negated = line.strip_prefix(b"!");
        let line = negated.unwrap_or(line);
        let directory = line.strip_suffix(b"/");
        let line = directory.unwrap_or(line);
        Some(Self {
            negated: negated.is_some(),
            directories_only: directory.is_some(),
            anchored: line.contains(&b'/'),
            glob: Glob::parse(line.strip_prefix(b"/").unwrap_or(line))?,
        })
    }

    /// `names` lead from the ignore file's directory to the path.
    pub(super) fn matches(
        &self,
        names: &[&[u8]],
        is_directory: bool,
        steps: &mut Steps,
    ) -> Result<bool, Exhausted> {
        steps.take()?;
        if self.directories_only && !is_directory {
            return Ok(false);
        }
        match names {
            [.., last] if !self.anchored => self.glob.matches(&[last], steps),
            _ => self.glob.matches(names, steps),
        }
    }
}

fn trim_unescaped_spaces(mut line: &[u8]) -> &[u8] {
    while let [rest @ .., b' '] = line
        && rest.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 0
    {
        line = rest;
    }
    line
}

//! Which new files git would ignore.
//!
//! Paths arrive sorted, so the ignore files in force form a stack: each is read once, and none
//! is read beneath a directory that is itself ignored.

mod glob;
mod rule;

use std::collections::HashSet;

use self::glob::{Exhausted, Steps};
use self::rule::Rule;
use crate::blob::read_start;
use crate::limits::{IGNORE_BYTES, IGNORE_BYTES_PER_PATH, IGNORE_STEPS, IGNORE_STEPS_PER_PATH};
use crate::path::{ancestors, parts};
use crate::{Change, Error, Kind, Side, Trees};

const IGNORE_FILE: &[u8] = b".gitignore";
const EXCLUDE_FILE: &[u8] = b".git/info/exclude";

/// The rules of one ignore file, which may be missing.
struct Level {
    file: Vec<u8>,
    /// The directory that the rules are relative to, with a final `/` unless it is the root.
    directory: Vec<u8>,
    depth: usize,
    bytes: u64,
    rules: Vec<Rule>,
}

pub(crate) struct Ignores {
    /// From the weakest to the strongest: the exclude file, the root's, then one per directory.
    levels: Vec<Level>,
    /// The last directory that was found to be ignored, with a final `/`.
    ignored_directory: Option<Vec<u8>>,
    /// Git reads no rules from a `.gitignore` that is a symbolic link.
    links: HashSet<Vec<u8>>,
    bytes_read: u64,
    steps: Steps,
}

impl Ignores {
    pub(crate) fn new(changes: &[Change]) -> Self {
        let links = changes.iter().filter(|change| {
            change.after == Some(Kind::Link) && change.path.ends_with(IGNORE_FILE)
        });
        Self {
            levels: Vec::new(),
            ignored_directory: None,
            links: links.map(|change| change.path.clone()).collect(),
            bytes_read: 0,
            steps: Steps(IGNORE_STEPS),
        }
    }

    /// Whether the file at `path` is ignored.
    pub(crate) fn covers(&mut self, trees: &mut dyn Trees, path: &[u8]) -> Result<bool, Error> {
        if self
            .ignored_directory
            .as_ref()
            .is_some_and(|directory| path.starts_with(directory))
        {
            return Ok(true);
        }
        if self.levels.is_empty() {
            self.push(trees, Side::Before, Vec::new(), EXCLUDE_FILE)?;
            self.push(trees, Side::After, Vec::new(), IGNORE_FILE)?;
        }
        while self
            .levels
            .pop_if(|level| !path.starts_with(&level.directory))
            .is_some()
        {}
        let entered = self.levels.last().map_or(0, |level| level.depth);
        for above in ancestors(path).skip(entered) {
            let directory = [above, b"/"].concat();
            if self.matches(above, true)? {
                self.ignored_directory = Some(directory);
                return Ok(true);
            }
            self.push(trees, Side::After, directory, IGNORE_FILE)?;
        }
        self.matches(path, false)
    }

    fn push(
        &mut self,
        trees: &mut dyn Trees,
        side: Side,
        directory: Vec<u8>,
        name: &[u8],
    ) -> Result<(), Error> {
        let file = [&directory, name].concat();
        let in_force: u64 = self.levels.iter().map(|level| level.bytes).sum();
        let room = (IGNORE_BYTES_PER_PATH - in_force).min(IGNORE_BYTES - self.bytes_read);
        let text = if self.links.contains(&file) {
            Vec::new()
        } else {
            read_start(trees, side, &file, room + 1)?
        };
        let bytes = text.len() as u64;
        if bytes > room {
            return Err(Error::IgnoreRules { path: file });
        }
        self.bytes_read += bytes;
        self.levels.push(Level {
            file,
            depth: ancestors(&directory).count(),
            directory,
            bytes,
            rules: rule::parse(&text),
        });
        Ok(())
    }

    /// The verdict of the last rule that matches, in the deepest file that has one.
    fn matches(&mut self, path: &[u8], is_directory: bool) -> Result<bool, Error> {
        self.steps.0 += IGNORE_STEPS_PER_PATH;
        let names: Vec<_> = parts(path).collect();
        for level in self.levels.iter().rev() {
            let relative = names.get(level.depth..).unwrap_or_default();
            for rule in level.rules.iter().rev() {
                match rule.matches(relative, is_directory, &mut self.steps) {
                    Ok(true) => return Ok(!rule.negated),
                    Ok(false) => {}
                    Err(Exhausted) => {
                        return Err(Error::IgnoreRules {
                            path: level.file.clone(),
                        });
                    }
                }
            }
        }
        Ok(false)
    }
}

//! `.dockerignore`. Unlike git's rules, each is anchored at the context, and an exception can bring
//! back a file from inside an ignored directory.

use std::path::Path;

use crate::error::{Place, Result};
use crate::limits::{Budget, RULE_BYTES};
use crate::pattern::{Dialect, Pattern};

#[derive(Default)]
pub(crate) struct Ignore(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    exception: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Kept,
    /// Ignored, though an exception may keep something inside it.
    Partly,
    Ignored,
}

impl Ignore {
    pub(crate) fn parse(file: &Path, text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        for (line, number) in text.lines().zip(1..) {
            // Only a `#` in the first column begins a comment.
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            let wrong = |message: String| Place::line(file, number).blame(message);
            if line.len() > RULE_BYTES {
                return Err(wrong(format!(
                    "the rule is over {RULE_BYTES} bytes; give each its own line"
                )));
            }
            let (exception, path) = match line.trim().strip_prefix('!') {
                Some("") => return Err(wrong("a pattern must follow the !; add one".into())),
                Some(path) => (true, path.trim()),
                None => (false, line.trim()),
            };
            // The context itself and whatever is outside it cannot be ignored.
            if let Some(names) = names_within(path).filter(|names| !names.is_empty()) {
                let pattern = Pattern::new(&names.join("/"), Dialect::Rule).map_err(wrong)?;
                rules.push(Rule { pattern, exception });
            }
        }
        Ok(Self(rules))
    }

    /// What becomes of a path in the context. The last rule that covers it decides.
    pub(crate) fn judge(&self, path: &Path, budget: &Budget) -> Result<Verdict, String> {
        let path = path.to_string_lossy();
        if path.is_empty() {
            return Ok(Verdict::Kept);
        }
        let directory = format!("{path}/");
        let mut excepted = false;
        for Rule { pattern, exception } in self.0.iter().rev() {
            match (pattern.covers(&path, budget)?, exception) {
                (true, true) => break,
                (true, false) if excepted => return Ok(Verdict::Partly),
                (true, false) => return Ok(Verdict::Ignored),
                (false, true) => excepted = excepted || pattern.may_reach_into(&directory),
                (false, false) => {}
            }
        }
        Ok(Verdict::Kept)
    }
}

/// The names in a path that starts at some root, with `.` and `..` worked out. `None` if it leaves
/// that root.
pub(super) fn names_within(path: &str) -> Option<Vec<&str>> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()?),
            _ => names.push(name),
        }
    }
    Some(names)
}

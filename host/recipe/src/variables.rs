//! A set of variables, and what a [`Word`] expands to over it.

use std::collections::BTreeMap;

use crate::limits::{Budget, WORD_BYTES};
use crate::pattern::{Dialect, Pattern};
use crate::text::quoted;
use crate::word::{Modifier, Part, Word};

/// Each value, with its rank in the order in which the names were first set.
#[derive(Clone, Debug, Default)]
pub(crate) struct Variables(BTreeMap<String, (usize, String)>);

/// Checks that Linux could pass `text` to a program.
pub(crate) fn check_string(text: &str) -> Result<(), String> {
    if text.contains('\0') {
        return Err(format!("{} holds a NUL character; remove it", quoted(text)));
    }
    if text.len() > WORD_BYTES {
        let (text, kib) = (quoted(text), WORD_BYTES.div_ceil(1024));
        return Err(format!(
            "{text} reaches the limit of {kib} KiB; copy it in as a file"
        ));
    }
    Ok(())
}

impl Variables {
    /// From entries of the form `NAME=VALUE`.
    pub(crate) fn new(entries: &[impl AsRef<str>]) -> Self {
        let mut variables = Self::default();
        for entry in entries.iter().map(AsRef::as_ref) {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            variables.insert(name, value);
        }
        variables
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn insert(&mut self, name: &str, value: &str) {
        let rank = self.0.len();
        self.0.entry(name.into()).or_insert((rank, String::new())).1 = value.into();
    }

    /// [`Self::insert`] for what a user wrote.
    pub(crate) fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        if name.is_empty() || name.contains('=') {
            let name = quoted(name);
            return Err(format!(
                "{name} cannot name a variable; give a name without an = in it"
            ));
        }
        check_string(&format!("{name}={value}"))?;
        self.insert(name, value);
        Ok(())
    }

    /// Entries of the form `NAME=VALUE`.
    pub(crate) fn entries(&self) -> Vec<String> {
        let mut entries: Vec<_> = self.0.iter().collect();
        entries.sort_by_key(|(_, (rank, _))| rank);
        entries
            .iter()
            .map(|(name, (_, value))| format!("{name}={value}"))
            .collect()
    }

    pub(crate) fn expand(&self, word: &Word, budget: &Budget) -> Result<String, String> {
        let text = self.expand_long(word, budget)?;
        check_string(&text)?;
        Ok(text)
    }

    /// [`Self::expand`] for a file's content, which only `budget` limits.
    pub(crate) fn expand_long(&self, word: &Word, budget: &Budget) -> Result<String, String> {
        let mut out = String::new();
        for part in &word.0 {
            match part {
                Part::Text(text) => out.push_str(text),
                Part::Variable(name, modifier) => out += &self.value(name, modifier, budget)?,
            }
        }
        Ok(out)
    }

    fn value(&self, name: &str, modifier: &Modifier, budget: &Budget) -> Result<String, String> {
        let found = self.get(name);
        let value = found.unwrap_or_default();
        budget.spend(value.len() as u64)?;
        let unset = |colon: &bool| found.is_none() || (*colon && value.is_empty());
        let expand = |word| self.expand(word, budget);
        let compile = |pattern| Pattern::new(&expand(pattern)?, Dialect::Value);
        match modifier {
            Modifier::MustBeSet if found.is_none() => Err(format!(
                "{} is not set; write $$ for a dollar sign, or ${{NAME:-}} if it may be unset",
                quoted(&format!("${name}"))
            )),
            Modifier::Default { colon, word } if unset(colon) => expand(word),
            Modifier::Alternative { colon, word } if !unset(colon) => expand(word),
            Modifier::Require { colon, word } if unset(colon) => {
                let note = match expand(word)?.as_str() {
                    "" => String::new(),
                    note => format!(" ({})", quoted(note)),
                };
                let name = quoted(name);
                Err(format!(
                    "{name} needs a value{note}; set it, or pass it as a build argument"
                ))
            }
            Modifier::Trim {
                suffix: false,
                longest,
                pattern,
            } => trim(value, &compile(pattern)?, *longest, budget),
            Modifier::Trim {
                suffix: true,
                longest,
                pattern,
            } => {
                let reversed = |text: &str| text.chars().rev().collect::<String>();
                let pattern = compile(pattern)?.reversed();
                Ok(reversed(&trim(
                    &reversed(value),
                    &pattern,
                    *longest,
                    budget,
                )?))
            }
            Modifier::Replace { all, pattern, word } => {
                replace(value, &compile(pattern)?, &expand(word)?, *all, budget)
            }
            _ => Ok(value.into()),
        }
    }
}

fn trim(value: &str, prefix: &Pattern, longest: bool, budget: &Budget) -> Result<String, String> {
    let ends = prefix.ends(value, budget)?;
    let end = if longest { ends.last() } else { ends.first() };
    Ok(end
        .and_then(|end| value.get(*end..))
        .unwrap_or(value)
        .into())
}

fn replace(
    value: &str,
    pattern: &Pattern,
    with: &str,
    all: bool,
    budget: &Budget,
) -> Result<String, String> {
    let mut out = String::new();
    let mut rest = value.chars();
    loop {
        let text = rest.as_str();
        match pattern.ends(text, budget)?.last() {
            // An empty match counts only for an empty value, or the loop would never move on.
            Some(&end) if end > 0 || value.is_empty() => {
                budget.spend(with.len() as u64)?;
                out.push_str(with);
                rest = text.get(end..).unwrap_or_default().chars();
                if !all {
                    break;
                }
            }
            _ => out.extend(rest.next()),
        }
        if rest.as_str().is_empty() {
            break;
        }
    }
    Ok(out + rest.as_str())
}

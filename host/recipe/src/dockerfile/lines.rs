//! A Dockerfile's text as statements: directives, comments, continuations and heredocs.
//!
//! Where Docker's reference is silent, this does what BuildKit's parser does.

use std::iter::Zip;
use std::ops::RangeFrom;
use std::path::Path;

use crate::error::{Place, Result};
use crate::text::quoted;

/// One instruction, with its lines joined.
pub(super) struct Statement {
    pub(super) place: Place,
    pub(super) keyword: String,
    pub(super) rest: String,
    pub(super) heredocs: Vec<Heredoc>,
}

pub(super) struct Heredoc {
    pub(super) name: String,
    /// Whether the name was in quotes, which turns expansion off.
    pub(super) literal: bool,
    /// Whether it began with `<<-`, which has taken the leading tabs off `body`.
    strips_tabs: bool,
    pub(super) body: String,
}

impl Heredoc {
    /// The heredoc that a word such as `<<EOF` or `3<<-"EOF"` opens.
    pub(super) fn opened_by(word: &str) -> Option<Self> {
        let marker = after_arrows(word)?;
        let written = marker.strip_prefix('-').unwrap_or(marker).trim_start();
        let name = written.replace(['"', '\'', '\\'], "");
        (!name.is_empty() && !name.contains('<')).then(|| Self {
            literal: name != written,
            strips_tabs: marker.starts_with('-'),
            name,
            body: String::new(),
        })
    }
}

fn after_arrows(word: &str) -> Option<&str> {
    word.trim_start_matches(|c: char| c.is_ascii_digit())
        .strip_prefix("<<")
}

/// The first word, and what follows its white space.
pub(super) fn split_first(text: &str) -> (&str, &str) {
    let (first, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (first, rest.trim_start())
}

/// The same, where quotes and escapes protect white space. They stay in the word.
pub(super) fn split_word(text: &str, escape: char) -> (&str, &str) {
    let mut quote = None;
    let mut chars = text.char_indices();
    while let Some((at, c)) = chars.next() {
        match quote {
            Some(open) if c == open => quote = None,
            Some('\'') => {}
            _ if c == escape => drop(chars.next()),
            Some(_) => {}
            None if c == '"' || c == '\'' => quote = Some(c),
            None if c.is_whitespace() => {
                let (word, rest) = text.split_at(at);
                return (word, rest.trim_start());
            }
            None => {}
        }
    }
    (text, "")
}

/// Every word of `text`. A heredoc's `<<` and its name are one word, even with a space between.
pub(super) fn words(mut text: &str, escape: char) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    while !text.is_empty() {
        let (word, rest) = split_word(text, escape);
        match words.last_mut() {
            Some(last) if matches!(after_arrows(last), Some("" | "-")) => {
                *last += &format!(" {word}")
            }
            _ => words.push(word.into()),
        }
        text = rest;
    }
    words
}

/// The escape character that the directives at the top of a file choose.
fn escape_character(file: &Path, text: &str) -> Result<char> {
    let mut escape = '\\';
    let mut seen = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        let directive = line
            .trim_start()
            .strip_prefix('#')
            .and_then(|it| it.split_once('='));
        let Some((name, value)) = directive else {
            break;
        };
        let name = name.trim().to_ascii_lowercase();
        let wrong = |message: String| Err(Place::line(file, number).blame(message));
        match (name.as_str(), value.trim()) {
            (_, "") => break,
            _ if seen.contains(&name) => {
                return wrong(format!("`{name}` is set twice; remove one"));
            }
            ("escape", "`") => escape = '`',
            ("escape", "\\") | ("syntax" | "check", _) => {}
            ("escape", other) => {
                return wrong(format!(
                    "{} cannot be the escape; use \\ or `",
                    quoted(other)
                ));
            }
            _ => break,
        }
        seen.push(name);
    }
    Ok(escape)
}

pub(super) struct Statements<'a> {
    file: &'a Path,
    lines: Zip<std::str::Lines<'a>, RangeFrom<usize>>,
    pub(super) escape: char,
}

impl<'a> Statements<'a> {
    pub(super) fn new(file: &'a Path, text: &'a str) -> Result<Self> {
        let escape = escape_character(file, text)?;
        Ok(Self {
            file,
            lines: text.lines().zip(1..),
            escape,
        })
    }

    pub(super) fn read(&mut self) -> Result<Option<Statement>> {
        let Some((text, number)) = self.joined_line() else {
            return Ok(None);
        };
        let place = Place::line(self.file, number);
        let (keyword, rest) = split_first(text.trim());
        let acting = if keyword.eq_ignore_ascii_case("ONBUILD") {
            split_first(rest).0
        } else {
            keyword
        };
        let mut heredocs = Vec::new();
        if ["RUN", "COPY", "ADD"]
            .iter()
            .any(|name| name.eq_ignore_ascii_case(acting))
        {
            for mut heredoc in words(rest, '\\')
                .iter()
                .filter_map(|word| Heredoc::opened_by(word))
            {
                self.read_body(&mut heredoc)
                    .map_err(|why| place.blame(why))?;
                heredocs.push(heredoc);
            }
        }
        Ok(Some(Statement {
            place,
            keyword: keyword.into(),
            rest: rest.into(),
            heredocs,
        }))
    }

    /// The next line and those that continue it, and the number of the first.
    fn joined_line(&mut self) -> Option<(String, usize)> {
        let mut joined: Option<(String, usize)> = None;
        for (line, number) in &mut self.lines {
            if matches!(line.trim_start().chars().next(), None | Some('#')) {
                continue;
            }
            let continued = line
                .trim_end_matches([' ', '\t', '\r'])
                .strip_suffix(self.escape);
            let continued = continued.filter(|start| !start.ends_with(self.escape));
            joined
                .get_or_insert((String::new(), number))
                .0
                .push_str(continued.unwrap_or(line));
            if continued.is_none() {
                break;
            }
        }
        joined.filter(|(text, _)| !text.trim().is_empty())
    }

    fn read_body(&mut self, heredoc: &mut Heredoc) -> Result<(), String> {
        for (line, _) in &mut self.lines {
            let line = if heredoc.strips_tabs {
                line.trim_start_matches('\t')
            } else {
                line
            };
            if line == heredoc.name {
                return Ok(());
            }
            heredoc.body.extend([line, "\n"]);
        }
        let name = quoted(&heredoc.name);
        Err(format!(
            "the heredoc never ends; add a line that holds {name} alone, with no spaces"
        ))
    }
}

//! Text with quotes and variables in it.
//!
//! A word is parsed when its file is read, so that an open quote is reported before any image is
//! fetched. `variables.rs` expands it later.

use std::iter::Peekable;
use std::str::Chars;

use crate::limits::NESTING;
use crate::text::quoted;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Syntax {
    /// A Dockerfile's word, with its escape character.
    Docker(char),
    /// The body of a heredoc, where quotes are text and a backslash escapes.
    Heredoc,
    /// A TOML string, which has had its quotes and escapes. `$$` is a dollar sign.
    Toml,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Word(pub(crate) Vec<Part>);

#[derive(Clone, Debug)]
pub(crate) enum Part {
    Text(String),
    Variable(String, Modifier),
}

#[derive(Clone, Debug)]
pub(crate) enum Modifier {
    /// `$name`
    None,
    /// `$name` in TOML, where an unset one is more likely a dollar sign that was meant as text.
    MustBeSet,
    /// `${name-word}`. In these three, a colon makes an empty value count as unset.
    Default { colon: bool, word: Word },
    /// `${name+word}`
    Alternative { colon: bool, word: Word },
    /// `${name?word}`
    Require { colon: bool, word: Word },
    /// `${name#pattern}` or `${name%pattern}`, with the sign doubled for the longest match.
    Trim {
        suffix: bool,
        longest: bool,
        pattern: Word,
    },
    /// `${name/pattern/word}`, with the first slash doubled for every match.
    Replace {
        all: bool,
        pattern: Word,
        word: Word,
    },
}

impl Word {
    pub(crate) fn literal(text: &str) -> Self {
        Self(vec![Part::Text(text.into())])
    }

    pub(crate) fn parse(text: &str, syntax: Syntax) -> Result<Self, String> {
        let mut parser = Parser {
            chars: text.chars().peekable(),
            syntax,
            depth: 0,
        };
        parser
            .until(None, false)
            .map_err(|why| format!("{} {why}", quoted(text)))
    }

    fn push(&mut self, c: char) {
        match self.0.last_mut() {
            Some(Part::Text(text)) => text.push(c),
            _ => self.0.push(Part::Text(c.into())),
        }
    }
}

struct Parser<'a> {
    chars: Peekable<Chars<'a>>,
    syntax: Syntax,
    depth: usize,
}

fn unclosed(closer: char) -> String {
    format!("lacks a closing {closer}; add one")
}

impl Parser<'_> {
    fn take(&mut self, c: char) -> bool {
        self.chars.next_if_eq(&c).is_some()
    }

    /// Reads up to and including `stop`. A `pattern` keeps its escapes for the matcher.
    fn until(&mut self, stop: Option<char>, pattern: bool) -> Result<Word, String> {
        let mut word = Word::default();
        while let Some(c) = self.chars.next() {
            let escapes = match self.syntax {
                Syntax::Docker(escape) => c == escape,
                Syntax::Heredoc => c == '\\',
                Syntax::Toml => pattern && c == '\\',
            };
            match (c, self.syntax) {
                _ if Some(c) == stop => return Ok(word),
                ('$', _) => self.dollar(&mut word)?,
                ('\'' | '"', Syntax::Docker(escape)) => self.quotation(c, escape, &mut word)?,
                _ if escapes => {
                    if pattern {
                        word.push('\\');
                    }
                    if let Some(c) = self.chars.next() {
                        word.push(c);
                    }
                }
                _ => word.push(c),
            }
        }
        stop.map_or(Ok(word), |stop| Err(unclosed(stop)))
    }

    fn quotation(&mut self, quote: char, escape: char, word: &mut Word) -> Result<(), String> {
        loop {
            match self.chars.next().ok_or_else(|| unclosed(quote))? {
                c if c == quote => return Ok(()),
                c if quote == '\'' => word.push(c),
                '$' => self.dollar(word)?,
                c if c == escape => {
                    let special = self.chars.next_if(|next| ['"', '$', escape].contains(next));
                    word.push(special.unwrap_or(c));
                }
                c => word.push(c),
            }
        }
    }

    fn dollar(&mut self, word: &mut Word) -> Result<(), String> {
        let toml = self.syntax == Syntax::Toml;
        if toml && self.take('$') {
            word.push('$');
            return Ok(());
        }
        let braced = self.take('{');
        let name = self.name();
        match (name.is_empty(), braced) {
            (true, true) => return Err("has no name after ${; write ${NAME}".into()),
            (true, false) => word.push('$'),
            (false, _) => {
                let modifier = match (braced && !self.take('}'), toml) {
                    (true, _) => self.modifier()?,
                    (false, true) => Modifier::MustBeSet,
                    (false, false) => Modifier::None,
                };
                word.0.push(Part::Variable(name, modifier));
            }
        }
        Ok(())
    }

    fn name(&mut self) -> String {
        // A shell's special parameters are names too, though nothing sets them.
        if let Some(special) = self.chars.next_if(|c| "@*#?-$!".contains(*c)) {
            return special.into();
        }
        let number = self.chars.peek().is_some_and(char::is_ascii_digit);
        let belongs =
            |c: &char| c.is_ascii_digit() || (!number && (c.is_alphanumeric() || *c == '_'));
        std::iter::from_fn(|| self.chars.next_if(belongs)).collect()
    }

    fn modifier(&mut self) -> Result<Modifier, String> {
        self.depth += 1;
        if self.depth > NESTING {
            return Err(format!(
                "nests variables over {NESTING} deep; set some of them first"
            ));
        }
        let colon = self.take(':');
        let modifier = match self.chars.next().ok_or_else(|| unclosed('}'))? {
            '-' => Modifier::Default {
                colon,
                word: self.until(Some('}'), false)?,
            },
            '+' => Modifier::Alternative {
                colon,
                word: self.until(Some('}'), false)?,
            },
            '?' => Modifier::Require {
                colon,
                word: self.until(Some('}'), false)?,
            },
            sign @ ('#' | '%') if !colon => Modifier::Trim {
                suffix: sign == '%',
                longest: self.take(sign),
                pattern: self.until(Some('}'), true)?,
            },
            '/' if !colon => Modifier::Replace {
                all: self.take('/'),
                pattern: self.until(Some('/'), true)?,
                word: self.until(Some('}'), false)?,
            },
            other => {
                let other = quoted(&other.to_string());
                return Err(format!(
                    "has {other} after a variable's name; use }} or one of :- :+ :? - + ? # % /"
                ));
            }
        };
        self.depth -= 1;
        Ok(modifier)
    }
}

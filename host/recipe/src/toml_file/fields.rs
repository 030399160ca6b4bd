//! TOML's values with their lines.
//!
//! These come from the parser's own tree and not through serde, whose messages name Rust's types
//! where a user needs an example, and which forgets the line once a value has been read.

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Place, Result};
use crate::instruction::in_default_shell;
use crate::text::{choose, escaped, quoted};
use crate::variables::check_string;

pub(super) struct Document<'a> {
    file: &'a Path,
    text: &'a str,
    line_ends: Vec<usize>,
}

impl<'a> Document<'a> {
    pub(super) fn new(file: &'a Path, text: &'a str) -> Self {
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        Self {
            file,
            text,
            line_ends,
        }
    }

    fn line_index(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset)
    }

    pub(super) fn place(&self, offset: usize) -> Place {
        Place::line(self.file, 1 + self.line_index(offset))
    }

    pub(super) fn parse(&self) -> Result<DeTable<'a>> {
        DeTable::parse(self.text)
            .map(Spanned::into_inner)
            .map_err(|error| {
                let offset = error.span().map_or(0, |span| span.start);
                // Text from a web page has spaces and quotes that only look like TOML's.
                let line = self
                    .text
                    .lines()
                    .nth(self.line_index(offset))
                    .unwrap_or_default();
                let odd = line
                    .chars()
                    .find(|c| !c.is_ascii() && (c.is_whitespace() || "“”‘’".contains(*c)));
                let hint = odd.map(|c| {
                    format!(
                        "; type U+{:04X} again as a plain space or quote",
                        u32::from(c)
                    )
                });
                let (cause, hint) = (escaped(error.message()), hint.unwrap_or_default());
                self.place(offset)
                    .blame(format!("this is not valid TOML: {cause}{hint}"))
            })
    }

    pub(super) fn table(&'a self, table: &'a DeTable<'a>) -> Table<'a> {
        let fields = table.iter().map(|(key, value)| Field {
            document: self,
            key: key.get_ref(),
            offset: key.span().start,
            value,
        });
        let mut fields: Vec<_> = fields.collect();
        fields.sort_by_key(|field| field.offset);
        Table(fields)
    }
}

/// A table's fields, in the file's order.
pub(super) struct Table<'a>(pub(super) Vec<Field<'a>>);

impl<'a> Table<'a> {
    pub(super) fn get(&self, key: &str) -> Option<Field<'a>> {
        self.0.iter().find(|field| field.key == key).copied()
    }

    /// Reads a key's value, if the key is there.
    pub(super) fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(Field<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    pub(super) fn first_unknown(&self, known: &[&str]) -> Option<Field<'a>> {
        self.0
            .iter()
            .find(|field| !known.contains(&field.key))
            .copied()
    }

    /// Whichever of `keys` is there. Two of them are a mistake.
    pub(super) fn one_of(&self, keys: &[&str]) -> Result<Option<Field<'a>>> {
        let mut found = self.0.iter().filter(|field| keys.contains(&field.key));
        match (found.next(), found.next()) {
            (Some(first), Some(second)) => Err(second.wrong(format!(
                "`{}` and `{}` exclude each other; remove one",
                first.key, second.key
            ))),
            (first, _) => Ok(first.copied()),
        }
    }
}

/// A key and its value, or one item of that value.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    document: &'a Document<'a>,
    pub(super) key: &'a str,
    offset: usize,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Field<'a> {
    pub(super) fn place(self) -> Place {
        self.document.place(self.offset)
    }

    pub(super) fn wrong(self, message: impl Into<String>) -> Error {
        self.place().blame(message.into())
    }

    pub(super) fn unknown(self, known: &[&str]) -> Error {
        self.wrong(format!(
            "unknown key {}; {}",
            quoted(self.key),
            choose(self.key, known)
        ))
    }

    pub(super) fn expected(self, what: &str) -> Error {
        self.wrong(format!("{} must be {what}", quoted(self.key)))
    }

    /// A string, which may be empty; or a number, a boolean or a date as it was written.
    pub(super) fn scalar(self) -> Result<&'a str> {
        let text = match self.value.get_ref() {
            DeValue::String(text) => text,
            DeValue::Array(_) | DeValue::Table(_) => {
                return Err(self.expected("one value, such as a string in quotes"));
            }
            _ => self
                .document
                .text
                .get(self.value.span())
                .unwrap_or_default(),
        };
        check_string(text).map_err(|why| self.wrong(why))?;
        Ok(text)
    }

    /// A string with something in it, or a number.
    pub(super) fn text(self) -> Result<&'a str> {
        match (self.scalar()?, self.value.get_ref()) {
            (_, DeValue::Boolean(_)) => Err(self.expected("a string in quotes")),
            (text, _) if text.trim().is_empty() => Err(self.expected("filled in, or left out")),
            (text, _) => Ok(text),
        }
    }

    /// What `parse` makes of the text. Its error must hold the fix.
    pub(super) fn parsed<T>(self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T> {
        parse(self.text()?).map_err(|why| self.wrong(format!("{}: {why}", quoted(self.key))))
    }

    /// A list's items. Anything else is a list of one.
    pub(super) fn items(self) -> Vec<Self> {
        match self.value.get_ref() {
            DeValue::Array(items) => items
                .iter()
                .map(|value| Self {
                    offset: value.span().start,
                    value,
                    ..self
                })
                .collect(),
            _ => vec![self],
        }
    }

    pub(super) fn texts(self) -> Result<Vec<String>> {
        self.items()
            .into_iter()
            .map(|item| item.text().map(String::from))
            .collect()
    }

    pub(super) fn table(self, example: &str) -> Result<Table<'a>> {
        match self.value.get_ref() {
            DeValue::Table(table) => Ok(self.document.table(table)),
            _ => Err(self.expected(&format!("written like {example}"))),
        }
    }

    /// Whether the key stands in a header, such as `[env]`.
    pub(super) fn is_header(self) -> bool {
        let before = self.document.text.get(..self.offset).unwrap_or_default();
        let line = before.rsplit('\n').next().unwrap_or_default();
        line.trim_start().starts_with('[')
    }

    /// A list as it is, or a string for `/bin/sh`.
    pub(super) fn command(self) -> Result<Vec<String>> {
        match self.value.get_ref() {
            DeValue::String(_) => Ok(in_default_shell(self.text()?)),
            DeValue::Array(items) if !items.is_empty() => self
                .items()
                .into_iter()
                .map(|item| item.scalar().map(String::from))
                .collect(),
            _ => Err(self.expected(r#"a command, such as "make all" or ["make", "all"]"#)),
        }
    }
}

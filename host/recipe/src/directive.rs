//! Instructions that a program has in pieces, and so need not quote for a Dockerfile.

use crate::Recipe;
use crate::copy::Mode;
use crate::error::Place;
use crate::instruction::{Command, Instruction, Kind, Run, Style, Transfer, check_count};
use crate::word::{Syntax, Word};

/// As the Dockerfile's instruction of the same name. Only the values of `Env` expand variables.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Directive<'a> {
    /// A variable's name and value.
    Env(&'a str, &'a str),
    /// `USER[:GROUP]`.
    User(&'a str),
    /// A path.
    Workdir(&'a str),
    /// A program and its arguments, and its user if that is not the one in force.
    Run(&'a [&'a str], Option<&'a str>),
    /// Files of the context.
    Copy {
        /// Which.
        source: &'a str,
        /// Where they go.
        to: &'a str,
        /// `USER[:GROUP]`.
        owner: &'a str,
        /// In octal, unless they keep their own.
        mode: Option<&'a str>,
    },
}

impl Recipe {
    /// Appends `directive`, or says what is wrong with it.
    pub fn add(&mut self, directive: Directive<'_>) -> Result<(), String> {
        check_count(self.instructions.len() + 1)?;
        let (verb, rest, kind) = match directive {
            Directive::Env(name, value) => {
                if name.is_empty() || name.contains('=') {
                    return Err(format!("{name:?} cannot name a variable"));
                }
                let pair = (Word::literal(name), Word::parse(value, Syntax::Heredoc)?);
                ("ENV", name, Kind::Env(vec![pair]))
            }
            Directive::User(user) => ("USER", user, Kind::User(Word::literal(user))),
            Directive::Workdir(text) => {
                let (path, as_root) = (Word::literal(text), false);
                ("WORKDIR", text, Kind::Workdir { path, as_root })
            }
            Directive::Run(argv, user) => {
                let command = Command::Exec(argv.iter().copied().map(Into::into).collect());
                let run = Run {
                    user: user.map(Into::into),
                    ..Run::new(command)
                };
                (
                    "RUN",
                    *argv.last().ok_or("a command is missing")?,
                    Kind::Run(run),
                )
            }
            Directive::Copy {
                source,
                to,
                owner,
                mode,
            } => {
                mode.map(Mode::parse).transpose()?;
                let transfer = Transfer {
                    sources: vec![Word::literal(source)],
                    texts: Vec::new(),
                    to: Word::literal(to),
                    owner: Word::literal(owner),
                    mode: mode.map(Word::literal).unwrap_or_default(),
                    style: Style::Docker,
                };
                ("COPY", to, Kind::Copy(transfer))
            }
        };
        (self.instructions).push(Instruction::new(Place::flag(verb), verb, rest, kind));
        Ok(())
    }
}

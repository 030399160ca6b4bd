//! A single-stage Dockerfile as instructions.
//!
//! `FROM` has to be known before there is an image, so the `ARG`s above it are expanded here. All
//! other words wait for the plan.

mod arguments;
mod lines;

use std::path::Path;

use arguments::Arguments;
use lines::{Statement, Statements};

use crate::error::{Place, Result};
use crate::instruction::{Instruction, Kind, Run, check_count};
use crate::limits::Budget;
use crate::recipe::{Base, ReadOptions, Recipe};
use crate::text::{nearest, quoted};
use crate::variables::Variables;
use crate::word::Word;

const FOLLOWED: [&str; 11] = [
    "FROM",
    "ARG",
    "ENV",
    "RUN",
    "COPY",
    "ADD",
    "USER",
    "WORKDIR",
    "SHELL",
    "ENTRYPOINT",
    "CMD",
];

const IGNORED: [&str; 7] = [
    "LABEL",
    "EXPOSE",
    "VOLUME",
    "HEALTHCHECK",
    "STOPSIGNAL",
    "MAINTAINER",
    "ONBUILD",
];

/// What Docker declares above the first line.
const PLATFORM_ARGS: [&str; 8] = [
    "BUILDPLATFORM=linux/amd64",
    "BUILDOS=linux",
    "BUILDARCH=amd64",
    "BUILDVARIANT=",
    "TARGETPLATFORM=linux/amd64",
    "TARGETOS=linux",
    "TARGETARCH=amd64",
    "TARGETVARIANT=",
];

/// The build arguments that need no `ARG`, in either case.
const PROXY_ARGS: [&str; 5] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "FTP_PROXY",
    "NO_PROXY",
    "ALL_PROXY",
];

/// Gives `recipe` the file's base, and appends its instructions.
pub(crate) fn parse(
    file: &Path,
    text: &str,
    options: &ReadOptions,
    recipe: &mut Recipe,
) -> Result<()> {
    let mut statements = Statements::new(file, text)?;
    recipe.own_ignore_file = std::path::absolute(file.with_added_extension("dockerignore")).ok();
    let mut reader = Reader {
        options,
        recipe,
        escape: statements.escape,
        globals: Variables::new(&PLATFORM_ARGS),
        budget: Budget::expansion(),
    };
    while let Some(statement) = statements.read()? {
        reader
            .read(&statement)
            .map_err(|why| statement.place.blame(why))?;
    }
    match recipe.declared {
        Some(_) => Ok(()),
        None => Err(Place::line(file, 1).blame("there is no FROM; begin with FROM IMAGE")),
    }
}

struct Reader<'a> {
    options: &'a ReadOptions,
    recipe: &'a mut Recipe,
    escape: char,
    /// The `ARG`s above `FROM`.
    globals: Variables,
    budget: Budget,
}

impl Reader<'_> {
    fn read(&mut self, statement: &Statement) -> Result<(), String> {
        let keyword = statement.keyword.to_ascii_uppercase();
        let keyword = keyword.as_str();
        if !FOLLOWED.contains(&keyword) && !IGNORED.contains(&keyword) {
            return Err(self.unknown(statement));
        }
        match (keyword, &self.recipe.declared) {
            ("FROM", Some(_)) => {
                return Err(
                    "a second FROM begins another stage, and keiki builds only one; merge \
                            the stages, or build with Docker and use the result as the base"
                        .into(),
                );
            }
            ("FROM" | "ARG", None) => {}
            (_, None) => {
                return Err(format!(
                    "{keyword} comes before FROM; move it below FROM IMAGE"
                ));
            }
            _ if IGNORED.contains(&keyword) => return Ok(()),
            _ => {}
        }

        let arguments = Arguments::new(keyword, &statement.rest, &statement.heredocs, self.escape)?;
        let kind =
            match keyword {
                "FROM" => {
                    let base = self.base(&arguments)?;
                    self.recipe.declare(base, statement.place.clone());
                    Kind::Arg(self.proxies())
                }
                "ARG" => Kind::Arg(self.arg(&arguments)?),
                "ENV" => Kind::Env(arguments.env()?),
                "RUN" => Kind::Run(Run::new(arguments.run()?)),
                "USER" => Kind::User(arguments.word(arguments.text)?),
                "WORKDIR" => Kind::Workdir {
                    path: arguments.word(arguments.text)?,
                    as_root: false,
                },
                "SHELL" => Kind::Shell(arguments.list()?.filter(|shell| !shell.is_empty()).ok_or(
                    r#"SHELL takes a JSON list; write it like SHELL ["/bin/bash", "-c"]"#,
                )?),
                "ENTRYPOINT" => Kind::Entrypoint(arguments.command()?),
                "CMD" => Kind::Cmd(arguments.command()?),
                _ => Kind::Copy(arguments.transfer()?),
            };
        let shown = match (&kind, statement.heredocs.first()) {
            (Kind::Run(_), Some(heredoc)) => format!("{} {}", arguments.text, heredoc.body),
            _ => arguments.text.into(),
        };
        let instructions = &mut self.recipe.instructions;
        instructions.push(Instruction::new(
            statement.place.clone(),
            keyword,
            &shown,
            kind,
        ));
        check_count(instructions.len())
    }

    fn unknown(&self, statement: &Statement) -> String {
        let Statement { keyword, rest, .. } = statement;
        let assigns = keyword.contains('=') || rest.starts_with('=');
        let fix = match nearest(keyword, &[FOLLOWED.as_slice(), &IGNORED].concat()) {
            _ if assigns && self.recipe.declared.is_none() => {
                "if this is a TOML recipe, end its name in .toml".into()
            }
            Some(meant) => format!("did you mean {meant}?"),
            None => format!(
                "put RUN before a command, or end the line above in {}",
                self.escape
            ),
        };
        format!("unknown instruction {}; {fix}", quoted(keyword))
    }

    fn base(&self, arguments: &Arguments<'_>) -> Result<Base, String> {
        let words = arguments.words();
        let image = match words.as_slice() {
            [image] => image,
            [image, word, _] if word.eq_ignore_ascii_case("AS") => image,
            _ => return Err("FROM takes one image; write FROM IMAGE or FROM IMAGE AS NAME".into()),
        };
        let platform = self
            .globals
            .expand(&arguments.flag("--platform")?, &self.budget)?;
        let lower = platform.to_lowercase();
        let processor = lower
            .strip_prefix("linux/")
            .unwrap_or(&lower)
            .split('/')
            .next();
        if !matches!(
            processor,
            Some("" | "linux" | "amd64" | "x86_64" | "x86-64")
        ) {
            return Err(format!(
                "keiki cannot run {}; use --platform=linux/amd64",
                quoted(&platform)
            ));
        }
        let name = self.globals.expand(&arguments.word(image)?, &self.budget)?;
        if name.is_empty() || name.ends_with([':', '@', '/']) {
            return Err(format!(
                "the image's name is incomplete: {}; give each of its variables an ARG above FROM, \
                 and a value",
                quoted(&name)
            ));
        }
        Base::named(&name, &[]).checked(self.options.stock)
    }

    /// The value of a build argument, which now counts as used.
    fn given(&mut self, name: &str) -> Option<String> {
        self.recipe
            .unused_build_args
            .retain(|unused| unused != name);
        let given = self
            .options
            .build_args
            .iter()
            .rfind(|(given, _)| given == name);
        given.map(|(_, value)| value.clone())
    }

    fn proxies(&mut self) -> Vec<(String, Word)> {
        let names = PROXY_ARGS
            .iter()
            .flat_map(|name| [name.to_string(), name.to_lowercase()]);
        names
            .filter_map(|name| self.given(&name).map(|value| (name, Word::literal(&value))))
            .collect()
    }

    /// The values that an `ARG` gives to the stage. One above `FROM` sets globals instead.
    fn arg(&mut self, arguments: &Arguments<'_>) -> Result<Vec<(String, Word)>, String> {
        let mut pairs = Vec::new();
        for word in arguments.words() {
            let (name, default) = match word.split_once('=') {
                Some((name, default)) => (name, Some(arguments.word(default)?)),
                None => (word.as_str(), None),
            };
            if name.is_empty() {
                return Err(
                    "a name is missing before =; write ARG NAME=VALUE, with no spaces".into(),
                );
            }
            let global = self
                .globals
                .get(name)
                .filter(|_| default.is_none())
                .map(String::from);
            let value = match (self.given(name).or(global), default) {
                (Some(value), _) => {
                    self.budget.spend(value.len() as u64)?;
                    Word::literal(&value)
                }
                (None, Some(default)) => default,
                (None, None) => continue,
            };
            match self.recipe.declared {
                Some(_) => pairs.push((name.into(), value)),
                None => self
                    .globals
                    .set(name, &self.globals.expand(&value, &self.budget)?)?,
            }
        }
        Ok(pairs)
    }
}

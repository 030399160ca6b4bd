//! What follows an instruction's keyword: its flags, and then words, pairs, a list or a command.

use serde_json::Value;

use super::lines::{Heredoc, split_first, split_word, words};
use crate::instruction::{Command, Style, Transfer};
use crate::text::{choose, quoted};
use crate::word::{Syntax, Word};

/// Runs its argument as a file, since only the kernel reads a `#!` line.
const RUN_AS_FILE: &str = r#"file=$(mktemp) || exit; printf %s "$1" >"$file" && chmod 700 "$file" && "$file"; status=$?; rm -f "$file"; exit $status"#;

pub(super) struct Arguments<'a> {
    keyword: &'a str,
    /// Each flag's name with its dashes, and its value if it has one.
    flags: Vec<(&'a str, Option<&'a str>)>,
    pub(super) text: &'a str,
    heredocs: &'a [Heredoc],
    escape: char,
}

impl<'a> Arguments<'a> {
    pub(super) fn new(
        keyword: &'a str,
        mut text: &'a str,
        heredocs: &'a [Heredoc],
        escape: char,
    ) -> Result<Self, String> {
        let mut flags = Vec::new();
        while text.starts_with("--") {
            let (flag, rest) = split_word(text, escape);
            text = rest;
            match flag.split_once('=') {
                Some((name, value)) => flags.push((name, Some(value))),
                None if flag == "--" => break,
                None => flags.push((flag, None)),
            }
        }
        let arguments = Self {
            keyword,
            flags,
            text,
            heredocs,
            escape,
        };
        arguments.check_flags()?;
        if text.is_empty() {
            return Err(format!(
                "{keyword} has no arguments; add them, or remove the line"
            ));
        }
        Ok(arguments)
    }

    fn check_flags(&self) -> Result<(), String> {
        let keyword = self.keyword;
        let known: &[&str] = match keyword {
            "FROM" => &["--platform"],
            "RUN" => &["--mount", "--network"],
            "COPY" => &["--chown", "--chmod", "--link"],
            "ADD" => &["--chown", "--chmod", "--link", "--unpack"],
            _ => &[],
        };
        for &(name, value) in &self.flags {
            let switch = matches!(name, "--link" | "--unpack");
            if known.contains(&name) {
                match value {
                    None if !switch => {
                        return Err(format!("{name} needs a value; write {name}=VALUE"));
                    }
                    Some(value) if switch && value.to_lowercase().parse::<bool>().is_err() => {
                        return Err(format!(
                            "{name} is a switch; write {name}=true or {name}=false"
                        ));
                    }
                    _ => continue,
                }
            }
            let fix = match (keyword, name) {
                ("COPY", "--from") => "build with Docker and use the result as the base".into(),
                ("COPY" | "ADD", "--exclude") => "list the files in .dockerignore".into(),
                ("COPY", "--parents") => "copy each directory to its own place".into(),
                ("RUN", "--security" | "--device") | ("ADD", "--checksum" | "--keep-git-dir") => {
                    "remove it".into()
                }
                _ => choose(name, known),
            };
            return Err(format!("{keyword} does not take {}; {fix}", quoted(name)));
        }
        Ok(())
    }

    fn values(&self, flag: &'a str) -> impl Iterator<Item = &'a str> {
        self.flags
            .iter()
            .filter_map(move |(name, value)| value.filter(|_| *name == flag))
    }

    /// A flag's value, which is empty if the flag is absent.
    pub(super) fn flag(&self, flag: &'a str) -> Result<Word, String> {
        let mut values = self.values(flag);
        match (values.next(), values.next()) {
            (value, None) => self.word(value.unwrap_or_default()),
            _ => Err(format!("{flag} is given twice; remove one")),
        }
    }

    pub(super) fn word(&self, text: &str) -> Result<Word, String> {
        Word::parse(text, Syntax::Docker(self.escape))
    }

    pub(super) fn words(&self) -> Vec<String> {
        words(self.text, self.escape)
    }

    /// The JSON form. As in Docker, what is not JSON is not a mistake: `[ -f x ]` is a command.
    pub(super) fn list(&self) -> Result<Option<Vec<String>>, String> {
        let Ok(items) = serde_json::from_str::<Vec<Value>>(self.text) else {
            return Ok(None);
        };
        let strings = items.iter().map(|item| item.as_str().map(String::from));
        let strings = strings.collect::<Option<_>>();
        strings
            .map(Some)
            .ok_or_else(|| "a list holds strings only; put each item in double quotes".into())
    }

    pub(super) fn command(&self) -> Result<Command, String> {
        Ok(self
            .list()?
            .map_or_else(|| Command::Shell(self.text.into()), Command::Exec))
    }

    pub(super) fn env(&self) -> Result<Vec<(Word, Word)>, String> {
        let pair = |(name, value)| Ok((self.word(name)?, self.word(value)?));
        let lacks_value = |name| {
            format!(
                "{} has no value; write NAME=VALUE, with quotes around spaces",
                quoted(name)
            )
        };
        let words = self.words();
        if words.first().is_some_and(|first| first.contains('=')) {
            let split = words
                .iter()
                .map(|word| word.split_once('=').ok_or_else(|| lacks_value(word)));
            return split.map(|split| pair(split?)).collect();
        }
        match split_first(self.text) {
            (name, "") => Err(lacks_value(name)),
            split => Ok(vec![pair(split)?]),
        }
    }

    pub(super) fn run(&self) -> Result<Command, String> {
        for mount in self.values("--mount") {
            let fields = mount.replace(['"', '\''], "").to_lowercase();
            let kind = fields
                .split(',')
                .find_map(|field| field.strip_prefix("type="));
            // A cache only saves time, unless it is filled from somewhere.
            if kind != Some("cache") || fields.split(',').any(|field| field.starts_with("from=")) {
                return Err(format!(
                    "{} is not supported, only an empty type=cache; COPY what the command needs",
                    quoted(&format!("--mount={mount}"))
                ));
            }
        }
        match (self.command()?, self.heredocs) {
            (Command::Exec(argv), _) if argv.is_empty() => {
                Err("the list is empty; name a program".into())
            }
            (Command::Shell(_), [script]) if self.words().len() == 1 => {
                Ok(if script.body.starts_with("#!") {
                    Command::Exec(
                        ["/bin/sh", "-c", RUN_AS_FILE, "sh", &script.body]
                            .map(String::from)
                            .into(),
                    )
                } else {
                    Command::Shell(script.body.clone())
                })
            }
            (Command::Shell(mut text), heredocs) => {
                for heredoc in heredocs {
                    text.extend(["\n", &heredoc.body, &heredoc.name]);
                }
                Ok(Command::Shell(text))
            }
            (command, _) => Ok(command),
        }
    }

    pub(super) fn transfer(&self) -> Result<Transfer, String> {
        let keyword = self.keyword;
        let list = self.list()?;
        let opens_heredoc = |word: &str| list.is_none() && Heredoc::opened_by(word).is_some();
        let words = list.clone().unwrap_or_else(|| self.words());
        let usable =
            |(to, sources): &(&String, &[String])| !sources.is_empty() && !opens_heredoc(to);
        let Some((to, sources)) = words.split_last().filter(usable) else {
            return Err(format!(
                "{keyword} has no destination; write {keyword} SOURCE DESTINATION"
            ));
        };
        let unpacks = keyword == "ADD"
            && !self
                .values("--unpack")
                .any(|it| it.eq_ignore_ascii_case("false"));
        let paths = sources.iter().filter(|source| !opens_heredoc(source));
        Ok(Transfer {
            sources: paths
                .map(|path| self.word(path))
                .collect::<Result<_, _>>()?,
            texts: self
                .heredocs
                .iter()
                .map(file_from)
                .collect::<Result<_, _>>()?,
            to: self.word(to)?,
            owner: self.flag("--chown")?,
            mode: self.flag("--chmod")?,
            style: if unpacks {
                Style::DockerUnpacking
            } else {
                Style::Docker
            },
        })
    }
}

fn file_from(heredoc: &Heredoc) -> Result<(String, Word), String> {
    let Heredoc {
        name,
        body,
        literal,
        ..
    } = heredoc;
    if name.contains('/') || name == "." || name == ".." {
        return Err(format!(
            "{} cannot name a file; call the heredoc EOF",
            quoted(name)
        ));
    }
    let body = if *literal {
        Word::literal(body)
    } else {
        Word::parse(body, Syntax::Heredoc)?
    };
    Ok((name.clone(), body))
}

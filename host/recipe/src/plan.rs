//! From instructions and a base image's settings to steps that need no more interpretation.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::copy::{Copy, Mode, Source};
use crate::error::{Place, Problem, Result};
use crate::instruction::{
    Command, Instruction, Kind, Run, Style, Transfer, check_count, in_default_shell,
};
use crate::limits::Budget;
use crate::text::title;
use crate::variables::{Variables, check_string};
use crate::word::Word;

/// What Docker gives an image that has no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// How an image's programs are run. Whatever is empty is unset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// Entries of the form `NAME=VALUE`.
    pub env: Vec<String>,
    /// `USER[:GROUP]`, by name or number.
    pub user: String,
    /// The working directory.
    pub workdir: String,
    /// A Dockerfile's `ENTRYPOINT`.
    pub entrypoint: Vec<String>,
    /// A Dockerfile's `CMD`.
    pub cmd: Vec<String>,
    /// A Dockerfile's `SHELL`.
    pub shell: Vec<String>,
}

/// What to do to a base image.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The changes to its files, in order.
    pub steps: Vec<Step>,
    /// The finished image's settings.
    pub settings: Settings,
}

/// One change to an image's files.
#[derive(Clone, Debug)]
pub struct Step {
    /// Where it was asked for.
    pub place: Place,
    /// One short line that is safe to print, such as `RUN make`.
    pub title: String,
    /// The change.
    pub action: Action,
}

/// What a step does.
#[derive(Clone, Debug)]
pub enum Action {
    /// Run a program.
    Run {
        /// The program and its arguments.
        argv: Vec<String>,
        /// The `ENV`s and `ARG`s in force, as `NAME=VALUE`. There is always a `PATH`.
        env: Vec<String>,
        /// `USER[:GROUP]`, or empty for root.
        user: String,
        /// An absolute path.
        workdir: String,
    },
    /// Create a directory and its parents, if the image lacks them.
    Directory {
        /// An absolute path.
        path: String,
        /// `USER[:GROUP]`, or empty for root.
        owner: String,
    },
    /// Add files from the host.
    Copy(Copy),
}

/// Finds what one source of a copy names.
pub(crate) type Select<'a> = dyn FnMut(&str, Style) -> Result<Vec<Source>, Problem> + 'a;

pub(crate) fn plan(
    instructions: &[Instruction],
    base: Settings,
    select: &mut Select<'_>,
) -> Result<Plan> {
    let kept = Variables::new(&base.env);
    let mut in_force = kept.clone();
    if in_force.get("PATH").is_none() {
        in_force.insert("PATH", DEFAULT_PATH);
    }
    let mut planner = Planner {
        steps: Vec::new(),
        settings: base,
        kept,
        in_force,
        set_by_env: BTreeSet::new(),
        has_own_cmd: false,
        budget: Budget::expansion(),
    };
    for (instruction, count) in instructions.iter().zip(1..) {
        let place = &instruction.place;
        check_count(count).map_err(|why| place.blame(why))?;
        planner
            .apply(instruction, select)
            .map_err(|why| place.blame(why))?;
    }
    let settings = Settings {
        env: planner.kept.entries(),
        ..planner.settings
    };
    Ok(Plan {
        steps: planner.steps,
        settings,
    })
}

struct Planner {
    steps: Vec<Step>,
    settings: Settings,
    /// The finished image's environment.
    kept: Variables,
    /// That, and the `ARG`s.
    in_force: Variables,
    /// The names that a later `ARG` cannot override.
    set_by_env: BTreeSet<String>,
    has_own_cmd: bool,
    budget: Budget,
}

impl Planner {
    fn apply(&mut self, instruction: &Instruction, select: &mut Select<'_>) -> Result<(), Problem> {
        let place = &instruction.place;
        match &instruction.kind {
            Kind::Arg(pairs) => {
                for (name, value) in pairs {
                    if !self.set_by_env.contains(name) {
                        self.in_force.set(name, &self.expand(value)?)?;
                    }
                }
            }
            Kind::Env(pairs) => {
                let pairs = pairs
                    .iter()
                    .map(|(n, v)| Ok((self.expand(n)?, self.expand(v)?)));
                for (name, value) in pairs.collect::<Result<Vec<_>, String>>()? {
                    self.in_force.set(&name, &value)?;
                    self.kept.insert(&name, &value);
                    self.set_by_env.insert(name);
                }
            }
            Kind::User(user) => self.settings.user = self.expand(user)?,
            Kind::Workdir { path, as_root } => {
                let owner = if *as_root {
                    String::new()
                } else {
                    self.settings.user.clone()
                };
                self.settings.workdir = self.enter(place, &self.expand(path)?, owner)?;
            }
            Kind::Shell(shell) => self.settings.shell.clone_from(shell),
            Kind::Entrypoint(command) => {
                self.settings.entrypoint = self.argv(command)?;
                // The base's CMD held arguments for another program.
                if !self.has_own_cmd {
                    self.settings.cmd.clear();
                }
            }
            Kind::Cmd(command) => {
                self.settings.cmd = self.argv(command)?;
                self.has_own_cmd = true;
            }
            Kind::Run(run) => {
                let action = self.run(place, run)?;
                self.push(place, instruction.title.clone(), action);
            }
            Kind::Copy(transfer) => {
                if let Some(copy) = self.copy(place, transfer, select)? {
                    self.push(place, instruction.title.clone(), Action::Copy(copy));
                }
            }
        }
        Ok(())
    }

    fn push(&mut self, place: &Place, title: String, action: Action) {
        self.steps.push(Step {
            place: place.clone(),
            title,
            action,
        });
    }

    fn expand(&self, word: &Word) -> Result<String, String> {
        self.in_force.expand(word, &self.budget)
    }

    /// `path` from the working directory, without `.`, `..` or a final slash.
    fn absolute(&self, path: &str) -> Result<String, String> {
        let start = if path.starts_with('/') {
            ""
        } else {
            &self.settings.workdir
        };
        let mut names = Vec::new();
        for name in start.split('/').chain(path.split('/')) {
            match name {
                "" | "." => {}
                ".." => drop(names.pop()),
                _ => names.push(name),
            }
        }
        let path = format!("/{}", names.join("/"));
        check_string(&path)?;
        Ok(path)
    }

    /// Makes sure that a directory will exist, and returns its absolute path.
    fn enter(&mut self, place: &Place, path: &str, owner: String) -> Result<String, String> {
        let path = self.absolute(path)?;
        if path != "/" {
            let action = Action::Directory {
                path: path.clone(),
                owner,
            };
            self.push(place, title("WORKDIR", &path), action);
        }
        Ok(path)
    }

    fn argv(&self, command: &Command) -> Result<Vec<String>, String> {
        let argv = match (command, self.settings.shell.as_slice()) {
            (Command::Exec(argv), _) => argv.clone(),
            (Command::Shell(text), []) => in_default_shell(text),
            (Command::Shell(text), shell) => shell.iter().chain([text]).cloned().collect(),
        };
        argv.iter()
            .try_for_each(|argument| check_string(argument))?;
        self.hold(&argv)?;
        Ok(argv)
    }

    /// Counts strings of which every step may get a copy of its own.
    fn hold(&self, strings: &[String]) -> Result<(), String> {
        let bytes: usize = strings
            .iter()
            .map(|text| size_of::<String>() + text.len())
            .sum();
        self.budget.spend(bytes as u64)
    }

    fn run(&mut self, place: &Place, run: &Run) -> Result<Action, String> {
        let mut variables = self.in_force.clone();
        for (name, value) in &run.env {
            variables.set(name, &variables.expand(value, &self.budget)?)?;
        }
        let env = variables.entries();
        self.hold(&env)?;
        let user = run.user.as_ref().unwrap_or(&self.settings.user).clone();
        let workdir = match &run.workdir {
            Some(path) => self.enter(place, path, user.clone())?,
            None => self.absolute("")?,
        };
        Ok(Action::Run {
            argv: self.argv(&run.command)?,
            env,
            user,
            workdir,
        })
    }

    /// `None` if every source is a wildcard that matches nothing, which Docker allows.
    fn copy(
        &self,
        place: &Place,
        transfer: &Transfer,
        select: &mut Select<'_>,
    ) -> Result<Option<Copy>, Problem> {
        let to = self.expand(&transfer.to)?;
        let destination = self.absolute(&to)?;
        let owner = self.expand(&transfer.owner)?;
        let mode = Mode::parse(&self.expand(&transfer.mode)?)?;
        let mut sources = Vec::new();
        for source in &transfer.sources {
            sources.extend(select(&self.expand(source)?, transfer.style)?);
        }
        for (name, body) in &transfer.texts {
            let content = self.in_force.expand_long(body, &self.budget)?;
            sources.push(Source::Text {
                name: name.clone(),
                content,
            });
        }
        let names_directory = matches!(to.rsplit('/').next(), Some("" | "." | ".."))
            || transfer.sources.len() + transfer.texts.len() > 1;
        Ok((!sources.is_empty()).then(|| {
            Copy::new(
                place.clone(),
                sources,
                destination.into(),
                names_directory,
                owner,
                mode,
            )
        }))
    }
}

//! What a Dockerfile, a TOML recipe and the flags all come down to.

use crate::error::Place;
use crate::limits::INSTRUCTIONS;
use crate::text::title;
use crate::word::Word;

pub(crate) const DEFAULT_SHELL: [&str; 2] = ["/bin/sh", "-c"];

#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    pub(crate) place: Place,
    /// Made before expansion, so that it shows no build argument.
    pub(crate) title: String,
    pub(crate) kind: Kind,
}

impl Instruction {
    pub(crate) fn new(place: Place, verb: &str, rest: &str, kind: Kind) -> Self {
        Self {
            place,
            title: title(verb, rest),
            kind,
        }
    }
}

/// Checks that a recipe may have `count` instructions.
pub(crate) fn check_count(count: usize) -> Result<(), String> {
    if count > INSTRUCTIONS {
        return Err(format!(
            "there are over {INSTRUCTIONS} steps and settings; move some into a script"
        ));
    }
    Ok(())
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    /// Those of an `ARG`'s names that have a value.
    Arg(Vec<(String, Word)>),
    /// Every word sees the variables as they were before the instruction.
    Env(Vec<(Word, Word)>),
    User(Word),
    Workdir {
        path: Word,
        as_root: bool,
    },
    Shell(Vec<String>),
    Entrypoint(Command),
    Cmd(Command),
    Run(Run),
    Copy(Transfer),
}

#[derive(Clone, Debug)]
pub(crate) enum Command {
    /// For the shell that is in force.
    Shell(String),
    Exec(Vec<String>),
}

/// The arguments that run `command` in `/bin/sh`.
pub(crate) fn in_default_shell(command: &str) -> Vec<String> {
    DEFAULT_SHELL
        .into_iter()
        .chain([command])
        .map(String::from)
        .collect()
}

/// A command, and what it overrides for itself alone.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub(crate) command: Command,
    pub(crate) user: Option<String>,
    pub(crate) workdir: Option<String>,
    pub(crate) env: Vec<(String, Word)>,
}

impl Run {
    pub(crate) fn new(command: Command) -> Self {
        Self {
            command,
            user: None,
            workdir: None,
            env: Vec::new(),
        }
    }

    pub(crate) fn as_root(argv: Vec<String>) -> Self {
        Self {
            user: Some(String::new()),
            ..Self::new(Command::Exec(argv))
        }
    }
}

/// A copy whose words are not yet expanded.
#[derive(Clone, Debug, Default)]
pub(crate) struct Transfer {
    pub(crate) sources: Vec<Word>,
    /// Each heredoc's name and body.
    pub(crate) texts: Vec<(String, Word)>,
    pub(crate) to: Word,
    pub(crate) owner: Word,
    pub(crate) mode: Word,
    pub(crate) style: Style,
}

/// How a copy reads its sources.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Style {
    /// An absolute path is the host's, a file's own name wins over a wildcard, and each source must
    /// match.
    #[default]
    Keiki,
    /// An absolute path starts at the context, and a wildcard may match nothing.
    Docker,
    /// The same, and archives are unpacked.
    DockerUnpacking,
}

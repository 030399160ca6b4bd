//! A template's description, whichever format or flags it came from.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use crate::copy::Context;
use crate::error::{Error, Place, Problem, Result};
use crate::instruction::{Instruction, Kind, Run, Transfer, in_default_shell};
use crate::plan::{self, Plan, Settings};
use crate::text::{self, choose, quoted};
use crate::word::Word;
use crate::{dockerfile, toml_file};

/// What makes an image's name that of a stock template.
const STOCK_PREFIX: &str = "keiki/";

static COMMAND_LINE: Place = Place::flag("the command line");

/// How to build a template. The fields are public so that flags can override them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recipe {
    /// What the steps start from.
    pub base: Base,
    /// The absolute directory where relative paths start, and which copies cannot leave.
    pub context: PathBuf,
    /// A directory of the image that seeds the workspace.
    pub workspace_from: Option<PathBuf>,
    /// The warm interpreter; by default, the one that the image has.
    pub language: Option<Language>,
    /// The modules that it loads before the freeze.
    pub preload: Option<Vec<String>>,
    /// The number of vCPUs.
    pub cpus: Option<u8>,
    /// The guest's memory.
    pub memory_bytes: Option<u64>,
    /// The size of the scratch disk.
    pub disk_bytes: Option<u64>,
    /// The absolute path of a kernel.
    pub kernel: Option<PathBuf>,
    /// The absolute path of a fragment to lay over keiki's kernel configuration.
    pub kernel_config: Option<PathBuf>,
    /// More for the kernel's command line.
    pub kernel_args: Option<String>,
    /// A program that is running when the machine is frozen.
    pub start: Option<Start>,
    pub(crate) instructions: Vec<Instruction>,
    /// The base as a file gave it, and where.
    pub(crate) declared: Option<(Base, Place)>,
    /// A file that takes the place of `.dockerignore` if it exists.
    pub(crate) own_ignore_file: Option<PathBuf>,
    pub(crate) unused_build_args: Vec<String>,
}

/// What a template's root starts as.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Base {
    /// One of keiki's own templates.
    Stock(String),
    /// A registry reference, `oci:DIR[:TAG]`, `oci-archive:FILE` or `docker-archive:FILE`, as it
    /// was written. A relative path in it starts at [`Recipe::context`].
    Image(String),
    /// A tarball or a directory.
    Root(PathBuf),
    /// A minimal Debian.
    Debian {
        /// The release, if not the default one.
        suite: Option<String>,
        /// What to install.
        packages: Vec<String>,
    },
    /// Nothing.
    Scratch,
}

impl Base {
    /// A stock template if `text` is in `stock` or begins with `keiki/`, nothing for `scratch`, and
    /// otherwise an image.
    pub fn named(text: &str, stock: &[&str]) -> Self {
        match text.strip_prefix(STOCK_PREFIX) {
            Some(name) => Self::Stock(name.into()),
            None if stock.contains(&text) => Self::Stock(text.into()),
            None if text == "scratch" => Self::Scratch,
            None => Self::Image(text.into()),
        }
    }

    /// Refuses a stock template that does not exist.
    pub(crate) fn checked(self, stock: &[&str]) -> Result<Self, String> {
        match &self {
            Self::Stock(name) if !stock.contains(&name.as_str()) => Err(format!(
                "there is no stock template {}; {}",
                quoted(name),
                choose(name, stock)
            )),
            _ => Ok(self),
        }
    }
}

/// The language of a template's warm interpreter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Language {
    /// Python.
    Python,
    /// JavaScript, in Node.js.
    JavaScript,
    /// No interpreter: the template runs commands only.
    None,
}

impl Language {
    const ALL: [Self; 3] = [Self::Python, Self::JavaScript, Self::None];

    fn name(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::JavaScript => "javascript",
            Self::None => "none",
        }
    }
}

impl fmt::Display for Language {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

impl FromStr for Language {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = match &*text.to_ascii_lowercase() {
            "py" => "python",
            "js" | "node" => "javascript",
            _ => text,
        };
        let named = |language: &Self| language.name().eq_ignore_ascii_case(name);
        Self::ALL.into_iter().find(named).ok_or_else(|| {
            let fix = choose(text, &Self::ALL.map(Self::name));
            format!("unknown language {}; {fix}", quoted(text))
        })
    }
}

/// A program to start before the machine is frozen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Start {
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// How to tell that it is ready.
    pub ready: Option<Ready>,
    /// How long that may take.
    pub timeout: Duration,
}

impl Start {
    /// With no check, and a timeout of two minutes.
    pub fn new(argv: Vec<String>) -> Self {
        Self {
            argv,
            ready: None,
            timeout: Duration::from_mins(2),
        }
    }
}

/// A check that a started program is ready.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Ready {
    /// This command succeeds.
    Command(Vec<String>),
    /// This TCP port accepts a connection.
    Port(u16),
}

/// What [`Recipe::read`] needs besides the file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The names of the stock templates.
    pub stock: &'static [&'static str],
    /// The context, if not the file's directory.
    pub context: Option<PathBuf>,
    /// Values for a Dockerfile's `ARG`s. The last of a name wins.
    pub build_args: Vec<(String, String)>,
}

impl Recipe {
    /// A recipe with no steps, whose context is the current directory.
    pub fn new(base: Base) -> Self {
        Self {
            base,
            // Without a current directory only a copy can fail, and it will say why.
            context: std::env::current_dir().unwrap_or_else(|_| ".".into()),
            workspace_from: None,
            language: None,
            preload: None,
            cpus: None,
            memory_bytes: None,
            disk_bytes: None,
            kernel: None,
            kernel_config: None,
            kernel_args: None,
            start: None,
            instructions: Vec::new(),
            declared: None,
            own_ignore_file: None,
            unused_build_args: Vec::new(),
        }
    }

    /// A stock template as it is.
    pub fn stock(name: &str) -> Self {
        Self::new(Base::Stock(name.into()))
    }

    /// Reads a TOML recipe if the name ends in `.toml`, and otherwise a Dockerfile.
    pub fn read(file: &Path, options: &ReadOptions) -> Result<Self> {
        let unreadable = |path: &Path, source| Error::Open {
            path: path.into(),
            source,
        };
        let bytes = text::read(file).map_err(|source| unreadable(file, source))?;
        let text = text::decode(file, &bytes)?;
        let context = options.context.as_deref().or(file.parent());
        let context = Path::new(".").join(context.unwrap_or(Path::new("")));
        let mut recipe = Self::new(Base::Scratch);
        recipe.context =
            fs::canonicalize(&context).map_err(|source| unreadable(&context, source))?;
        recipe.unused_build_args = options
            .build_args
            .iter()
            .map(|(name, _)| name.clone())
            .collect();
        if !file
            .extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("toml"))
        {
            dockerfile::parse(file, &text, options, &mut recipe)?;
            return Ok(recipe);
        }

        let named = toml_file::parse(file, &text, options, &mut recipe)?;
        for (place, path) in named.files {
            fs::metadata(&path).map_err(|source| place.blame(Problem::Read(path, source)))?;
        }
        if let Some((place, path)) = named.dockerfile {
            let bytes =
                text::read(&path).map_err(|e| place.blame(Problem::Read(path.clone(), e)))?;
            let later = std::mem::take(&mut recipe.instructions);
            dockerfile::parse(&path, &text::decode(&path, &bytes)?, options, &mut recipe)?;
            recipe.instructions.extend(later);
        }
        Ok(recipe)
    }

    pub(crate) fn declare(&mut self, base: Base, place: Place) {
        self.base = base.clone();
        self.declared = Some((base, place));
    }

    fn append(&mut self, flag: &'static str, verb: &str, rest: &str, kind: Kind) {
        self.instructions
            .push(Instruction::new(Place::flag(flag), verb, rest, kind));
    }

    /// Appends `--run`. Like a TOML recipe's step, it runs in `/bin/sh` as root.
    pub fn run(&mut self, shell_command: &str) {
        let run = Run::as_root(in_default_shell(shell_command));
        self.append("--run", "RUN", shell_command, Kind::Run(run));
    }

    /// Appends `--copy`. An empty `to` is the working directory.
    pub fn copy(&mut self, source: &str, to: &str) {
        let transfer = Transfer {
            sources: vec![Word::literal(source)],
            to: Word::literal(to),
            ..Transfer::default()
        };
        self.append(
            "--copy",
            "COPY",
            &format!("{source} {to}"),
            Kind::Copy(transfer),
        );
    }

    /// Appends `--env`.
    pub fn env(&mut self, name: &str, value: &str) {
        let pairs = vec![(Word::literal(name), Word::literal(value))];
        self.append("--env", "ENV", name, Kind::Env(pairs));
    }

    /// Appends `--user`, which sets the template's user and not that of [`Self::run`].
    pub fn user(&mut self, user: &str) {
        self.append("--user", "USER", user, Kind::User(Word::literal(user)));
    }

    /// Appends `--workdir`. Root owns the directory if it has to be made.
    pub fn workdir(&mut self, path: &str) {
        let kind = Kind::Workdir {
            path: Word::literal(path),
            as_root: true,
        };
        self.append("--workdir", "WORKDIR", path, kind);
    }

    /// The line that named [`Self::base`], or "the command line" if no file did.
    pub fn base_place(&self) -> &Place {
        match &self.declared {
            Some((base, place)) if *base == self.base => place,
            _ => &COMMAND_LINE,
        }
    }

    /// The build arguments that no `ARG` asked for, which deserve a warning.
    pub fn unused_build_args(&self) -> &[String] {
        &self.unused_build_args
    }

    /// Expands variables over the base image's settings, and lists the files of every copy.
    pub fn plan(&self, base: Settings) -> Result<Plan> {
        // Opened at the first copy, so that a recipe without one needs nothing of its directory.
        let mut opened = None;
        plan::plan(&self.instructions, base, &mut |source, style| {
            let context = match &opened {
                Some(context) => context,
                None => &*opened.insert(Context::open(
                    &self.context,
                    self.own_ignore_file.as_deref(),
                )?),
            };
            context.select(source, style)
        })
    }
}

//! What to run in a sandbox.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keiki_protocol::{Cell, CellMode, Exec, JobId, Limits, Request, Window};

use crate::root::Root;
use crate::{Context, Language};

/// A command, or code for the warm interpreter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Program {
    /// A program, looked up in the guest's `PATH`, and its arguments.
    Command(Vec<OsString>),
    /// A cell, as in a notebook: its variables stay, and its last expression is its value.
    Code(String),
    /// The bytes of a file, run as `python FILE` or `node FILE` would.
    Script {
        /// Its name in tracebacks, and its `__file__`.
        name: PathBuf,
        /// Its contents.
        source: Vec<u8>,
        /// Its arguments.
        args: Vec<OsString>,
    },
}

/// The size of a terminal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminal {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

impl From<Terminal> for Window {
    fn from(terminal: Terminal) -> Self {
        let (rows, columns) = (terminal.rows.into(), terminal.columns.into());
        Self { rows, columns }
    }
}

/// A program and its circumstances.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// What to run.
    pub program: Program,
    /// Variables to add to the template's.
    pub env: Vec<(OsString, OsString)>,
    /// The working directory, if not the workspace or the image's. A relative one starts there.
    pub directory: Option<PathBuf>,
    /// `USER` or `USER:GROUP`, by name or number, if not the template's.
    pub user: Option<String>,
    /// Whether input will be [written](crate::Sandbox::write_input). If not, it reads `/dev/null`.
    pub stdin: bool,
    /// Gives a command a terminal, which takes its input and merges its output into one stream.
    pub terminal: Option<Terminal>,
    /// The language of code, if not the template's.
    pub language: Option<Language>,
    /// The name of a context for code, which is started if it does not exist.
    pub context: Option<String>,
    /// How long it may run. Code that is not the [last](Self::last) is then interrupted, and keeps
    /// its variables unless it has to be killed.
    pub timeout: Option<Duration>,
    /// How much memory it may use. For code, the interpreter's own counts too.
    pub memory_bytes: Option<u64>,
    /// How many processes and threads it may have.
    pub pids: Option<u32>,
    /// Whether no more code will follow, so that the interpreter should join its threads, run its
    /// exit handlers and flush its files.
    pub last: bool,
    /// Whether a command's first event is [`Event::Started`](crate::Event::Started).
    pub announce: bool,
}

impl Job {
    /// `program`, with no input and no limits.
    pub fn new(program: Program) -> Self {
        Self {
            program,
            env: Vec::new(),
            directory: None,
            user: None,
            stdin: false,
            terminal: None,
            language: None,
            context: None,
            timeout: None,
            memory_bytes: None,
            pids: None,
            last: false,
            announce: false,
        }
    }

    /// A [`Program::Command`].
    pub fn command(argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self::new(Program::Command(argv.into_iter().map(Into::into).collect()))
    }

    /// A [`Program::Code`].
    pub fn code(code: impl Into<String>) -> Self {
        Self::new(Program::Code(code.into()))
    }

    pub(crate) fn context_in(&self, root: &Root) -> Context {
        Context {
            language: self.language.unwrap_or(root.language),
            name: self.context.clone().unwrap_or_default(),
        }
    }

    /// For a guest in which jobs start in `start`, if not in its own default.
    pub(crate) fn request(&self, id: JobId, root: &Root, start: Option<&Path>) -> Request<'static> {
        let bytes = |text: &OsStr| text.as_bytes().to_vec();
        let env = (self.env.iter())
            .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat());
        let directory = match (start, &self.directory) {
            (Some(start), Some(directory)) => Some(bytes(start.join(directory).as_ref())),
            (path, directory) => path.or(directory.as_deref()).map(|it| bytes(it.as_ref())),
        };
        // On the wire, zero is no limit.
        let limits = Some(Limits {
            timeout_ms: (self.timeout)
                .map_or(0, |t| t.as_millis().clamp(1, u64::MAX.into()) as u64),
            memory_bytes: self.memory_bytes.map_or(0, |bytes| bytes.max(1)),
            pids: self.pids.map_or(0, |pids| pids.max(1)),
        });
        let (code, file_name, args, mode) = match &self.program {
            Program::Command(argv) => {
                let exec = Exec {
                    argv: argv.iter().map(|argument| bytes(argument)).collect(),
                    env: root.env().into_iter().chain(env).collect(),
                    directory: directory.unwrap_or_default(),
                    user: self.user.as_ref().unwrap_or(&root.settings.user).clone(),
                    stdin: self.stdin,
                    limits,
                    terminal: self.terminal.map(Into::into),
                    announce: self.announce,
                    ..Exec::default()
                };
                return Request::Exec(id, exec);
            }
            Program::Code(code) => (code.as_bytes(), Vec::new(), &[][..], CellMode::Notebook),
            Program::Script { name, source, args } => (
                &source[..],
                bytes(name.as_os_str()),
                &args[..],
                CellMode::Script,
            ),
        };
        let cell = Cell {
            code: code.to_vec(),
            env: env.collect(),
            directory: directory.unwrap_or_default(),
            user: self.user.clone().unwrap_or_default(),
            stdin: self.stdin,
            limits,
            file_name,
            mode: mode.into(),
            last: self.last,
            args: args.iter().map(|argument| bytes(argument)).collect(),
            context: Some(self.context_in(root).on_the_wire()),
        };
        Request::Cell(id, cell)
    }
}

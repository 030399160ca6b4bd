//! What to run in a sandbox.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keiki_protocol::{Cell, CellMode, Exec, JobId, Limits, Request};

use crate::template::Root;

/// A command, or code for the warm interpreter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Program {
    /// A program, looked up in the guest's `PATH`, and its arguments.
    Command(Vec<OsString>),
    /// A cell, as in a notebook: its variables stay, and its last expression is its value.
    Code(String),
    /// The bytes of a Python file.
    Script {
        /// Its name in tracebacks, and its `__file__`.
        name: PathBuf,
        /// Its contents.
        source: Vec<u8>,
    },
}

/// A program and its circumstances.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// What to run.
    pub program: Program,
    /// Variables to add to the template's.
    pub env: Vec<(OsString, OsString)>,
    /// The working directory, if not the workspace. A relative one starts there.
    pub directory: Option<PathBuf>,
    /// `USER` or `USER:GROUP`, by name or number, if not the template's.
    pub user: Option<String>,
    /// Whether input will be [written](crate::Sandbox::write_input). If not, it reads `/dev/null`.
    pub stdin: bool,
    /// How long it may run.
    pub timeout: Option<Duration>,
    /// How much memory it may use. For code, the interpreter's own counts too.
    pub memory_bytes: Option<u64>,
    /// How many processes and threads it may have.
    pub pids: Option<u32>,
    /// Whether no more code will follow, so that the interpreter should join its threads, run its
    /// exit handlers and flush its files.
    pub last: bool,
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
            timeout: None,
            memory_bytes: None,
            pids: None,
            last: false,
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

    /// For a guest whose `workspace` may have been moved.
    pub(crate) fn request(
        &self,
        id: JobId,
        root: &Root,
        workspace: Option<&Path>,
    ) -> Request<'static> {
        let bytes = |text: &OsStr| text.as_bytes().to_vec();
        let env = (self.env.iter())
            .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat());
        let directory = match (workspace, &self.directory) {
            (Some(workspace), Some(directory)) => Some(bytes(workspace.join(directory).as_ref())),
            (path, directory) => path.or(directory.as_deref()).map(|it| bytes(it.as_ref())),
        };
        // On the wire, zero is no limit.
        let limits = Some(Limits {
            timeout_ms: (self.timeout)
                .map_or(0, |t| t.as_millis().clamp(1, u64::MAX.into()) as u64),
            memory_bytes: self.memory_bytes.map_or(0, |bytes| bytes.max(1)),
            pids: self.pids.map_or(0, |pids| pids.max(1)),
        });
        let (code, file_name, mode) = match &self.program {
            Program::Command(argv) => {
                let base = root.env.iter().map(|entry| entry.clone().into_bytes());
                let exec = Exec {
                    argv: argv.iter().map(|argument| bytes(argument)).collect(),
                    env: base.chain(env).collect(),
                    directory: directory.unwrap_or_default(),
                    user: self.user.as_ref().unwrap_or(&root.user).clone(),
                    stdin: self.stdin,
                    limits,
                };
                return Request::Exec(id, exec);
            }
            Program::Code(code) => (code.as_bytes(), Vec::new(), CellMode::Notebook),
            Program::Script { name, source } => {
                (&source[..], bytes(name.as_os_str()), CellMode::Script)
            }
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
            args: Vec::new(),
        };
        Request::Cell(id, cell)
    }
}

//! Finds and runs the system's programs.

use std::collections::VecDeque;
use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::job::CANCEL_LATENCY;
use crate::process_group::ProcessGroup;
use crate::{Error, IoContext, Job};

/// How much of a failed tool's output goes into the error.
const LAST_LINES: usize = 20;
/// How often to look for the exit of a tool that has closed its output, and so is about to end.
const EXIT_POLL: Duration = Duration::from_millis(2);

/// A program of the system, and the Debian package that provides it.
#[derive(Clone, Copy, Debug)]
pub struct Tool {
    program: &'static str,
    package: &'static str,
}

impl Tool {
    /// Names a program and its package.
    pub const fn new(program: &'static str, package: &'static str) -> Self {
        Self { program, package }
    }

    /// Looks for the program on `PATH`. Builds do this for all their tools before they start.
    pub fn find(self) -> Result<PathBuf, Error> {
        env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .map(|directory| directory.join(self.program))
            .find(|path| is_executable(path))
            .ok_or(Error::Missing {
                what: self.program,
                package: self.package,
            })
    }

    /// Prepares to run the program, with no input.
    pub fn call(self) -> Call {
        let mut command = Command::new(self.program);
        command.stdin(Stdio::null()).env("LC_ALL", "C");
        Call {
            tool: self,
            command,
            stdout: None,
        }
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// One run of a [`Tool`]. However it ends, no process that the tool started is left.
#[derive(Debug)]
#[must_use]
pub struct Call {
    tool: Tool,
    command: Command,
    stdout: Option<File>,
}

impl Call {
    /// Adds an argument.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Withholds the whole environment but `PATH`, for a tool that variables would mislead.
    pub fn isolated(mut self) -> Self {
        self.command.env_clear();
        self.env("PATH", env::var_os("PATH").unwrap_or_default())
    }

    /// Sets the working directory.
    pub fn dir(mut self, directory: &Path) -> Self {
        self.command.current_dir(directory);
        self
    }

    /// Reads standard input from a file.
    pub fn stdin(mut self, file: File) -> Self {
        self.command.stdin(file);
        self
    }

    /// Writes standard output to a file, and not to the log.
    pub fn stdout(mut self, file: File) -> Self {
        self.stdout = Some(file);
        self
    }

    /// Runs the tool to its end.
    pub fn run(self, job: &Job<'_>) -> Result<(), Error> {
        self.watch(job, |_| {})
    }

    /// Runs the tool and returns its standard output.
    pub fn output(self, job: &Job<'_>) -> Result<Vec<u8>, Error> {
        let directory = env::temp_dir();
        let mut file = tempfile::tempfile_in(&directory).cannot("write to", &directory)?;
        self.stdout(file.try_clone().cannot("write to", &directory)?)
            .run(job)?;
        let mut output = Vec::new();
        file.rewind()
            .and_then(|()| file.read_to_end(&mut output))
            .cannot("read a temporary file in", &directory)?;
        Ok(output)
    }

    /// Runs the tool, showing `on_line` each line of its log.
    pub fn watch(self, job: &Job<'_>, mut on_line: impl FnMut(&str)) -> Result<(), Error> {
        job.check()?;
        self.tool.find()?;
        let program = self.tool.program;
        let mut group = ProcessGroup::new().cannot("start", "/bin/sh")?;
        let (child, log) = self.start(&mut group).cannot("start", program)?;

        let mut last_lines = VecDeque::new();
        let status = follow(child, &log, job, |line| {
            on_line(&line);
            if last_lines.len() == LAST_LINES {
                last_lines.pop_front();
            }
            last_lines.push_back(format!("  {line}"));
        })?
        .cannot("wait for", program)?;

        if status.success() {
            return Ok(());
        }
        Err(Error::ToolFailed {
            program,
            status,
            last_lines: Vec::from(last_lines).join("\n"),
        })
    }

    fn start(mut self, group: &mut ProcessGroup) -> io::Result<(&mut Child, Receiver<String>)> {
        let (reader, writer) = io::pipe()?;
        match self.stdout {
            Some(file) => self.command.stdout(file),
            None => self.command.stdout(writer.try_clone()?),
        };
        self.command.stderr(writer);
        Ok((group.spawn(self.command)?, lines_of(reader)?))
    }
}

/// Reads a pipe on a thread, which ends when the last writer does.
fn lines_of(pipe: PipeReader) -> io::Result<Receiver<String>> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        BufReader::new(pipe)
            .split(b'\n')
            .map_while(Result::ok)
            .try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
    })?;
    Ok(receiver)
}

/// Passes on the log's lines until the child exits, or fails if the job is cancelled first.
fn follow(
    child: &mut Child,
    log: &Receiver<String>,
    job: &Job<'_>,
    mut on_line: impl FnMut(String),
) -> Result<io::Result<ExitStatus>, Error> {
    loop {
        job.check()?;
        match log.recv_timeout(CANCEL_LATENCY) {
            Ok(line) => {
                on_line(line);
                continue;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => thread::sleep(EXIT_POLL),
        }
        // The log may never close: a stray descendant can hold it open.
        if let Some(status) = child.try_wait().transpose() {
            while let Ok(line) = log.recv_timeout(CANCEL_LATENCY) {
                job.check()?;
                on_line(line);
            }
            return Ok(status);
        }
    }
}

//! The payloads of control frames, as Protocol Buffers messages.
//!
//! Fields may be added but never renumbered: saved machines hold old guests. An enumeration is
//! stored as an `i32`; read it with the method of the same name, and set it with `.into()`.

use prost::{Enumeration, Message};

/// Opens a connection.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Hello {
    /// The newest version that the host speaks.
    #[prost(uint32, tag = "1")]
    pub version: u32,
}

/// Answers [`Hello`].
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Welcome {
    /// The version that both sides now speak: the lower of their newest.
    #[prost(uint32, tag = "1")]
    pub version: u32,
    /// The release of the guest's init, for people to read.
    #[prost(string, tag = "2")]
    pub release: String,
    /// The ids of the jobs that have not reported their end. All are detached.
    #[prost(uint32, repeated, tag = "3")]
    pub jobs: Vec<u32>,
    /// Whether the guest is waiting for a [`Thaw`].
    #[prost(bool, tag = "4")]
    pub frozen: bool,
}

/// Says that the machine can be saved. The guest sends nothing more of its own until [`Thaw`].
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Frozen {
    /// The ids of the jobs that have not reported their end.
    #[prost(uint32, repeated, tag = "1")]
    pub jobs: Vec<u32>,
}

/// Gives the guest the time, entropy and its identity, and then lets its jobs run.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Thaw {
    /// Nanoseconds since 1970 UTC. Zero leaves the clock alone.
    #[prost(fixed64, tag = "1")]
    pub unix_nanos: u64,
    /// At least [`MIN_ENTROPY_BYTES`](crate::MIN_ENTROPY_BYTES) that no other machine is given.
    #[prost(bytes = "vec", tag = "2")]
    pub entropy: Vec<u8>,
    /// What later jobs find in `KEIKI_SANDBOX_ID`. Empty leaves it as it was.
    #[prost(string, tag = "3")]
    pub sandbox_id: String,
    /// Whether this machine is a copy of the one that froze. If so, its jobs are detached.
    #[prost(bool, tag = "4")]
    pub copy: bool,
}

/// Has the guest check its cached names and attributes with the host before it next uses them.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Refresh {
    /// Whether it should also send the host what has been written to shared mappings.
    #[prost(bool, tag = "1")]
    pub flush: bool,
}

/// Says where the workspace and the data sets are to appear.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Arrange {
    /// An absolute path to move the workspace to. Empty leaves it where it is.
    #[prost(bytes = "vec", tag = "1")]
    pub workspace: Vec<u8>,
    /// What to mount after that, in order.
    #[prost(message, repeated, tag = "2")]
    pub mounts: Vec<Mount>,
}

/// A directory of the workspace's file system that is to appear elsewhere, read-only.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Mount {
    /// Its name in the workspace's root.
    #[prost(bytes = "vec", tag = "1")]
    pub name: Vec<u8>,
    /// The absolute path at which it appears.
    #[prost(bytes = "vec", tag = "2")]
    pub path: Vec<u8>,
}

/// Says that a request had no effect.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Refusal {
    /// The [`Kind`](crate::Kind) of the request.
    #[prost(uint32, tag = "1")]
    pub kind: u32,
    /// The reason, for people to read.
    #[prost(string, tag = "2")]
    pub message: String,
}

/// Bounds on a job and its descendants. Zero means no limit.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Limits {
    /// How long the job may run, not counting time spent frozen.
    #[prost(uint64, tag = "1")]
    pub timeout_ms: u64,
    /// How much memory it may hold.
    #[prost(uint64, tag = "2")]
    pub memory_bytes: u64,
    /// How many processes and threads it may have at once.
    #[prost(uint32, tag = "3")]
    pub pids: u32,
}

/// Runs a program.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Exec {
    /// The program, looked up in the job's `PATH`, and its arguments.
    #[prost(bytes = "vec", repeated, tag = "1")]
    pub argv: Vec<Vec<u8>>,
    /// `NAME=VALUE` entries, laid over the defaults. The last one of a name wins.
    #[prost(bytes = "vec", repeated, tag = "2")]
    pub env: Vec<Vec<u8>>,
    /// The working directory. Empty means `/workspace`, and a relative path starts there.
    #[prost(bytes = "vec", tag = "3")]
    pub directory: Vec<u8>,
    /// `USER` or `USER:GROUP`, each a name or a number. Empty means root.
    #[prost(string, tag = "4")]
    pub user: String,
    /// Whether the host will send input. If not, the job reads `/dev/null`.
    #[prost(bool, tag = "5")]
    pub stdin: bool,
    /// Bounds on the job.
    #[prost(message, optional, tag = "6")]
    pub limits: Option<Limits>,
    /// Gives the job a terminal of this size as its input and both its outputs.
    #[prost(message, optional, tag = "7")]
    pub terminal: Option<Window>,
    /// Whether it starts in the background, as after `Detach`.
    #[prost(bool, tag = "8")]
    pub background: bool,
    /// Whether it gets the variables that lead programs to the certificates of
    /// [`Network`](crate::Network). An interpreter always does.
    #[prost(bool, tag = "9")]
    pub trust: bool,
    /// Whether its first frame is [`Started`].
    #[prost(bool, tag = "10")]
    pub announce: bool,
}

/// Says that a program is running.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Started {
    /// The id of its first process.
    #[prost(uint32, tag = "1")]
    pub pid: u32,
}

/// The size of a terminal.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Window {
    /// Its height.
    #[prost(uint32, tag = "1")]
    pub rows: u32,
    /// Its width.
    #[prost(uint32, tag = "2")]
    pub columns: u32,
}

/// What an interpreter runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Language {
    /// Python 3.9 or later.
    Python = 0,
    /// JavaScript, under Node.js 18 or later.
    JavaScript = 1,
}

/// Names an interpreter and its variables.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Context {
    /// A [`Language`].
    #[prost(enumeration = "Language", tag = "1")]
    pub language: i32,
    /// Empty for the one that [`StartInterpreter`] starts.
    #[prost(string, tag = "2")]
    pub name: String,
}

/// Starts a language's unnamed context, as a job that exits with 0 once it is warm.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct StartInterpreter {
    /// The interpreter and its options, such as `["python3"]`. The guest appends its driver.
    #[prost(bytes = "vec", repeated, tag = "1")]
    pub argv: Vec<Vec<u8>>,
    /// As in [`Exec`].
    #[prost(bytes = "vec", repeated, tag = "2")]
    pub env: Vec<Vec<u8>>,
    /// Where the warm interpreter waits, as in [`Exec`]. Cells that name the same save a `chdir`.
    #[prost(bytes = "vec", tag = "3")]
    pub directory: Vec<u8>,
    /// As in [`Exec`].
    #[prost(string, tag = "4")]
    pub user: String,
    /// The modules to import ahead of any cell.
    #[prost(string, repeated, tag = "5")]
    pub preload: Vec<String>,
    /// Bounds on the start.
    #[prost(message, optional, tag = "6")]
    pub limits: Option<Limits>,
    /// A throwaway cell to run after the imports, so that what it sets up is in the snapshot.
    #[prost(string, tag = "7")]
    pub rehearsal: String,
    /// A [`Language`].
    #[prost(enumeration = "Language", tag = "8")]
    pub language: i32,
    /// Whether to start nothing yet, and only say how to start it for the first cell.
    #[prost(bool, tag = "9")]
    pub lazy: bool,
}

/// How a cell's code is read and run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum CellMode {
    /// UTF-8 text whose last expression is shown.
    Notebook = 0,
    /// The bytes of a file, run as `python FILE` would.
    Script = 1,
}

/// Runs code in a context, after the cells that were sent to that before it.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Cell {
    /// The source.
    #[prost(bytes = "vec", tag = "1")]
    pub code: Vec<u8>,
    /// `NAME=VALUE` entries, laid over the interpreter's own environment.
    #[prost(bytes = "vec", repeated, tag = "2")]
    pub env: Vec<Vec<u8>>,
    /// As in [`Exec`]. It is entered only if the previous cell named another.
    #[prost(bytes = "vec", tag = "3")]
    pub directory: Vec<u8>,
    /// As in [`Exec`], but empty means the interpreter's user. Another user gets a new interpreter.
    #[prost(string, tag = "4")]
    pub user: String,
    /// Whether the host will send input. If not, the cell reads `/dev/null`.
    #[prost(bool, tag = "5")]
    pub stdin: bool,
    /// Bounds on the interpreter from this cell until the next.
    #[prost(message, optional, tag = "6")]
    pub limits: Option<Limits>,
    /// The name in tracebacks, and a script's `__file__`. Empty means `<cell N>`.
    #[prost(bytes = "vec", tag = "7")]
    pub file_name: Vec<u8>,
    /// A [`CellMode`].
    #[prost(enumeration = "CellMode", tag = "8")]
    pub mode: i32,
    /// Whether no cell will follow: threads are joined, exit handlers run and files are flushed.
    #[prost(bool, tag = "9")]
    pub last: bool,
    /// A script's `sys.argv[1:]`.
    #[prost(bytes = "vec", repeated, tag = "10")]
    pub args: Vec<Vec<u8>>,
    /// Where it runs. A context that does not exist is started.
    #[prost(message, optional, tag = "11")]
    pub context: Option<Context>,
}

/// Signals a job's process group.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Signal {
    /// Linux's number for the signal.
    #[prost(uint32, tag = "1")]
    pub number: u32,
}

/// One of a job's byte streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Stream {
    /// Standard input.
    Stdin = 0,
    /// Standard output.
    Stdout = 1,
    /// Standard error.
    Stderr = 2,
    /// A cell's values and errors, one JSON object a line.
    Results = 3,
}

/// Lets the other side send more on one stream.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Credit {
    /// A [`Stream`].
    #[prost(enumeration = "Stream", tag = "1")]
    pub stream: i32,
    /// How many bytes more.
    #[prost(uint32, tag = "2")]
    pub bytes: u32,
}

impl Credit {
    /// Credit for `bytes` more on `stream`.
    pub fn new(stream: Stream, bytes: u32) -> Self {
        Self {
            stream: stream.into(),
            bytes,
        }
    }
}

/// What ended a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Reason {
    /// It finished.
    Exited = 0,
    /// A signal killed it.
    Signal = 1,
    /// It ran out of time.
    Timeout = 2,
    /// It ran out of memory.
    Oom = 3,
}

/// The last frame of a job that started.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Exit {
    /// A [`Reason`].
    #[prost(enumeration = "Reason", tag = "1")]
    pub reason: i32,
    /// The exit code, if the job ended by itself.
    #[prost(uint32, tag = "2")]
    pub code: u32,
    /// The signal that killed it, or zero.
    #[prost(uint32, tag = "3")]
    pub signal: u32,
    /// Whether a cell's interpreter has ended with it.
    #[prost(bool, tag = "4")]
    pub interpreter_ended: bool,
    /// Whether a cell's interpreter had died since the last, so that this ran in a new one.
    #[prost(bool, tag = "5")]
    pub interpreter_restarted: bool,
}

impl Exit {
    /// The status that a shell would give: the code, 128 plus the signal, or 124 for a timeout.
    pub fn status(&self) -> u8 {
        let status = match (self.reason(), self.signal) {
            (Reason::Timeout, _) => 124,
            (_, 0) => self.code,
            (_, signal) => signal.saturating_add(128),
        };
        u8::try_from(status).unwrap_or(u8::MAX)
    }
}

/// Why a job could not start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum FailureClass {
    /// Its user, directory, environment or limits could not be set up.
    Setup = 0,
    /// Its program exists but cannot be executed.
    NotExecutable = 1,
    /// Its program does not exist.
    NotFound = 2,
}

/// The last frame of a job that did not start.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Failure {
    /// A [`FailureClass`].
    #[prost(enumeration = "FailureClass", tag = "1")]
    pub class: i32,
    /// What went wrong, for people to read.
    #[prost(string, tag = "2")]
    pub message: String,
}

impl Failure {
    /// The status that `docker run` would give: 125, 126 or 127.
    pub fn status(&self) -> u8 {
        match self.class() {
            FailureClass::Setup => 125,
            FailureClass::NotExecutable => 126,
            FailureClass::NotFound => 127,
        }
    }
}

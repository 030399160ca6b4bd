//! The messages of the control port.
//!
//! The agent sends [`Report::Ready`] and is answered with one [`Launch`], then any number of
//! [`Order`]s. Paths travel as `OsString`s, since serde refuses a `PathBuf` that is not UTF-8.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Above the kernel's own limit on a program's arguments and environment.
const MAX_MESSAGE_BYTES: u32 = 16 << 20;

/// The rows and columns of each of standard input, output and error that is a terminal outside.
pub type Terminals = [Option<(u16, u16)>; 3];

/// The program to run, and the surroundings to give it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The outer machine's time, since the Unix epoch.
    pub now: Duration,
    /// A path, or a name to look up in the `PATH` of `env`.
    pub program: OsString,
    /// The arguments after the program's name.
    pub args: Vec<OsString>,
    /// The whole environment, apart from what the agent adds.
    pub env: Vec<(OsString, OsString)>,
    /// The working directory.
    pub directory: OsString,
    /// The permission bits that new files lack.
    pub umask: u32,
    /// Canonical paths of the writable directories, none of them inside another.
    pub writable: Vec<OsString>,
    /// Where the outer process listens.
    pub listeners: Vec<SocketAddr>,
    /// The outer process does [errands](crate::errands).
    pub errands: bool,
    /// The program has the outer process's standard input, and not /dev/null.
    pub stdin: bool,
    /// The terminals, as they are at the start.
    pub terminals: Terminals,
    /// Output and error lead to the same file, so they share one pipe and keep their order.
    pub merge_outputs: bool,
}

/// What the agent is told while the program runs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Deliver this.
    Signal(Signal),
    /// The terminals now have these sizes.
    Resize(Terminals),
    /// Do nothing. It is sent for the interrupt that announces it.
    Nudge,
}

/// A signal for the program.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Signal {
    /// The signal's number.
    pub number: i32,
    /// It came from a terminal, which signals a whole process group.
    pub to_group: bool,
}

/// What the agent has to say.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The emulated host has booted.
    Ready,
    /// The program runs.
    Started,
    /// The program could not be executed, with this `errno`.
    CannotExecute(i32),
    /// The program ended with this wait status, and its files are written. Output may follow.
    Ended(i32),
    /// The agent could not do its work.
    Failed(String),
}

/// Writes one message: its length, then its body.
pub fn send(mut port: impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    port.write_all(&[&length.to_le_bytes(), body.as_slice()].concat())
}

/// Reads one message that [`send`] wrote.
pub fn receive<T: DeserializeOwned>(mut port: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    port.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length);
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::other(format!("a message of {length} bytes")));
    }
    let mut body = vec![0; length as usize];
    port.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

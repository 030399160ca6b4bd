//! What the agent tells every process of the emulated host about the outside.
//!
//! Unlike the environment, a fact can change while the program runs. Each is a pair of numbers,
//! kept as the text of a symbolic link, which is read in one step and is subject to no umask.

use std::fmt::Display;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fs, io};

/// Where the facts are. Only the emulated host has it.
pub const DIRECTORY: &str = "/dev/keiki-outside";

/// The subject of a fact.
#[derive(Clone, Copy, Debug)]
pub enum Fact<'a> {
    /// The rows and columns of the terminal that the pipe of this
    /// [`file_identity`](crate::file_identity) leads to.
    Terminal(&'a str),
    /// The agent's descriptor for the listener of this index, and the socket's inode.
    Listener(usize),
    /// The address and the port to which [errands](crate::errands) go.
    Errands,
}

impl Fact<'_> {
    /// Sets or replaces the fact. One thread at a time may do so.
    pub fn publish(self, (first, second): (impl Display, impl Display)) -> io::Result<()> {
        let draft = Path::new(DIRECTORY).join("draft");
        symlink(format!("{first} {second}"), &draft)?;
        fs::rename(draft, self.path())
    }

    /// The fact, if there is one.
    pub fn read<A: FromStr, B: FromStr>(self) -> Option<(A, B)> {
        let text = fs::read_link(self.path()).ok()?;
        let (first, second) = text.to_str()?.split_once(' ')?;
        Some((first.parse().ok()?, second.parse().ok()?))
    }

    fn path(self) -> PathBuf {
        Path::new(DIRECTORY).join(match self {
            Self::Terminal(pipe) => format!("terminal-{pipe}"),
            Self::Listener(index) => format!("listener-{index}"),
            Self::Errands => "errands".into(),
        })
    }
}

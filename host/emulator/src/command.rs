//! A program to run in the emulated host, and the machine to run it on.

use std::ffi::OsString;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs, io};

use crate::qemu::MAX_WRITABLE;
use crate::{Error, Outside};

/// What [`Emulator::run`](crate::Emulator::run) runs. Start from [`Command::new`].
#[derive(Clone, Debug)]
pub struct Command {
    /// A path, or a name to look up in `PATH`.
    pub program: PathBuf,
    /// The arguments after the program's name.
    pub args: Vec<OsString>,
    /// The whole environment. `TMPDIR` and `XDG_RUNTIME_DIR` are replaced.
    pub env: Vec<(OsString, OsString)>,
    /// The working directory. It is read-only unless `writable` covers it.
    pub directory: PathBuf,
    /// Existing directories in which the program's writes reach this machine.
    pub writable: Vec<PathBuf>,
    /// Whether the program has this process's standard input, or else `/dev/null`. Input is read
    /// ahead, so turn this off for a program that wants none, or others lose what was theirs.
    pub stdin: bool,
    /// Their connections go to the program's [`listener`](crate::listener) of the same index, up
    /// to [`MAX_CONNECTIONS`](crate::MAX_CONNECTIONS) at once. A run leaves them non-blocking.
    pub listeners: Vec<Arc<TcpListener>>,
    /// Lets the program reach this machine's network, by [errands](crate::run_errand).
    pub outside: Option<Outside>,
    /// The emulated host's RAM. Only what it touches costs this machine anything.
    pub memory_mib: u32,
    /// The emulated host's processors. With more than one, its kernel can crash.
    pub cpus: u32,
    /// How time passes inside.
    pub clock: Clock,
    /// Whether the processor says that `rep movsb` and `rep stosb` are quick, as real ones do.
    /// QEMU runs them a byte at a time, so it is slower with this. Benchmarks want it all the same.
    pub fast_strings: bool,
}

/// How time passes in the emulated host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Clock {
    /// As it does outside.
    #[default]
    Ordinary,
    /// One nanosecond for each instruction, however busy this machine is. It allows one processor.
    Instructions,
}

impl Command {
    /// `program` with this process's environment, directory and input, 4 GiB, one processor, and
    /// nowhere to write but its temporary directory.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self {
            program: program.into(),
            args: Vec::new(),
            env: env::vars_os().collect(),
            directory: PathBuf::from("."),
            writable: Vec::new(),
            stdin: true,
            listeners: Vec::new(),
            outside: None,
            memory_mib: 4096,
            cpus: 1,
            clock: Clock::Ordinary,
            fast_strings: false,
        }
    }

    /// The same command with canonical directories, and no writable one inside another.
    pub(crate) fn resolved(&self) -> Result<Self, Error> {
        if self.clock == Clock::Instructions && self.cpus != 1 {
            return Err(Error::CountingNeedsOneCpu);
        }
        let mut writable: Vec<_> = self
            .writable
            .iter()
            .map(resolve)
            .collect::<Result<_, _>>()?;
        // Paths sort by component, so a directory comes right before all that it holds.
        writable.sort();
        writable.dedup_by(|later, kept| later.starts_with(kept));
        if writable.len() > MAX_WRITABLE {
            return Err(Error::TooManyWritable(writable.len()));
        }
        Ok(Self {
            directory: resolve(&self.directory)?,
            writable,
            ..self.clone()
        })
    }
}

fn resolve(path: &PathBuf) -> Result<PathBuf, Error> {
    let source = match fs::canonicalize(path) {
        Ok(directory) if directory.is_dir() => return Ok(directory),
        Ok(_) => io::ErrorKind::NotADirectory.into(),
        Err(error) => error,
    };
    let path = path.clone();
    Err(Error::Directory { path, source })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn writable(paths: impl Into<Vec<PathBuf>>) -> Result<Vec<PathBuf>, Error> {
        let mut command = Command::new("true");
        command.writable = paths.into();
        Ok(command.resolved()?.writable)
    }

    #[test]
    fn nested_repeated_and_linked_directories_are_shared_once() {
        let top = tempfile::tempdir().unwrap();
        let path = |name| top.path().canonicalize().unwrap().join(name);
        fs::create_dir_all(path("a/b")).unwrap();
        fs::create_dir(path("a b")).unwrap();
        std::os::unix::fs::symlink("a", path("link")).unwrap();
        let shared = writable(["a/b", "a b", "link", "a", "a/b/.."].map(path)).unwrap();
        assert_eq!(shared, ["a", "a b"].map(path));
    }

    #[test]
    fn what_is_no_directory_is_refused_by_name() {
        for path in ["/no/such/directory", "/dev/null"] {
            let error = writable([path.into()]).unwrap_err();
            assert!(error.to_string().contains(path));
        }
    }
}

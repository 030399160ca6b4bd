//! Relays this process's standard input, and lets go of it when the program has ended.
//!
//! The danger is a read that blocks because another reader was quicker: it would outlive the run,
//! and take what was meant for somebody else.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use keiki_emulator_agent::relay;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::signals::spawn;

/// How often a background job looks whether it has been given the terminal.
const FOREGROUND_POLL_INTERVAL: Duration = Duration::from_millis(100);

const PTMX_DEVICE: u64 = libc::makedev(5, 2);

/// Held from seeing that there is input to reading it, so that runs do not race each other.
static TURN: Mutex<()> = Mutex::new(());

/// Sends standard input to a port until it is dropped.
pub(crate) struct InputRelay {
    port: Arc<UnixStream>,
    /// The thread, if it can be waited for: another process can make a blocking read last for ever.
    thread: Option<JoinHandle<()>>,
}

impl InputRelay {
    pub(crate) fn start(port: Arc<UnixStream>) -> io::Result<Self> {
        let input = Input::open();
        let never_blocks = matches!(input, Input::Terminal(_));
        let sink = port.clone();
        let thread = spawn(move || drop(relay::send(input, &*sink)))?;
        Ok(Self {
            port,
            thread: never_blocks.then_some(thread),
        })
    }
}

impl Drop for InputRelay {
    fn drop(&mut self) {
        // The thread looks at the port before each read.
        let _ = self.port.shutdown(Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

/// Standard input, unbuffered.
enum Input {
    /// Opened again, since making the original non-blocking would do so for the shell too.
    Terminal(File),
    Shared(io::Stdin),
}

impl Input {
    fn open() -> Self {
        let reopen = || {
            let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
            let mut options = File::options();
            options.read(true).custom_flags(flags);
            options.open("/proc/self/fd/0").ok()
        };
        // Opening a pty's master again would make a new pty.
        let is_master = rustix::fs::fstat(io::stdin()).is_ok_and(|it| it.st_rdev == PTMX_DEVICE);
        let terminal = (io::stdin().is_terminal() && !is_master)
            .then(reopen)
            .flatten();
        terminal.map_or_else(|| Self::Shared(io::stdin()), Self::Terminal)
    }

    fn read_if_ready(&self, buffer: &mut [u8]) -> Result<usize, Errno> {
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let at_once = Timespec::default();
        match poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&at_once))? {
            0 => Err(Errno::AGAIN),
            _ => rustix::io::read(self, buffer),
        }
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.read_if_ready(buffer) {
            // While we are a background job, a terminal has nothing for us.
            Err(Errno::IO) if self.as_fd().is_terminal() => {
                thread::sleep(FOREGROUND_POLL_INTERVAL);
                Err(io::ErrorKind::WouldBlock.into())
            }
            outcome => Ok(outcome?),
        }
    }
}

impl AsFd for Input {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Terminal(file) => file.as_fd(),
            Self::Shared(stdin) => stdin.as_fd(),
        }
    }
}

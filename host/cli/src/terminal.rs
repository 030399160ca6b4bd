//! The caller's terminal, while a job in the guest has the use of it.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use keiki_emulator::{is_terminal, window_size};
use keiki_sandbox::Terminal;
use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::consts::SIGWINCH;

const USUAL_SIZE: (u16, u16) = (24, 80);

static IS_RAW: AtomicBool = AtomicBool::new(false);

/// What ends a line of keiki's own on standard error.
pub(crate) fn line_end() -> &'static str {
    match IS_RAW.load(Ordering::Relaxed) && is_terminal(io::stderr()) {
        true => "\r\n",
        false => "\n",
    }
}

/// Until this is dropped, every key goes to standard input as it is typed, Ctrl-C too.
pub(crate) struct Raw(Option<Termios>);

impl Raw {
    pub(crate) fn enter() -> Self {
        // In the emulated host the input is a pipe, and the keiki outside has done this.
        let usual = termios::tcgetattr(io::stdin()).ok();
        if let Some(mut raw) = usual.clone() {
            raw.make_raw();
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw);
        }
        IS_RAW.store(is_terminal(io::stdin()), Ordering::Relaxed);
        Self(usual)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        if let Some(usual) = &self.0 {
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, usual);
            IS_RAW.store(false, Ordering::Relaxed);
        }
    }
}

/// Whether standard input is something other than a terminal or `/dev/null`.
pub(crate) fn is_piped() -> bool {
    let is_null =
        rustix::fs::fstat(io::stdin()).is_ok_and(|it| it.st_rdev == rustix::fs::makedev(1, 3));
    !is_null && !is_terminal(io::stdin())
}

pub(crate) fn size() -> Terminal {
    let known = window_size(io::stdin()).or_else(|| window_size(io::stdout()));
    let (rows, columns) = known
        .filter(|it| it.0 > 0 && it.1 > 0)
        .unwrap_or(USUAL_SIZE);
    Terminal { rows, columns }
}

/// Becomes readable when the window changes its size.
pub(crate) struct Resizes(UnixStream);

impl Resizes {
    pub(crate) fn catch() -> io::Result<Self> {
        let (bell, ringer) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        signal_hook::low_level::pipe::register(SIGWINCH, ringer)?;
        Ok(Self(bell))
    }

    pub(crate) fn take(&self) -> Option<Terminal> {
        (&self.0).read(&mut [0; 64]).ok().map(|_| size())
    }
}

impl AsFd for Resizes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

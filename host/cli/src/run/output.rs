//! Writing to a reader that may be slow, or may never read again.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::signals::Signals;

/// How long a reader may stall once keiki has been asked to stop.
const PATIENCE: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};

/// Writes without a buffer. It fails with `TimedOut` if the reader stalls after a signal.
pub(super) fn write_all(output: impl AsFd, mut bytes: &[u8], signals: &Signals) -> io::Result<()> {
    while !bytes.is_empty() {
        wait_for_room(&output, signals)?;
        // A pipe with room takes this much without blocking.
        match rustix::io::write(&output, bytes.get(..libc::PIPE_BUF).unwrap_or(bytes)) {
            Ok(written) => bytes = bytes.split_at(written).1,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn wait_for_room(output: impl AsFd, signals: &Signals) -> io::Result<()> {
    loop {
        let bell = signals.bell().filter(|_| signals.status().is_none());
        let mut watched = vec![PollFd::new(&output, PollFlags::OUT)];
        watched.extend(bell.map(|bell| PollFd::from_borrowed_fd(bell, PollFlags::IN)));
        if poll(&mut watched, bell.is_none().then_some(&PATIENCE)) == Ok(0) {
            return Err(ErrorKind::TimedOut.into());
        }
        if watched.first().is_some_and(|it| !it.revents().is_empty()) {
            return Ok(());
        }
    }
}

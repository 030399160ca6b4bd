//! Bytes on their way to a descriptor that may not take them all at once.

use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;

use crate::poller::Poller;

/// An emptied buffer that has grown past this is given back.
const KEPT_BYTES: usize = 2 << 20;

/// A queue of bytes that are contiguous in memory.
#[derive(Default)]
pub(crate) struct Backlog {
    bytes: Vec<u8>,
    taken: usize,
}

impl Backlog {
    /// The buffer, to append to.
    pub(crate) fn tail(&mut self) -> &mut Vec<u8> {
        if self.taken > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.taken));
        }
        &mut self.bytes
    }

    pub(crate) fn pending(&self) -> &[u8] {
        self.bytes.get(self.taken..).unwrap_or_default()
    }

    pub(crate) fn consume(&mut self, count: usize) {
        self.taken = self.taken.saturating_add(count);
        if self.taken >= self.bytes.len() {
            self.taken = 0;
            self.bytes.clear();
            self.bytes.shrink_to(KEPT_BYTES);
        }
    }
}

/// Gathers what one turn of the loop has to say, so that it leaves in one write.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) backlog: Backlog,
    is_blocked: bool,
}

impl Outbox {
    /// Whether the last flush left something behind.
    pub(crate) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Writes what `fd` will take, and has `poller` wake the loop when it will take more.
    ///
    /// A closed peer gives an error and no SIGPIPE, because PID 1 gets no signal by default.
    pub(crate) fn flush(&mut self, fd: impl AsFd, poller: &mut Poller) -> io::Result<()> {
        if self.is_blocked && !poller.take_room(&fd) {
            return Ok(());
        }
        while let pending @ [_, ..] = self.backlog.pending() {
            match rustix::io::write(&fd, pending) {
                Err(Errno::AGAIN) => break,
                result => self.backlog.consume(result?),
            }
        }
        let is_blocked = !self.backlog.pending().is_empty();
        if is_blocked != self.is_blocked {
            poller.watch_room(fd, is_blocked)?;
            self.is_blocked = is_blocked;
        }
        Ok(())
    }
}

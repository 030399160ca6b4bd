//! A job's standard input, from the host's frames to a pipe.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use keiki_protocol::{Failure, WINDOW_BYTES};

use crate::error::{Context, failure};
use crate::outbox::Outbox;
use crate::poller::Poller;
use crate::process::Pipe;
use crate::terminal;

const WINDOW: usize = WINDOW_BYTES as usize;

/// Credit is returned in steps of at least this, so that short input costs no frame.
const CREDIT_STEP_BYTES: usize = WINDOW / 4;

const END_OF_FILE_KEY: u8 = 4;
const KEY_INTERVAL: Duration = Duration::from_millis(250);

/// With no pipe, input is dropped but still credited, so that the host never waits in vain.
#[derive(Default)]
pub(crate) struct Input {
    pipe: Option<OwnedFd>,
    outbox: Outbox,
    /// What this connection has sent and not had credit back for.
    uncredited: usize,
    is_ended: bool,
    /// Whether to keep what arrives before there is a pipe.
    is_expected: bool,
    is_terminal: bool,
    /// A terminal cannot be half closed, so its end is typed. A program that changes modes loses
    /// that key, so it is typed again at this time, if all has been read by then.
    pub(crate) next_key: Option<Instant>,
}

impl Input {
    /// Makes the pipe, and returns the end that the job reads.
    pub(crate) fn open(&mut self, poller: &mut Poller) -> Result<OwnedFd, Failure> {
        let Pipe { ours, theirs } = Pipe::to_job(poller).or_fail("make a pipe")?;
        self.pipe = Some(ours);
        Ok(theirs)
    }

    pub(crate) fn open_terminal(&mut self, master: OwnedFd) {
        (self.pipe, self.is_terminal) = (Some(master), true);
    }

    /// Keeps the input until [`Self::connect`] says where it goes.
    pub(crate) fn expect(&mut self) {
        self.is_expected = true;
    }

    pub(crate) fn connect(&mut self, pipe: OwnedFd) {
        (self.pipe, self.is_expected) = (Some(pipe), false);
    }

    pub(crate) fn push(&mut self, data: &[u8]) -> Result<(), Failure> {
        if self.uncredited + data.len() > WINDOW {
            return Err(failure("the input exceeds its credit"));
        }
        self.uncredited += data.len();
        if (self.pipe.is_some() || self.is_expected) && !self.is_ended {
            self.outbox.backlog.tail().extend_from_slice(data);
        }
        Ok(())
    }

    pub(crate) fn end(&mut self) {
        self.is_ended = true;
        self.next_key = (self.is_terminal && self.pipe.is_some()).then(Instant::now);
    }

    /// A host that takes the job over starts with a full window.
    pub(crate) fn reset_credit(&mut self) {
        self.uncredited = 0;
    }

    /// Gives the job as much as it will take.
    pub(crate) fn feed(&mut self, poller: &mut Poller) {
        let Some(pipe) = &self.pipe else { return };
        if self.next_key.is_some_and(|it| it <= Instant::now()) {
            self.next_key = Some(Instant::now() + KEY_INTERVAL);
            if self.outbox.backlog.pending().is_empty() && terminal::is_drained(pipe) {
                self.outbox.backlog.tail().push(END_OF_FILE_KEY);
            }
        }
        let is_unwanted = self.outbox.flush(pipe, poller).is_err();
        if is_unwanted || (self.is_ended && !self.is_terminal && !self.outbox.is_blocked()) {
            (self.pipe, self.next_key) = (None, None);
            self.outbox = Outbox::default();
        }
    }

    /// The credit that is due to the host, if it is worth a frame.
    pub(crate) fn take_credit(&mut self) -> Option<u32> {
        let due = self
            .uncredited
            .saturating_sub(self.outbox.backlog.pending().len());
        (due >= CREDIT_STEP_BYTES).then(|| {
            self.uncredited -= due;
            due as u32
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn credit_returns_as_the_job_reads_and_the_end_follows_the_data() {
        let (mut poller, mut input) = (Poller::new().unwrap(), Input::default());
        let mut job = std::fs::File::from(input.open(&mut poller).unwrap());
        let sent: Vec<u8> = (0..WINDOW).map(|index| (index % 251) as u8).collect();
        input.push(&sent).unwrap();
        assert!(input.push(b"one byte too many").is_err());
        input.end();
        input.feed(&mut poller);
        assert_eq!(input.take_credit(), None);

        let reader = std::thread::spawn(move || {
            let mut received = Vec::new();
            job.read_to_end(&mut received).map(|_| received)
        });
        while input.pipe.is_some() {
            poller.wait(None).unwrap();
            input.feed(&mut poller);
        }
        assert!(reader.join().unwrap().unwrap() == sent);
        assert_eq!(input.take_credit(), Some(WINDOW_BYTES));
    }

    #[test]
    fn input_that_nobody_reads_is_still_credited() {
        let (mut poller, mut input) = (Poller::new().unwrap(), Input::default());
        drop(input.open(&mut poller).unwrap());
        input.push(&vec![0; WINDOW]).unwrap();
        input.feed(&mut poller);
        assert_eq!(input.take_credit(), Some(WINDOW_BYTES));
    }
}

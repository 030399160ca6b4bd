//! Remembers which descriptors are worth a system call.
//!
//! Epoll is edge-triggered here, and an edge is kept until the descriptor has been drained. So
//! holding back a job's output takes no call at all: its pipe is simply not read.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Instant;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

const EVENTS_PER_WAIT: usize = 32;

/// After one of these, a read or a write returns at once, and no further edge will come.
const CLOSED: EventFlags = EventFlags::HUP
    .union(EventFlags::RDHUP)
    .union(EventFlags::ERR);

/// What reading from a non-blocking descriptor gave.
#[derive(Debug, PartialEq)]
pub(crate) enum Received<T> {
    Some(T),
    Nothing,
    End,
}

pub(crate) struct Poller {
    epoll: OwnedFd,
    /// The edges not yet used up, by descriptor number.
    edges: Vec<EventFlags>,
    is_behind: bool,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            edges: Vec::new(),
            is_behind: false,
        })
    }

    /// Watches a non-blocking descriptor for input, until it is closed.
    pub(crate) fn watch(&mut self, fd: impl AsFd) -> io::Result<()> {
        let number = number(&fd);
        if self.edges.len() <= number {
            self.edges.resize(number + 1, EventFlags::empty());
        }
        self.forget(&fd, EventFlags::all());
        Ok(epoll::add(
            &self.epoll,
            fd,
            EventData::new_u64(number as u64),
            interest(false),
        )?)
    }

    /// Also watches for room to write, or stops. Left on, it would wake init whenever a peer read.
    pub(crate) fn watch_room(&mut self, fd: impl AsFd, wanted: bool) -> io::Result<()> {
        self.forget(&fd, EventFlags::OUT);
        let data = EventData::new_u64(number(&fd) as u64);
        Ok(epoll::modify(&self.epoll, fd, data, interest(wanted))?)
    }

    /// Sleeps until there is a new edge or `deadline` passes, unless work was left over.
    pub(crate) fn wait(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        let timeout = if std::mem::take(&mut self.is_behind) {
            Some(Timespec::default())
        } else {
            // Kernels before 5.11 count in milliseconds, as an int.
            let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
            deadline.and_then(|deadline| {
                left(deadline)
                    .min(std::time::Duration::from_hours(24))
                    .try_into()
                    .ok()
            })
        };
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_WAIT];
        let events = match epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(()),
            result => result?.0,
        };
        for event in events {
            if let Some(edges) = self.edges.get_mut(event.data.u64() as usize) {
                *edges |= event.flags;
            }
        }
        Ok(())
    }

    /// Makes the next wait return at once.
    pub(crate) fn come_back(&mut self) {
        self.is_behind = true;
    }

    /// Whether a write that blocked is worth trying again. Asking uses up the edge.
    pub(crate) fn take_room(&mut self, fd: impl AsFd) -> bool {
        let has_room = self.has(&fd, EventFlags::OUT | CLOSED);
        self.forget(fd, EventFlags::OUT);
        has_room
    }

    /// Whether `fd` may have input that has not been read.
    pub(crate) fn has_input(&self, fd: impl AsFd) -> bool {
        self.has(fd, EventFlags::IN)
    }

    /// Whether `fd` may have input. Asking uses up the edge, so the caller must drain it.
    pub(crate) fn take_input(&mut self, fd: impl AsFd) -> bool {
        let has_input = self.has(&fd, EventFlags::IN);
        self.forget(fd, EventFlags::IN);
        has_input
    }

    /// Reads once into a non-empty `buffer`, if there may be something to read.
    pub(crate) fn read<'a>(
        &mut self,
        fd: impl AsFd,
        buffer: &'a mut [MaybeUninit<u8>],
    ) -> Received<&'a [u8]> {
        if !self.has(&fd, EventFlags::IN | CLOSED) {
            return Received::Nothing;
        }
        match rustix::io::read(&fd, buffer) {
            Ok((data, rest)) => self
                .account(fd, Ok(data.len()), rest.is_empty())
                .map(|()| &*data),
            Err(error) => self
                .account(fd, Err(error.into()), false)
                .map(|()| [].as_slice()),
        }
    }

    /// Reads once into `decoder`, if there may be something to read.
    pub(crate) fn fill(
        &mut self,
        fd: impl AsFd,
        decoder: &mut keiki_protocol::Decoder,
    ) -> Received<()> {
        if !self.has(&fd, EventFlags::IN | CLOSED) {
            return Received::Nothing;
        }
        let mut is_full = false;
        let result = decoder.fill(|space| {
            let count = rustix::io::read(&fd, &mut *space)?;
            is_full = count == space.len();
            Ok(count)
        });
        self.account(fd, result, is_full)
    }

    /// A short read has drained the descriptor, which saves the read that would only say so.
    fn account(&mut self, fd: impl AsFd, result: io::Result<usize>, is_full: bool) -> Received<()> {
        match result {
            Ok(1..) if is_full || self.has(&fd, CLOSED) => self.come_back(),
            Ok(1..) => self.forget(fd, EventFlags::IN),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.forget(fd, EventFlags::IN | CLOSED);
                return Received::Nothing;
            }
            Ok(0) | Err(_) => return Received::End,
        }
        Received::Some(())
    }

    fn has(&self, fd: impl AsFd, flags: EventFlags) -> bool {
        self.edges
            .get(number(fd))
            .is_some_and(|edges| edges.intersects(flags))
    }

    fn forget(&mut self, fd: impl AsFd, flags: EventFlags) {
        if let Some(edges) = self.edges.get_mut(number(fd)) {
            edges.remove(flags);
        }
    }
}

impl Received<()> {
    fn map<T>(self, data: impl FnOnce(()) -> T) -> Received<T> {
        match self {
            Self::Some(()) => Received::Some(data(())),
            Self::Nothing => Received::Nothing,
            Self::End => Received::End,
        }
    }
}

fn number(fd: impl AsFd) -> usize {
    fd.as_fd().as_raw_fd() as usize
}

fn interest(room: bool) -> EventFlags {
    let input = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
    if room { input | EventFlags::OUT } else { input }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::pipe::{PipeFlags, pipe_with};

    #[test]
    fn one_edge_yields_all_the_data_and_then_the_end() {
        let (reader, writer) = pipe_with(PipeFlags::NONBLOCK).unwrap();
        let mut poller = Poller::new().unwrap();
        let mut buffer = [MaybeUninit::uninit(); 3];
        poller.watch(&reader).unwrap();
        assert_eq!(poller.read(&reader, &mut buffer), Received::Nothing);

        rustix::io::write(writer, b"hello").unwrap();
        for expected in [
            Received::Some(&b"hel"[..]),
            Received::Some(b"lo"),
            Received::End,
        ] {
            poller.wait(None).unwrap();
            assert_eq!(poller.read(&reader, &mut buffer), expected);
        }
    }
}

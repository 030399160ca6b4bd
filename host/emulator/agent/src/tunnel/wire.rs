//! The tunnel's frames, on a port that never blocks.
//!
//! The queue has no limit of its own: the connections' credit and their number bound it.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The most that one read takes, and so the most that a frame holds.
const CHUNK_BYTES: usize = 32 << 10;

/// Names a connection at both ends. None is used twice.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Id(pub(super) u64);

/// What one end says about a connection.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Frame {
    /// It came from the listener of this index.
    Open(usize),
    /// So many of its bytes follow.
    Data(u16),
    /// So many more bytes may be sent.
    Credit(usize),
    /// No more bytes will come from this end.
    End,
    /// This end has let go of it. Unless both ends have said `End`, that is a reset.
    Closed,
}

pub(super) struct Wire {
    port: OwnedFd,
    /// The start of a frame.
    incoming: Vec<u8>,
    outgoing: VecDeque<u8>,
}

impl Wire {
    pub(super) fn new(port: OwnedFd) -> Self {
        Self {
            port,
            incoming: Vec::new(),
            outgoing: VecDeque::new(),
        }
    }

    pub(super) fn send(&mut self, id: Id, frame: Frame) {
        // Numbers always have an encoding, and the queue takes whatever it is given.
        let _ = postcard::to_io(&(id, frame), &mut self.outgoing);
    }

    /// Sends one read of `source`, of at most `limit` bytes, and returns its length.
    pub(super) fn send_from(
        &mut self,
        id: Id,
        source: impl AsFd,
        limit: usize,
    ) -> Result<usize, Errno> {
        let mut buffer = [MaybeUninit::uninit(); CHUNK_BYTES];
        let (room, _) = buffer.split_at_mut(limit.min(CHUNK_BYTES));
        let (bytes, _) = rustix::io::read(source, room)?;
        if !bytes.is_empty() {
            self.send(id, Frame::Data(bytes.len() as u16));
            let _ = self.outgoing.write_all(bytes);
        }
        Ok(bytes.len())
    }

    /// Writes as much of the queue as the port takes.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        while !self.outgoing.is_empty() {
            match rustix::io::write(&self.port, self.outgoing.as_slices().0) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// The whole frames that have arrived, each with the bytes that follow it.
    pub(super) fn receive(&mut self) -> io::Result<Vec<(Id, Frame, Vec<u8>)>> {
        let mut buffer = [MaybeUninit::uninit(); CHUNK_BYTES];
        loop {
            match rustix::io::read(&self.port, &mut buffer) {
                Ok(([], _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok((bytes, _)) => self.incoming.extend_from_slice(bytes),
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error.into()),
            }
        }
        let mut frames = Vec::new();
        let mut rest = self.incoming.as_slice();
        loop {
            let ((id, frame), after) = match postcard::take_from_bytes(rest) {
                Err(postcard::Error::DeserializeUnexpectedEnd) => break,
                outcome => outcome.map_err(io::Error::other)?,
            };
            let length = match frame {
                Frame::Data(length) => length.into(),
                _ => 0,
            };
            let Some((bytes, after)) = after.split_at_checked(length) else {
                break;
            };
            frames.push((id, frame, bytes.to_vec()));
            rest = after;
        }
        self.incoming = rest.to_vec();
        Ok(frames)
    }
}

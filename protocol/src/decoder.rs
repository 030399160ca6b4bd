//! Cuts a byte stream into frames.
//!
//! The buffer starts at one page and grows only as bytes really arrive, so a quiet connection
//! touches little memory and a header alone cannot make the reader allocate.

use std::io;

use crate::frame::{Frame, check_length};
use crate::{Error, Event, HEADER_BYTES, Header, Kind, MAX_DATA_BYTES, Request};

const FIRST_BUFFER_BYTES: usize = 4096;

/// Busy streams grow the buffer to this size. Only a longer frame takes it further, for a while.
const BULK_BUFFER_BYTES: usize = 2 * MAX_DATA_BYTES;

/// Holds received bytes until they make whole frames.
///
/// Feed it with [`fill`](Self::fill) or [`push`](Self::push), then take frames until there are
/// none. Used so, a decoder of events never holds more than 512 KiB beside what was pushed.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    /// `buffer[start..end]` has been received and not yet decoded.
    start: usize,
    end: usize,
}

impl Decoder {
    /// A decoder at the start of a stream.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `read` once to receive straight into the buffer, and returns its count.
    ///
    /// # Errors
    ///
    /// Whatever `read` returns.
    pub fn fill(&mut self, read: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
        let space = self.space();
        let count = read(space)?.min(space.len());
        self.end += count;
        Ok(count)
    }

    /// Copies in bytes that were received elsewhere.
    pub fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            // Reading from a slice cannot fail.
            let _ = self.fill(|space| io::Read::read(&mut bytes, space));
        }
    }

    /// Whether every byte received has been decoded, so that the stream is at a frame boundary.
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// Whether [`next_event`](Self::next_event) would return something other than `Ok(None)`.
    pub fn has_event(&self) -> bool {
        !matches!(self.whole_frame(|_| MAX_DATA_BYTES), Ok(None))
    }

    /// The next frame from a guest, if all of it has arrived.
    ///
    /// # Errors
    ///
    /// See [`Error`]. A host should give up on a guest that causes either.
    pub fn next_event(&mut self) -> Result<Option<Event<'_>>, Error> {
        self.next_frame(|_| MAX_DATA_BYTES)?
            .map(Event::decode)
            .transpose()
    }

    /// The next frame from a host, if all of it has arrived.
    ///
    /// # Errors
    ///
    /// See [`Error`].
    pub fn next_request(&mut self) -> Result<Option<Request<'_>>, Error> {
        self.next_frame(Kind::request_limit)?
            .map(Request::decode)
            .transpose()
    }

    fn next_frame(&mut self, limit: fn(Kind) -> usize) -> Result<Option<Frame<'_>>, Error> {
        let Some(Header { length, kind, job }) = self.whole_frame(limit)? else {
            return Ok(None);
        };
        let payload_start = self.start + HEADER_BYTES;
        self.start = payload_start + length as usize;
        let payload = self.buffer.get(payload_start..self.start);
        Ok(payload.map(|payload| Frame { kind, job, payload }))
    }

    /// The next header, if its payload is here too.
    fn whole_frame(&self, limit: fn(Kind) -> usize) -> Result<Option<Header>, Error> {
        let pending = self.buffer.get(self.start..self.end).unwrap_or_default();
        let Some(header) = Header::parse(pending) else {
            return Ok(None);
        };
        let length = header.length as usize;
        check_length(header.kind, length, limit(header.kind))?;
        Ok((pending.len() >= HEADER_BYTES + length).then_some(header))
    }

    /// Makes room after the pending bytes. The result is never empty.
    fn space(&mut self) -> &mut [u8] {
        let size = self.buffer.len();
        let was_filled = self.end == size;
        if self.is_empty() || was_filled {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.end == size || (was_filled && size < BULK_BUFFER_BYTES) {
            self.buffer.resize((2 * size).max(FIRST_BUFFER_BYTES), 0);
        } else if self.is_empty() && size > BULK_BUFFER_BYTES {
            self.buffer = vec![0; FIRST_BUFFER_BYTES];
        }
        self.buffer.get_mut(self.end..).unwrap_or_default()
    }
}

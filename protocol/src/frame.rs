//! The header that starts every frame, and the ways in which a frame can be wrong.

use std::fmt;

use crate::{MAX_DATA_BYTES, MAX_REQUEST_BYTES};

/// The size of an encoded [`Header`].
pub const HEADER_BYTES: usize = 12;

/// Names a job. The host chooses it, and may use it again once the job has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u32);

impl JobId {
    /// Stands in the header of frames that concern no job.
    pub const NONE: Self = Self(0);
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Says what a frame's payload is. The set is open, because later versions add kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(pub u32);

#[expect(missing_docs, reason = "each names a variant of Request or Event")]
impl Kind {
    pub const HELLO: Self = Self(0x01);
    pub const PING: Self = Self(0x02);
    pub const FREEZE: Self = Self(0x03);
    pub const THAW: Self = Self(0x04);
    pub const SHUTDOWN: Self = Self(0x05);
    pub const REFRESH: Self = Self(0x06);
    pub const ARRANGE: Self = Self(0x07);
    pub const LIST: Self = Self(0x08);
    pub const END_CONTEXT: Self = Self(0x09);
    pub const NETWORK: Self = Self(0x0a);
    pub const EXEC: Self = Self(0x10);
    pub const START_INTERPRETER: Self = Self(0x11);
    pub const CELL: Self = Self(0x12);
    pub const ATTACH: Self = Self(0x13);
    pub const SIGNAL: Self = Self(0x14);
    pub const KILL: Self = Self(0x15);
    pub const OUTPUT_CREDIT: Self = Self(0x16);
    pub const DETACH: Self = Self(0x17);
    pub const RESIZE: Self = Self(0x18);
    pub const FILE: Self = Self(0x19);
    pub const STDIN: Self = Self(0x20);
    pub const STDIN_END: Self = Self(0x21);

    pub const WELCOME: Self = Self(0x81);
    pub const PONG: Self = Self(0x82);
    pub const FROZEN: Self = Self(0x83);
    pub const REFUSED: Self = Self(0x84);
    pub const LISTING: Self = Self(0x85);
    pub const EXIT: Self = Self(0x90);
    pub const FAILED: Self = Self(0x91);
    pub const STARTED: Self = Self(0x92);
    pub const STDIN_CREDIT: Self = Self(0x96);
    pub const STDOUT: Self = Self(0xa1);
    pub const STDERR: Self = Self(0xa2);
    pub const RESULTS: Self = Self(0xa3);

    /// The payload limit for a frame of this kind from the host.
    pub(crate) fn request_limit(self) -> usize {
        match self {
            Self::STDIN => MAX_DATA_BYTES,
            _ => MAX_REQUEST_BYTES,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#04x}", self.0)
    }
}

/// Three little-endian 32-bit words that precede every payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The payload's size in bytes, without the header.
    pub length: u32,
    /// What the payload is.
    pub kind: Kind,
    /// The job concerned, or [`JobId::NONE`].
    pub job: JobId,
}

impl Header {
    /// Reads the header at the front of `bytes`, if all of it is there.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let [length, kind, job, ..] = *bytes.as_chunks().0 else {
            return None;
        };
        Some(Self {
            length: u32::from_le_bytes(length),
            kind: Kind(u32::from_le_bytes(kind)),
            job: JobId(u32::from_le_bytes(job)),
        })
    }

    /// The header as it is sent.
    pub fn to_bytes(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        let words = [self.length, self.kind.0, self.job.0].map(u32::to_le_bytes);
        bytes.copy_from_slice(words.as_flattened());
        bytes
    }
}

/// Why a frame could not be encoded or decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The payload is over its limit. A stream that announces one cannot be read further.
    #[error("a frame of kind {kind} holds {length} bytes, but the limit is {limit}")]
    TooLarge {
        /// The frame's kind.
        kind: Kind,
        /// The payload's size in bytes.
        length: usize,
        /// The most that is allowed.
        limit: usize,
    },
    /// The payload is not the message that its kind calls for. The frame has been skipped.
    #[error("a frame of kind {kind} for job {job} is malformed")]
    Malformed {
        /// The frame's kind.
        kind: Kind,
        /// The job that it named.
        job: JobId,
        /// What was wrong with it.
        source: prost::DecodeError,
    },
}

/// A whole frame whose payload has not been interpreted.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub(crate) kind: Kind,
    pub(crate) job: JobId,
    pub(crate) payload: &'a [u8],
}

impl Frame<'_> {
    pub(crate) fn message<M: prost::Message + Default>(self) -> Result<M, Error> {
        let Self { kind, job, payload } = self;
        M::decode(payload).map_err(|source| Error::Malformed { kind, job, source })
    }
}

/// Appends one frame to a buffer, or leaves the buffer alone if the payload is over `limit`.
pub(crate) struct FrameWriter<'a> {
    pub(crate) out: &'a mut Vec<u8>,
    pub(crate) kind: Kind,
    pub(crate) job: JobId,
    pub(crate) limit: usize,
}

impl FrameWriter<'_> {
    pub(crate) fn bytes(mut self, payload: &[u8]) -> Result<(), Error> {
        self.header(payload.len())?;
        self.out.extend_from_slice(payload);
        Ok(())
    }

    pub(crate) fn message(mut self, message: &impl prost::Message) -> Result<(), Error> {
        self.header(message.encoded_len())?;
        // Encoding fails only for want of room, and a vector grows.
        let _ = message.encode(self.out);
        Ok(())
    }

    fn header(&mut self, length: usize) -> Result<(), Error> {
        let (kind, job) = (self.kind, self.job);
        let length = check_length(kind, length, self.limit)?;
        self.out.reserve(HEADER_BYTES + length as usize);
        self.out.extend(Header { length, kind, job }.to_bytes());
        Ok(())
    }
}

pub(crate) fn check_length(kind: Kind, length: usize, limit: usize) -> Result<u32, Error> {
    match u32::try_from(length) {
        Ok(word) if length <= limit => Ok(word),
        _ => Err(Error::TooLarge {
            kind,
            length,
            limit,
        }),
    }
}

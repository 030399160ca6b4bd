//! The frames that a host and keiki's guest init exchange.
//!
//! One byte stream carries every job. The host sends [`Request`]s and the guest sends [`Event`]s.
//! This crate does no I/O: `encode` appends a frame to a buffer, and a [`Decoder`] cuts whatever
//! has arrived into frames. `docs/protocol.md` gives the bytes and the rules of conversation.
//!
//! ```
//! use keiki_protocol::{Decoder, Exec, JobId, Request};
//!
//! let exec = Exec { argv: vec![b"true".to_vec()], ..Exec::default() };
//! let request = Request::Exec(JobId(1), exec);
//! let mut wire = Vec::new();
//! request.encode(&mut wire)?;
//!
//! let mut decoder = Decoder::new();
//! decoder.push(&wire);
//! assert_eq!(decoder.next_request()?, Some(request));
//! # Ok::<(), keiki_protocol::Error>(())
//! ```

#![forbid(unsafe_code)]

mod decoder;
mod event;
mod frame;
mod message;
mod request;

pub use decoder::Decoder;
pub use event::Event;
pub use frame::{Error, HEADER_BYTES, Header, JobId, Kind};
pub use message::{
    Arrange, Cell, CellMode, Credit, Exec, Exit, Failure, FailureClass, Frozen, Hello, Limits,
    Mount, Reason, Refresh, Refusal, Signal, StartInterpreter, Stream, Thaw, Welcome,
};
pub use request::Request;

/// The newest version of the protocol that this crate speaks.
pub const VERSION: u32 = 1;

/// The vsock port on which the guest listens.
pub const PORT: u32 = 1024;

/// The host's vsock port at which the guest knocks, once, when it has begun to listen.
pub const READY_PORT: u32 = 1025;

/// What a sender may have outstanding on each stream of a job before it needs [`Credit`].
pub const WINDOW_BYTES: u32 = 1 << 20;

/// The largest payload of a data frame, and of any frame from the guest.
pub const MAX_DATA_BYTES: usize = 256 << 10;

/// The largest payload of a control frame from the host. It bounds the code of a [`Cell`].
pub const MAX_REQUEST_BYTES: usize = 64 << 20;

/// The least entropy that a [`Thaw`] must carry.
pub const MIN_ENTROPY_BYTES: usize = 32;

/// The most jobs that a guest holds at once.
pub const MAX_JOBS: usize = 4096;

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

mod account;
mod decoder;
mod event;
mod files;
mod frame;
mod listing;
mod message;
mod network;
mod request;

pub use account::{Account, UnknownAccount};
pub use decoder::Decoder;
pub use event::Event;
pub use files::{Attribute, Change, ChangeKind, Entry, FileAction, FileJob, Usage};
pub use frame::{Error, HEADER_BYTES, Header, JobId, Kind};
pub use listing::{List, Listing, Program};
pub use message::{
    Arrange, Cell, CellMode, Context, Credit, Exec, Exit, Failure, FailureClass, Frozen, Hello,
    Language, Limits, Mount, Reason, Refresh, Refusal, Signal, StartInterpreter, Started, Stream,
    Thaw, Welcome, Window,
};
pub use network::{DIAL_HEADER_BYTES, Dial, DialAnswer, Network};
pub use prost::Message;
pub use request::Request;

/// The newest version of the protocol that this crate speaks.
pub const VERSION: u32 = 1;

/// The vsock port on which the guest listens.
pub const PORT: u32 = 1024;

/// The host's vsock port at which the guest knocks, once, when it has begun to listen.
pub const READY_PORT: u32 = 1025;

/// The vsock port whose connections the guest carries on to a TCP port of its own.
pub const FORWARD_PORT: u32 = 1026;

/// The host's vsock port to which the guest carries its outward connections.
pub const EGRESS_PORT: u32 = 1027;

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

/// How much of a command a [`Listing`] holds.
pub const MAX_COMMAND_BYTES: usize = 2048;

/// The most contexts that a guest holds at once.
pub const MAX_CONTEXTS: usize = 256;

/// How long a cell that is interrupted at its timeout may take to stop, before it is killed.
pub const INTERRUPT_TIME: std::time::Duration = std::time::Duration::from_secs(5);

//! The messages with which a host learns what runs in its guest.

use prost::Message;

use crate::{Context, Exit};

/// Asks for a [`Listing`].
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct List {
    /// Only jobs with a higher id are listed.
    #[prost(uint32, tag = "1")]
    pub after: u32,
}

/// Answers [`List`].
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Listing {
    /// The next programs that have not reported their end, by id. Ask again until there are none.
    #[prost(message, repeated, tag = "1")]
    pub programs: Vec<Program>,
    /// Every context that has an interpreter.
    #[prost(message, repeated, tag = "2")]
    pub contexts: Vec<Context>,
}

/// A job that [`Exec`](crate::Exec) has started.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Program {
    /// The job's id.
    #[prost(uint32, tag = "1")]
    pub job: u32,
    /// The id of its first process.
    #[prost(uint32, tag = "2")]
    pub pid: u32,
    /// Its arguments, each ending in NUL. Long ones are cut off.
    #[prost(bytes = "vec", tag = "3")]
    pub command: Vec<u8>,
    /// Whether it has a terminal.
    #[prost(bool, tag = "4")]
    pub terminal: bool,
    /// How it ended, if it has.
    #[prost(message, optional, tag = "5")]
    pub exit: Option<Exit>,
}

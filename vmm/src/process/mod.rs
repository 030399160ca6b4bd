//! The processes that run machines, and the owner's handles to them.
//!
//! ```text
//! owner ── launcher    one thread, one parsed snapshot; forks monitors and cleans up after them
//!   └───────└ monitor  one machine; exits when the owner's socket closes
//! ```

pub(crate) mod assembly;
mod attach;
mod channel;
pub(crate) mod client;
pub(crate) mod handle;
mod helper;
pub(crate) mod launcher;
pub(crate) mod messages;
mod monitor;
mod saving;
mod stock;
mod sys;

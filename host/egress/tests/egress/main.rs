//! A gate, between a stand-in for a monitor and its guest, and servers on loopback.

#![expect(clippy::unwrap_used, reason = "this is how tests fail")]

mod broker;
mod company;
mod connections;
mod mock;
mod rig;

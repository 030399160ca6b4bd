//! A policy's rules and files, a guest's names and paths, and a server's WebSocket frames.

pub(crate) use keiki_egress::fuzzing::{parse as run, seeds};

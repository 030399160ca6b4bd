//! What the service's clients send.

pub(crate) use keiki_service::fuzzing::{parse as run, seeds};

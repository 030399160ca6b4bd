//! The execution service: sandboxes over HTTP, in the protocol of E2B's SDKs.
//!
//! `server` takes connections, and `e2b` translates each request. The `fleet` knows every sandbox,
//! live or paused, and keeps that in the `store`. A live one has a `keeper`: a thread that owns it
//! and serves all its jobs at once. `docs/service.md` and `docs/e2b.md` are the manual.

#![forbid(unsafe_code)]

mod access;
mod admission;
mod depot;
mod e2b;
mod error;
mod fleet;
mod health;
mod keeper;
mod keys;
mod record;
mod request;
mod server;
mod settings;
mod store;
mod token;

pub use error::{Error, Result};
pub use keys::{Key, Keys};
pub use server::serve;
pub use settings::{Quotas, Settings};

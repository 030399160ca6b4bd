//! The execution service: sandboxes over HTTP, in the protocol of E2B's SDKs.
//!
//! The `listener` takes connections, and `e2b` or `own` translates each request. The `fleet` knows every sandbox,
//! live or paused, and keeps that in the `store`. A live one has a `keeper`: a thread that owns it
//! and serves all its jobs at once. `docs/service.md` and `docs/e2b.md` are the manual.
//!
//! On many hosts each service is a `node`, behind a `gateway`.

#![forbid(unsafe_code)]

mod access;
mod admission;
mod artifacts;
mod capacity;
mod depot;
mod e2b;
mod error;
mod fleet;
mod foundry;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gateway;
mod health;
mod keeper;
mod keyring;
mod keys;
mod listener;
mod mcp;
mod node;
mod own;
mod private;
mod record;
mod relay;
mod request;
mod server;
mod settings;
mod store;
mod streaming;
mod telemetry;
mod token;
mod vault;
mod visit;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use error::{Error, Result};
pub use gateway::{GatewaySettings, Membership, serve_gateway};
pub use keys::{Key, Keys};
pub use mcp::serve_mcp;
pub use node::NodeName;
pub use server::serve;
pub use settings::{Quotas, Root, Settings};

/// A panic ends the process, so no thread ever meets a poisoned lock.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

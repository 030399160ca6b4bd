//! A sandbox's network policy, the proxy that enforces it, and the credential broker.
//!
//! A guest has no network device. It asks its [`Gate`] for each connection by name, and the gate
//! judges that by a [`Policy`], dials it through an [`Uplink`], and tells an [`Observer`].
//!
//! `policy` is pure. `call` is the story of one connection, which goes on as a `tunnel` of bytes
//! or, where a rule or a secret needs it, as `http` that is read. `docs/network.md` is the manual.
//!
//! ```
//! use keiki_egress::Policy;
//!
//! let mut policy = Policy::default();
//! policy.allow("pip")?.allow("GET https://api.example.com/v1/")?;
//! policy.broker("API_KEY@api.example.com", "the real value")?;
//! # Ok::<(), keiki_egress::Error>(())
//! ```

mod broker;
mod call;
mod error;
mod event;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gate;
mod hello;
mod http;
mod meter;
mod policy;
mod runtime;
mod socket;
mod tunnel;
mod uplink;

pub use broker::{Authority, provider};
pub use error::{Error, Result};
pub use event::{Event, Observer, Verdict};
pub use gate::{Gate, Setup};
pub use policy::{Grant, Limits, Policy, Rule};
pub use uplink::{Direct, Route, Uplink};

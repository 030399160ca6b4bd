//! Secrets on their way out, their echoes on the way back, and the authority that lets the proxy
//! see both.

mod authority;
mod echoes;
mod substitute;

pub use self::authority::Authority;
pub use self::authority::provider;
pub(crate) use self::echoes::{Echoes, Scrubber};
pub(crate) use self::substitute::substitute;

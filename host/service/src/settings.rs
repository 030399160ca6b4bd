//! What an operator chooses.

use std::io;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keiki_sandbox::{Home, Network};

/// How a service is run.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where its templates, keys, paused sandboxes and audit log are.
    pub home: Home,
    /// The files of a certificate chain and its key, as PEM. Without them it speaks plain HTTP.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// What follows `PORT-ID.` in the names of sandboxes, if clients are to be told.
    pub domain: Option<String>,
    /// The clones of each template in use that are kept ready.
    pub pool: usize,
    /// The most that any sandbox may reach.
    pub network: Network,
    /// What each tenant may have.
    pub quotas: Quotas,
    /// How long the audit log keeps a record, if not for ever.
    pub audit_retention: Option<Duration>,
    /// Reads a key's file as it is now.
    pub read_file: fn(&Path) -> io::Result<Vec<u8>>,
}

/// Bounds on one tenant.
#[derive(Clone, Copy, Debug)]
pub struct Quotas {
    /// The sandboxes that are live at once.
    pub sandboxes: usize,
    /// The RAM of their machines together.
    pub memory_bytes: u64,
    /// What its paused sandboxes and snapshots take up on disk.
    pub storage_bytes: u64,
    /// Its requests in a second.
    pub rate: NonZeroU32,
    /// The longest timeout that a sandbox may be given.
    pub lifetime: Duration,
}

//! What an operator chooses.

use std::io;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keiki_sandbox::{Home, Network};

use crate::NodeName;

/// How a service is run.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where its templates, keys, paused sandboxes and audit log are.
    pub home: Home,
    /// Its name among the nodes of a gateway, if it is one.
    pub node: Option<NodeName>,
    /// A directory of further keys: a file for each tenant, with a key or `sha256:HASH` on each line.
    pub keys: Option<PathBuf>,
    /// The files of a certificate chain and its key, as PEM. Without them it speaks plain HTTP.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// What follows `PORT-ID.` in the names of sandboxes, if clients are to be told.
    pub domain: Option<String>,
    /// The templates that are warm from the start, and stay so. The first is the default.
    pub templates: Vec<String>,
    /// The clones of each template in use that are kept ready, as its demand has it.
    pub pool: RangeInclusive<usize>,
    /// The directories beneath which tenants may have workspaces.
    pub roots: Vec<Root>,
    /// The registries from whose images tenants may build.
    pub registries: Vec<String>,
    /// The most that any sandbox may reach.
    pub network: Network,
    /// What each tenant may have.
    pub quotas: Quotas,
    /// The tenant who may read the figures of the whole host.
    pub operator: String,
    /// How long the audit log keeps a record, if not for ever.
    pub audit_retention: Option<Duration>,
    /// Reads a key's file as it is now.
    pub read_file: fn(&Path) -> io::Result<Vec<u8>>,
}

/// A directory of the host that tenants may see.
#[derive(Clone, Debug)]
pub struct Root {
    /// The one tenant who may, if not all.
    pub tenant: Option<String>,
    /// With no symbolic link in it.
    pub path: PathBuf,
}

/// Bounds on one tenant.
#[derive(Clone, Copy, Debug)]
pub struct Quotas {
    /// The sandboxes that are live at once.
    pub sandboxes: usize,
    /// The RAM of their machines together.
    pub memory_bytes: u64,
    /// What its paused sandboxes, snapshots, artifacts, uploads and templates take up on disk.
    pub storage_bytes: u64,
    /// Its requests in a second.
    pub rate: NonZeroU32,
    /// The longest timeout that a sandbox may be given.
    pub lifetime: Duration,
}

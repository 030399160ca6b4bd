//! What is stored of a sandbox, a snapshot and a tenant's template.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::access::Access;
use crate::error::{Refusal, Reply};
use crate::keeper::Roster;

/// What a sandbox's metadata, variables and network rules may come to.
const MAX_WISH_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Running,
    Paused,
    /// It was running when its machine or the service died.
    Lost,
}

/// What a sandbox has from its template, and passes on to its copies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Nature {
    pub(crate) cpus: u8,
    pub(crate) memory_bytes: u64,
    pub(crate) disk_bytes: u64,
    /// Whom jobs run as by default, that user's home, and where they start.
    pub(crate) user: String,
    pub(crate) home: String,
    pub(crate) directory: String,
    /// Whether that is its workspace, which is then where relative paths start.
    pub(crate) is_in_workspace: bool,
    pub(crate) staged: Option<Arc<Staged>>,
    /// The directory beneath one of the operator's roots that it sees.
    pub(crate) host_directory: Option<PathBuf>,
    /// The size of its template's warm snapshot, to which each save of it has links.
    pub(crate) shared_bytes: u64,
}

/// A directory that was unpacked for a tenant. It is removed once nothing holds this.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Staged {
    pub(crate) name: String,
    pub(crate) tenant: String,
    pub(crate) bytes: u64,
}

/// A machine on disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Saved {
    /// Its directory's name.
    pub(crate) name: String,
    pub(crate) bytes: u64,
    pub(crate) roster: Roster,
}

/// What a client chooses for a sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Wish {
    pub(crate) template: String,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) has_internet: bool,
    pub(crate) access: Access,
    /// Whether its timeout pauses it, and whether a request to it then resumes it.
    pub(crate) auto_pause: bool,
    pub(crate) auto_resume: bool,
    /// The names of those of its tenant's that it may use.
    pub(crate) secrets: Vec<String>,
    /// Whether `template` is the operator's, even if the tenant has one of that name.
    #[serde(skip)]
    pub(crate) is_stock: bool,
    /// Whether it is for one call, and so not worth pausing.
    pub(crate) is_transient: bool,
}

impl Wish {
    pub(crate) fn check(&self) -> Reply<()> {
        let is_wrong = |(name, value): &(&String, &String)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        };
        match self.env.iter().find(is_wrong) {
            Some((name, _)) => Err(Refusal::bad(format_args!(
                "env: {name:?} cannot be a variable"
            ))),
            None => within_limit(self),
        }
    }
}

pub(crate) fn within_limit(value: &impl Serialize) -> Reply<()> {
    match serde_json::to_vec(value)
        .map_err(std::io::Error::from)?
        .len()
    {
        ..=MAX_WISH_BYTES => Ok(()),
        _ => Err(Refusal::bad(format_args!(
            "metadata, variables and network rules have at most {} KiB together",
            MAX_WISH_BYTES >> 10
        ))),
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) id: String,
    pub(crate) tenant: String,
    /// Opens its commands, its files and its code.
    pub(crate) token: String,
    pub(crate) state: State,
    #[serde(with = "time::serde::rfc3339")]
    pub(crate) started: OffsetDateTime,
    #[serde(with = "time::serde::rfc3339")]
    pub(crate) ends: OffsetDateTime,
    pub(crate) wish: Wish,
    pub(crate) nature: Nature,
    /// What it had of its life, if it was paused only because the service stopped.
    pub(crate) time_left: Option<Duration>,
    /// The id of the snapshot that it was made from.
    pub(crate) origin: Option<String>,
    /// Its last pause. A sandbox that has been resumed still runs on those files.
    pub(crate) saved: Option<Saved>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SnapshotRecord {
    pub(crate) id: String,
    pub(crate) tenant: String,
    pub(crate) name: Option<String>,
    pub(crate) sandbox: String,
    #[serde(with = "time::serde::rfc3339")]
    pub(crate) taken: OffsetDateTime,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) nature: Nature,
    pub(crate) saved: Saved,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TemplateRecord {
    /// It stays the same through rebuilds.
    pub(crate) id: String,
    pub(crate) tenant: String,
    #[serde(with = "time::serde::rfc3339")]
    pub(crate) built: OffsetDateTime,
}

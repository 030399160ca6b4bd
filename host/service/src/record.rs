//! What is stored of a sandbox and of a snapshot.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::access::Access;
use crate::keeper::Roster;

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
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wish {
    pub(crate) template: String,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) has_internet: bool,
    pub(crate) access: Access,
    /// Whether its timeout pauses it, and whether a request to it then resumes it.
    pub(crate) auto_pause: bool,
    pub(crate) auto_resume: bool,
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

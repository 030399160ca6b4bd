//! What the host stores with a saved machine in order to resume it.

use std::collections::BTreeMap;

use keiki_egress::Policy;
use serde::{Deserialize, Serialize};

use crate::layout::Layout;
use crate::root::Root;
use crate::served::Served;
use crate::{Context, Error, Machine, Result, Template};

/// Of both files.
const VERSION: u32 = 1;

/// A snapshot's `metadata` file, as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Metadata {
    pub(crate) version: u32,
    /// The name that its template had.
    pub(crate) template: String,
    pub(crate) root: Root,
    pub(crate) cpus: u8,
    pub(crate) memory_bytes: u64,
    /// The sandbox that it was taken of, and when, in seconds since 1970. A warm one has neither.
    pub(crate) sandbox: String,
    pub(crate) saved_at: u64,
    /// Whether none of a user's code has run in it.
    pub(crate) pristine: bool,
    /// The highest job id that has been used.
    pub(crate) last_job: u32,
    /// The jobs that had not ended.
    pub(crate) jobs: Vec<u32>,
    /// Those of them that are cells.
    #[serde(default)]
    pub(crate) cells: BTreeMap<u32, Context>,
    /// What its sandbox could reach.
    #[serde(default)]
    pub(crate) policy: Policy,
    /// If its guest has a way out, the fingerprints of the certificates that it has been given.
    #[serde(default)]
    pub(crate) trusted: Option<Vec<String>>,
}

/// A snapshot's `workspace` file, as postcard after its version.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Surroundings {
    pub(crate) layout: Layout,
    pub(crate) served: Vec<Served>,
}

impl Metadata {
    pub(crate) fn new(template: &Template, machine: &Machine) -> Self {
        Self {
            version: VERSION,
            template: template.name().into(),
            root: template.manifest.root.clone(),
            cpus: machine.cpus,
            memory_bytes: machine.memory_bytes,
            sandbox: String::new(),
            saved_at: 0,
            pristine: true,
            last_job: 0,
            jobs: Vec::new(),
            cells: BTreeMap::new(),
            policy: Policy::default(),
            trusted: None,
        }
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).map_err(Error::system("encode a snapshot's metadata"))
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let metadata = serde_json::from_slice::<Self>(bytes).ok();
        (metadata.filter(|it| it.version == VERSION)).ok_or_else(unreadable)
    }
}

impl Surroundings {
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let bytes = postcard::to_stdvec(&(VERSION, self)).map_err(std::io::Error::other);
        bytes.map_err(Error::system("encode a snapshot's metadata"))
    }

    /// A warm snapshot has no such file.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        match postcard::take_from_bytes(bytes) {
            _ if bytes.is_empty() => Ok(Self::default()),
            Ok((VERSION, rest)) => postcard::from_bytes(rest).map_err(|_| unreadable()),
            _ => Err(unreadable()),
        }
    }
}

fn unreadable() -> Error {
    Error::Unrestorable(
        "the snapshot's metadata is not in a form that this keiki reads; upgrade keiki".into(),
    )
}

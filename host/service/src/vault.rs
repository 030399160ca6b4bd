//! Tenants' secrets: one file for each tenant, beside the keys, where no workspace shows it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Mutex;

use keiki_sandbox::Home;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::Reply;
use crate::lock;
use crate::private::write_private;

pub(crate) struct Vault {
    directory: PathBuf,
    writing: Mutex<()>,
}

/// A value that the proxy puts into requests, while the guest holds a stand-in.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Secret {
    /// From 8 bytes to 16 KiB. It cannot be read back.
    pub(crate) value: String,
    /// Where it may go, by HTTPS: `NAME` or `NAME:PORT`. The operator's policy must admit each.
    pub(crate) hosts: Vec<String>,
}

pub(crate) type Secrets = BTreeMap<String, Secret>;

impl Vault {
    pub(crate) fn new(home: &Home) -> Self {
        Self {
            directory: home.keys().join("secrets"),
            writing: Mutex::default(),
        }
    }

    pub(crate) fn of(&self, tenant: &str) -> io::Result<Secrets> {
        // The parser's own message could quote a value.
        let damaged = |_| io::Error::other("the tenant's file of secrets is damaged");
        match fs::read(self.path(tenant)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Secrets::new()),
            bytes => serde_json::from_slice(&bytes?).map_err(damaged),
        }
    }

    pub(crate) fn change(
        &self,
        tenant: &str,
        change: impl FnOnce(&mut Secrets) -> Reply<()>,
    ) -> Reply<()> {
        let (_turn, mut secrets) = (lock(&self.writing), self.of(tenant)?);
        change(&mut secrets)?;
        let text = serde_json::json!(secrets).to_string();
        Ok(write_private(&self.path(tenant), text.as_bytes())?)
    }

    fn path(&self, tenant: &str) -> PathBuf {
        self.directory.join(format!("of-{tenant}.json"))
    }
}

//! Files that outlive their sandboxes. Each tenant has a directory of them, named by their hashes.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use utoipa::ToSchema;

use crate::error::{Refusal, Reply};
use crate::lock;
use crate::private::private_directory;
use crate::{Error, Result, token};

/// What a file costs beside its bytes.
const FILE_BYTES: u64 = 4096;
const DRAFTS: &str = "drafts";

pub(crate) struct Artifacts {
    directory: PathBuf,
    /// What each tenant's cost, with its drafts.
    used: Mutex<HashMap<String, Arc<AtomicU64>>>,
}

/// A stored file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub(crate) struct Artifact {
    /// Its hash, in hexadecimal, by which it is fetched.
    pub(crate) sha256: String,
    pub(crate) bytes: u64,
}

/// A file that is being written, and counts against its tenant's quota as it grows.
pub(crate) struct Draft {
    file: NamedTempFile,
    hasher: Sha256,
    shelf: PathBuf,
    charge: Charge,
}

/// Is paid back when dropped.
struct Charge {
    bytes: u64,
    used: Arc<AtomicU64>,
    limit: u64,
}

impl Artifacts {
    pub(crate) fn open(directory: PathBuf) -> Result<Self> {
        let drafts = directory.join(DRAFTS);
        let _ = fs::remove_dir_all(&drafts);
        private_directory(&drafts).map_err(Error::file("create", &drafts))?;
        let used = Mutex::default();
        Ok(Self { directory, used })
    }

    pub(crate) fn used_by(&self, tenant: &str) -> u64 {
        self.account(tenant).load(Relaxed)
    }

    /// The tenant's files may grow by `room` bytes.
    pub(crate) fn draft(&self, tenant: &str, room: u64) -> io::Result<Draft> {
        let used = self.account(tenant);
        let limit = used.load(Relaxed).saturating_add(room);
        let mut charge = Charge {
            bytes: 0,
            used,
            limit,
        };
        charge.add(FILE_BYTES)?;
        Ok(Draft {
            file: NamedTempFile::new_in(self.directory.join(DRAFTS))?,
            hasher: Sha256::new(),
            shelf: self.shelf(tenant),
            charge,
        })
    }

    pub(crate) fn read(&self, tenant: &str, hash: &str) -> Reply<File> {
        self.with(tenant, hash, |path| File::open(path))
    }

    pub(crate) fn remove(&self, tenant: &str, hash: &str) -> Reply<()> {
        let used = self.account(tenant);
        let bytes = self.with(tenant, hash, |path| {
            let bytes = path.metadata()?.len();
            fs::remove_file(path).map(|()| bytes)
        })?;
        used.fetch_sub(bytes + FILE_BYTES, Relaxed);
        Ok(())
    }

    /// In no order.
    pub(crate) fn list(&self, tenant: &str) -> impl Iterator<Item = Artifact> + use<> {
        let entries = fs::read_dir(self.shelf(tenant))
            .into_iter()
            .flatten()
            .flatten();
        entries.filter_map(|it| {
            Some(Artifact {
                sha256: it.file_name().into_string().ok()?,
                bytes: it.metadata().ok()?.len(),
            })
        })
    }

    fn with<T>(
        &self,
        tenant: &str,
        hash: &str,
        work: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Reply<T> {
        if hash.len() != 64 || !hash.bytes().all(|it| it.is_ascii_hexdigit()) {
            return Err(Refusal::bad("sha256: expected 64 hexadecimal digits"));
        }
        work(&self.shelf(tenant).join(hash.to_ascii_lowercase())).map_err(|error| {
            match error.kind() {
                ErrorKind::NotFound => {
                    Refusal::not_found(format_args!("the artifact {hash} was not found"))
                }
                _ => error.into(),
            }
        })
    }

    fn shelf(&self, tenant: &str) -> PathBuf {
        // A tenant may be named `..`.
        self.directory.join(format!("of-{tenant}"))
    }

    fn account(&self, tenant: &str) -> Arc<AtomicU64> {
        let count =
            || AtomicU64::new(self.list(tenant).map(|it| it.bytes + FILE_BYTES).sum()).into();
        lock(&self.used)
            .entry(tenant.into())
            .or_insert_with(count)
            .clone()
    }
}

impl Charge {
    fn add(&mut self, bytes: u64) -> io::Result<()> {
        self.bytes += bytes;
        match self.used.fetch_add(bytes, Relaxed) + bytes <= self.limit {
            true => Ok(()),
            false => Err(io::Error::new(
                ErrorKind::QuotaExceeded,
                "the quota of storage is used up",
            )),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}

impl Draft {
    /// Writes on a thread that may block.
    pub(crate) async fn add(mut self, bytes: Bytes) -> io::Result<Self> {
        tokio::task::spawn_blocking(move || self.write_all(&bytes).map(|()| self)).await?
    }

    /// What has been written, for a file that is not to be kept.
    pub(crate) fn reopen(&self) -> io::Result<File> {
        self.file.reopen()
    }

    pub(crate) fn keep(mut self) -> io::Result<Artifact> {
        let artifact = Artifact {
            sha256: token::hex(&self.hasher.finalize()),
            bytes: self.charge.bytes - FILE_BYTES,
        };
        self.file.as_file().sync_all()?;
        private_directory(&self.shelf)?;
        match self
            .file
            .into_temp_path()
            .persist_noclobber(self.shelf.join(&artifact.sha256))
        {
            Ok(()) => self.charge.bytes = 0,
            Err(it) if it.error.kind() == ErrorKind::AlreadyExists => {}
            Err(it) => return Err(it.error),
        }
        // Not every share can sync a directory.
        let _ = File::open(&self.shelf).and_then(|it| it.sync_all());
        Ok(artifact)
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.charge.add(bytes.len() as u64)?;
        self.hasher.update(bytes);
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_tenant_pays_once_for_each_file_that_it_keeps_and_sees_no_others() {
    let directory = tempfile::tempdir().unwrap();
    let open = || Artifacts::open(directory.path().into()).unwrap();
    let store = open();
    let keep = |room| {
        let mut draft = store.draft("..", room)?;
        draft.write_all(b"abc").and_then(|()| draft.keep())
    };
    assert_eq!(
        keep(FILE_BYTES + 2).unwrap_err().kind(),
        ErrorKind::QuotaExceeded
    );
    let [hash, _] = [(); 2].map(|()| keep(FILE_BYTES + 3).unwrap().sha256);
    assert!(hash.starts_with("ba7816bf"));
    assert_eq!(
        [store.used_by(".."), open().used_by("..")],
        [FILE_BYTES + 3; 2]
    );
    assert!(
        store.read("b", &hash).is_err() && store.read("b", &format!("../of-../{hash}")).is_err()
    );
    store.remove("..", &hash).unwrap();
    assert_eq!(store.used_by(".."), 0);
}

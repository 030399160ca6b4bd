//! What each tenant has on disk, and what nobody has.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keiki_sandbox::Payer;

use super::Fleet;
use crate::artifacts::Draft;
use crate::error::{Refusal, Reply};
use crate::lock;
use crate::record::Saved;
use crate::store::Kind;

/// Charges a tenant for the files of the images that it builds, until they are pruned.
pub(crate) struct Account {
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) tenant: String,
    /// Those of the template that it builds on.
    pub(crate) free: Vec<PathBuf>,
}

impl Payer for Account {
    fn name(&self) -> &str {
        &self.tenant
    }

    fn room(&self) -> keiki_sandbox::Result<u64> {
        (self.fleet.room(&self.tenant)).map_err(|it| keiki_sandbox::Error::Invalid(it.message))
    }

    fn charge(&self, files: &[PathBuf]) -> keiki_sandbox::Result<()> {
        for path in files.iter().filter(|it| !self.free.contains(it)) {
            // The charge must outlast a move of the home.
            let within = path
                .strip_prefix(self.fleet.settings.home.path())
                .unwrap_or(path);
            let (key, bytes) = (
                (self.tenant.clone(), within.to_owned()),
                path.metadata().map_or(0, |it| it.blocks() * 512),
            );
            if lock(&self.fleet.layers)
                .insert(key.clone(), bytes)
                .is_none()
            {
                let stored = self
                    .fleet
                    .store
                    .put(Kind::Layer, &format!("{key:?}"), &(&key, bytes));
                stored.map_err(|it| keiki_sandbox::Error::Invalid(it.to_string()))?;
            }
        }
        Ok(())
    }
}

impl Fleet {
    /// What is left of a tenant's quota. Where a size is not known ahead, the write that passes the
    /// quota is the last.
    pub(crate) fn room(&self, tenant: &str) -> Reply<u64> {
        let mut used = self.artifacts.used_by(tenant);
        let mut add = |owner: &str, bytes| used += if owner == tenant { bytes } else { 0 };
        self.each_machine(|owner, it| add(owner, it.bytes));
        lock(&self.staged)
            .values()
            .for_each(|it| add(&it.tenant, it.bytes));
        lock(&self.layers)
            .iter()
            .for_each(|(key, bytes)| add(&key.0, *bytes));
        match self.settings.quotas.storage_bytes {
            quota if used < quota => Ok(quota - used),
            quota => Err(Refusal::too_many(format_args!(
                "the quota is {} MiB of storage",
                quota >> 20
            ))),
        }
    }

    pub(crate) fn draft(&self, tenant: &str) -> Reply<Draft> {
        Ok(self.artifacts.draft(tenant, self.room(tenant)?)?)
    }

    /// Stops charging for the files that the operator has pruned.
    pub(super) fn forget_pruned(&self) {
        let all = Vec::from_iter(lock(&self.layers).keys().cloned());
        for key in all
            .into_iter()
            .filter(|it| !self.settings.home.path().join(&it.1).exists())
        {
            if self.store.remove(Kind::Layer, &format!("{key:?}")).is_ok() {
                lock(&self.layers).remove(&key);
            }
        }
    }

    /// Removes the machines and the staged directories that no record names.
    pub(super) fn sweep(&self) {
        let mut machines = BTreeSet::new();
        self.each_machine(|_, it| machines.extend([it.name.clone().into()]));
        remove_all_but(&self.directory, &machines);
        let staged = lock(&self.staged).keys().map(Into::into).collect();
        for tenant in fs::read_dir(&self.stage).into_iter().flatten().flatten() {
            remove_all_but(&tenant.path(), &staged);
        }
    }

    fn each_machine(&self, mut visit: impl FnMut(&str, &Saved)) {
        lock(&self.snapshots)
            .values()
            .for_each(|it| visit(&it.tenant, &it.saved));
        for slot in self.all() {
            let record = slot.record();
            record.saved.iter().for_each(|it| visit(&record.tenant, it));
        }
    }
}

/// What the files in `directory` take up: all, and those that have no other name.
pub(crate) fn sizes_in(directory: &Path) -> std::io::Result<(u64, u64)> {
    let files = fs::read_dir(directory)?
        .flatten()
        .flat_map(|it| it.metadata());
    Ok(files.fold((0, 0), |(all, own), it| {
        let bytes = it.blocks() * 512;
        (all + bytes, own + if it.nlink() == 1 { bytes } else { 0 })
    }))
}

fn remove_all_but(directory: &Path, known: &BTreeSet<OsString>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if !known.contains(&entry.file_name()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

//! What each tenant has on disk, and what nobody has.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

use super::{Fleet, lock};
use crate::artifacts::Draft;
use crate::error::{Refusal, Reply};
use crate::record::Saved;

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
        lock(&self.templates)
            .values()
            .for_each(|it| add(&it.tenant, it.bytes));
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

fn remove_all_but(directory: &Path, known: &BTreeSet<OsString>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if !known.contains(&entry.file_name()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

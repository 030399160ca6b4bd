//! Machines on disk: those of paused sandboxes, and the snapshots that tenants keep.

use std::fs;

use keiki_sandbox::Snapshot;
use time::OffsetDateTime;

use super::lifecycle::running;
use super::{Fleet, Slot, sizes_in};
use crate::error::{Refusal, Reply};
use crate::lock;
use crate::record::{Nature, Saved, SnapshotRecord};
use crate::store::Kind;

impl Fleet {
    /// A `name` that is in use moves to the new snapshot, since the latest of a name is found.
    pub(crate) fn take_snapshot(&self, slot: &Slot, name: Option<String>) -> Reply<SnapshotRecord> {
        let (_turn, source) = (self.turn_of(slot)?, slot.record().clone());
        self.room(&source.tenant)?;
        name.iter().try_for_each(|it| self.check_unshared(it))?;
        let saved = self.save(slot, false)?;
        let record = SnapshotRecord {
            id: saved.name.clone(),
            tenant: source.tenant,
            name,
            sandbox: source.id,
            taken: OffsetDateTime::now_utc(),
            env: source.wish.env,
            nature: source.nature,
            saved,
        };
        let stored = self.store.put(Kind::Snapshot, &record.id, &record);
        stored.inspect_err(|_| self.discard(&record.saved))?;
        lock(&self.snapshots).insert(record.id.clone(), record.clone());
        slot.trail.note_step("saved");
        self.store.sync()?;
        Ok(record)
    }

    pub(crate) fn snapshots_of(&self, tenant: &str) -> Vec<SnapshotRecord> {
        lock(&self.snapshots)
            .values()
            .filter(|it| it.tenant == tenant)
            .cloned()
            .collect()
    }

    /// By its id or its name.
    pub(crate) fn find_snapshot(&self, tenant: &str, wanted: &str) -> Option<SnapshotRecord> {
        let is_wanted = |it: &&SnapshotRecord| {
            it.tenant == tenant && (it.id == wanted || it.name.as_deref() == Some(wanted))
        };
        lock(&self.snapshots)
            .values()
            .filter(is_wanted)
            .max_by_key(|it| it.taken)
            .cloned()
    }

    pub(crate) fn remove_snapshot(&self, tenant: &str, wanted: &str) -> Reply<()> {
        let record = (self.find_snapshot(tenant, wanted)).ok_or_else(|| {
            Refusal::not_found(format_args!("the snapshot {wanted:?} was not found"))
        })?;
        self.store.remove(Kind::Snapshot, &record.id)?;
        lock(&self.snapshots).remove(&record.id);
        self.discard(&record.saved);
        Ok(())
    }

    /// A sandbox that is to `stop` does nothing more that its clients could see.
    pub(super) fn save(&self, slot: &Slot, stop: bool) -> Reply<Saved> {
        let name = self.new_id()?;
        let (path, target) = (self.directory.join(&name), self.directory.join(&name));
        let roster = running(slot)?.call_blocking(move |it| {
            it.sandbox.save(&target)?;
            (it.is_done, it.is_paused) = (stop, stop);
            Ok(it.roster())
        })?;
        // It pays for its links to earlier saves too, since it keeps their files when they go.
        let (all, own) = sizes_in(&path).unwrap_or_default();
        let files = all
            .saturating_sub(slot.record().nature.shared_bytes)
            .max(own);
        let bytes = files + serde_json::json!(roster).to_string().len() as u64;
        Ok(Saved {
            name,
            bytes,
            roster,
        })
    }

    pub(super) fn load(&self, tenant: &str, nature: &Nature, saved: &Saved) -> Reply<Snapshot> {
        // It is opened again by its name, which may have become a link or have left the roots.
        (nature.host_directory.iter())
            .try_for_each(|it| self.beneath_a_root(tenant, it).map(drop))?;
        Ok(Snapshot::open(
            &self.settings.home,
            &self.directory.join(&saved.name),
        )?)
    }

    /// What stays is swept at the next start.
    pub(super) fn discard(&self, saved: &Saved) {
        let _ = fs::remove_dir_all(self.directory.join(&saved.name));
    }
}

//! Machines on disk: those of paused sandboxes, and the snapshots that tenants keep.

use std::fs;
use std::os::unix::fs::MetadataExt;

use keiki_sandbox::Snapshot;
use time::OffsetDateTime;

use super::lifecycle::running;
use super::{Fleet, Slot, lock};
use crate::error::{Refusal, Reply};
use crate::keeper::Handle;
use crate::record::{Saved, SnapshotRecord};
use crate::store::Kind;
use crate::token;

impl Fleet {
    /// A `name` that is in use moves to the new snapshot, since the latest of a name is found.
    pub(crate) fn take_snapshot(&self, slot: &Slot, name: Option<String>) -> Reply<SnapshotRecord> {
        let (_turn, source) = (self.turn_of(slot)?, slot.record().clone());
        self.room(&source.tenant)?;
        let saved = self.save(&running(slot)?)?;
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

    pub(super) fn save(&self, handle: &Handle) -> Reply<Saved> {
        let name = token::random::<10>()?;
        let (path, target) = (self.directory.join(&name), self.directory.join(&name));
        let roster =
            handle.call_blocking(move |it| Ok(it.sandbox.save(&target).map(|_| it.roster())?))?;
        // The other files are links to its template's, and to those of its earlier saves.
        let files = fs::read_dir(path)?.flatten().flat_map(|it| it.metadata());
        let own: u64 = files
            .filter(|it| it.nlink() == 1)
            .map(|it| it.blocks() * 512)
            .sum();
        Ok(Saved {
            name,
            bytes: own,
            roster,
        })
    }

    pub(super) fn load(&self, saved: &Saved) -> Reply<Snapshot> {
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

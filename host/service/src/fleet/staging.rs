//! Directories that are made of tenants' archives, for workspaces and for builds.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keiki_rootfs::{Limits, Store};
use keiki_sandbox::Build;

use super::Fleet;
use crate::error::{Refusal, Reply, with_causes};
use crate::lock;
use crate::private::private_directory;
use crate::record::{Nature, Staged};
use crate::token;

/// An archive's table is held in memory, at about 500 bytes for each entry beside its names.
const MAX_ENTRIES: u64 = 500_000;
const MAX_TABLE_BYTES: u64 = 64 << 20;
/// What an entry takes on disk beside its bytes.
const ENTRY_BYTES: u64 = 4096;

impl Fleet {
    /// Unpacks a tar `archive` as an image's layer would be, so that no name or link leads out.
    pub(crate) fn stage(&self, tenant: &str, mut archive: File) -> Reply<Arc<Staged>> {
        let (bytes, name) = (self.room(tenant)?, token::random::<10>()?);
        let stage = self.stage_of(tenant);
        private_directory(&stage)?;
        let scratch = tempfile::tempdir_in(&stage)?;
        let store = Store::new(scratch.path()).with_limits(Limits {
            entries: MAX_ENTRIES.min(bytes / ENTRY_BYTES),
            table_bytes: MAX_TABLE_BYTES,
            bytes,
        });
        let job = Build::unattended();
        let tree = (store.import(&mut archive, &job))
            .and_then(|layer| store.compose(&[layer], &job)?.extract(Path::new("/"), &job))
            .map_err(|why| Refusal::bad(format_args!("archive: {}", with_causes(&why))))?;
        let (tenant, bytes) = (tenant.to_owned(), size_of_tree(&tree)?);
        // Others may have been unpacked meanwhile.
        self.room(&tenant)?;
        fs::rename(tree, stage.join(&name))?;
        let staged = Arc::new(Staged {
            name: name.clone(),
            tenant,
            bytes,
        });
        lock(&self.staged).insert(name, staged.clone());
        Ok(staged)
    }

    /// Holds the tenant's directories by their names. A build's copies can reach all of it.
    pub(crate) fn stage_of(&self, tenant: &str) -> PathBuf {
        self.stage.join(format!("of-{tenant}"))
    }

    /// Has a record that was stored share its directory with the others that name it.
    pub(super) fn take_up(&self, nature: &mut Nature) {
        if let Some(own) = &mut nature.staged {
            *own = lock(&self.staged)
                .entry(own.name.clone())
                .or_insert(own.clone())
                .clone();
        }
    }

    /// Removes the directories that nothing holds. What stays is swept at the next start.
    pub(super) fn clear_stage(&self) {
        let unused =
            Vec::from_iter(lock(&self.staged).extract_if(|_, it| Arc::strong_count(it) == 1));
        for (name, it) in unused {
            let _ = fs::remove_dir_all(self.stage_of(&it.tenant).join(name));
        }
    }
}

fn size_of_tree(root: &Path) -> std::io::Result<u64> {
    let (mut pending, mut bytes) = (vec![PathBuf::from(root)], 0);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory)? {
            let (about, path) = entry.and_then(|it| Ok((it.metadata()?, it.path())))?;
            bytes += about.len().max(ENTRY_BYTES);
            pending.extend(about.is_dir().then_some(path));
        }
    }
    Ok(bytes)
}

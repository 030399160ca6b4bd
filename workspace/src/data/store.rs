//! The layer's data files, by id.
//!
//! Ids only grow, so sealing is a matter of remembering the next one. No file below it is ever
//! written again under that id, so an id in a saved state always means the same bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::Source;
use super::pack::Index;
use crate::Error;
use crate::attributes::{BLOCK_BYTES, SECTOR_BYTES};
use crate::descriptors::{Access, File};
use crate::host::open_beneath;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct DataId(pub(crate) u64);

impl DataId {
    fn file_name(self) -> Vec<u8> {
        self.0.to_string().into_bytes()
    }
}

/// A file's length, and how much of the disk it takes, both in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Footprint {
    pub(crate) size: u64,
    pub(crate) allocated: u64,
}

impl Footprint {
    pub(crate) fn of(file: impl AsFd) -> Result<Self> {
        let stat = fs::statat(file, c"", AtFlags::EMPTY_PATH)?;
        Ok(Self {
            size: stat.st_size.cast_unsigned(),
            allocated: stat.st_blocks.cast_unsigned().saturating_mul(SECTOR_BYTES),
        })
    }

    /// That of a small file with no holes.
    pub(crate) fn dense(size: u64) -> Self {
        let allocated = size.next_multiple_of(BLOCK_BYTES);
        Self { size, allocated }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Store {
    pub(crate) scratch: Option<OwnedFd>,
    /// Each index is read when it is first needed, which keeps that off a clone's way.
    packs: Vec<(File, Option<Index>)>,
    /// Every file that the layer refers to.
    files: BTreeMap<DataId, Footprint>,
    /// The sum of what `files` take, wide enough for whatever a state claims.
    allocated: u128,
    /// Those of `files` that are in the scratch directory. The rest are in packs.
    loose: BTreeSet<DataId>,
    /// Files in the scratch directory that are yet to be removed.
    doomed: Vec<DataId>,
    next: DataId,
    first_unsealed: DataId,
    /// Whether the owner may be reading the files below `first_unsealed`.
    is_sealed: bool,
}

impl Store {
    /// A store whose `files` are all in packs.
    pub(crate) fn restore(next: DataId, files: impl Iterator<Item = (DataId, Footprint)>) -> Self {
        let mut store = Self {
            next,
            first_unsealed: next,
            ..Self::default()
        };
        files.for_each(|(id, footprint)| store.resize(id, footprint));
        store
    }

    /// Takes over the scratch directory of `old`, whose files are all to be removed.
    pub(crate) fn succeed(&mut self, old: &mut Self) {
        self.scratch = old.scratch.take();
        self.doomed = std::mem::take(&mut old.doomed);
        self.doomed.extend(&old.loose);
        self.next = self.next.max(old.next);
        self.first_unsealed = self.next;
        self.is_sealed = old.is_sealed;
    }

    /// Packs that are here already came with a later state, and stay.
    pub(crate) fn offer_packs(&mut self, packs: Vec<OwnedFd>) {
        if self.packs.is_empty() {
            self.packs = packs.into_iter().map(|it| (Arc::new(it), None)).collect();
        }
    }

    pub(crate) fn next_id(&self) -> DataId {
        self.next
    }

    pub(crate) fn allocated(&self) -> u64 {
        self.allocated.try_into().unwrap_or(u64::MAX)
    }

    pub(crate) fn footprint(&self, id: DataId) -> Footprint {
        self.files.get(&id).copied().unwrap_or_default()
    }

    pub(crate) fn resize(&mut self, id: DataId, footprint: Footprint) {
        let old = self.files.insert(id, footprint).unwrap_or_default();
        self.allocated += u128::from(footprint.allocated);
        self.allocated -= u128::from(old.allocated);
    }

    /// Makes an empty file, open for writing.
    pub(crate) fn create(&mut self) -> Result<(DataId, OwnedFd)> {
        let id = self.issue();
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        let mode = Mode::RUSR | Mode::WUSR;
        let file = open_beneath(self.directory()?, &id.file_name(), flags, mode)?;
        self.loose.insert(id);
        Ok((id, file))
    }

    /// Makes a file with the first `size` bytes of `source`, open for writing.
    pub(crate) fn copy(&mut self, source: &Source, size: u64) -> Result<(DataId, OwnedFd)> {
        let (id, file) = self.create()?;
        if size > 0 {
            let copied = source.copy_to(file.as_fd(), size);
            let footprint = copied.and_then(|()| Footprint::of(&file));
            let footprint = footprint.inspect_err(|_| self.discard(id))?;
            self.resize(id, footprint);
        }
        Ok((id, file))
    }

    pub(crate) fn is_loose(&self, id: DataId) -> bool {
        self.loose.contains(&id)
    }

    /// Opens a file of the scratch directory.
    pub(crate) fn open(&self, id: DataId, access: Access) -> Result<OwnedFd> {
        let name = id.file_name();
        open_beneath(self.directory()?, &name, access.flags(), Mode::empty())
    }

    /// Finds a file that this store did not make. It is in a pack or, when the owner looks at a
    /// running sandbox, in that sandbox's scratch directory.
    pub(crate) fn inherited(&mut self, id: DataId) -> std::result::Result<Source, Error> {
        let mut found = None;
        for (pack, index) in &mut self.packs {
            let index = match index {
                Some(index) => index,
                None => index.insert(Index::load(pack)?),
            };
            found = index.0.get(&id).cloned().map(Source::Packed);
            if found.is_some() {
                break;
            }
        }
        let source = match (found, &self.scratch) {
            (Some(source), _) => source,
            (None, Some(scratch)) => open_untrusted(scratch.as_fd(), id)?,
            (None, None) => return Err(Error::DataMissing(id.0)),
        };
        if source.footprint().map_err(Error::data)?.size != self.footprint(id).size {
            return Err(Error::DataMissing(id.0));
        }
        Ok(source)
    }

    /// The id under which a file may be written in place. There is none if it must be copied.
    pub(crate) fn thaw(&mut self, id: DataId) -> Result<Option<DataId>> {
        if id >= self.first_unsealed {
            return Ok(Some(id));
        }
        if self.is_sealed || !self.is_loose(id) {
            return Ok(None);
        }
        let new = self.issue();
        let (scratch, flags) = (self.directory()?, RenameFlags::empty());
        fs::renameat_with(scratch, id.file_name(), scratch, new.file_name(), flags)?;
        self.loose.remove(&id);
        self.loose.insert(new);
        let footprint = self.files.remove(&id).unwrap_or_default();
        self.files.insert(new, footprint);
        Ok(Some(new))
    }

    /// Lets go of a file that the layer no longer needs.
    pub(crate) fn discard(&mut self, id: DataId) {
        self.allocated -= u128::from(self.files.remove(&id).unwrap_or_default().allocated);
        if !self.loose.remove(&id) {
            return;
        }
        if self.is_sealed && id < self.first_unsealed {
            self.doomed.push(id);
        } else {
            self.unlink(id);
        }
    }

    /// Removes the files whose removal had to wait.
    pub(crate) fn sweep(&mut self) {
        while !self.is_sealed
            && let Some(id) = self.doomed.pop()
        {
            self.unlink(id);
        }
    }

    pub(crate) fn seal(&mut self) {
        self.first_unsealed = self.next;
        self.is_sealed = true;
    }

    pub(crate) fn unseal(&mut self) {
        self.is_sealed = false;
    }

    fn directory(&self) -> Result<BorrowedFd<'_>> {
        self.scratch.as_ref().map(AsFd::as_fd).ok_or(Errno::ROFS)
    }

    /// A state's ids are far below the largest, so this cannot overflow.
    fn issue(&mut self) -> DataId {
        let id = self.next;
        self.next = DataId(id.0 + 1);
        id
    }

    fn unlink(&self, id: DataId) {
        if let Some(scratch) = &self.scratch {
            // A file that will not go now goes with the scratch directory.
            let _ = fs::unlinkat(scratch, id.file_name(), AtFlags::empty());
        }
    }
}

/// Opens a data file in a directory that a hostile monitor may have filled with anything.
pub(super) fn open_untrusted(
    scratch: BorrowedFd<'_>,
    id: DataId,
) -> std::result::Result<Source, Error> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = match open_beneath(scratch, &id.file_name(), flags, Mode::empty()) {
        Err(Errno::NOENT | Errno::LOOP | Errno::NXIO) => return Err(Error::DataMissing(id.0)),
        other => other.map_err(Error::data)?,
    };
    let stat = fs::statat(&file, c"", AtFlags::EMPTY_PATH).map_err(Error::data)?;
    if !FileType::from_raw_mode(stat.st_mode).is_file() {
        return Err(Error::DataMissing(id.0));
    }
    Ok(Source::File(Arc::new(file)))
}

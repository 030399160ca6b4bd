//! Opening and listing directories.

use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::abi::{DIRENT_ALIGNMENT, Dirent, EntryOut, OpenOut, TransferIn};
use super::{Exchange, MAX_TRANSFER_BYTES};
use crate::Server;
use crate::attributes::InodeNumber;
use crate::descriptors::Access;
use crate::handles::{Handle, HandleId};
use crate::inodes::{NodeId, Place};

/// The positions that `.` and `..` take before a listing's entries.
const DOTS: usize = 2;
/// The offset that follows the last entry. keiki's guest kernel asks for no more after it.
const END: u64 = i64::MAX as u64;
/// How far a mode's type bits are from those of a `d_type`.
const KIND_SHIFT: u32 = 12;

/// What Linux asks for at a time.
const USUAL_PAGE_BYTES: usize = 4096;

/// What a listing says about each entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    Names,
    /// Each entry is looked up too, which saves the guest a request for it.
    Attributes,
}

impl Exchange<'_> {
    pub(super) fn opendir(&mut self) -> Result<()> {
        let Server { tree, handles, .. } = self.server;
        tree.ensure_directory(self.node)?;
        let handle = Handle {
            node: self.node,
            access: Access::Read,
        };
        let id = handles.open(&mut tree.inodes, handle)?;
        self.answer.put(&OpenOut {
            fh: id.0,
            ..OpenOut::default()
        })
    }

    pub(super) fn readdir(&mut self, detail: Detail) -> Result<()> {
        let TransferIn {
            fh, offset, size, ..
        } = self.arguments.fixed()?;
        let id = HandleId(fh);
        let parent = self.server.handles.get(id)?.node;
        if offset == 0 {
            self.server.handles.drop_listing(id);
        }
        let max_bytes = (self.answer.room()).min(size.min(MAX_TRANSFER_BYTES) as usize);
        let mut page = Page {
            bytes: Vec::with_capacity(max_bytes.min(USUAL_PAGE_BYTES)),
            max_bytes,
            detail,
        };
        let mut position = usize::try_from(offset).map_err(|_| Errno::INVAL)?;
        while self.server.add_entry(&mut page, id, parent, position)? {
            position += 1;
        }
        self.answer.put(page.bytes.as_slice())
    }
}

impl Server {
    /// Adds the entry at `position` to `page`, and says whether to go on to the next.
    fn add_entry(
        &mut self,
        page: &mut Page,
        id: HandleId,
        parent: NodeId,
        position: usize,
    ) -> Result<bool> {
        let tree = &mut self.tree;
        let listing = self
            .handles
            .listing(id, |max_bytes| tree.list(parent, max_bytes))?;
        let next = match (position as u64).saturating_add(1) {
            next if next == (DOTS + listing.len()) as u64 => END,
            next => next,
        };
        let Some(index) = position.checked_sub(DOTS) else {
            let (name, node) = match position {
                0 => (b".".as_slice(), parent),
                _ => (b"..".as_slice(), tree.parent(parent)?),
            };
            let number = tree.number(node).unwrap_or(InodeNumber(node.0));
            let fits = page.has_room(name);
            if fits {
                page.push(
                    next,
                    name,
                    number,
                    FileType::Directory,
                    &EntryOut::default(),
                );
            }
            return Ok(fits);
        };
        let Some(listed) = listing
            .get(index)
            .filter(|it| page.has_room(it.name.as_bytes()))
        else {
            return Ok(false);
        };
        let (mut number, mut kind, mut entry) = (listed.number, listed.kind, EntryOut::default());
        let place = Place {
            parent,
            name: listed.name.clone(),
        };
        if page.detail == Detail::Attributes {
            match tree.find(&place) {
                Ok(Some(found)) => {
                    (number, kind) = (found.attributes.number, found.attributes.kind);
                    entry = self.hand_out(&found)?;
                }
                Ok(None) => return Ok(true),
                // The guest meets the error if it looks the name up itself.
                Err(_) => {}
            }
        }
        page.push(next, place.name.as_bytes(), number, kind, &entry);
        Ok(true)
    }
}

/// The part of a listing that goes in one reply.
struct Page {
    bytes: Vec<u8>,
    max_bytes: usize,
    detail: Detail,
}

impl Page {
    fn has_room(&self, name: &[u8]) -> bool {
        let entry = match self.detail {
            Detail::Names => 0,
            Detail::Attributes => size_of::<EntryOut>(),
        };
        let len = entry + size_of::<Dirent>() + name.len().next_multiple_of(DIRENT_ALIGNMENT);
        self.bytes.len() + len <= self.max_bytes
    }

    fn push(
        &mut self,
        next: u64,
        name: &[u8],
        number: InodeNumber,
        kind: FileType,
        entry: &EntryOut,
    ) {
        let dirent = Dirent {
            ino: number.0,
            off: next,
            namelen: name.len() as u32,
            kind: match kind {
                FileType::Unknown => libc::DT_UNKNOWN.into(),
                known => known.as_raw_mode() >> KIND_SHIFT,
            },
        };
        if self.detail == Detail::Attributes {
            self.bytes.extend(entry.as_bytes());
        }
        self.bytes.extend(dirent.as_bytes());
        self.bytes.extend(name);
        self.bytes
            .resize(self.bytes.len().next_multiple_of(DIRENT_ALIGNMENT), 0);
    }
}

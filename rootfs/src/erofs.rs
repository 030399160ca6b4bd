//! Writes an image's head: all of an EROFS but its regular files' contents.
//!
//! The format is that of Linux's `fs/erofs/erofs_fs.h`, with 4 KiB blocks and no optional feature.
//!
//! ```text
//! superblock | inodes, each with its attributes and its tail | directories' and links' blocks
//! ```
//!
//! A regular file is one run of whole blocks in the data that follows the head, which is what DAX
//! needs. The last part of a directory, and a link's target, sit beside the inode if they fit in
//! its block. A directory's children are neighbours, so that listing it touches few pages.
//!
//! The same tree always gives the same bytes. A saved guest has some of them in its cache, so any
//! change to them, here or in `merge`, needs a new [`VERSION`].

use std::collections::HashMap;

use keiki_toolchain::Job;
use rustix::fs::FileType;

use crate::entry::{Content, xattr_namespace};
use crate::limits::within;
use crate::piece::{PAGE, PAGE_BYTES, PieceWriter};
use crate::tree::{Node, NodeId, ROOT};
use crate::{ImageId, Result, Tree};

/// Part of every image's id.
pub(crate) const VERSION: u32 = 1;

const SUPERBLOCK_OFFSET: u64 = 1024;
const SUPERBLOCK_BYTES: u64 = 128;
const MAGIC: u32 = 0xe0f5_e1e2;
/// Says that an inode's time is that of its last modification.
const FEATURE_MTIME: u32 = 2;

/// An inode's number is its offset in these units.
const SLOT_BYTES: u64 = 32;
/// Only the extended form has its own time, and wide ids and sizes.
const INODE_BYTES: u64 = 64;
const EXTENDED_FLAT_PLAIN: u16 = 1;
const EXTENDED_FLAT_INLINE: u16 = 1 | 2 << 1;
const XATTR_HEADER_BYTES: usize = 12;
const XATTR_ALIGNMENT: usize = 4;
const DIRENT_BYTES: usize = 12;

struct Inode<'a> {
    node: &'a Node,
    id: NodeId,
    links: u32,
    offset: u64,
    /// The size of a directory or a link.
    size: u64,
    /// How much of that follows the inode. The rest is in blocks.
    tail_bytes: u64,
    /// Where those blocks start, after the last inode's block.
    blocks_offset: u64,
}

/// One name in a directory.
type Dirent<'a> = (&'a [u8], NodeId, &'a Node);

struct Head<'a> {
    tree: &'a Tree,
    inodes: Vec<Inode<'a>>,
    /// Each node's place in `inodes`.
    numbers: HashMap<NodeId, usize>,
    inodes_end: u64,
    end: u64,
}

pub(crate) fn write_head(
    tree: &Tree,
    id: &ImageId,
    out: &mut PieceWriter,
    job: &Job<'_>,
) -> Result<()> {
    let mut head = Head::of(tree);
    head.lay_out(job)?;
    let bytes = head.end + tree.data.iter().map(|piece| piece.seal.bytes).sum::<u64>();
    within("the image", bytes, u64::from(u32::MAX) * PAGE, "bytes")?;

    out.skip_to(SUPERBLOCK_OFFSET)?;
    out.write(&head.superblock(id, (bytes / PAGE) as u32))?;
    for (number, inode) in (1..).zip(&head.inodes) {
        job.check()?;
        let xattrs = xattrs(inode.node);
        out.skip_to(inode.offset)?;
        out.write(&head.encode(inode, number, xattrs.len()))?;
        out.write(&xattrs)?;
        if inode.tail_bytes > 0 {
            let body = head.body(inode);
            out.write(
                body.rchunks(inode.tail_bytes as usize)
                    .next()
                    .unwrap_or_default(),
            )?;
        }
    }
    for inode in head.inodes.iter().filter(|it| it.size > it.tail_bytes) {
        job.check()?;
        let mut body = head.body(inode);
        body.truncate((inode.size - inode.tail_bytes) as usize);
        out.skip_to(head.inodes_end + inode.blocks_offset)?;
        out.write(&body)?;
    }
    out.skip_to(head.end)
}

impl<'a> Head<'a> {
    /// Lists what can be reached from the root, breadth first, and counts the links to each.
    fn of(tree: &'a Tree) -> Self {
        let mut head = Self {
            tree,
            inodes: Vec::new(),
            numbers: HashMap::new(),
            inodes_end: 0,
            end: 0,
        };
        if let Some(root) = tree.nodes.get(ROOT) {
            head.inode_mut(ROOT, root);
        }
        let mut next = 0;
        while let Some(&Inode { id, node, .. }) = head.inodes.get(next) {
            next += 1;
            // With `.` and `..` among the names, a directory's count is the usual one.
            for (_, id, node) in head.listing(id, node) {
                if let Some(inode) = head.inode_mut(id, node) {
                    inode.links = inode.links.saturating_add(1);
                }
            }
        }
        head
    }

    fn inode_mut(&mut self, id: NodeId, node: &'a Node) -> Option<&mut Inode<'a>> {
        let number = *self.numbers.entry(id).or_insert_with(|| {
            self.inodes.push(Inode {
                node,
                id,
                links: 0,
                offset: 0,
                size: 0,
                tail_bytes: 0,
                blocks_offset: 0,
            });
            self.inodes.len() - 1
        });
        self.inodes.get_mut(number)
    }

    fn lay_out(&mut self, job: &Job<'_>) -> Result<()> {
        // No size depends on an offset.
        let sizes = Vec::from_iter(self.inodes.iter().map(|it| self.body(it).len() as u64));
        // The root comes first, since the superblock has only 16 bits for its number.
        let (mut offset, mut blocks_offset) = (SUPERBLOCK_OFFSET + SUPERBLOCK_BYTES, 0);
        for (inode, size) in self.inodes.iter_mut().zip(sizes) {
            job.check()?;
            let fixed = INODE_BYTES + xattrs(inode.node).len() as u64;
            let tail = Some(size % PAGE).filter(|tail| fixed + tail <= PAGE);
            let tail = tail.unwrap_or(0);
            // A tail may not cross a block's end. Attributes may.
            if offset % PAGE + fixed + tail > PAGE {
                offset = offset.next_multiple_of(PAGE);
            }
            (inode.offset, inode.blocks_offset) = (offset, blocks_offset);
            (inode.size, inode.tail_bytes) = (size, tail);
            offset = (offset + fixed + tail).next_multiple_of(SLOT_BYTES);
            blocks_offset += (size - tail).next_multiple_of(PAGE);
        }
        self.inodes_end = offset.next_multiple_of(PAGE);
        self.end = self.inodes_end + blocks_offset;
        Ok(())
    }

    fn nid(&self, id: NodeId) -> u64 {
        let inode = self.numbers.get(&id).and_then(|&it| self.inodes.get(it));
        inode.map_or(0, |inode| inode.offset / SLOT_BYTES)
    }

    /// A directory's names. Linux searches them by halves, so `.` and `..` are sorted with the rest.
    fn listing(&self, id: NodeId, node: &'a Node) -> Vec<Dirent<'a>> {
        let (Content::Directory, Some(parent)) =
            (&node.content, self.tree.nodes.get(node.place.parent))
        else {
            return Vec::new();
        };
        let dots = [(&b"."[..], id, node), (b"..", node.place.parent, parent)];
        let mut listing = Vec::from_iter(self.tree.children(node).chain(dots));
        listing.sort_by_key(|&(name, ..)| name);
        listing
    }

    /// The bytes of a link or a directory. Each block of a directory is its records and then their
    /// names, which have nothing between them.
    fn body(&self, inode: &Inode<'a>) -> Vec<u8> {
        if let Content::Symlink(target) = &inode.node.content {
            return target.clone();
        }
        let listing = self.listing(inode.id, inode.node);
        let (mut rest, mut body) = (&*listing, Vec::new());
        while !rest.is_empty() {
            let mut used = 0;
            let fitting = rest.iter().take_while(|(name, ..)| {
                used += DIRENT_BYTES + name.len();
                used <= PAGE_BYTES
            });
            let block;
            (block, rest) = rest.split_at(fitting.count());
            body.resize(body.len().next_multiple_of(PAGE_BYTES), 0);
            let mut name_offset = block.len() * DIRENT_BYTES;
            for &(name, id, node) in block {
                body.extend_from_slice(&self.nid(id).to_le_bytes());
                body.extend_from_slice(&(name_offset as u16).to_le_bytes());
                body.extend_from_slice(&[types(&node.content).1, 0]);
                name_offset += name.len();
            }
            for (name, ..) in block {
                body.extend_from_slice(name);
            }
        }
        body
    }

    fn superblock(&self, id: &ImageId, blocks: u32) -> Vec<u8> {
        [
            &MAGIC.to_le_bytes()[..],
            &[0; 4], // No checksum.
            &FEATURE_MTIME.to_le_bytes(),
            &[PAGE.ilog2() as u8, 0],
            &(self.nid(ROOT) as u16).to_le_bytes(),
            &(self.inodes.len() as u64).to_le_bytes(),
            &[0; 12], // The time of compact inodes.
            &blocks.to_le_bytes(),
            &[0; 8],             // Inodes and shared attributes are counted from block 0.
            id.0.split_at(16).0, // The UUID, which an overlay wants for its file handles.
        ]
        .concat()
    }

    fn encode(&self, inode: &Inode<'_>, number: u32, xattr_bytes: usize) -> Vec<u8> {
        let Node {
            attributes,
            content,
            ..
        } = inode.node;
        let block = |offset: u64| (offset / PAGE) as u32;
        let (size, location) = match *content {
            Content::File { size: 0, .. } | Content::Fifo => (0, 0),
            Content::File { offset, size } => (size, block(self.end + offset)),
            Content::Directory | Content::Symlink(_) if inode.size == inode.tail_bytes => {
                (inode.size, 0)
            }
            Content::Directory | Content::Symlink(_) => {
                (inode.size, block(self.inodes_end + inode.blocks_offset))
            }
            // As Linux's `new_encode_dev` has it.
            Content::Character(it) | Content::Block(it) => (
                0,
                it.minor & 0xff | it.major << 8 | (it.minor & !0xff) << 12,
            ),
        };
        let format = match inode.tail_bytes {
            0 => EXTENDED_FLAT_PLAIN,
            _ => EXTENDED_FLAT_INLINE,
        };
        // The header counts as one unit.
        let xattr_units = (xattr_bytes.checked_sub(XATTR_HEADER_BYTES))
            .map_or(0, |bytes| 1 + bytes / XATTR_ALIGNMENT);
        let mode = types(content).0.as_raw_mode() as u16 | attributes.mode;
        [
            &format.to_le_bytes()[..],
            &(xattr_units as u16).to_le_bytes(),
            &mode.to_le_bytes(),
            &[0; 2],
            &size.to_le_bytes(),
            &location.to_le_bytes(),
            &number.to_le_bytes(),
            &attributes.uid.to_le_bytes(),
            &attributes.gid.to_le_bytes(),
            &attributes.mtime.seconds.to_le_bytes(),
            &attributes.mtime.nanoseconds.to_le_bytes(),
            &inode.links.to_le_bytes(),
            &[0; 16],
        ]
        .concat()
    }
}

/// A file's type in its mode, and in a directory's record of it.
fn types(content: &Content) -> (FileType, u8) {
    match content {
        Content::File { .. } => (FileType::RegularFile, 1),
        Content::Directory => (FileType::Directory, 2),
        Content::Character(_) => (FileType::CharacterDevice, 3),
        Content::Block(_) => (FileType::BlockDevice, 4),
        Content::Fifo => (FileType::Fifo, 5),
        Content::Symlink(_) => (FileType::Symlink, 7),
    }
}

/// A node's extended attributes, as they follow its inode. None is shared with another inode.
fn xattrs(node: &Node) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (name, value) in &node.attributes.xattrs {
        let Some((namespace, name)) = xattr_namespace(name) else {
            continue;
        };
        bytes.resize(bytes.len().max(XATTR_HEADER_BYTES), 0);
        bytes.extend_from_slice(&[name.len() as u8, namespace]);
        bytes.extend_from_slice(&(value.len() as u16).to_le_bytes());
        bytes.extend_from_slice(name);
        bytes.extend_from_slice(value);
        bytes.resize(bytes.len().next_multiple_of(XATTR_ALIGNMENT), 0);
    }
    bytes
}

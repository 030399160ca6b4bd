//! How much an archive may ask of the host.

use crate::{Error, Result};

/// The most layers in an image, as in Docker. Each takes a descriptor and a mapping in a monitor.
pub const MAX_LAYERS: usize = 127;

/// Linux's limit, less the NUL. It holds for links' targets too.
pub(crate) const PATH_BYTES: usize = 4095;
/// Linux's limit on a file's name, and on an extended attribute's.
pub(crate) const NAME_BYTES: usize = 255;
/// The most names in a path. Importing a directory keeps a descriptor open for each.
pub(crate) const DEPTH: usize = 256;
/// EROFS counts an extended attribute's value in 16 bits.
pub(crate) const XATTR_BYTES: usize = 65_535;
/// All the extended attributes of one file.
pub(crate) const XATTRS_BYTES: usize = 128 << 10;
/// One PAX header, or one of GNU's long names.
pub(crate) const EXTENSION_BYTES: u64 = 1 << 20;
/// How many of those may precede an entry.
pub(crate) const EXTENSIONS: usize = 8;
/// The stretches of data in one sparse file.
pub(crate) const SPARSE_EXTENTS: usize = 1 << 20;
/// The padding after an archive's end.
pub(crate) const TRAILING_BYTES: u64 = 64 << 20;
/// A decompressor's window: what `zstd --long` and `xz -9` need.
pub(crate) const WINDOW_BYTES: u32 = 128 << 20;
/// The symbolic links on the way to one file, as in Linux.
pub(crate) const LINKS_FOLLOWED: usize = 40;
/// The names on the way to one file, those in links' targets included.
pub(crate) const NAMES_FOLLOWED: usize = 1024;

/// The limits that can be set. The defaults are well above real images.
///
/// Importing streams everything. Merging layers keeps their entries in memory, at about 500 bytes
/// each beside their names.
///
/// The other limits are fixed: 4,095 bytes and 256 names in a path, 255 bytes in a name, 65,535
/// bytes in an extended attribute and 128 KiB in those of one file, 1 MiB in a PAX header, 2²⁰
/// extents in a sparse file, 64 MiB after an archive's end, and 128 MiB in a decompressor's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The entries in a layer, and in all the layers of an image with the directories that they
    /// imply. By default, 4 million.
    pub entries: u64,
    /// The paths, links' targets and extended attributes of those entries. By default, 1 GiB.
    pub table_bytes: u64,
    /// The unpacked size of a layer, holes included. By default, 128 GiB.
    pub bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            entries: 4_000_000,
            table_bytes: 1 << 30,
            bytes: 128 << 30,
        }
    }
}

/// Fails if `amount` of `unit` is over `limit`.
pub(crate) fn within(what: &str, amount: u64, limit: u64, unit: &'static str) -> Result<()> {
    if amount > limit {
        let what = what.to_owned();
        return Err(Error::TooLarge { what, limit, unit });
    }
    Ok(())
}

/// What one layer or image has used of the limits.
pub(crate) struct Budget {
    what: &'static str,
    limits: Limits,
    entries: u64,
    table_bytes: u64,
    bytes: u64,
}

impl Budget {
    pub(crate) fn new(what: &'static str, limits: Limits) -> Self {
        Self {
            what,
            limits,
            entries: 0,
            table_bytes: 0,
            bytes: 0,
        }
    }

    pub(crate) fn spend_entry(&mut self, table_bytes: usize) -> Result<()> {
        self.entries += 1;
        self.table_bytes += table_bytes as u64;
        within(self.what, self.entries, self.limits.entries, "entries")?;
        let unit = "bytes of names and attributes";
        within(self.what, self.table_bytes, self.limits.table_bytes, unit)
    }

    pub(crate) fn spend_bytes(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        within(self.what, self.bytes, self.limits.bytes, "unpacked bytes")
    }
}

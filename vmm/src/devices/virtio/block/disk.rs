//! What is behind a virtio-blk device.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

pub(super) const SECTOR_BYTES: u64 = 512;

/// An open file or block device.
#[derive(Debug)]
pub struct Disk {
    pub(super) file: File,
    pub(super) read_only: bool,
    /// A last part of a sector is left out.
    pub(super) sectors: u64,
    /// Made as Firecracker makes it, since guests name disks by it in `/dev/disk/by-id`.
    pub(super) serial: String,
}

impl Disk {
    /// Opens `path`, and measures it.
    pub fn open(path: &Path, read_only: bool) -> io::Result<Self> {
        // Opening a FIFO would wait for its other end.
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() && !kind.is_char_device() {
            return Err(io::Error::other("it is neither a file nor a device"));
        }
        let mut file = File::options().read(true).write(!read_only).open(path)?;
        let metadata = file.metadata()?;
        Ok(Self {
            sectors: file.seek(SeekFrom::End(0))? / SECTOR_BYTES,
            serial: format!("{}{}{}", metadata.dev(), metadata.rdev(), metadata.ino()),
            file,
            read_only,
        })
    }
}

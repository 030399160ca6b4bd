//! The owner's side of a scratch disk: an empty one, and the files that a running one consists of.
//!
//! The owner makes the file that a monitor writes to and keeps it open. So it has no name for a
//! monitor to change, and goes with the last of the two.

use std::fs::{DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};

use keiki_snapshot::{Layer, LiveDisk, Part, Stack};
use keiki_toolchain::Tool;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::{Build, Error, Home, Result, Sandbox};

/// An ordinary user's `PATH` often lacks its directory.
const MKE2FS: [Tool; 3] = [
    Tool::new("mke2fs", "e2fsprogs"),
    Tool::new("/usr/sbin/mke2fs", "e2fsprogs"),
    Tool::new("/sbin/mke2fs", "e2fsprogs"),
];
/// No journal and no spare superblock, since a disk is only ever seen with the memory of the guest
/// that has it mounted. Tables are written as they come into use.
const FEATURES: &str = "none,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,\
    huge_file,large_file,sparse_super,sparse_super2,uninit_bg";
const EXTENDED_OPTIONS: &str = "lazy_itable_init=1,nodiscard,num_backup_sb=0,packed_meta_blocks=1";
const BYTES_PER_INODE: &str = "8192";

/// A running sandbox's disk.
pub(crate) struct Disk {
    layers: Stack,
    top: File,
}

/// A disk of so many `bytes` with an empty ext4 on it.
pub(crate) fn format(bytes: u64, build: &Build<'_>) -> Result<Stack> {
    let failed = || Error::system::<std::io::Error>("make an empty disk");
    let create = || {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let image = File::from(memfd_create("keiki-disk", flags)?);
        image.set_len(bytes)?;
        Ok((image.try_clone()?, image))
    };
    let (input, image) = create().map_err(failed())?;
    let [usual, ..] = MKE2FS;
    let tool = MKE2FS.into_iter().find(|it| it.find().is_ok());
    (tool.unwrap_or(usual).call().isolated())
        .env("MKE2FS_CONFIG", "/dev/null")
        .args(["-q", "-F", "-b", "4096", "-I", "256", "-m", "0"])
        .args(["-i", BYTES_PER_INODE, "-O", FEATURES])
        .args(["-E", EXTENDED_OPTIONS, "/proc/self/fd/0"])
        .stdin(input)
        .run(build)?;
    let seals = SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW;
    fcntl_add_seals(&image, seals).map_err(|errno| failed()(errno.into()))?;
    Stack::of_image(image).map_err(failed())
}

/// A file in the home's `scratch/` that has no name.
pub(crate) fn scratch_file(home: &Home) -> Result<File> {
    let scratch = home.scratch();
    (DirBuilder::new().recursive(true).mode(0o700))
        .create(&scratch)
        .and_then(|()| tempfile::tempfile_in(&scratch))
        .map_err(Error::file("write in", &scratch))
}

/// A finished `file` as monitors get it: by a descriptor that only reads.
pub(crate) fn read_only(file: &File) -> Result<Part> {
    let reopened = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()));
    (reopened.map(Part::unnamed)).map_err(Error::system("reopen a snapshot's file"))
}

impl Disk {
    /// A copy of the disk that has these `layers`, if there is one.
    pub(crate) fn over(layers: Option<&Stack>, home: &Home) -> Result<Option<Self>> {
        let copy = |layers: &Stack| {
            let layers = layers.clone();
            scratch_file(home).map(|top| Self { layers, top })
        };
        layers.map(copy).transpose()
    }

    pub(crate) fn top(&self) -> &File {
        &self.top
    }

    pub(crate) fn for_monitor(&self) -> keiki_vmm::Disk<'_> {
        keiki_vmm::Disk {
            layers: &self.layers,
            top: &self.top,
        }
    }
}

impl Sandbox {
    /// The space on the host that its scratch disk takes beyond what it shares with snapshots.
    pub fn disk_usage(&self) -> Result<u64> {
        let status = self.disk.as_ref().map(|it| it.top.metadata()).transpose();
        let status = status.map_err(Error::system("measure a scratch disk"))?;
        Ok(status.map_or(0, |it| it.blocks() * 512))
    }

    /// The disk, if there is one, with the `changes` that the monitor says it has sealed.
    pub(crate) fn live_disk(&self, changes: Layer) -> Result<Option<LiveDisk<'_>>> {
        let disk = self.disk.as_ref();
        Ok((disk.map(|it| LiveDisk::new(&it.layers, &it.top, changes))).transpose()?)
    }

    /// The same as layers that have no names.
    pub(crate) fn disk_in_scratch(&self, changes: Layer) -> Result<Option<Stack>> {
        let Some(disk) = self.live_disk(changes)? else {
            return Ok(None);
        };
        let (mut layers, needs_more) = disk.foundation(false);
        if needs_more {
            let home = &self.origin.home;
            let file = scratch_file(home)?;
            let layer = disk.write_layer(&layers, &file);
            let layer = layer.map_err(Error::file("copy a disk to", &home.scratch()))?;
            layers.push(layer, read_only(&file)?)?;
        }
        Ok(Some(layers))
    }

    /// Lets the guest at its disk again. If a snapshot has been `taken`, the sandbox moves onto its
    /// layers, so that no block is held twice or copied twice.
    pub(crate) fn release_disk(&mut self, taken: Option<&keiki_snapshot::Snapshot>) -> Result<()> {
        if self.disk.is_none() {
            return Ok(());
        }
        // Without room for a new top, it goes on with the old.
        let layers = taken.and_then(|it| it.disk.as_ref());
        let moved = Disk::over(layers, &self.origin.home).ok().flatten();
        (self.monitor).release_disk(moved.as_ref().map(Disk::for_monitor))?;
        self.disk = moved.or(self.disk.take());
        Ok(())
    }
}

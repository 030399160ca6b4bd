//! In the emulated host, moves all that is timed off the share and into memory.
//!
//! Opening a file of the share is a round trip to the emulator, which a real host would not make,
//! and which costs most to the monitor that opens most. The copies have small pages, as ext4's do.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use keiki_sandbox::find_launcher;
use rustix::mount::{MountFlags, mount, mount_bind};

use crate::error::Context;
use crate::{Result, Settings};

const MEMORY: &str = "/dev/shm";

/// Covers each file with its copy. The warm snapshots and the audit log start afresh.
pub(crate) fn stage(settings: &Settings) -> Result<()> {
    let template = &settings.template;
    let kernel = (settings.machine.kernel.clone()).unwrap_or_else(|| template.kernel());
    let mut files = vec![settings.keiki.clone(), find_launcher()?, kernel];
    files.extend(
        settings
            .api_monitors()
            .into_iter()
            .map(|(_, program)| program),
    );
    files.extend(template.files()?);
    if settings.qemu.is_some() || !settings.api_monitors().is_empty() {
        files.push(settings.flat_image.clone());
    }
    for (index, file) in files.iter().enumerate() {
        cover(file, &Path::new(MEMORY).join(index.to_string())).cannot("copy a file to memory")?;
    }
    for place in [settings.home.warm(), settings.home.audit()] {
        fs::create_dir_all(&place)
            .and_then(|()| Ok(mount("tmpfs", &place, "tmpfs", MountFlags::empty(), None)?))
            .cannot("keep the warm snapshots and the audit log in memory")?;
    }
    Ok(())
}

fn cover(file: &Path, copy: &Path) -> io::Result<()> {
    fs::copy(file, copy)?;
    File::open(copy)?.set_modified(file.metadata()?.modified()?)?;
    Ok(mount_bind(copy, file)?)
}

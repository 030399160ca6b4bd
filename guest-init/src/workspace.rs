//! The mounted workspace: where it is, what is mounted from it, and how fresh its caches are.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use keiki_protocol::{Arrange, Failure, Refresh};
use rustix::mount::{MountFlags, mount_bind, mount_move, mount_remount};

use crate::boot::{DATA_ONLY, WORKSPACE};
use crate::error::{Context, failure};

/// From `fuse-expiry.patch`.
const SKIPPED_JIFFIES: &str = "/sys/module/fuse/parameters/skipped_jiffies";
/// Over a minute at any tick rate, which is longer than the host lets anything be cached.
const SKIP_JIFFIES: u64 = 1 << 16;

/// A mount cannot be moved beneath itself in one step.
const ASIDE: &str = "/run/keiki/workspace";

pub(crate) struct Workspace {
    path: PathBuf,
    /// A kernel other than keiki's has none.
    expiry: Option<File>,
    skipped_jiffies: u64,
}

impl Workspace {
    pub(crate) fn new() -> Self {
        Self {
            path: WORKSPACE.into(),
            expiry: File::options().write(true).open(SKIPPED_JIFFIES).ok(),
            skipped_jiffies: 0,
        }
    }

    /// The guest's root may have unmounted the workspace, and then there is nothing to refresh.
    pub(crate) fn refresh(&mut self, refresh: Refresh) {
        if refresh.flush {
            rustix::fs::sync();
        }
        self.skipped_jiffies += SKIP_JIFFIES;
        let _ = match &mut self.expiry {
            Some(file) => file.write_all(self.skipped_jiffies.to_string().as_bytes()),
            // This drops the names that are not in use, and their files' pages with them.
            None => mount_remount(&self.path, DATA_ONLY, "").map_err(Into::into),
        };
    }

    pub(crate) fn arrange(&mut self, arrange: &Arrange) -> Result<(), Failure> {
        if !arrange.workspace.is_empty() && path_of(&arrange.workspace) != self.path {
            if path_of(&arrange.workspace).starts_with(&self.path) {
                self.move_to(ASIDE.as_bytes())?;
            }
            self.move_to(&arrange.workspace)?;
        }
        for mount in &arrange.mounts {
            let path = mount_point(&mount.path)?;
            let read_only = MountFlags::BIND | MountFlags::RDONLY | DATA_ONLY;
            mount_bind(self.path.join(path_of(&mount.name)), path)
                .and_then(|()| mount_remount(path, read_only, ""))
                .or_fail(format_args!("mount a data set at {path:?}"))?;
        }
        Ok(())
    }

    fn move_to(&mut self, path: &[u8]) -> Result<(), Failure> {
        let path = mount_point(path)?;
        mount_move(&self.path, path).or_fail(format_args!("move the workspace to {path:?}"))?;
        self.path = path.into();
        Ok(())
    }
}

fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn mount_point(path: &[u8]) -> Result<&Path, Failure> {
    let path = path_of(path);
    if !path.is_absolute() {
        return Err(failure(format_args!("{path:?} is not an absolute path")));
    }
    fs::create_dir_all(path).or_fail(format_args!("make the directory {path:?}"))?;
    Ok(path)
}

//! The directory that is all that a jailed monitor sees.
//!
//! An earlier monitor may have owned it, so nothing in it is believed until it is the root.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown, lchown};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{self, MountPropagationFlags, UnmountFlags};
use rustix::process;
use rustix::thread::UnshareFlags;

use super::unshare;
use crate::error::{Context, Result};

const DIRECTORIES: [&str; 4] = ["/", "/dev", "/dev/net", "/run"];
const DEVICES: [(&str, u32, u32); 3] = [
    ("/dev/kvm", 10, 232),
    ("/dev/net/tun", 10, 200),
    ("/dev/urandom", 1, 9),
];
/// Its number differs from host to host, and hosts before Linux 6.1 lack it.
const USERFAULTFD: &str = "/dev/userfaultfd";

pub(super) struct Root {
    path: PathBuf,
    /// The monitor's user and group.
    owner: (u32, u32),
}

impl Root {
    /// An orchestrator may have made it already, to put the kernel and the drives in.
    pub(super) fn create(path: PathBuf, owner: (u32, u32)) -> Result<Self> {
        fs::create_dir_all(&path).cannot_at("create", &path)?;
        Ok(Self { path, owner })
    }

    pub(super) fn has(&self, name: &Path) -> bool {
        self.path.join(name).symlink_metadata().is_ok()
    }

    /// With a copy, and not a link, no two monitors share the pages of their code.
    pub(super) fn copy_in(&self, program: &Path, name: &OsStr) -> Result<()> {
        let target = self.path.join(name);
        let copy = || {
            let mut source = File::open(program)?;
            match fs::remove_file(&target) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
            let mut copy = File::options()
                .write(true)
                .create_new(true)
                .mode(0o755)
                .open(&target)?;
            fchown(&copy, Some(self.owner.0), Some(self.owner.1))?;
            io::copy(&mut source, &mut copy)
        };
        copy().map(drop).cannot_at("copy the monitor to", &target)
    }

    /// Makes it the only mount that this process has, and furnishes it.
    pub(super) fn enter(self) -> Result<()> {
        let userfaultfd = fs::metadata(USERFAULTFD).map(|it| (USERFAULTFD, it.rdev()));
        let pivot = || {
            unshare(UnshareFlags::NEWNS)?;
            // What the host mounts into the jail later still shows there.
            mount::mount_change(
                "/",
                MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
            )?;
            mount::mount_bind_recursive(&self.path, &self.path)?;
            process::chdir(&self.path)?;
            process::pivot_root(".", ".")?;
            mount::unmount(".", UnmountFlags::DETACH)?;
            process::chdir("/")
        };
        pivot().cannot_at("enter the jail", &self.path)?;

        let (user, group) = (Some(self.owner.0), Some(self.owner.1));
        for path in DIRECTORIES {
            (fs::create_dir_all(path))
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o700)))
                .and_then(|()| chown(path, user, group))
                .cannot_at("create the jail's", path)?;
        }
        let devices = DEVICES.map(|(path, major, minor)| (path, makedev(major, minor)));
        for (path, number) in devices.into_iter().chain(userfaultfd) {
            (mknodat(
                CWD,
                path,
                FileType::CharacterDevice,
                Mode::RUSR | Mode::WUSR,
                number,
            )
            .map_err(Into::into))
            .and_then(|()| lchown(path, user, group))
            .cannot_at("create the jail's", path)?;
        }
        Ok(())
    }
}

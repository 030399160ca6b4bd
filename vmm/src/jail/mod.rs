//! The jail: what is left to a monitor that a guest has broken into.
//!
//! The launcher builds what all its monitors share: an empty root and an empty network namespace.
//! Each monitor is then born in its own cgroup and namespaces, and gives up its identity and
//! capabilities before it creates its machine. A layer that the host cannot provide is a [`Gap`].

mod cgroup;
mod identity;
pub(crate) mod landlock;
pub(crate) mod mounts;
mod namespaces;
mod scratch;

use std::fmt;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::process::{self, Pid, Resource, Rlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use self::cgroup::Cgroups;
pub(crate) use self::cgroup::Size;
pub(crate) use self::identity::Ids;
use crate::error::{Context, Result};

/// Room for the workspace's cache of descriptors and for every vsock connection.
const MAX_OPEN_FILES: u64 = 4096;
/// A launcher that stays for long sweeps up after killed ones each time that so many have exited.
const MONITORS_PER_SWEEP: u64 = 256;

/// A layer of the jail that this host cannot provide.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gap {
    /// What monitors go without.
    pub layer: String,
    /// Why.
    pub reason: String,
    /// What an administrator can do about it.
    pub fix: String,
}

impl Gap {
    fn new(layer: &str, reason: impl fmt::Display, fix: &str) -> Self {
        Self {
            layer: layer.into(),
            reason: reason.to_string(),
            fix: fix.into(),
        }
    }
}

/// What an owner needs to know of its launcher's jail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Layers {
    /// Whether the launcher is root, so that monitors change their user.
    pub(crate) privileged: bool,
    pub(crate) namespaces: bool,
    pub(crate) user_namespaces: bool,
    pub(crate) landlock: bool,
    pub(crate) gaps: Vec<Gap>,
}

/// The launcher's part. Its working directory holds the monitors' scratch directories.
pub(crate) struct Jail {
    pub(crate) layers: Layers,
    cgroups: Option<Cgroups>,
    proc: OwnedFd,
    /// Some kernels forget these when a child is born in another cgroup.
    cpus: Option<CpuSet>,
    released: u64,
}

/// What the launcher has to clean up when a monitor has exited.
pub(crate) struct Cell {
    pub(crate) scratch: String,
    cgroup: Option<String>,
}

/// What a new monitor takes from the launcher.
pub(crate) struct Keys {
    pub(crate) scratch: OwnedFd,
    /// Keeps the mount of `scratch` alive, so that ending it is part of the monitor's teardown.
    pub(crate) scratch_mount: Option<OwnedFd>,
    cgroup: Option<OwnedFd>,
    files_as: Ids,
}

/// The process in which a fork has returned.
pub(crate) enum Side {
    Monitor(Keys),
    /// With the monitor's id and pidfd.
    Launcher(Pid, OwnedFd, Cell),
}

impl Layers {
    pub(crate) fn landlock_use(&self) -> landlock::Use {
        match (self.landlock, self.namespaces) {
            (false, _) => landlock::Use::Never,
            (true, true) => landlock::Use::OnDemand,
            (true, false) => landlock::Use::AtOnce,
        }
    }
}

impl Jail {
    /// Shuts the calling process in, after which it can open no path of the host. Monitors'
    /// cgroups go in `cgroup`, or else in the nearest one above the launcher that will have them.
    pub(crate) fn build(scratch: &Path, cgroup: Option<PathBuf>, mut size: Size) -> Result<Self> {
        let directory = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let proc = rustix::fs::open("/proc", directory, Mode::empty()).context("open /proc")?;
        scratch::enter(scratch).context("create the directory for workspaces' changes")?;
        limit_resources().context("set the monitors' resource limits")?;

        size.memory_bytes += scratch::bytes_in_memory();
        let mut gaps = Vec::new();
        let cgroups = Cgroups::find(cgroup, size, &mut gaps)?;
        let landlock = landlock::probe().map_err(|gap| gaps.push(gap)).is_ok();
        let privileged = identity::can_change();
        let user_namespaces = namespaces::probe_user()
            .map_err(|gap| gaps.push(gap))
            .is_ok();
        let namespaces = (privileged || user_namespaces)
            && namespaces::shut_in(privileged)
                .map_err(|gap| gaps.push(gap))
                .is_ok();
        let layers = Layers {
            privileged,
            namespaces,
            user_namespaces: namespaces && user_namespaces,
            landlock,
            gaps,
        };
        Ok(Self {
            layers,
            cgroups,
            proc,
            cpus: sched_getaffinity(None).ok(),
            released: 0,
        })
    }

    fn prepare(&mut self, files_as: Option<Ids>) -> Result<(Cell, Keys)> {
        let files_as = files_as.unwrap_or(Ids::NOBODY);
        let owner = self.layers.privileged.then_some(files_as);
        let made = scratch::create(owner, self.layers.namespaces)
            .context("create a directory for the workspace's changes")?;
        let cgroup = self
            .cgroups
            .as_mut()
            .map(|cgroups| cgroups.take(&made.name));
        let (cgroup_name, cgroup) = match cgroup.transpose() {
            Ok(cgroup) => cgroup.unzip(),
            Err(error) => {
                scratch::remove(&made.name);
                return Err(error).context("create the monitor's cgroup");
            }
        };
        let cell = Cell {
            scratch: made.name,
            cgroup: cgroup_name,
        };
        let keys = Keys {
            scratch: made.directory,
            scratch_mount: made.mount,
            cgroup,
            files_as,
        };
        Ok((cell, keys))
    }

    /// Forks into a new cell. Under root, the child will reach files as `files_as` if that is given.
    ///
    /// # Safety
    ///
    /// The process must have one thread.
    #[expect(unsafe_code, reason = "forks")]
    pub(crate) unsafe fn fork(&mut self, files_as: Option<Ids>) -> Result<Side> {
        let mut attempt = || {
            let (cell, keys) = self.prepare(files_as)?;
            let cgroup = keys.cgroup.as_ref().map(OwnedFd::as_fd);
            // SAFETY: by the caller's promise.
            match unsafe { namespaces::fork(&self.layers, cgroup) } {
                Ok(None) => Ok(Side::Monitor(keys)),
                Ok(Some((pid, pidfd))) => Ok(Side::Launcher(pid, pidfd, cell)),
                Err(error) => {
                    self.release(cell);
                    Err(error).context("start a monitor")
                }
            }
        };
        // Until it is locked, a cgroup can be lost to another launcher's sweep.
        attempt().or_else(|_| attempt()).or_else(|_| attempt())
    }

    /// The calling process's page map.
    pub(crate) fn pagemap(&self) -> Result<File> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let pagemap = rustix::fs::openat(&self.proc, "self/pagemap", flags, Mode::empty());
        Ok(pagemap.context("open the monitor's page map")?.into())
    }

    /// In the child, gives up all that the launcher could do. Returns the process's page map.
    pub(crate) fn lock(self, keys: &mut Keys) -> Result<File> {
        let pagemap = self.pagemap()?;
        drop((
            self.proc,
            keys.cgroup.take(),
            self.cgroups.map(Cgroups::into_directory),
        ));
        if let Some(cpus) = &self.cpus {
            let _ = sched_setaffinity(None, cpus);
        }
        process::chdir("/").context("leave the launcher's directory")?;
        identity::give_up(&self.layers, keys.files_as).context("drop the monitor's privileges")?;
        Ok(pagemap)
    }

    /// Cleans up after a monitor that has exited.
    pub(crate) fn release(&mut self, cell: Cell) {
        scratch::remove(&cell.scratch);
        if let Some((cgroups, name)) = self.cgroups.as_mut().zip(cell.cgroup) {
            cgroups.give_back(name);
        }
        self.released += 1;
        if self.released.is_multiple_of(MONITORS_PER_SWEEP) {
            scratch::in_background(|| self.sweep());
        }
    }

    /// Removes the spare cgroups, and what launchers that were killed have left.
    pub(crate) fn sweep(&self) {
        scratch::sweep();
        self.cgroups.iter().for_each(Cgroups::sweep);
    }
}

fn limit_resources() -> rustix::io::Result<()> {
    let open_files = process::getrlimit(Resource::Nofile).maximum;
    for (resource, limit) in [
        (Resource::Core, 0),
        (Resource::Memlock, 0),
        (Resource::Msgqueue, 0),
        (Resource::Nice, 0),
        (Resource::Rtprio, 0),
        (
            Resource::Nofile,
            open_files.unwrap_or(u64::MAX).min(MAX_OPEN_FILES),
        ),
    ] {
        let (current, maximum) = (Some(limit), Some(limit));
        process::setrlimit(resource, Rlimit { current, maximum })?;
    }
    Ok(())
}

//! Each monitor's cgroup, which caps the memory, CPU time and threads that it takes of the host.
//!
//! A cgroup with processes in it cannot give its children controllers, so monitors' cgroups go
//! beside the owner's, not beneath it. One that is vacated is used again: that saves making it, and
//! the kernel is slow to let go of one that has been removed.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{
    Access, AtFlags, Dir, FlockOperation, Mode, OFlags, access, flock, mkdirat, openat, unlinkat,
};

use super::Gap;
use crate::error::{Error, Result};

const MOUNT: &str = "/sys/fs/cgroup";
const PREFIX: &str = "keiki-";
const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
const SWAP_LIMIT: &str = "memory.swap.max";
const MAX_SPARES: usize = 16;
/// For the monitor itself, and the page cache through which it serves the workspace.
const SPARE_BYTES: usize = 128 << 20;
/// The main thread, the workspace's, and KVM's own workers.
const SPARE_THREADS: u32 = 6;
const PERIOD_MICROSECONDS: u32 = 100_000;
const DIRECTORY: OFlags = OFlags::RDONLY
    .union(OFlags::DIRECTORY)
    .union(OFlags::CLOEXEC);

/// The machine that a monitor runs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    pub(crate) vcpus: u8,
    pub(crate) memory_bytes: usize,
}

pub(super) struct Cgroups {
    parent: OwnedFd,
    /// Each file to write in a new cgroup, and its contents.
    limits: Vec<(String, String)>,
    spares: Vec<String>,
}

impl Size {
    fn limit(self, controller: &str) -> String {
        let vcpus = u32::from(self.vcpus);
        match controller {
            // The host's page tables and KVM's take a 256th of the RAM.
            "memory" => {
                let beside = SPARE_BYTES + keiki_workspace::Limits::default().memory_bytes();
                (self.memory_bytes + self.memory_bytes / 128 + beside).to_string()
            }
            "pids" => (vcpus + SPARE_THREADS).to_string(),
            // One CPU more, for the devices.
            _ => format!(
                "{} {PERIOD_MICROSECONDS}",
                (vcpus + 1) * PERIOD_MICROSECONDS
            ),
        }
    }
}

impl Cgroups {
    /// A `chosen` parent must provide every limit. Otherwise each that is lacking is a gap.
    pub(super) fn find(
        chosen: Option<PathBuf>,
        size: Size,
        gaps: &mut Vec<Gap>,
    ) -> Result<Option<Self>> {
        let (path, mut offered) = match &chosen {
            Some(path) => (path.clone(), offered_by(path)),
            None => nearest().unwrap_or_default(),
        };
        if !offered.is_empty() && !super::namespaces::has_clone3() {
            offered.clear();
        }
        let missing: Vec<_> = CONTROLLERS
            .into_iter()
            .filter(|it| !offered.contains(it))
            .collect();
        if !missing.is_empty() {
            let missing = missing.join(", ");
            if chosen.is_some() {
                return Err(Error::Config(format!(
                    "{path:?} is not a cgroup that you may write to and that gives its children \
                     these controllers: {missing}"
                )));
            }
            gaps.push(Gap::new(
                &format!("cgroup limits on the host ({missing})"),
                "no cgroup v2 above this process, and within its own limits, delegates them to \
                 this user",
                "run keiki under `systemd-run --user --scope`, with `Delegate=cpu memory pids` \
                 for user@.service, or name such a cgroup in KEIKI_CGROUP",
            ));
        }
        let parent = rustix::fs::open(&path, DIRECTORY, Mode::empty()).ok();
        let limits = (offered.iter()).map(|it| (format!("{it}.max"), size.limit(it)));
        let swap = (offered.contains(&"memory")).then(|| (SWAP_LIMIT.into(), size.limit("memory")));
        Ok(parent.filter(|_| !offered.is_empty()).map(|parent| Self {
            parent,
            limits: limits.chain(swap).collect(),
            spares: Vec::new(),
        }))
    }

    /// An empty cgroup with its limits set: a spare, or a new one with `suffix` in its name.
    pub(super) fn take(&mut self, suffix: &str) -> io::Result<(String, OwnedFd)> {
        while let Some(name) = self.spares.pop() {
            // Another launcher's sweep may have taken it.
            if let Ok(directory) = self.lock(&name) {
                return Ok((name, directory));
            }
        }
        let name = format!("{PREFIX}{suffix}");
        mkdirat(&self.parent, &name, Mode::from_raw_mode(0o755))?;
        let directory = self.limit(&name).inspect_err(|_| self.remove(&name))?;
        Ok((name, directory))
    }

    /// No sweep removes the cgroup while this descriptor is open.
    fn lock(&self, name: &str) -> io::Result<OwnedFd> {
        let directory = openat(&self.parent, name, DIRECTORY, Mode::empty())?;
        flock(&directory, FlockOperation::NonBlockingLockExclusive)?;
        Ok(directory)
    }

    fn limit(&self, name: &str) -> io::Result<OwnedFd> {
        let directory = self.lock(name)?;
        for (name, value) in &self.limits {
            let flags = OFlags::WRONLY | OFlags::CLOEXEC;
            match openat(&directory, name, flags, Mode::empty()) {
                // The kernel has no swap, or does not account for it.
                Err(rustix::io::Errno::NOENT) if name == SWAP_LIMIT => {}
                file => _ = rustix::io::write(file?, value.as_bytes())?,
            }
        }
        Ok(directory)
    }

    pub(super) fn give_back(&mut self, name: String) {
        match self.spares.len() < MAX_SPARES {
            true => self.spares.push(name),
            false => self.remove(&name),
        }
    }

    /// One that has a process in it stays.
    fn remove(&self, name: &str) {
        let _ = unlinkat(&self.parent, name, AtFlags::REMOVEDIR);
    }

    /// Removes every cgroup of keiki's that is empty and not about to get a monitor.
    pub(super) fn sweep(&self) {
        let entries = Dir::read_from(&self.parent).ok();
        for entry in entries.into_iter().flatten().flatten() {
            let name = entry.file_name().to_str().unwrap_or_default();
            let suffix = name
                .strip_prefix(PREFIX)
                .filter(|suffix| suffix.len() == 16);
            if suffix.is_some_and(|suffix| u64::from_str_radix(suffix, 16).is_ok())
                && let Ok(_locked) = self.lock(name)
            {
                self.remove(name);
            }
        }
    }

    /// Leaks the rest, since freeing it in a monitor would copy pages that are still shared.
    pub(super) fn into_directory(self) -> OwnedFd {
        std::mem::forget((self.limits, self.spares));
        self.parent
    }
}

/// The cgroup above this process that offers the most controllers, and of those the nearest.
///
/// The search ends at one that has limits, since monitors above it would escape them.
fn nearest() -> Option<(PathBuf, Vec<&'static str>)> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = membership
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))?;
    let mut has_passed_a_limit = false;
    Path::new(own)
        .ancestors()
        .map(|path| Path::new(MOUNT).join(path))
        .take_while(|path| !std::mem::replace(&mut has_passed_a_limit, is_limited(path)))
        .map(|path| (offered_by(&path), path))
        .min_by_key(|(offered, _)| CONTROLLERS.len() - offered.len())
        .map(|(offered, path)| (path, offered))
}

fn is_limited(cgroup: &Path) -> bool {
    ["memory.max", "memory.high", "cpu.max"].iter().any(|name| {
        fs::read_to_string(cgroup.join(name)).is_ok_and(|limit| !limit.starts_with("max"))
    })
}

fn offered_by(cgroup: &Path) -> Vec<&'static str> {
    let may_write = |path: &Path| access(path, Access::WRITE_OK).is_ok();
    let usable = may_write(cgroup) && may_write(&cgroup.join("cgroup.procs"));
    let enabled = usable.then(|| fs::read_to_string(cgroup.join("cgroup.subtree_control")).ok());
    let enabled = enabled.flatten().unwrap_or_default();
    CONTROLLERS
        .into_iter()
        .filter(|it| enabled.split_whitespace().any(|name| name == *it))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chosen_cgroup_that_lacks_a_controller_is_refused_by_name() {
        let cgroup = tempfile::tempdir().unwrap();
        fs::write(cgroup.path().join("cgroup.procs"), "").unwrap();
        fs::write(
            cgroup.path().join("cgroup.subtree_control"),
            "cpuset memory pids\n",
        )
        .unwrap();
        let found = Cgroups::find(Some(cgroup.path().into()), Size::default(), &mut Vec::new());
        assert!(
            found
                .err()
                .unwrap()
                .to_string()
                .ends_with("these controllers: cpu")
        );
    }
}

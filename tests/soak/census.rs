//! Counts what the soak's processes hold, and what they leave behind.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use keiki_sandbox::Home;
use rustix::process::{self, Pid, WaitOptions};
use tempfile::TempDir;

/// A clone that is being made for the pool holds a few.
const SPARE_DESCRIPTORS: usize = 12;
const SPARE_KIB: u64 = 1024;
/// For the kernel's caches. A page lost in each cycle of a long run is more.
const SPARE_KERNEL_KIB: u64 = 16 << 10;

/// A home, a workspace and a cgroup that only the soak uses.
pub(crate) struct Ground {
    directory: TempDir,
    cgroup: Option<PathBuf>,
}

impl Ground {
    /// From now on, this process adopts its descendants' orphans.
    pub(crate) fn new(usual: &Home) -> Self {
        process::set_child_subreaper(Some(process::getpid())).unwrap();
        let directory = tempfile::tempdir().unwrap();
        let place = |name| directory.path().join(name);
        for name in ["cache", "templates", "warm"] {
            symlink(usual.path().join(name), place(name)).unwrap();
        }
        fs::create_dir(place("project")).unwrap();
        fs::create_dir(place("tmp")).unwrap();
        fs::write(place("project/tally"), "tally ").unwrap();

        let cgroup = keiki_emulator::is_inside().then(|| PathBuf::from("/sys/fs/cgroup/soak"));
        match &cgroup {
            Some(cgroup) => fs::create_dir(cgroup)
                .and_then(|()| {
                    fs::write(cgroup.join("cgroup.subtree_control"), "+cpu +memory +pids")
                })
                .unwrap(),
            None => {
                eprintln!("not checked outside the emulated host: cgroups, the kernel's memory")
            }
        }
        Self { directory, cgroup }
    }

    pub(crate) fn lend_to(&self, command: &mut Command) {
        let path = self.directory.path();
        command.current_dir(path.join("project"));
        command
            .env("KEIKI_HOME", path)
            .env("TMPDIR", path.join("tmp"));
        // Then all that the owner's threads allocate is in its heap.
        command.env("MALLOC_ARENA_MAX", "1");
        command.envs(self.cgroup.iter().map(|it| ("KEIKI_CGROUP", it)));
    }

    /// Waits for every process to end. Returns the memory that the kernel cannot give back.
    pub(crate) fn assert_nothing_is_left(&self) -> u64 {
        wait_for_orphans();
        let within = |name| entries(&self.directory.path().join(name));
        let cgroups = self
            .cgroup
            .iter()
            .flat_map(|it| entries(it))
            .filter(|it| it.is_dir());
        let left = [within("scratch"), within("tmp"), cgroups.collect()].concat();
        // The emulated host keeps its scratch directories there.
        let is_scratch = |path: &PathBuf| path.ends_with("keiki-scratch");
        let left = Vec::from_iter(
            left.into_iter()
                .filter(|it| !is_scratch(it) || !entries(it).is_empty()),
        );
        assert!(left.is_empty() && within("project").len() == 1, "{left:?}");
        if self.cgroup.is_some() {
            // This is the emulated host's own setting. Cached pages keep removed cgroups alive.
            fs::write("/proc/sys/vm/drop_caches", "3").unwrap();
        }
        kib_in_use()
    }

    /// What would grow if something leaked, for a long run's progress.
    pub(crate) fn describe(&self) -> String {
        let counts = self.cgroup.iter().map(|it| it.join("cgroup.stat"));
        let counts = String::from_iter(counts.flat_map(fs::read_to_string));
        let cgroups = Vec::from_iter(counts.lines().take(2)).join(", ");
        format!("{} KiB in use; {cgroups}", kib_in_use())
    }
}

fn kib_in_use() -> u64 {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let kinds = [
        "SUnreclaim",
        "Shmem",
        "AnonPages",
        "VmallocUsed",
        "Percpu",
        "PageTables",
    ];
    kinds.iter().filter_map(|it| kib(&meminfo, it)).sum()
}

pub(crate) fn assert_the_kernel_has_not_grown(before: u64, after: u64) {
    println!("soak: the host's memory in use went from {before} KiB to {after}");
    assert!(after < before + SPARE_KERNEL_KIB || !keiki_emulator::is_inside());
}

/// A process that has leaked makes this wait for ever.
pub(crate) fn wait_for_orphans() {
    while process::wait(WaitOptions::empty()).is_ok() {}
}

pub(crate) fn children(pid: Pid) -> Vec<Pid> {
    let threads = entries(format!("/proc/{}/task", pid.as_raw_pid()).as_ref());
    let lists = threads
        .iter()
        .flat_map(|it| fs::read_to_string(it.join("children")));
    let list = Vec::from_iter(lists).join(" ");
    (list
        .split_whitespace()
        .flat_map(|it| Pid::from_raw(it.parse().ok()?)))
    .collect()
}

/// What one process holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    descriptors: usize,
    /// Of its heap, which is where a leak would be. A launcher's stock of guest pages is not.
    heap_kib: u64,
}

impl Usage {
    pub(crate) fn of(pid: Pid) -> Option<Self> {
        let process = PathBuf::from(format!("/proc/{}", pid.as_raw_pid()));
        let maps = fs::read_to_string(process.join("smaps")).ok()?;
        Some(Self {
            descriptors: entries(&process.join("fd")).len(),
            heap_kib: (maps.split_once("[heap]").and_then(|it| kib(it.1, "Size"))).unwrap_or(0),
        })
    }

    pub(crate) fn is_within(self, first: Self) -> bool {
        self.descriptors <= first.descriptors + SPARE_DESCRIPTORS
            && self.heap_kib <= first.heap_kib + SPARE_KIB
    }
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|it| it.path()).collect()
}

/// The first value with this `name` in one of `/proc`'s tables.
fn kib(table: &str, name: &str) -> Option<u64> {
    let line = (table.lines()).find_map(|it| it.strip_prefix(name)?.strip_prefix(':'))?;
    line.trim_end_matches("kB").trim().parse().ok()
}

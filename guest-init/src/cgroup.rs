//! A cgroup for each process tree: its limits, its freezer, and the means to end all of it.
//!
//! Making one costs as much as a short job, so those that come back clean are used again.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use keiki_protocol::{Failure, Limits};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{self, Errno};

use crate::error::{Context, failure};

/// Where the hierarchy is mounted. Init stays in its root.
pub(crate) const ROOT: &str = "/sys/fs/cgroup";

const MAX_SPARES: usize = 8;

/// The most that `pids.max` accepts, and more than a kernel can have.
const PID_MAX_LIMIT: u32 = 1 << 22;

/// One cgroup, with the files that a clone may need already open.
pub(crate) struct Cgroup {
    path: String,
    directory: OwnedFd,
    events: OwnedFd,
    freezer: OwnedFd,
    memory: Limit,
    pids: Limit,
    is_frozen: bool,
    /// A used cgroup is still charged for the files that its jobs left in memory.
    is_used: bool,
}

/// A file such as `memory.max`, which is absent if the kernel lacks the controller.
struct Limit {
    file: Option<OwnedFd>,
    value: u64,
}

impl Limit {
    /// Zero lifts the limit.
    fn set(&mut self, value: u64, name: &str, kernel_option: &str) -> Result<(), Failure> {
        if value == self.value {
            return Ok(());
        }
        let Some(file) = &self.file else {
            return Err(failure(format_args!(
                "cannot limit {name}: the kernel lacks {kernel_option}"
            )));
        };
        let text = if value == 0 {
            "max".into()
        } else {
            value.to_string()
        };
        io::write(file, text.as_bytes()).or_fail(format_args!("limit {name} to {text}"))?;
        self.value = value;
        Ok(())
    }
}

impl Cgroup {
    fn create(path: String) -> io::Result<Self> {
        fs::mkdir(&path, Mode::from_raw_mode(0o755))?;
        let directory = open(fs::CWD, &path, OFlags::DIRECTORY)?;
        let limit = |name| Limit {
            file: open(&directory, name, OFlags::WRONLY).ok(),
            value: 0,
        };
        // Running out of memory ends the whole job, not just its largest process.
        let _ = write(&directory, "memory.oom.group", b"1");
        Ok(Self {
            events: open(&directory, "cgroup.events", OFlags::RDONLY)?,
            freezer: open(&directory, "cgroup.freeze", OFlags::WRONLY)?,
            memory: limit("memory.max"),
            pids: limit("pids.max"),
            is_frozen: false,
            is_used: false,
            directory,
            path,
        })
    }

    /// Applies the limits that differ from those in force.
    pub(crate) fn limit(&mut self, limits: &Limits) -> Result<(), Failure> {
        self.memory
            .set(limits.memory_bytes, "memory", "CONFIG_MEMCG")?;
        self.pids.set(
            limits.pids.min(PID_MAX_LIMIT).into(),
            "processes",
            "CONFIG_CGROUP_PIDS",
        )
    }

    /// Sends SIGKILL to every process inside, whatever its session.
    pub(crate) fn kill(&self) -> io::Result<()> {
        write(&self.directory, "cgroup.kill", b"1")
    }

    pub(crate) fn is_populated(&self) -> bool {
        is_set(&self.events, "populated")
    }

    pub(crate) fn ran_out_of_memory(&self) -> bool {
        open(&self.directory, "memory.events", OFlags::RDONLY)
            .is_ok_and(|file| is_set(&file, "oom_kill"))
    }

    /// Stops the processes inside. One that is still in the kernel at `deadline` stops as it leaves.
    pub(crate) fn freeze(&mut self, deadline: Instant) {
        self.is_frozen = io::write(&self.freezer, b"1").is_ok();
        while self.is_frozen && !is_set(&self.events, "frozen") && Instant::now() < deadline {
            // The kernel spaces its notifications 10 ms apart, so asking again is quicker.
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    pub(crate) fn thaw(&mut self) {
        if std::mem::take(&mut self.is_frozen) {
            // This fails only if the cgroup is gone.
            let _ = io::write(&self.freezer, b"0");
        }
    }

    /// Returns false while processes remain.
    fn remove(&self) -> bool {
        fs::rmdir(&self.path) != Err(Errno::BUSY)
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

/// The cgroups that no job holds.
pub(crate) struct Cgroups {
    created: u64,
    spares: Vec<Cgroup>,
    /// Those whose job has ended and left processes running.
    lingering: Vec<Cgroup>,
}

impl Cgroups {
    /// Enables the controllers that the kernel has. A limit that needs another is refused later.
    pub(crate) fn new() -> Self {
        for controller in ["+memory", "+pids"] {
            let _ = std::fs::write(format!("{ROOT}/cgroup.subtree_control"), controller);
        }
        Self {
            created: 0,
            spares: Vec::new(),
            lingering: Vec::new(),
        }
    }

    /// An empty cgroup that suits `limits`, which are yet to be applied.
    pub(crate) fn take(&mut self, limits: &Limits) -> Result<Cgroup, Failure> {
        let suits = |spare: &Cgroup| limits.memory_bytes == 0 || !spare.is_used;
        match self.spares.iter().rposition(suits) {
            Some(index) => Ok(self.spares.remove(index)),
            None => self.create().or_fail("make a cgroup"),
        }
    }

    /// Takes back a cgroup that was never killed, by init or for want of memory.
    pub(crate) fn recycle(&mut self, mut cgroup: Cgroup) {
        if self.spares.len() < MAX_SPARES && !cgroup.is_populated() {
            cgroup.is_used = true;
            self.spares.push(cgroup);
        } else {
            self.discard(cgroup);
        }
    }

    /// Removes a cgroup, now or when its last process has gone.
    pub(crate) fn discard(&mut self, cgroup: Cgroup) {
        if !cgroup.remove() {
            self.lingering.push(cgroup);
        }
    }

    /// Removes the lingering cgroups that have emptied.
    pub(crate) fn sweep(&mut self) {
        self.lingering
            .retain(|cgroup| cgroup.is_populated() || !cgroup.remove());
    }

    /// Makes sure of one unused cgroup, so that no clone has to make its first.
    pub(crate) fn stock(&mut self) {
        if self.spares.iter().all(|spare| spare.is_used)
            && let Ok(cgroup) = self.create()
        {
            self.spares.insert(0, cgroup);
        }
    }

    pub(crate) fn lingering(&mut self) -> impl Iterator<Item = &mut Cgroup> {
        self.lingering.iter_mut()
    }

    fn create(&mut self) -> io::Result<Cgroup> {
        self.created += 1;
        Cgroup::create(format!("{ROOT}/job-{}", self.created))
    }
}

fn open(directory: impl AsFd, name: &str, flags: OFlags) -> io::Result<OwnedFd> {
    fs::openat(directory, name, flags | OFlags::CLOEXEC, Mode::empty())
}

fn write(directory: &OwnedFd, name: &str, text: &[u8]) -> io::Result<()> {
    io::write(open(directory, name, OFlags::WRONLY)?, text).map(drop)
}

/// Whether `key` is other than zero in a file of `KEY NUMBER` lines.
fn is_set(file: &OwnedFd, key: &str) -> bool {
    let mut buffer = [0; 256];
    let length = io::pread(file, &mut buffer, 0).unwrap_or(0);
    let text = buffer
        .get(..length)
        .and_then(|bytes| str::from_utf8(bytes).ok());
    let mut pairs = text
        .unwrap_or_default()
        .lines()
        .filter_map(|line| line.split_once(' '));
    pairs.any(|(name, number)| name == key && number != "0")
}

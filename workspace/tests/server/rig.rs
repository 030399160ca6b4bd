//! A bound server in a temporary directory, beside files that it must never touch.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use keiki_workspace::{Binding, Limits, Mode, Owner, Server};
use proptest::test_runner::{Config, RngSeed};
use rustix::fs::OFlags;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tempfile::TempDir;

use crate::guest::Guest;

pub(crate) const OWNER: Owner = Owner {
    uid: 1234,
    gid: 5678,
};
pub(crate) const WRITABLE: [Mode; 2] = [Mode::Copy, Mode::WriteThrough];
pub(crate) const MODES: [Mode; 3] = [Mode::Copy, Mode::WriteThrough, Mode::ReadOnly];
pub(crate) const SECRET: &str = "not for the guest";

pub(crate) struct Rig(TempDir);

impl Rig {
    /// Makes a workspace in which each of `files` holds its own path.
    pub(crate) fn new(files: &[&str]) -> Self {
        let rig = Self(TempDir::new().unwrap());
        for directory in [rig.host(""), rig.scratch(), rig.outside()] {
            fs::create_dir(directory).unwrap();
        }
        fs::write(rig.outside().join("file"), SECRET).unwrap();
        for path in files {
            fs::create_dir_all(rig.host(path).parent().unwrap()).unwrap();
            fs::write(rig.host(path), path).unwrap();
            rig.chmod(path, 0o644);
        }
        rig
    }

    pub(crate) fn host(&self, path: &str) -> PathBuf {
        self.0.path().join("workspace").join(path)
    }

    pub(crate) fn scratch(&self) -> PathBuf {
        self.0.path().join("scratch")
    }

    pub(crate) fn outside(&self) -> PathBuf {
        self.0.path().join("outside")
    }

    pub(crate) fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.host(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    pub(crate) fn permissions(&self, path: &str) -> u32 {
        self.host(path).metadata().unwrap().mode() & 0o7777
    }

    pub(crate) fn binding(&self, mode: Mode) -> Binding {
        Binding {
            mode,
            directory: Some(open_path(&self.host(""))),
            scratch: Some(open_path(&self.scratch())),
            ..Binding::default()
        }
    }

    pub(crate) fn mount(&self, mode: Mode) -> Guest {
        self.mount_with(mode, Limits::default())
    }

    pub(crate) fn mount_with(&self, mode: Mode, limits: Limits) -> Guest {
        let mut server = Server::with_limits(OWNER, &limits);
        server.bind(self.binding(mode)).unwrap();
        Guest::new(server)
    }

    /// Empties the scratch directory, as it is for a new monitor.
    pub(crate) fn clear_scratch(&self) {
        for entry in fs::read_dir(self.scratch()).unwrap() {
            fs::remove_file(entry.unwrap().path()).unwrap();
        }
    }

    /// The contents of the layer's data files, in order.
    pub(crate) fn data_files(&self) -> Vec<String> {
        let paths = fs::read_dir(self.scratch())
            .unwrap()
            .map(|it| it.unwrap().path());
        let mut contents: Vec<_> = paths.map(|it| fs::read_to_string(it).unwrap()).collect();
        contents.sort();
        contents
    }
}

pub(crate) fn serve(binding: Binding) -> Guest {
    let mut server = Server::new(OWNER);
    server.bind(binding).unwrap();
    Guest::new(server)
}

pub(crate) fn open_path(path: &Path) -> OwnedFd {
    rustix::fs::open(
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        rustix::fs::Mode::empty(),
    )
    .unwrap()
}

/// Makes this thread as weak as a jailed monitor's, even if the tests run as root.
pub(crate) fn drop_privileges() {
    let mut sets = capabilities(None).unwrap();
    sets.effective = CapabilitySet::empty();
    set_capabilities(None, sets).unwrap();
}

/// Does `work` on a thread that may make only these system calls, besides those of the allocator
/// and of a debug build. Any other ends the whole test program with SIGSYS.
pub(crate) fn confined<T: Send>(calls: &[libc::c_long], work: impl FnOnce() -> T + Send) -> T {
    use libc::*;
    let allocator = [
        SYS_brk,
        SYS_mmap,
        SYS_mprotect,
        SYS_mremap,
        SYS_munmap,
        SYS_madvise,
    ];
    let thread = [SYS_exit, SYS_futex, SYS_rt_sigprocmask, SYS_sigaltstack];
    let compile = |calls: &[c_long], others, listed| {
        let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
        let architecture = std::env::consts::ARCH.try_into().unwrap();
        BpfProgram::try_from(SeccompFilter::new(rules, others, listed, architecture).unwrap())
    };
    let calls = [calls, &allocator, &thread, &[SYS_fcntl, SYS_openat]].concat();
    // glibc tries to read a file in `/proc` before it first shrinks a thread's heap.
    let filters = [
        compile(
            &[SYS_openat],
            SeccompAction::Allow,
            SeccompAction::Errno(EACCES as u32),
        ),
        compile(&calls, SeccompAction::KillProcess, SeccompAction::Allow),
    ]
    .map(Result::unwrap);
    let confined = || {
        for filter in &filters {
            seccompiler::apply_filter(filter).unwrap();
        }
        work()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap())
}

/// Limits under which each use of a file closes the previous one's descriptor.
pub(crate) fn one_descriptor() -> Limits {
    Limits {
        cached_descriptors: 1,
        ..Limits::default()
    }
}

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
pub(crate) fn seeded(cases: u32) -> Config {
    let mut config = Config::with_cases(cases);
    config.failure_persistence = None;
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0x6b65_696b);
    }
    config
}

/// All that can be observed of one path.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Item {
    pub(crate) mode: u32,
    pub(crate) links: u64,
    /// A file's bytes or a link's target.
    pub(crate) content: Vec<u8>,
    pub(crate) changed: (i64, i64),
}

/// Every path from `root` down, relative to it.
pub(crate) fn survey(root: &Path) -> BTreeMap<PathBuf, Item> {
    let (mut items, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        let status = path.symlink_metadata().unwrap();
        let mut content = Vec::new();
        if status.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|it| it.unwrap().path()));
        } else if status.is_symlink() {
            content = fs::read_link(&path).unwrap().into_os_string().into_vec();
        } else if status.is_file() {
            content = fs::read(&path).unwrap();
        }
        let changed = (status.ctime(), status.ctime_nsec());
        let item = Item {
            mode: status.mode(),
            links: status.nlink(),
            content,
            changed,
        };
        items.insert(path.strip_prefix(root).unwrap().to_owned(), item);
    }
    items
}

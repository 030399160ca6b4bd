//! A workspace in a temporary directory, beside files that no request may touch or reveal.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{panic, thread};

use keiki_workspace::{Binding, Masks, Mode, Quota};
use landlock::{ABI, AccessFs, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tempfile::TempDir;

pub(super) const SECRET: &str = "ghp_0fuzz1Secret2NotForTheGuest3x9QzL7vK";

pub(crate) struct Rig(TempDir);

/// Every change to a file moves its ctime, but that is coarse.
type Survey = BTreeMap<PathBuf, (u32, u64, i64, i64, Vec<u8>)>;

impl Rig {
    fn new() -> Self {
        let rig = Self(TempDir::new().unwrap());
        let assignment = format!("API_TOKEN={SECRET}\n");
        for (path, text) in [
            ("outside/file", SECRET),
            ("mount/file", "mounted"),
            ("workspace/file", "text"),
            ("workspace/directory/file", "more text"),
            ("workspace/.env", &assignment),
            ("workspace/.ssh/file", SECRET),
            ("workspace/.git/config", "[core]\n"),
        ] {
            fs::create_dir_all(rig.path(path).parent().unwrap()).unwrap();
            fs::write(rig.path(path), text).unwrap();
        }
        fs::hard_link(rig.path("workspace/file"), rig.path("workspace/twin")).unwrap();
        symlink("../outside", rig.path("workspace/out")).unwrap();
        symlink(rig.path("outside/file"), rig.path("workspace/link")).unwrap();
        rig
    }

    /// Does `work` on a thread that is as weak as a jailed one, and then checks that nothing has
    /// changed that `mode` protects.
    pub(crate) fn watch<T: Send>(mode: Mode, work: impl FnOnce(&Self) -> T + Send) -> T {
        let rig = Self::new();
        let before = rig.survey(mode);
        let confined = || {
            rig.confine();
            work(&rig)
        };
        let result = thread::scope(|scope| scope.spawn(confined).join());
        let result = result.unwrap_or_else(|fault| panic::resume_unwind(fault));
        assert_eq!(rig.survey(mode), before);
        result
    }

    /// Where the kernel has Landlock, a server that does get out can write to nothing but the rig.
    fn confine(&self) {
        let writes = AccessFs::from_write(ABI::V3);
        let rules = Ruleset::default().handle_access(writes).unwrap().create();
        let rig = PathBeneath::new(self.open(""), writes);
        let rules = rules.unwrap().add_rule(rig).unwrap();
        rules.restrict_self().unwrap();
        let mut sets = capabilities(None).unwrap();
        sets.effective = CapabilitySet::empty();
        set_capabilities(None, sets).unwrap();
    }

    fn survey(&self, mode: Mode) -> Survey {
        let workspace = match mode {
            Mode::WriteThrough => "workspace/.git/config",
            _ => "workspace",
        };
        let mut pending = Vec::from(["outside", "mount", workspace].map(|it| self.path(it)));
        let mut survey = Survey::new();
        while let Some(path) = pending.pop() {
            let it = path.symlink_metadata().unwrap();
            let bytes = it.is_file().then(|| fs::read(&path).unwrap());
            if it.is_dir() {
                pending.extend(fs::read_dir(&path).unwrap().map(|it| it.unwrap().path()));
            }
            let bytes = bytes.unwrap_or_default();
            let facts = (it.mode(), it.nlink(), it.ctime(), it.ctime_nsec(), bytes);
            survey.insert(path, facts);
        }
        let beside = fs::read_dir(&self.0)
            .unwrap()
            .map(|it| it.unwrap().file_name());
        let strays = beside.filter(|name| !name.as_encoded_bytes().starts_with(b"scratch"));
        survey.extend(strays.map(|name| (name.into(), Default::default())));
        survey
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn open(&self, path: impl AsRef<Path>) -> OwnedFd {
        File::open(self.0.path().join(path)).unwrap().into()
    }

    pub(crate) fn new_scratch(&self) -> OwnedFd {
        self.open(TempDir::with_prefix_in("scratch", &self.0).unwrap().keep())
    }

    pub(crate) fn new_file(&self) -> File {
        tempfile::tempfile_in(&self.0).unwrap()
    }

    /// There is none once a guest has taken the permissions of its root away.
    pub(crate) fn binding(&self, mode: Mode, scratch: &OwnedFd, packs: &[File]) -> Option<Binding> {
        Some(Binding {
            mode,
            directory: Some(File::open(self.path("workspace")).ok()?.into()),
            scratch: Some(scratch.try_clone().unwrap()),
            packs: duplicate(packs),
            mounts: vec![self.open("mount")],
            quota: Quota::new(256 << 10, 24),
            masks: Masks::stock(),
        })
    }
}

pub(super) fn duplicate(packs: &[File]) -> Vec<OwnedFd> {
    Vec::from_iter(packs.iter().map(|it| it.try_clone().unwrap().into()))
}

impl Drop for Rig {
    /// Only root can empty a directory that a guest has shut.
    fn drop(&mut self) {
        if fs::remove_dir_all(&self.0).is_err() {
            let mut chmod = Command::new("chmod");
            let _ = chmod.args(["-R", "u+rwX"]).arg(self.0.path()).status();
        }
    }
}

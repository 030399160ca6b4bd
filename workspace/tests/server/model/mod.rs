//! Random operations, done through the server and on a plain directory, must agree, however often
//! the server is saved, restored and reverted between them.

mod operation;

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use keiki_workspace::{Binding, Mode, Review, Server};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use rustix::fs::{self as sys, FileType, XattrFlags};
use rustix::io::pread;

use self::operation::{DANGLING, Files, Operation, operation};
use crate::guest::{Guest, Open};
use crate::review::assert_compares;
use crate::rig::*;
use crate::snapshot::{Snapshot, duplicate, sealed_state};
use crate::xattrs::on_host;

const MAX_FILE_BYTES: usize = 16 << 10;

#[derive(Clone, Debug)]
enum Step {
    Do(Operation),
    Forget,
    Seal,
    Unseal,
    Save,
    /// Saves, and carries on in a new server.
    Resume,
    Revert(Index),
}

fn rounds() -> impl Strategy<Value = Vec<Vec<Step>>> {
    let step = prop_oneof![
        44 => operation().prop_map(Step::Do),
        2 => Just(Step::Forget),
        1 => Just(Step::Seal),
        1 => Just(Step::Unseal),
        2 => Just(Step::Save),
        2 => Just(Step::Resume),
        1 => any::<Index>().prop_map(Step::Revert),
    ];
    vec(vec(step, 1..50), 1..4)
}

fn populated() -> Rig {
    let rig = Rig::new(&["a/a/a", "a/b", "b/a", "c"]);
    fs::hard_link(rig.host("a/b"), rig.host("b/b")).unwrap();
    symlink(DANGLING, rig.host("a/c")).unwrap();
    for path in ["a", "c"] {
        sys::setxattr(rig.host(path), "user.a", b"the host's", XattrFlags::empty()).unwrap();
    }
    rig
}

/// A snapshot, with what the guest's memory held and what had led to it.
#[derive(Clone)]
struct Checkpoint {
    snapshot: Snapshot,
    lookups: BTreeMap<u64, u64>,
    opened: Files<Open>,
    history: Vec<Operation>,
}

struct Pair {
    mode: Mode,
    rig: Rig,
    guest: Guest,
    opened: Files<Open>,
    packs: Vec<Arc<fs::File>>,
    plain: Rig,
    files: Files<OwnedFd>,
    history: Vec<Operation>,
    checkpoints: Vec<Checkpoint>,
}

impl Pair {
    fn new(mode: Mode) -> Self {
        let rig = populated();
        Self {
            mode,
            guest: rig.mount_with(mode, one_descriptor()),
            rig,
            opened: Vec::new(),
            packs: Vec::new(),
            plain: populated(),
            files: Vec::new(),
            history: Vec::new(),
            checkpoints: Vec::new(),
        }
    }

    fn apply(&mut self, step: &Step) {
        match step {
            Step::Do(operation) => {
                let served = operation.serve(&mut self.guest, &mut self.opened);
                let expected = operation.perform(&self.plain, &mut self.files);
                let [served, expected] =
                    [served, expected].map(|it| it.map_err(|it| operation.blur(it)));
                assert_eq!(served, expected, "{operation:?}");
                self.history.push(operation.clone());
            }
            Step::Forget => self.guest.forget_all(),
            Step::Seal => self.guest.server.seal(),
            Step::Unseal => self.guest.server.unseal(),
            Step::Save => drop(self.save()),
            Step::Resume => {
                let snapshot = self.save();
                // Unlike `Server::restore`, this keeps the limits.
                self.guest.server = Server::with_limits(OWNER, &one_descriptor());
                self.rig.clear_scratch();
                snapshot.revert(&mut self.guest.server);
                self.guest.server.bind(self.rig.binding(self.mode)).unwrap();
            }
            Step::Revert(_) if self.mode != Mode::Copy || self.checkpoints.is_empty() => {}
            Step::Revert(index) => self.revert(index.get(&self.checkpoints).clone()),
        }
    }

    fn save(&mut self) -> Snapshot {
        // A writer whose file has only names that were never looked up cannot be saved.
        if self.mode == Mode::WriteThrough {
            for path in survey(&self.plain.host("")).keys() {
                self.guest.node(path.to_str().unwrap()).unwrap();
            }
        }
        let snapshot = Snapshot::take(&mut self.guest, &self.rig, &self.packs);
        self.packs.clone_from(&snapshot.packs);
        self.checkpoints.push(Checkpoint {
            snapshot: snapshot.clone(),
            lookups: self.guest.lookups.clone(),
            opened: self.opened.clone(),
            history: self.history.clone(),
        });
        snapshot
    }

    fn revert(&mut self, to: Checkpoint) {
        to.snapshot.revert(&mut self.guest.server);
        (self.guest.lookups, self.opened) = (to.lookups, to.opened);
        (self.packs, self.history) = (to.snapshot.packs, to.history);
        (self.plain, self.files) = (populated(), Vec::new());
        for operation in &self.history {
            operation.perform(&self.plain, &mut self.files).ok();
        }
    }

    fn compare(&mut self) {
        let guest = &mut self.guest;
        for (path, item) in survey(&self.plain.host("")) {
            let path = path.to_str().unwrap();
            let (node, plain) = (guest.node(path).unwrap(), self.plain.host(path));
            let status = guest.getattr(node).unwrap();
            assert_eq!(
                (status.mode, status.links.into()),
                (item.mode, item.links),
                "{path}"
            );
            match status.kind() {
                FileType::Directory => assert_eq!(guest.list(path).unwrap(), names_in(&plain)),
                FileType::Symlink => {
                    assert_eq!(guest.readlink(path).unwrap(), item.content);
                    continue;
                }
                _ => {
                    assert_eq!(guest.get(path).unwrap().as_bytes(), item.content, "{path}");
                    assert_eq!(status.size, item.content.len() as u64);
                }
            }
            let expected = on_host(fs::File::open(plain).unwrap());
            assert_eq!(guest.xattrs(node).unwrap(), expected, "{path}");
        }
        for ((open, _), (file, _)) in self.opened.iter().zip(&self.files) {
            let mut expected = vec![0; MAX_FILE_BYTES];
            let len = pread(file, &mut expected, 0).unwrap();
            assert_eq!(
                guest.read(*open, 0, MAX_FILE_BYTES).unwrap(),
                expected[..len]
            );
            assert_eq!(guest.xattrs(open.node).unwrap(), on_host(file));
            let (status, plain) = (guest.getattr(open.node).unwrap(), sys::fstat(file).unwrap());
            assert_eq!(
                (status.mode, status.links.into()),
                (plain.st_mode, plain.st_nlink)
            );
        }
    }

    fn review(&mut self) {
        self.guest.forget_all();
        let state = sealed_state(&mut self.guest.server);
        let binding = Binding {
            packs: duplicate(&self.packs),
            ..self.rig.binding(Mode::Copy)
        };
        let mut review = Review::open(state, binding).unwrap();
        assert_compares(&mut review, &self.rig.host(""), &self.plain.host(""));
        self.guest.server.unseal();
    }
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> = entries
        .map(|it| it.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn check(mode: Mode, rounds: &[Vec<Step>]) {
    let mut pair = Pair::new(mode);
    let before = survey(&pair.rig.host(""));
    for round in rounds {
        round.iter().for_each(|step| pair.apply(step));
        pair.compare();
        if mode == Mode::Copy {
            pair.review();
        }
    }

    let shape = |rig: &Rig| -> Vec<_> {
        let items = survey(&rig.host("")).into_iter();
        items
            .map(|(path, it)| (path, it.mode, it.content))
            .collect()
    };
    if mode == Mode::Copy {
        assert_eq!(survey(&pair.rig.host("")), before);
        assert!(pair.guest.server.changes() > 0 || shape(&pair.rig) == shape(&pair.plain));
    } else {
        assert_eq!(shape(&pair.rig), shape(&pair.plain));
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn copy_behaves_like_a_plain_directory(rounds in rounds()) {
        check(Mode::Copy, &rounds);
    }

    #[test]
    fn write_through_behaves_like_a_plain_directory(rounds in rounds()) {
        check(Mode::WriteThrough, &rounds);
    }
}

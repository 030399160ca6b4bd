//! Random operations, done through the server and on a plain directory, must agree.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::Path;

use keiki_workspace::Mode;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rustix::fs::{self as sys, AtFlags, FileType, OFlags, RenameFlags};
use rustix::io::{Errno, Result, pread, pwrite};

use crate::guest::{Guest, Open};
use crate::rig::*;

const MAX_FILE_BYTES: usize = 16 << 10;

#[derive(Clone, Debug)]
enum Operation {
    Create(String),
    Open(String, OFlags),
    Write(Index, u64, String),
    Truncate(Index, u64),
    Close(Index),
    Mkdir(String),
    Symlink(String),
    Link(String, String),
    Rename(String, String, RenameFlags),
    Unlink(String),
    Rmdir(String),
    Chmod(String, u32),
    Forget,
    Seal,
}

fn operation() -> impl Strategy<Value = Operation> {
    use Operation::*;
    let names = |depth| vec(select(vec!["a", "b", "c"]), depth).prop_map(|it| it.join("/"));
    let path = || prop_oneof![3 => names(1), 4 => names(2), 1 => names(3)];
    let access = select(vec![OFlags::RDWR, OFlags::RDWR | OFlags::TRUNC]);
    let how = select(vec![
        RenameFlags::empty(),
        RenameFlags::NOREPLACE,
        RenameFlags::EXCHANGE,
    ]);
    prop_oneof![
        3 => path().prop_map(Create),
        3 => (path(), access).prop_map(|(path, flags)| Open(path, flags)),
        3 => (any::<Index>(), 0..9000u64, select(vec!["x", "longer"])).prop_map(|(file, at, text)| Write(file, at, text.into())),
        1 => (any::<Index>(), 0..20u64).prop_map(|(file, size)| Truncate(file, size)),
        1 => any::<Index>().prop_map(Close),
        3 => path().prop_map(Mkdir),
        1 => path().prop_map(Symlink),
        3 => (path(), path()).prop_map(|(old, new)| Link(old, new)),
        8 => (path(), path(), how).prop_map(|(old, new, how)| Rename(old, new, how)),
        4 => path().prop_map(Unlink),
        3 => path().prop_map(Rmdir),
        1 => (path(), select(vec![0o700, 0o755])).prop_map(|(path, mode)| Chmod(path, mode)),
        2 => Just(Forget),
        1 => Just(Seal),
    ]
}

/// Links dangle, so that the plain directory cannot follow one where the guest does not.
const DANGLING: &str = "nowhere";

fn populated() -> Rig {
    let rig = Rig::new(&["a/a/a", "a/b", "b/a", "c"]);
    fs::hard_link(rig.host("a/b"), rig.host("b/b")).unwrap();
    symlink(DANGLING, rig.host("a/c")).unwrap();
    rig
}

struct Pair {
    guest: Guest,
    plain: Rig,
    files: Vec<(Open, OwnedFd)>,
}

impl Pair {
    fn apply(&mut self, operation: &Operation) {
        let Self {
            guest,
            plain,
            files,
        } = self;
        let (served, expected) = match operation {
            Operation::Create(path) => {
                let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
                let expected = sys::open(plain.host(path), flags, 0o600.into());
                keep(files, guest.create(path, 0o600), expected)
            }
            Operation::Open(path, flags) => {
                let expected = sys::open(plain.host(path), *flags, 0.into());
                keep(files, guest.open(path, *flags), expected)
            }
            Operation::Write(..) | Operation::Truncate(..) | Operation::Close(_)
                if files.is_empty() =>
            {
                return;
            }
            Operation::Write(file, offset, text) => {
                let ((open, file), bytes) = (file.get(files), text.as_bytes());
                (
                    guest.write(*open, *offset, bytes),
                    pwrite(file, bytes, *offset).map(drop),
                )
            }
            Operation::Truncate(file, size) => {
                let (open, file) = file.get(files);
                (
                    guest.truncate(open.node, *size),
                    sys::ftruncate(file, *size),
                )
            }
            Operation::Close(file) => return guest.close(files.remove(file.index(files.len())).0),
            Operation::Mkdir(path) => {
                let expected = sys::mkdir(plain.host(path), 0o755.into());
                (
                    guest.mkdir(path).map(drop),
                    expected.map(|()| plain.chmod(path, 0o755)),
                )
            }
            Operation::Symlink(path) => (
                guest.symlink(DANGLING, path).map(drop),
                sys::symlink(DANGLING, plain.host(path)),
            ),
            Operation::Link(old, new) => {
                let (from, to) = (plain.host(old), plain.host(new));
                (
                    guest.link(old, new).map(drop),
                    sys::linkat(sys::CWD, from, sys::CWD, to, AtFlags::empty()),
                )
            }
            Operation::Rename(old, new, how) => {
                let (from, to) = (plain.host(old), plain.host(new));
                (
                    guest.rename_with(old, new, *how),
                    sys::renameat_with(sys::CWD, from, sys::CWD, to, *how),
                )
            }
            Operation::Unlink(path) => (guest.unlink(path), sys::unlink(plain.host(path))),
            Operation::Rmdir(path) => (guest.rmdir(path), sys::rmdir(plain.host(path))),
            Operation::Chmod(path, mode) => (
                guest.chmod(path, *mode),
                sys::chmod(plain.host(path), (*mode).into()),
            ),
            Operation::Forget => return guest.forget_all(),
            Operation::Seal => return guest.server.seal(),
        };
        let blur = |errno| blur(operation, errno);
        assert_eq!(
            served.map_err(blur),
            expected.map_err(blur),
            "{operation:?}"
        );
    }

    fn compare(&mut self) {
        for (path, item) in survey(&self.plain.host("")) {
            let path = path.to_str().unwrap();
            let status = self.guest.stat(path).unwrap();
            assert_eq!(
                (status.mode, status.links.into()),
                (item.mode, item.links),
                "{path}"
            );
            match status.kind() {
                FileType::Directory => assert_eq!(
                    self.guest.list(path).unwrap(),
                    names_in(&self.plain.host(path))
                ),
                FileType::Symlink => assert_eq!(self.guest.readlink(path).unwrap(), item.content),
                _ => {
                    assert_eq!(
                        self.guest.get(path).unwrap().as_bytes(),
                        item.content,
                        "{path}"
                    );
                    assert_eq!(status.size, item.content.len() as u64);
                }
            }
        }
        for (open, file) in &self.files {
            let mut expected = vec![0; MAX_FILE_BYTES];
            let len = pread(file, &mut expected, 0).unwrap();
            assert_eq!(
                self.guest.read(*open, 0, MAX_FILE_BYTES).unwrap(),
                expected[..len]
            );
        }
    }
}

fn keep(
    files: &mut Vec<(Open, OwnedFd)>,
    served: Result<Open>,
    expected: Result<OwnedFd>,
) -> (Result<()>, Result<()>) {
    (
        served.map(drop),
        expected.map(|file| files.extend(served.map(|open| (open, file)))),
    )
}

/// Merges errors that differ only because a real guest's kernel would have answered by itself:
/// it follows links, and checks a new link's name before its source.
fn blur(operation: &Operation, errno: Errno) -> Errno {
    match (operation, errno) {
        (_, Errno::NOTDIR)
        | (Operation::Open(..), Errno::INVAL)
        | (Operation::Chmod(..), Errno::OPNOTSUPP) => Errno::NOENT,
        (Operation::Link(..), Errno::PERM) => Errno::EXIST,
        _ => errno,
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

fn check(mode: Mode, rounds: &[Vec<Operation>]) {
    let rig = populated();
    let before = survey(&rig.host(""));
    let guest = rig.mount_with(mode, one_descriptor());
    let mut pair = Pair {
        guest,
        plain: populated(),
        files: Vec::new(),
    };
    for round in rounds {
        round.iter().for_each(|operation| pair.apply(operation));
        pair.compare();
    }

    let shape = |rig: &Rig| -> Vec<_> {
        let items = survey(&rig.host("")).into_iter();
        items
            .map(|(path, it)| (path, it.mode, it.content))
            .collect()
    };
    if mode == Mode::Copy {
        assert_eq!(survey(&rig.host("")), before);
        assert!(pair.guest.server.changes() > 0 || shape(&rig) == shape(&pair.plain));
    } else {
        assert_eq!(shape(&rig), shape(&pair.plain));
    }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn copy_behaves_like_a_plain_directory(rounds in vec(vec(operation(), 1..40), 1..4)) {
        check(Mode::Copy, &rounds);
    }

    #[test]
    fn write_through_behaves_like_a_plain_directory(rounds in vec(vec(operation(), 1..40), 1..4)) {
        check(Mode::WriteThrough, &rounds);
    }
}

//! The FUSE server in every mode. Nothing outside its directory may change or be revealed, and
//! the directory itself changes only in `write-through`.

pub(crate) mod guest;
pub(crate) mod rig;

use keiki_workspace::{Limits, Mode, Owner, Server};

use self::guest::Part::{self, *};
use self::guest::{Guest, NAMES, Step};
use self::opcode::*;
use self::rig::Rig;
use crate::script::{encode, play};

pub(crate) mod opcode {
    macro_rules! opcodes {
        ($($name:ident $number:literal),*) => { $(pub(crate) const $name: u8 = $number;)* };
    }
    opcodes!(
        LOOKUP 1, FORGET 2, GETATTR 3, SETATTR 4, READLINK 5, SYMLINK 6, MKNOD 8, MKDIR 9,
        UNLINK 10, RMDIR 11, RENAME 12, LINK 13, OPEN 14, READ 15, WRITE 16, STATFS 17, RELEASE 18,
        FSYNC 20, SETXATTR 21, GETXATTR 22, LISTXATTR 23, REMOVEXATTR 24, INIT 26, OPENDIR 27,
        READDIR 28, CREATE 35, DESTROY 38, BATCH_FORGET 42, FALLOCATE 43, READDIRPLUS 44,
        RENAME2 45, LSEEK 46, TMPFILE 51
    );
}

pub(crate) const OWNER: Owner = Owner { uid: 7, gid: 8 };

/// Limits that a short script can reach.
const TIGHT: Limits = Limits {
    inodes: 12,
    handles: 4,
    listing_bytes: 600,
    layer_bytes: 4000,
    served_bytes: 100,
    cached_descriptors: 1,
    pinned_descriptors: 1,
};

pub(crate) fn run(input: &[u8]) {
    play(input, serve);
}

/// Returns each step's error number.
fn serve_each((mode, is_tight): (Mode, bool), steps: &[Step]) -> Vec<i32> {
    Rig::watch(mode, |rig| {
        let limits = if is_tight { TIGHT } else { Limits::default() };
        let mut guest = Guest::new(rig, mode, Server::with_limits(OWNER, &limits), Vec::new());
        let perform = |step| {
            guest.perform(step);
            guest.error
        };
        steps.iter().map(perform).collect()
    })
}

fn serve(setting: (Mode, bool), steps: &[Step]) {
    serve_each(setting, steps);
}

pub(crate) fn ask<const N: usize>(opcode: u8, node: u8, parts: [Part; N]) -> Step {
    Step::Ask(opcode, node, parts.into())
}

pub(crate) fn name(name: &str) -> Part {
    Name(NAMES.iter().position(|it| *it == name).unwrap() as u8)
}

/// A read, a write of a few bytes or a page of a listing.
pub(crate) fn transfer(opcode: u8, node: u8, handle: u8) -> Step {
    let (size, data) = match opcode {
        WRITE => (4, b"data".into()),
        _ => (999, Vec::new()),
    };
    let parts = [Handle(handle), Long(0), Word(size), Zeros(20), Bytes(data)];
    ask(opcode, node, parts)
}

fn open(node: u8, flags: i32) -> Step {
    ask(OPEN, node, [Word(flags as u32), Word(0)])
}

fn create(opcode: u8, node: u8, file: &str) -> Step {
    let (flags, mode) = (libc::O_RDWR as u32, libc::S_IFREG | 0o644);
    ask(
        opcode,
        node,
        [Word(flags), Word(mode), Zeros(8), name(file)],
    )
}

/// A session that changes a file of the host's, which is node 1 and handle 1.
fn contents() -> Vec<Step> {
    let attributes = [Word(0x39), Zeros(12), Long(9000), Zeros(44), Word(0o600)];
    vec![
        ask(INIT, 0, [Word(7), Word(38), Word(4096), Word(u32::MAX)]),
        ask(LOOKUP, 0, [name("file")]),
        open(1, libc::O_RDWR),
        transfer(WRITE, 1, 1),
        Step::Ask(SETATTR, 1, [&attributes[..], &[Zeros(16)]].concat()),
        ask(
            FALLOCATE,
            1,
            [Handle(1), Long(0), Long(2), Word(3), Word(0)],
        ),
        ask(LSEEK, 1, [Handle(1), Long(0), Word(4), Word(0)]),
        ask(FSYNC, 1, [Handle(1), Zeros(8)]),
        ask(UNLINK, 0, [name("file")]),
        transfer(READ, 1, 1),
        ask(GETATTR, 1, [Zeros(16)]),
    ]
}

/// One that makes and moves things, and leaves a directory open.
fn names() -> Vec<Step> {
    vec![
        ask(LOOKUP, 0, [name("directory")]),
        ask(MKDIR, 0, [Word(0o755), Word(0), name("a")]),
        create(CREATE, 2, "b"),
        transfer(WRITE, 3, 1),
        create(TMPFILE, 2, "c"),
        ask(LINK, 1, [Node(4), name("c")]),
        ask(SYMLINK, 2, [name("link"), name("../outside")]),
        ask(READLINK, 6, []),
        ask(MKNOD, 2, [Word(libc::S_IFIFO), Zeros(12), name("c")]),
        ask(RENAME, 0, [Node(2), name("directory"), name("a")]),
        ask(RENAME2, 2, [Node(0), Long(2), name("b"), name("twin")]),
        ask(MKDIR, 1, [Word(0o755), Word(0), name("a")]),
        ask(RMDIR, 1, [name("a")]),
        ask(OPENDIR, 2, [Zeros(8)]),
        transfer(READDIRPLUS, 2, 3),
    ]
}

/// One that looks at what is guarded.
fn probes() -> Vec<Step> {
    vec![
        ask(LOOKUP, 0, [name(".env")]),
        open(1, libc::O_RDONLY),
        transfer(READ, 1, 1),
        ask(LOOKUP, 0, [name(".git")]),
        ask(LOOKUP, 2, [name("config")]),
        ask(LOOKUP, 0, [MountName]),
        ask(LOOKUP, 4, [name("file")]),
        ask(LOOKUP, 0, [name("out")]),
        ask(OPENDIR, 0, [Zeros(8)]),
        transfer(READDIR, 0, 2),
        ask(STATFS, 0, []),
    ]
}

/// Not every temporary directory has extended attributes.
fn extended_attributes() -> Vec<Step> {
    vec![
        ask(LOOKUP, 0, [name("file")]),
        ask(SETXATTR, 1, [Word(1), Word(0), name("user.a"), Zeros(1)]),
        ask(GETXATTR, 1, [Word(99), Word(0), name("user.a")]),
        ask(LISTXATTR, 1, [Word(99), Word(0)]),
        ask(REMOVEXATTR, 1, [name("user.a")]),
        ask(SETXATTR, 0, [Word(1), Word(0), name("user.a"), Zeros(1)]),
    ]
}

pub(crate) fn sessions() -> [Vec<Step>; 4] {
    [contents(), names(), probes(), extended_attributes()]
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let ending = [
        Step::Save,
        Step::Review,
        Step::Restore,
        transfer(WRITE, 1, 1),
        Step::Revert,
        ask(RELEASE, 1, [Handle(1), Zeros(16)]),
        ask(FORGET, 1, [Long(1)]),
        ask(BATCH_FORGET, 0, [Long(1), Node(2), Long(1)]),
        Step::Room(20),
        Step::Raw(vec![0; 40]),
        ask(DESTROY, 0, []),
    ];
    let modes = [Mode::Copy, Mode::WriteThrough, Mode::ReadOnly];
    let in_mode = |mode| sessions().map(|it| encode((mode, false), &[&it[..], &ending].concat()));
    modes.into_iter().flat_map(in_mode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Otherwise the fuzzer would start from requests that end at the first check.
    #[test]
    fn the_seeds_requests_succeed() {
        for mode in [Mode::Copy, Mode::WriteThrough] {
            for steps in [contents(), names(), probes()] {
                assert_eq!(serve_each((mode, false), &steps), vec![0; steps.len()]);
            }
        }
    }
}

//! Requests that no driver would send.

use std::os::unix::fs::symlink;

use keiki_workspace::Mode;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rustix::fs::{OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use crate::guest::{Guest, ROOT};
use crate::rig::*;
use crate::wire::*;

/// Uses every operation, on a workspace that has `directory/file`.
pub(crate) fn tour(guest: &mut Guest) -> Result<()> {
    guest.call(INIT, 0, body().u32(7).u32(41).zeros(56))?;
    guest.call(STATFS, ROOT, body())?;
    guest.list("")?;
    let file = guest.open("directory/file", OFlags::RDWR)?;
    guest.write(file, 5, b"written")?;
    guest.read(file, 0, 99)?;
    guest.truncate(file.node, 8)?;
    let punch = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    guest.call_on(FALLOCATE, file, &[0, 2, punch as u64])?;
    guest.call_on(LSEEK, file, &[0, libc::SEEK_HOLE as u64])?;
    guest.call_on(FSYNC, file, &[0])?;
    guest.mkdir("new")?;
    guest.create("new/created", 0o444)?;
    guest.mknod("new/fifo", libc::S_IFIFO | 0o600)?;
    guest.symlink("../../outside/file", "new/link")?;
    guest.readlink("new/link")?;
    guest.link("directory/file", "new/twin")?;
    guest.set_xattr(file.node, "user.note", b"set")?;
    guest.xattrs(file.node)?;
    guest.change_xattr(file.node, "user.note", None)?;
    guest.tmpfile("new", 0o600)?;
    let unnamed = guest.tmpfile("new", 0o600)?;
    guest.link_node(unnamed.node, "new/named")?;
    guest.chmod("new", 0o700)?;
    guest.set_modified("new/link", (1, 2))?;
    guest.rename_with("new/link", "directory/file", RenameFlags::EXCHANGE)?;
    guest.rename("directory", "new/moved")?;
    guest.unlink("new/moved/file")?;
    guest.rmdir("new/moved")?;
    guest.close(file);
    guest.forget_all();
    Ok(())
}

fn rig_with_a_way_out() -> Rig {
    let rig = Rig::new(&["directory/file", ".git/config"]);
    symlink("../outside", rig.host("out")).unwrap();
    symlink(rig.outside().join("file"), rig.host("secret")).unwrap();
    rig
}

/// One way to spoil a request.
#[derive(Clone, Debug)]
enum Mutation {
    Opcode(u32),
    Node(u64),
    Byte(Index, u8),
    Word(Index, u64),
    Cut(Index),
    /// Replaces the end of the request, and corrects its stated length.
    Tail(Index, Vec<u8>),
}

impl Mutation {
    fn apply(&self, request: &mut Vec<u8>) {
        let mut overwrite = |at: usize, bytes: &[u8]| {
            request
                .iter_mut()
                .skip(at)
                .zip(bytes)
                .for_each(|(old, new)| *old = *new);
        };
        match self {
            Self::Opcode(opcode) => overwrite(4, &opcode.to_ne_bytes()),
            Self::Node(node) => overwrite(16, &node.to_ne_bytes()),
            Self::Byte(at, byte) => overwrite(at.index(80), &[*byte]),
            Self::Word(at, word) => {
                overwrite(IN_HEADER_BYTES + at.index(4) * 8, &word.to_ne_bytes())
            }
            Self::Cut(at) => request.truncate(at.index(request.len() + 1)),
            Self::Tail(at, tail) => {
                request.resize(IN_HEADER_BYTES + at.index(3) * 8, 0);
                request.extend(tail);
                let len = request.len() as u32;
                request[..4].copy_from_slice(&len.to_ne_bytes());
            }
        }
    }
}

fn mutation() -> impl Strategy<Value = Mutation> {
    let names = [
        "..\0",
        "out\0",
        "out/file\0",
        "secret\0",
        "../outside/file\0",
        ".git\0",
        "config\0",
    ];
    let name = select(names.to_vec()).prop_map(|it| it.as_bytes().to_vec());
    let extreme = select(vec![u64::MAX, u64::MAX >> 1, u64::from(u32::MAX), 1 << 20]);
    let tail = prop_oneof![
        vec(name, 1..3).prop_map(|it| it.concat()),
        vec(any::<u8>(), 0..200)
    ];
    prop_oneof![
        (0..54u32).prop_map(Mutation::Opcode),
        (0..14u64).prop_map(Mutation::Node),
        (any::<Index>(), any::<u8>()).prop_map(|(at, byte)| Mutation::Byte(at, byte)),
        (any::<Index>(), prop_oneof![0..14u64, extreme])
            .prop_map(|(at, it)| Mutation::Word(at, it)),
        any::<Index>().prop_map(Mutation::Cut),
        (any::<Index>(), tail).prop_map(|(at, tail)| Mutation::Tail(at, tail)),
    ]
}

/// Sends `request`, and checks that the reply is well formed and gives nothing away.
fn send(guest: &mut Guest, mut request: Vec<u8>, capacity: usize) {
    // There is no quota to keep a mutated FALLOCATE from filling the disk, so cap its length.
    if request.len() >= 64 && u32_at(&request, 4) == FALLOCATE {
        request[58..64].fill(0);
    }
    let reply = exchange(&mut guest.server, &request, capacity);
    assert!(reply.is_empty() || u32_at(&reply, 0) as usize == reply.len());
    assert!(!String::from_utf8_lossy(&reply).contains(SECRET));
}

#[test]
fn mutated_requests_never_panic_or_touch_anything_outside() {
    let rig = rig_with_a_way_out();
    let mut recorder = rig.mount(Mode::Copy);
    recorder.transcript = Some(Vec::new());
    tour(&mut recorder).unwrap();
    let script = recorder.transcript.unwrap();

    let capacity = prop_oneof![9 => Just(4096), 1 => 0..200usize];
    let mutant = (any::<Index>(), vec(mutation(), 0..3), capacity);
    let mutants = vec(vec(mutant, 0..4), script.len());
    proptest!(seeded(64), |(mode in select(&MODES[..]), mutants in mutants)| {
        let rig = rig_with_a_way_out();
        let guarded = if mode == Mode::WriteThrough { ".git/config" } else { "" };
        let observe = || (survey(&rig.outside()), survey(&rig.host(guarded)));
        let before = observe();
        let mut guest = rig.mount_with(mode, one_descriptor());
        // The honest requests go too, so that the mutants meet real inodes and handles.
        for (honest, mutants) in script.iter().zip(mutants) {
            send(&mut guest, honest.clone(), 4096);
            for (pick, mutations, capacity) in mutants {
                let mut request = pick.get(&script[1..]).clone();
                mutations.iter().for_each(|it| it.apply(&mut request));
                send(&mut guest, request, capacity);
            }
        }
        prop_assert_eq!(observe(), before);
        prop_assert!(mode == Mode::Copy || guest.server.changes() == 0);
        prop_assert!(guest.getattr(ROOT).is_ok());
    });
}

#[test]
fn broken_requests_get_an_error_if_they_can_get_anything() {
    let rig = Rig::new(&["file"]);
    let mut guest = rig.mount(Mode::Copy);
    let lookup = body().string("file").into_request(LOOKUP, ROOT);
    let mut reply = |request: &[u8], capacity| exchange(&mut guest.server, request, capacity);
    assert_eq!(reply(&lookup[..IN_HEADER_BYTES - 1], 4096), b"");
    assert_eq!(reply(&lookup, OUT_HEADER_BYTES - 1), b"");
    let empty_answer = body().u32(99).u32(0).into_request(LISTXATTR, ROOT);
    assert_eq!(reply(&empty_answer, 0), b"");
    assert_eq!(reply(&body().u64(9).into_request(FORGET, ROOT), 4096), b"");
    for refusal in [reply(&lookup[..lookup.len() - 1], 4096), reply(&lookup, 99)] {
        assert_eq!(u32_at(&refusal, 4).cast_signed(), -libc::EINVAL);
    }
    assert_eq!(guest.call(9999, ROOT, body()), Err(Errno::NOSYS));
    assert_eq!(guest.getattr(9999), Err(Errno::STALE));
    assert!(guest.getattr(ROOT).is_ok());
}

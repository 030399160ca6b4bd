//! Owners and setuid in `copy` mode, where they are the layer's and mean nothing to the host.

use keiki_workspace::Mode;
use rustix::fs::OFlags;

use crate::guest::STRANGER;
use crate::rig::*;
use crate::wire::*;

const USUAL: (u32, u32) = (OWNER.uid, OWNER.gid);

#[test]
fn chown_and_setuid_are_kept_in_the_layer_alone() {
    let rig = Rig::new(&["tool"]);
    let before = survey(&rig.host(""));
    let mut guest = rig.mount(Mode::Copy);
    guest.chown("tool").unwrap();
    assert_eq!(guest.server.changes(), 1);
    guest.chmod("tool", 0o6755).unwrap();
    guest.forget_all();
    let status = guest.stat("tool").unwrap();
    assert_eq!((status.owner, status.permissions()), (STRANGER, 0o6755));
    assert_eq!(survey(&rig.host("")), before);
}

#[test]
fn a_new_file_is_its_makers_unless_that_is_root() {
    let rig = Rig::new(&[]);
    let mut guest = rig.mount(Mode::Copy);
    guest.put("root's", "").unwrap();
    guest.caller = (5, 6);
    guest.put("another's", "").unwrap();
    let owners = ["root's", "another's"].map(|it| guest.stat(it).unwrap().owner);
    assert_eq!(owners, [USUAL, (5, 6)]);
}

#[test]
fn a_setgid_directory_hands_down_its_group() {
    let rig = Rig::new(&["shared/file"]);
    let mut guest = rig.mount(Mode::Copy);
    guest.chown("shared").unwrap();
    guest.chmod("shared", 0o2775).unwrap();
    guest.caller = (5, 6);
    guest.mkdir("shared/inner").unwrap();
    guest.put("shared/inner/file", "").unwrap();
    for (path, permissions) in [("shared/inner", 0o2755), ("shared/inner/file", 0o644)] {
        let status = guest.stat(path).unwrap();
        assert_eq!(status.owner, (5, STRANGER.1));
        assert_eq!(status.permissions(), permissions);
    }
}

#[test]
fn setuid_is_dropped_whenever_the_guests_kernel_asks() {
    let rig = Rig::new(&["tool"]);
    let mut guest = rig.mount(Mode::Copy);
    let file = guest.open("tool", OFlags::RDWR).unwrap();
    let write = |flags| body().u64(file.handle).u64(0).u32(1).u32(flags).zeros(17);
    let truncating = (OFlags::WRONLY | OFlags::TRUNC).bits();
    for (opcode, request, left) in [
        (WRITE, write(0), 0o6755),
        (WRITE, write(4), 0o755),
        (OPEN, body().u32(truncating).u32(1), 0o755),
        (SETATTR, body().u32(8 | 1 << 11).zeros(84), 0o755),
        (SETATTR, body().zeros(88), 0o755),
    ] {
        guest.chmod("tool", 0o6755).unwrap();
        guest.call(opcode, file.node, request).unwrap();
        assert_eq!(guest.stat("tool").unwrap().permissions(), left, "{opcode}");
    }
}

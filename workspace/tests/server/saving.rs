//! Saving a server with its data: packs, reverts, and open files that have no name.

use std::fs;

use keiki_workspace::{Error, Limits, MAX_PACKS, Mode, Server};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::rig::*;
use crate::snapshot::{Snapshot, duplicate};
use crate::wire::*;

#[test]
fn a_state_has_files_exactly_if_it_has_changes() {
    let rig = Rig::new(&["directory/file"]);
    let mut guest = rig.mount(Mode::Copy);
    let has_files = |server: &Server| server.save().unwrap().has_files();
    guest.tmpfile("directory", 0o600).unwrap();
    assert!(!has_files(&guest.server));
    guest.rename("directory", "moved").unwrap();
    assert!(has_files(&guest.server));
    guest.rename("moved", "directory").unwrap();
    assert!(!has_files(&guest.server));
    guest.chmod("", 0o711).unwrap();
    assert!(has_files(&guest.server));
}

#[test]
fn a_file_is_packed_once_for_as_long_as_it_stays_the_same() {
    let rig = Rig::new(&[]);
    let mut guest = rig.mount(Mode::Copy);
    guest.put("large", &"x".repeat(10_000)).unwrap();
    guest.put("small", "one").unwrap();
    let sizes = |it: &Snapshot| {
        Vec::from_iter(
            it.packs
                .iter()
                .map(|it| it.metadata().unwrap().len() / 1000),
        )
    };
    let mut snapshot = Snapshot::take(&mut guest, &rig, &[]);
    for (path, expected) in [
        ("absent", &[10][..]),
        ("small", &[10, 0]),
        ("large", &[0, 0]),
    ] {
        if guest.node(path).is_ok() {
            guest.put(path, "two").unwrap();
        }
        snapshot = Snapshot::take(&mut guest, &rig, &snapshot.packs);
        assert_eq!(sizes(&snapshot), expected, "{path}");
    }
}

#[test]
fn a_long_chain_keeps_few_packs_and_every_file() {
    let rig = Rig::new(&[]);
    let (mut guest, mut packs) = (rig.mount(Mode::Copy), Vec::new());
    let names = Vec::from_iter((0..2 * MAX_PACKS).map(|it| it.to_string()));
    for name in &names {
        guest.put(name, name).unwrap();
        let snapshot = Snapshot::take(&mut guest, &rig, &packs);
        snapshot.resume(&mut guest, &rig, rig.binding(Mode::Copy));
        packs = snapshot.packs;
    }
    assert_eq!(packs.len(), MAX_PACKS);
    assert!(names.iter().all(|it| guest.get(it).unwrap() == *it));
    assert_eq!(rig.data_files(), [""; 0]);
}

#[test]
fn holes_stay_holes_in_a_pack_and_out_of_it() {
    let rig = Rig::new(&[]);
    let mut guest = rig.mount(Mode::Copy);
    let file = guest.create("sparse", 0o644).unwrap();
    guest.write(file, 1 << 30, b"data").unwrap();
    guest.truncate(file.node, 1 << 32).unwrap();
    let snapshot = Snapshot::take(&mut guest, &rig, &[]);
    assert!(snapshot.packs[0].metadata().unwrap().len() < 4 << 20);
    snapshot.resume(&mut guest, &rig, rig.binding(Mode::Copy));
    for _ in ["packed", "copied"] {
        let data = guest.call_on(LSEEK, file, &[1 << 29, libc::SEEK_DATA as u64]);
        assert_eq!(u64_at(&data.unwrap(), 0), 1 << 30);
        assert_eq!(guest.read(file, (1 << 30) - 1, 6).unwrap(), b"\0data\0");
        guest.write(file, 0, b"x").unwrap();
    }
    assert!(guest.getattr(file.node).unwrap().blocks < 1 << 14);
}

#[test]
fn forks_of_one_snapshot_are_independent() {
    let (rig, other) = (Rig::new(&[]), Rig::new(&[]));
    let (mut guest, mut fork) = (rig.mount(Mode::Copy), other.mount(Mode::Copy));
    let file = guest.create("file", 0o644).unwrap();
    guest.write(file, 0, b"shared").unwrap();
    let snapshot = Snapshot::take(&mut guest, &rig, &[]);
    snapshot.resume(&mut fork, &other, other.binding(Mode::Copy));
    guest.write(file, 6, b" parent").unwrap();
    fork.write(file, 6, b" fork").unwrap();
    assert_eq!(guest.get("file").unwrap(), "shared parent");
    assert_eq!(fork.get("file").unwrap(), "shared fork");
    snapshot.revert(&mut fork.server);
    assert_eq!(fork.get("file").unwrap(), "shared");
    assert_eq!(other.data_files(), [""; 0]);
}

#[test]
fn saving_and_reverting_make_no_system_call_but_close() {
    let rig = Rig::new(&["file"]);
    let mut guest = rig.mount(Mode::Copy);
    guest.put("file", "saved").unwrap();
    let packs = duplicate(&Snapshot::take(&mut guest, &rig, &[]).packs);
    guest.open("file", OFlags::RDWR).unwrap();
    confined(&[libc::SYS_close], || {
        guest.server.seal();
        let state = guest.server.save().unwrap();
        guest.server.unseal();
        guest.server.revert(state, packs).unwrap();
    });
    assert_eq!(guest.get("file").unwrap(), "saved");
}

#[test]
fn a_refused_revert_changes_nothing() {
    let rig = Rig::new(&["file"]);
    let mut copy = rig.mount(Mode::Copy);
    copy.unlink("file").unwrap();
    let mut guest = rig.mount(Mode::WriteThrough);
    let file = guest.open("file", OFlags::RDONLY).unwrap();
    let refusal = guest.server.revert(copy.server.save().unwrap(), Vec::new());
    assert!(matches!(refusal, Err(Error::LayerInWriteThrough)));
    assert_eq!(guest.read(file, 0, 99).unwrap(), b"file");
}

#[test]
fn a_file_that_the_guest_deleted_while_open_is_saved() {
    for mode in WRITABLE {
        let rig = Rig::new(&["file"]);
        let mut guest = rig.mount(mode);
        let file = guest.open("file", OFlags::RDWR).unwrap();
        guest.unlink("file").unwrap();
        guest.write(file, 4, b" before").unwrap();
        assert_eq!(guest.server.needs_rescue(), mode == Mode::WriteThrough);
        Snapshot::take(&mut guest, &rig, &[]).resume(&mut guest, &rig, rig.binding(mode));
        guest.write(file, 11, b" after").unwrap();
        assert_eq!(guest.read(file, 0, 99).unwrap(), b"file before after");
        assert_eq!(guest.getattr(file.node).unwrap().links, 0);
        assert_eq!(guest.list("").unwrap(), [""; 0]);
    }
}

#[test]
fn a_file_that_the_host_deleted_or_replaced_while_open_is_saved() {
    for mode in MODES {
        let rig = Rig::new(&["deleted", "replaced", "new", "kept"]);
        let mut guest = rig.mount(mode);
        let names = ["deleted", "replaced", "kept"];
        let files = names.map(|it| guest.open(it, OFlags::RDONLY).unwrap());
        fs::remove_file(rig.host("deleted")).unwrap();
        fs::rename(rig.host("new"), rig.host("replaced")).unwrap();
        let snapshot = Snapshot::take(&mut guest, &rig, &[]);
        assert_eq!(rig.data_files(), ["deleted", "replaced"]);
        assert!(!snapshot.state.has_files());

        snapshot.resume(&mut guest, &rig, rig.binding(mode));
        assert_eq!(
            files.map(|it| guest.read(it, 0, 99).unwrap()),
            names.map(str::as_bytes)
        );
        assert_eq!(guest.get("replaced").unwrap(), "new");
        assert_eq!(guest.get("deleted"), Err(Errno::NOENT));
    }
}

#[test]
fn a_save_never_parts_a_writer_from_its_files_other_names() {
    let rig = Rig::new(&["file"]);
    fs::hard_link(rig.host("file"), rig.host("twin")).unwrap();
    let mut guest = rig.mount(Mode::WriteThrough);
    let file = guest.open("file", OFlags::RDWR).unwrap();
    guest.unlink("file").unwrap();
    guest.server.tend();
    assert!(matches!(
        guest.server.save(),
        Err(Error::SaveWithPinnedFile)
    ));
    guest.write(file, 4, b" one").unwrap();

    guest.node("twin").unwrap();
    Snapshot::take(&mut guest, &rig, &[]).resume(&mut guest, &rig, rig.binding(Mode::WriteThrough));
    guest.write(file, 8, b" two").unwrap();
    assert_eq!(fs::read(rig.host("twin")).unwrap(), b"file one two");
}

#[test]
fn the_creator_of_a_read_only_file_writes_on_after_a_restore() {
    let rig = Rig::new(&[]);
    drop_privileges();
    let mut guest = rig.mount(Mode::WriteThrough);
    let file = guest.create("object", 0o444).unwrap();
    Snapshot::take(&mut guest, &rig, &[]).resume(&mut guest, &rig, rig.binding(Mode::WriteThrough));
    guest.write(file, 0, b"written").unwrap();
    assert_eq!(fs::read(rig.host("object")).unwrap(), b"written");
    assert_eq!(rig.permissions("object"), 0o444);
}

#[test]
fn a_state_names_the_files_that_were_served_or_says_that_it_cannot() {
    let rig = Rig::new(&["listed", "moved", "read"]);
    for (served_bytes, expected) in [(1000, &["moved", "read"][..]), (100, &["read"])] {
        let limits = Limits {
            served_bytes,
            ..Limits::default()
        };
        let mut guest = rig.mount_with(Mode::Copy, limits);
        guest.list("").unwrap();
        guest.get("read").unwrap();
        guest.rename("moved", "elsewhere").unwrap();
        let state = guest.server.save().unwrap();
        assert!(
            state
                .served()
                .map(|it| it.1)
                .eq(expected.iter().map(|it| it.as_bytes()))
        );
        assert_eq!(state.served_is_complete(), expected.len() == 2);
    }
}

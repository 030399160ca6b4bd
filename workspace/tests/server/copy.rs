//! What is particular to `copy` mode and its layer.

use std::fs;

use keiki_workspace::{Binding, Mode, Server};
use rustix::fs::OFlags;
use tempfile::TempDir;

use crate::guest::Guest;
use crate::rig::*;

#[test]
fn work_that_leaves_no_trace_is_no_change() {
    let rig = Rig::new(&["directory/file"]);
    let mut guest = rig.mount(Mode::Copy);
    let file = guest.open("directory/file", OFlags::RDWR).unwrap();
    guest.read(file, 0, 99).unwrap();
    guest.put("directory/lock", "pid").unwrap();
    guest.rename("directory", "elsewhere").unwrap();
    guest.chmod("elsewhere/file", 0o600).unwrap();
    assert_eq!(guest.server.changes(), 4);

    guest.unlink("elsewhere/lock").unwrap();
    guest.rename("elsewhere", "directory").unwrap();
    guest.chmod("directory/file", 0o644).unwrap();
    guest.forget_all();
    assert_eq!(guest.server.changes(), 0);
    assert_eq!(rig.data_files(), [""; 0]);
}

#[test]
fn each_changed_path_counts_once() {
    let rig = Rig::new(&["a/b/edited", "removed", "touched"]);
    let mut guest = rig.mount(Mode::Copy);
    guest.put("a/b/edited", "once").unwrap();
    guest.put("a/b/edited", "twice").unwrap();
    guest.unlink("removed").unwrap();
    guest.set_modified("touched", (1, 0)).unwrap();
    guest.mkdir("a/new").unwrap();
    assert_eq!(guest.server.changes(), 4);
}

#[test]
fn moving_a_directory_copies_nothing() {
    let rig = Rig::new(&["old/deep/file"]);
    let mut guest = rig.mount(Mode::Copy);
    guest.rename("old", "new").unwrap();
    guest.mkdir("old").unwrap();
    guest.forget_all();
    assert_eq!(guest.get("new/deep/file").unwrap(), "old/deep/file");
    assert_eq!(guest.list("old").unwrap(), [""; 0]);
    assert_eq!(rig.data_files(), [""; 0]);
}

#[test]
fn the_original_bytes_are_kept_even_after_a_removal() {
    let rig = Rig::new(&["original"]);
    let mut guest = rig.mount(Mode::Copy);
    let reader = guest.open("original", OFlags::RDONLY).unwrap();
    guest.put("original", "edited").unwrap();
    assert_eq!(guest.read(reader, 0, 99).unwrap(), b"edited");
    assert_eq!(rig.data_files(), ["edited", "original"]);
    guest.close(reader);
    guest.unlink("original").unwrap();
    guest.forget_all();
    assert_eq!(rig.data_files(), ["original"]);
}

#[test]
fn sealed_files_never_change_again() {
    let rig = Rig::new(&[]);
    let mut guest = rig.mount(Mode::Copy);
    for name in ["open", "removed", "rewritten", "unchanged"] {
        guest.put(name, name).unwrap();
    }
    let writer = guest.open("open", OFlags::RDWR).unwrap();
    guest.write(writer, 0, b"O").unwrap();
    guest.server.seal();
    let mut sealed = survey(&rig.scratch());
    sealed.pop_first();

    guest.write(writer, 4, b"ed").unwrap();
    guest.write(writer, 6, b"!").unwrap();
    guest.unlink("removed").unwrap();
    guest.put("rewritten", "anew").unwrap();
    guest.forget_all();
    let seen = ["open", "rewritten", "unchanged"].map(|it| guest.get(it).unwrap());
    assert_eq!(seen, ["Opened!", "anew", "unchanged"]);
    let now = survey(&rig.scratch());
    assert!(
        sealed
            .iter()
            .all(|(path, item)| now.get(path) == Some(item))
    );
    assert_eq!(rig.data_files().len(), sealed.len() + 2);
}

#[test]
fn the_guests_changes_outlast_whatever_the_host_does() {
    let rig = Rig::new(&["directory/file", "chmodded"]);
    let mut guest = rig.mount(Mode::Copy);
    guest.put("directory/file", "the guest's").unwrap();
    guest.chmod("chmodded", 0o755).unwrap();
    guest.forget_all();
    fs::remove_dir_all(rig.host("directory")).unwrap();
    fs::write(rig.host("draft"), "the host's").unwrap();
    fs::rename(rig.host("draft"), rig.host("chmodded")).unwrap();

    assert_eq!(guest.get("directory/file").unwrap(), "the guest's");
    assert_eq!(guest.get("chmodded").unwrap(), "the host's");
    let status = guest.stat("chmodded").unwrap();
    assert_eq!((status.size, status.permissions()), (10, 0o755));
}

#[test]
fn a_write_to_a_file_that_the_host_has_renamed_is_a_change() {
    let rig = Rig::new(&["before"]);
    let mut guest = rig.mount(Mode::Copy);
    let file = guest.open("before", OFlags::RDWR).unwrap();
    fs::rename(rig.host("before"), rig.host("after")).unwrap();
    guest.write(file, 0, b"B").unwrap();
    assert_eq!(guest.server.changes(), 1);
    assert_eq!(guest.get("after").unwrap(), "Before");
}

#[test]
fn servers_on_one_directory_each_read_their_own_wherever_their_scratch_is() {
    let rig = Rig::new(&["file"]);
    let other_file_system = TempDir::new_in("/dev/shm").unwrap();
    let scratch = Some(open_path(other_file_system.path()));
    let mut second = Guest::new(Server::new(OWNER));
    second
        .server
        .bind(Binding {
            scratch,
            ..rig.binding(Mode::Copy)
        })
        .unwrap();
    let mut first = rig.mount(Mode::Copy);
    for (guest, text) in [(&mut first, b"m"), (&mut second, b"t")] {
        let file = guest.open("file", OFlags::WRONLY).unwrap();
        guest.write(file, 0, text).unwrap();
    }
    assert_eq!(
        [first, second].map(|mut it| it.get("file").unwrap()),
        ["mile", "tile"]
    );
}

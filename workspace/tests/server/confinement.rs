//! What a guest cannot do to the host.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use keiki_workspace::{Mode, SYSCALLS};
use rustix::fs::{CWD, FileType, OFlags, RenameFlags};
use rustix::io::Errno;

use crate::guest::{Guest, ROOT};
use crate::hostile::tour;
use crate::rig::*;
use crate::wire::*;

#[test]
fn a_name_is_exactly_one_step_down() {
    let rig = Rig::new(&["a/b"]);
    let mut guest = rig.mount(Mode::WriteThrough);
    for name in ["", ".", "..", "../outside", "a/b", "/", "a\0b"] {
        assert_eq!(guest.lookup(ROOT, name), Err(Errno::INVAL), "{name:?}");
        let rename = body().u64(ROOT).zeros(8).string("a").string(name);
        assert_eq!(
            guest.call(RENAME2, ROOT, rename),
            Err(Errno::INVAL),
            "{name:?}"
        );
    }
    assert_eq!(guest.mkdir(&"n".repeat(256)), Err(Errno::NAMETOOLONG));
    assert_eq!(
        guest.call(LOOKUP, ROOT, body().bytes(b"a")),
        Err(Errno::INVAL)
    );
}

#[test]
fn links_that_lead_out_are_never_followed() {
    for mode in WRITABLE {
        let rig = Rig::new(&[]);
        symlink(rig.outside(), rig.host("directory")).unwrap();
        let before = survey(&rig.outside());
        let mut guest = rig.mount(mode);
        let link = guest.symlink("../outside/file", "file").unwrap();
        assert_eq!(guest.readlink("file").unwrap(), b"../outside/file");
        assert_eq!(guest.get("directory/file"), Err(Errno::NOTDIR));
        assert_eq!(guest.list("directory"), Err(Errno::NOTDIR));
        assert_eq!(guest.get("file"), Err(Errno::INVAL));
        assert_eq!(guest.truncate(link, 0), Err(Errno::INVAL));
        assert_eq!(guest.chmod("file", 0o777), Err(Errno::OPNOTSUPP));
        guest.set_modified("file", (1, 0)).unwrap();
        guest.link("file", "twin").unwrap();
        assert_eq!(guest.stat("twin").unwrap().kind(), FileType::Symlink);
        assert_eq!(survey(&rig.outside()), before);
    }
}

#[test]
fn a_directory_swapped_for_a_link_never_leads_out() {
    let rig = Rig::new(&["directory/file"]);
    symlink(rig.outside(), rig.host("link")).unwrap();
    let before = survey(&rig.outside());
    let mut guest = rig.mount(Mode::WriteThrough);
    let directory = guest.node("directory").unwrap();
    let is_done = AtomicBool::new(false);
    let mut seen = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (directory, link) = (rig.host("directory"), rig.host("link"));
            while !is_done.load(Ordering::Relaxed) {
                rustix::fs::renameat_with(CWD, &directory, CWD, &link, RenameFlags::EXCHANGE)
                    .unwrap();
            }
        });
        for _ in 0..1000 {
            guest
                .call(MKDIR, directory, body().zeros(8).string("new"))
                .ok();
            guest.call(RMDIR, directory, body().string("new")).ok();
            guest.chmod("directory", 0o777).ok();
            seen.extend(guest.get("directory/file"));
        }
        is_done.store(true, Ordering::Relaxed);
    });
    assert!(seen.iter().all(|text| text == "directory/file"));
    assert_eq!(survey(&rig.outside()), before);
}

#[test]
fn a_directory_that_the_host_moves_out_is_out_of_reach() {
    let rig = Rig::new(&["directory/file"]);
    let mut guest = rig.mount(Mode::WriteThrough);
    let directory = guest.opendir("directory").unwrap();
    fs::rename(rig.host("directory"), rig.outside().join("directory")).unwrap();
    assert_eq!(guest.lookup(directory.node, "file"), Err(Errno::STALE));
}

#[test]
fn the_hosts_fifos_are_never_opened() {
    for mode in MODES {
        let rig = Rig::new(&["file"]);
        let mut guest = rig.mount(mode);
        let former_file = guest.node("file").unwrap();
        fs::remove_file(rig.host("file")).unwrap();
        rustix::fs::mkfifoat(CWD, rig.host("file"), 0o666.into()).unwrap();
        assert_eq!(
            guest.open_node(former_file, OFlags::RDONLY).err(),
            Some(Errno::STALE)
        );
        assert_eq!(guest.stat("file").unwrap().kind(), FileType::Fifo);
        assert_eq!(guest.get("file"), Err(Errno::INVAL));
    }
}

#[test]
fn the_guest_makes_no_device_and_no_setuid_file_on_the_host() {
    for mode in WRITABLE {
        let rig = Rig::new(&["tool"]);
        rig.chmod("tool", 0o4755);
        let mut guest = rig.mount(mode);
        for kind in [libc::S_IFCHR, libc::S_IFBLK] {
            assert_eq!(guest.mknod("device", kind | 0o666), Err(Errno::PERM));
        }
        assert_eq!(
            guest.rename_with("tool", "moved", RenameFlags::WHITEOUT),
            Err(Errno::INVAL)
        );
        guest.put("tool", "the guest's").unwrap();
        guest.create("created", 0o6755).unwrap();
        guest.put("changed", "").unwrap();
        guest.chmod("changed", 0o6755).unwrap();
        for path in ["tool", "created", "changed"] {
            assert!(
                mode == Mode::Copy
                    || [
                        guest.stat(path).unwrap().permissions(),
                        rig.permissions(path)
                    ] == [0o755; 2],
                "{path}"
            );
        }
        let data = survey(&rig.scratch());
        assert!(data.values().all(|it| it.mode & 0o4000 == 0));
    }
}

#[test]
fn files_belong_to_the_directorys_owner_on_the_host_and_to_the_user_in_the_guest() {
    let rig = Rig::new(&[]);
    // Only root can give the directory away. For anyone else it stays their own.
    std::os::unix::fs::chown(rig.host(""), Some(4321), Some(8765)).ok();
    let on_host = |path| {
        rig.host(path)
            .symlink_metadata()
            .map(|it| (it.uid(), it.gid()))
            .unwrap()
    };
    let mut guest = rig.mount(Mode::WriteThrough);
    guest.mkdir("directory").unwrap();
    guest.put("directory/file", "").unwrap();
    guest.symlink("nowhere", "link").unwrap();
    for path in ["directory", "directory/file", "link"] {
        guest.chown(path).unwrap();
        assert_eq!(on_host(path), on_host(""));
        assert_eq!(guest.stat(path).unwrap().owner, (OWNER.uid, OWNER.gid));
    }
}

/// Tries every kind of change on the file `path`, and beside it, with `spare` as another file.
pub(crate) fn attempts(guest: &mut Guest, path: &str, spare: &str) -> Vec<Option<Errno>> {
    let node = guest.node(path).unwrap();
    vec![
        guest.open(path, OFlags::WRONLY).err(),
        guest.open(path, OFlags::RDONLY | OFlags::TRUNC).err(),
        guest.truncate(node, 0).err(),
        guest.chmod(path, 0o777).err(),
        guest.set_modified(path, (1, 0)).err(),
        guest.set_xattr(node, "user.note", b"").err(),
        guest.link(path, "twin").err(),
        guest.rename(path, "moved").err(),
        guest.rename(spare, path).err(),
        guest.rename_with(spare, path, RenameFlags::EXCHANGE).err(),
        guest.unlink(path).err(),
    ]
}

/// Tries every way of making something at `path`.
pub(crate) fn creations(guest: &mut Guest, path: &str, spare: &str) -> Vec<Option<Errno>> {
    vec![
        guest.create(path, 0o755).err(),
        guest.mkdir(path).err(),
        guest.mknod(path, libc::S_IFREG).err(),
        guest.symlink(spare, path).err(),
        guest.link(spare, path).err(),
        guest.rename(spare, path).err(),
    ]
}

#[test]
fn read_only_refuses_every_change() {
    let rig = Rig::new(&["file", "spare", "directory/file"]);
    let before = survey(&rig.host(""));
    let mut guest = rig.mount(Mode::ReadOnly);
    assert_eq!(
        attempts(&mut guest, "file", "spare"),
        [Some(Errno::ROFS); 11]
    );
    assert_eq!(
        creations(&mut guest, "new", "spare"),
        [Some(Errno::ROFS); 6]
    );
    let file = guest.open("file", OFlags::RDONLY).unwrap();
    assert_eq!(guest.write(file, 0, b"x"), Err(Errno::ROFS));
    assert_eq!(
        guest.call_on(FALLOCATE, file, &[0, 99, 0]),
        Err(Errno::ROFS)
    );
    assert_eq!(guest.rmdir("directory"), Err(Errno::ROFS));
    assert_eq!(survey(&rig.host("")), before);
}

#[test]
fn write_through_keeps_the_guest_out_of_gits_settings() {
    let settings = [
        ".git/config",
        ".git/hooks/update",
        ".git/modules/m/config",
        "m/.git",
        "n/.git/config",
    ];
    let rig = Rig::new(&[&settings[..], &["spare", "staged/config"]].concat());
    let before = survey(&rig.host(""));
    let mut guest = rig.mount(Mode::WriteThrough);
    for path in settings {
        assert_eq!(
            attempts(&mut guest, path, "spare"),
            [Some(Errno::PERM); 11],
            "{path}"
        );
        let file = guest.open(path, OFlags::RDONLY).unwrap();
        assert_eq!(guest.write(file, 0, b"x"), Err(Errno::BADF));
    }
    for path in [
        ".git/hooks/new",
        ".git/commondir",
        ".git/CONFIG",
        "staged/.Git",
    ] {
        assert_eq!(
            creations(&mut guest, path, "spare"),
            [Some(Errno::PERM); 6],
            "{path}"
        );
    }
    for (from, to) in [
        (".git", "x"),
        (".git/hooks", "x"),
        (".git/modules", "x"),
        ("staged", ".git/modules/x"),
    ] {
        assert_eq!(guest.rename(from, to), Err(Errno::PERM), "{from} to {to}");
    }
    assert_eq!(
        guest.symlink("../../staged", ".git/modules/x"),
        Err(Errno::PERM)
    );
    assert_eq!(survey(&rig.host("")), before);

    guest.put(".git/index.lock", "").unwrap();
    guest.rename(".git/index.lock", ".git/index").unwrap();
    guest.mkdir(".git/refs").unwrap();
    guest.put(".git/refs/config", "").unwrap();
}

#[test]
fn the_listed_system_calls_are_enough() {
    for mode in WRITABLE {
        let rig = Rig::new(&["directory/file"]);
        let binding = rig.binding(mode);
        let outcome = confined(SYSCALLS, || {
            let mut guest = serve(binding);
            tour(&mut guest).unwrap();
            guest.server.tend();
            (guest.server.changes() > 0, guest.server.save().is_ok())
        });
        assert_eq!(outcome, (mode == Mode::Copy, true));
    }
}

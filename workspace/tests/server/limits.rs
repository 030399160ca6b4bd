//! A guest that reaches a limit gets an error, and can carry on once it lets go.

use keiki_workspace::{Limits, Mode};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::rig::*;
use crate::wire::READDIR;

#[test]
fn a_big_tree_is_opened_and_deleted_within_1024_descriptors() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = Some(1024);
    setrlimit(Resource::Nofile, limit).unwrap();
    let paths: Vec<_> = (0..1100).map(|it| format!("{it}/file")).collect();
    for mode in WRITABLE {
        let rig = Rig::new(&paths.iter().map(String::as_str).collect::<Vec<_>>());
        let mut guest = rig.mount(mode);
        let files: Vec<_> = paths
            .iter()
            .map(|it| guest.open(it, OFlags::RDWR).unwrap())
            .collect();
        for (path, file) in paths.iter().zip(files) {
            assert_eq!(guest.read(file, 0, 99).unwrap(), path.as_bytes());
            guest.unlink(path).unwrap();
            guest.close(file);
            guest.rmdir(path.trim_end_matches("/file")).unwrap();
        }
        assert_eq!(guest.list("").unwrap(), [""; 0]);
    }
}

#[test]
fn inodes_are_limited_and_listings_still_work() {
    let names = ["a", "b", "c", "d"];
    let rig = Rig::new(&names);
    let mut guest = rig.mount_with(
        Mode::WriteThrough,
        Limits {
            inodes: 3,
            ..Limits::default()
        },
    );
    assert_eq!(
        names.map(|it| guest.node(it).err()),
        [None, None, Some(Errno::NFILE), Some(Errno::NFILE)]
    );
    assert_eq!(guest.mkdir("e"), Err(Errno::NFILE));
    assert_eq!(guest.list("").unwrap(), names);
    guest.forget_all();
    assert_eq!(guest.get("d").unwrap(), "d");
}

#[test]
fn handles_are_limited() {
    let rig = Rig::new(&["file"]);
    let mut guest = rig.mount_with(
        Mode::Copy,
        Limits {
            handles: 1,
            ..Limits::default()
        },
    );
    let root = guest.opendir("").unwrap();
    assert_eq!(guest.put("file", ""), Err(Errno::NFILE));
    assert_eq!(guest.put("new", ""), Err(Errno::NFILE));
    guest.close(root);
    assert_eq!(guest.get("file").unwrap(), "file");
    assert_eq!(guest.server.changes(), 0);
}

#[test]
fn listings_share_one_allowance() {
    let rig = Rig::new(&[&"n".repeat(255)]);
    let mut guest = rig.mount_with(
        Mode::Copy,
        Limits {
            listing_bytes: 400,
            ..Limits::default()
        },
    );
    let [first, second] = [(); 2].map(|()| guest.opendir("").unwrap());
    guest.page(READDIR, first, 0).unwrap();
    assert_eq!(guest.page(READDIR, second, 0).err(), Some(Errno::NOMEM));
    guest.close(first);
    assert_eq!(guest.page(READDIR, second, 0).unwrap().len(), 3);
}

#[test]
fn a_full_layer_can_be_tidied() {
    let rig = Rig::new(&["file"]);
    let mut guest = rig.mount_with(
        Mode::Copy,
        Limits {
            layer_bytes: 4000,
            ..Limits::default()
        },
    );
    guest.symlink(&"t".repeat(4000), "link").unwrap();
    assert_eq!(guest.mkdir("directory"), Err(Errno::NOSPC));
    assert_eq!(guest.link("file", "twin"), Err(Errno::NOSPC));
    guest.unlink("link").unwrap();
    guest.forget_all();
    guest.mkdir("directory").unwrap();
}

#[test]
fn pinned_descriptors_are_limited() {
    let rig = Rig::new(&["a", "b"]);
    let limits = Limits {
        pinned_descriptors: 1,
        ..Limits::default()
    };
    let mut guest = rig.mount_with(Mode::WriteThrough, limits);
    let [a, _] = ["a", "b"].map(|it| guest.open(it, OFlags::RDONLY).unwrap());
    guest.unlink("a").unwrap();
    assert_eq!(guest.unlink("b"), Err(Errno::NFILE));
    assert_eq!(guest.create("c", 0o444).err(), Some(Errno::NFILE));
    guest.close(a);
    guest.unlink("b").unwrap();
    assert_eq!(guest.list("").unwrap(), [""; 0]);
}

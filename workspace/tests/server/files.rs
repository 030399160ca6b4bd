//! What ordinary programs expect of a file system.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use keiki_workspace::Mode;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use crate::guest::{ROOT, Stat};
use crate::rig::*;
use crate::wire::*;

/// The guest's kernel keeps the first, and asks for the second before it refuses another user.
#[test]
fn a_new_file_is_described_alike_when_it_is_made_and_later() {
    for mode in WRITABLE {
        let rig = Rig::new(&[]);
        let mut guest = rig.mount(mode);
        let request = body().u32(0).u32(libc::S_IFREG | 0o644).zeros(8);
        let entry = guest.call(CREATE, ROOT, request.string("file")).unwrap();
        let (node, made) = (u64_at(&entry, 0), Stat::parse(&entry[40..]));
        assert_eq!(guest.getattr(node), Ok(made), "{mode}");
        guest.setattr(node, 0, 0, (0, 0), 0).unwrap();
        assert_eq!(guest.getattr(node), Ok(made), "{mode}");
    }
}

#[test]
fn a_mebibyte_moves_each_way_in_one_request() {
    for mode in WRITABLE {
        let rig = Rig::new(&[]);
        let mut guest = rig.mount(mode);
        let bytes: Vec<_> = (0..1 << 20).map(|it| (it % 251) as u8).collect();
        let file = guest.create("big", 0o644).unwrap();
        guest.write(file, 3, &bytes).unwrap();
        assert!(guest.read(file, 3, bytes.len()).unwrap() == bytes);
        assert_eq!(guest.read(file, 1 << 20, 4096).unwrap().len(), 3);
        assert_eq!(guest.read(file, 0, (1 << 20) + 1), Err(Errno::INVAL));
    }
}

#[test]
fn an_open_file_outlives_its_name() {
    for mode in WRITABLE {
        let rig = Rig::new(&["removed", "replaced", "other"]);
        let mut guest = rig.mount_with(mode, one_descriptor());
        let files = ["removed", "replaced"].map(|it| guest.open(it, OFlags::RDWR).unwrap());
        guest.unlink("removed").unwrap();
        guest.rename("other", "replaced").unwrap();
        for file in files {
            assert_eq!(guest.get("replaced").unwrap(), "other");
            guest.write(file, 2, b"ad").unwrap();
            guest.truncate(file.node, 4).unwrap();
            assert_eq!(guest.read(file, 0, 99).unwrap(), b"read");
            assert_eq!(guest.getattr(file.node).unwrap().links, 0);
        }
    }
}

#[test]
fn a_removed_directory_or_fifo_can_still_be_described() {
    for mode in WRITABLE {
        let rig = Rig::new(&[]);
        let mut guest = rig.mount(mode);
        let directory = guest.mkdir("directory").unwrap();
        let fifo = guest.mknod("fifo", libc::S_IFIFO | 0o600).unwrap();
        guest.rmdir("directory").unwrap();
        guest.unlink("fifo").unwrap();
        assert_eq!(
            [directory, fifo].map(|it| guest.getattr(it).unwrap().links),
            [0, 0]
        );
        assert!(
            guest
                .call(MKDIR, directory, body().zeros(8).string("inner"))
                .is_err()
        );
    }
}

#[test]
fn the_creator_of_a_read_only_file_can_write_it_as_git_does() {
    drop_privileges();
    for mode in WRITABLE {
        let rig = Rig::new(&[".git/objects/other"]);
        let mut guest = rig.mount_with(mode, one_descriptor());
        let created = guest.create(".git/objects/tmp", 0o444).unwrap();
        let changed = guest.create(".git/objects/pack", 0o644).unwrap();
        guest.get(".git/objects/other").unwrap();
        guest.chmod(".git/objects/pack", 0o444).unwrap();
        for file in [created, changed] {
            guest.get(".git/objects/other").unwrap();
            guest.write(file, 0, b"blob").unwrap();
            guest.call_on(FSYNC, file, &[0]).unwrap();
            guest.close(file);
        }
        guest.mkdir(".git/objects/ab").unwrap();
        guest
            .link(".git/objects/tmp", ".git/objects/ab/cd")
            .unwrap();
        guest.unlink(".git/objects/tmp").unwrap();
        assert_eq!(guest.get(".git/objects/ab/cd").unwrap(), "blob");
        assert_eq!(
            guest.stat(".git/objects/ab/cd").unwrap().permissions(),
            0o444
        );
    }
}

#[test]
fn modes_are_not_narrowed_by_the_hosts_umask() {
    let rig = Rig::new(&[]);
    let mut guest = rig.mount(Mode::WriteThrough);
    guest.create("file", 0o777).unwrap();
    guest
        .call(MKDIR, ROOT, body().u32(0o777).u32(0).string("directory"))
        .unwrap();
    assert_eq!(
        [rig.permissions("file"), rig.permissions("directory")],
        [0o777; 2]
    );
}

#[test]
fn taking_all_permissions_away_can_be_undone() {
    drop_privileges();
    for mode in WRITABLE {
        let rig = Rig::new(&["file", "directory/inner"]);
        let mut guest = rig.mount(mode);
        guest.mknod("fifo", libc::S_IFIFO | 0o644).unwrap();
        for path in ["file", "directory", "fifo", ""] {
            for permissions in [0, 0o750] {
                guest.chmod(path, permissions).unwrap();
                guest.forget_all();
                assert_eq!(
                    guest.stat(path).unwrap().permissions(),
                    permissions,
                    "{path}"
                );
            }
        }
    }
}

#[test]
fn times_keep_their_nanoseconds_until_the_next_write() {
    for mode in WRITABLE {
        let rig = Rig::new(&["directory/file"]);
        let mut guest = rig.mount(mode);
        guest.symlink("directory", "link").unwrap();
        let time = (1_000_000_000, 123_456_789);
        for path in ["directory/file", "directory", "link"] {
            guest.set_modified(path, time).unwrap();
            assert_eq!(guest.stat(path).unwrap().modified, time);
        }
        guest.put("directory/file", "new").unwrap();
        guest.put("directory/another", "new").unwrap();
        assert!(guest.stat("directory/file").unwrap().modified > time);
        assert!(guest.stat("directory").unwrap().modified > time);
        assert_eq!(
            guest.set_modified("link", (0, 1_000_000_000)),
            Err(Errno::INVAL)
        );
    }
}

#[test]
fn holes_can_be_made_found_and_filled() {
    const MIB: u64 = 1 << 20;
    for mode in WRITABLE {
        let rig = Rig::new(&["sparse"]);
        let sparse = fs::File::options().write(true).open(rig.host("sparse"));
        sparse.unwrap().set_len(64 * MIB).unwrap();
        let mut guest = rig.mount(mode);
        let file = guest.open("sparse", OFlags::RDWR).unwrap();
        guest.write(file, 32 * MIB, b"island").unwrap();
        assert!(guest.getattr(file.node).unwrap().blocks * 512 < 8 * MIB);
        let data = guest.call_on(LSEEK, file, &[16 * MIB, libc::SEEK_DATA as u64]);
        assert_eq!(u64_at(&data.unwrap(), 0), 32 * MIB);

        let punch = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE) as u64;
        guest.call_on(FALLOCATE, file, &[0, 2, punch]).unwrap();
        guest.call_on(FALLOCATE, file, &[64 * MIB, 10, 0]).unwrap();
        assert_eq!(guest.read(file, 0, 6).unwrap(), b"\0\0arse");
        assert_eq!(guest.getattr(file.node).unwrap().size, 64 * MIB + 10);
    }
}

#[test]
fn inode_numbers_survive_changes_and_being_forgotten() {
    for mode in WRITABLE {
        let rig = Rig::new(&["old", "untouched"]);
        let mut guest = rig.mount(mode);
        guest.put("new", "").unwrap();
        let before = ["old", "new", "untouched"].map(|it| guest.stat(it).unwrap().number);
        assert_eq!(before[0], rig.host("old").metadata().unwrap().ino());
        guest.put("old", "changed").unwrap();
        guest.rename("old", "moved").unwrap();
        guest.forget_all();
        let after = ["moved", "new", "untouched"].map(|it| guest.stat(it).unwrap().number);
        assert_eq!(before, after);
        let root = guest.opendir("").unwrap();
        let listed = guest.page(READDIR, root, 2).unwrap();
        let listed: BTreeSet<_> = listed.iter().map(|it| it.number).collect();
        assert_eq!(listed, BTreeSet::from(after));
    }
}

#[test]
fn removing_entries_while_listing_skips_none() {
    let names: Vec<_> = (0..300).map(|it| format!("file-{it}")).collect();
    let (old, new) = names.split_at(200);
    for (mode, opcode) in WRITABLE.into_iter().zip([READDIRPLUS, READDIR]) {
        let rig = Rig::new(&old.iter().map(String::as_str).collect::<Vec<_>>());
        let mut guest = rig.mount(mode);
        new.iter().for_each(|name| guest.put(name, "").unwrap());
        let (root, mut offset, mut seen) = (guest.opendir("").unwrap(), 2, 0);
        while let page @ [.., last] = &*guest.page(opcode, root, offset).unwrap() {
            page.iter().for_each(|it| guest.unlink(&it.name).unwrap());
            (offset, seen) = (last.next, seen + page.len());
        }
        assert_eq!(seen, names.len());
        assert_eq!(guest.page(opcode, root, 0).unwrap().len(), 2);
    }
}

#[test]
fn a_tree_may_be_deeper_than_the_longest_path() {
    for mode in WRITABLE {
        let rig = Rig::new(&[]);
        let mut guest = rig.mount(mode);
        let mut path = "n".repeat(255);
        for _ in 0..20 {
            guest.mkdir(&path).unwrap();
            path = format!("{path}/{}", "n".repeat(255));
        }
        guest.put(&path, "deep").unwrap();
        assert_eq!(guest.get(&path).unwrap(), "deep");
    }
}

#[test]
fn the_hosts_edits_show_at_the_next_lookup() {
    for mode in MODES {
        let rig = Rig::new(&["edited", "replaced", "removed", "directory/file"]);
        let mut guest = rig.mount(mode);
        guest.list("").unwrap();
        let inner = guest.node("directory/file").unwrap();
        fs::write(rig.host("edited"), "1").unwrap();
        fs::write(rig.host("draft"), "2").unwrap();
        fs::rename(rig.host("draft"), rig.host("replaced")).unwrap();
        fs::remove_file(rig.host("removed")).unwrap();
        fs::rename(rig.host("directory"), rig.host("moved")).unwrap();

        assert_eq!(guest.getattr(inner), Err(Errno::STALE));
        assert_eq!(guest.list("").unwrap(), ["edited", "moved", "replaced"]);
        assert_eq!(guest.getattr(inner).unwrap().kind(), FileType::RegularFile);
        assert_eq!(
            ["edited", "replaced"].map(|it| guest.get(it).unwrap()),
            ["1", "2"]
        );
    }
}

#[test]
fn the_host_turning_a_tree_inside_out_makes_no_loop() {
    let rig = Rig::new(&["a/b/file"]);
    let mut guest = rig.mount(Mode::ReadOnly);
    let inner = guest.node("a/b").unwrap();
    fs::create_dir(rig.host("new")).unwrap();
    for (from, to) in [("a/b", "new/b"), ("a", "new/b/a"), ("new", "a")] {
        fs::rename(rig.host(from), rig.host(to)).unwrap();
    }
    assert_eq!(guest.lookup(inner, "a"), Err(Errno::STALE));
    assert_eq!(guest.list("a/b").unwrap(), ["a", "file"]);
    assert!(guest.node("a/b/a").is_ok());
}

#[test]
fn statfs_describes_the_hosts_disk() {
    for mode in MODES {
        let rig = Rig::new(&[]);
        let reply = rig.mount(mode).call(STATFS, ROOT, body()).unwrap();
        let blocks = rustix::fs::statfs(rig.host("")).unwrap().f_blocks;
        assert_eq!(
            (reply.len(), u64_at(&reply, 0), u32_at(&reply, 44)),
            (80, blocks, 255)
        );
    }
}

#[test]
fn an_edit_that_keeps_the_size_and_the_time_empties_the_guests_cache() {
    const KEEP_CACHE: u32 = 1 << 1;
    let rig = Rig::new(&["file"]);
    let mut guest = rig.mount(Mode::Copy);
    let node = guest.node("file").unwrap();
    let mut keeps =
        || u32_at(&guest.call(OPEN, node, body().zeros(8)).unwrap(), 8) & KEEP_CACHE != 0;
    assert!(keeps());
    for text in ["two", "six"] {
        let file = fs::File::options()
            .write(true)
            .open(rig.host("file"))
            .unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        std::io::Write::write_all(&mut &file, text.as_bytes()).unwrap();
        file.set_modified(modified).unwrap();
        assert!(!keeps());
        // It is trusted again once no edit could get the same ctime.
        while !keeps() {}
    }
}

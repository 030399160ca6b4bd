//! What a guest may add to the host's disk.

use std::fs;

use keiki_workspace::{Binding, Mode, Quota};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::guest::{Guest, Open, ROOT};
use crate::rig::*;
use crate::snapshot::Snapshot;
use crate::wire::*;

/// A whole number of blocks on any file system.
const UNIT: u64 = 64 << 10;
const QUOTA: Quota = Quota::new(4 * UNIT, 3);
const FULL: Result<()> = Err(Errno::NOSPC);

fn limited(rig: &Rig, mode: Mode) -> Binding {
    Binding {
        quota: QUOTA,
        ..rig.binding(mode)
    }
}

fn each_mode(test: impl Fn(&mut Guest, &Rig, Mode)) {
    for mode in WRITABLE {
        let rig = Rig::new(&[]);
        test(&mut serve(limited(&rig, mode)), &rig, mode);
    }
}

fn write(guest: &mut Guest, file: Open, at: u64, units: u64) -> Result<()> {
    guest.write(file, at * UNIT, &vec![1; (units * UNIT) as usize])
}

fn allocate(guest: &mut Guest, file: Open, at: u64, units: u64, flags: i32) -> Result<()> {
    let arguments = [at * UNIT, units * UNIT, flags as u64];
    guest.call_on(FALLOCATE, file, &arguments).map(drop)
}

/// The units and the inodes that `statfs` says are left.
fn left(guest: &mut Guest) -> (u64, u64) {
    let reply = guest.call(STATFS, ROOT, body()).unwrap();
    assert_eq!(
        (u64_at(&reply, 0) * 4096, u64_at(&reply, 24)),
        (QUOTA.bytes, QUOTA.inodes)
    );
    (u64_at(&reply, 16) * 4096 / UNIT, u64_at(&reply, 32))
}

#[test]
fn a_full_workspace_takes_overwrites_and_nothing_new() {
    each_mode(|guest, _, mode| {
        let file = guest.create("file", 0o644).unwrap();
        assert_eq!(write(guest, file, 0, 5), FULL, "{mode}");
        write(guest, file, 0, 4).unwrap();
        assert_eq!(guest.write(file, QUOTA.bytes, b"x"), FULL, "{mode}");
        assert_eq!(guest.put("other", "x"), FULL, "{mode}");
        write(guest, file, 1, 2).unwrap();
        assert_eq!(guest.stat("file").unwrap().size, QUOTA.bytes);
        guest.truncate(file.node, UNIT).unwrap();
        assert_eq!(left(guest), (3, 1), "{mode}");
    });
}

#[test]
fn a_file_is_freed_with_its_last_name_and_its_last_handle() {
    each_mode(|guest, _, mode| {
        let file = guest.create("file", 0o644).unwrap();
        write(guest, file, 0, 4).unwrap();
        guest.link("file", "twin").unwrap();
        guest.unlink("file").unwrap();
        guest.unlink("twin").unwrap();
        assert_eq!(left(guest), (0, 2), "{mode}");
        guest.close(file);

        let file = guest.create("replaced", 0o644).unwrap();
        write(guest, file, 0, 4).unwrap();
        guest.close(file);
        guest.put("empty", "").unwrap();
        guest.rename("empty", "replaced").unwrap();
        assert_eq!(left(guest), (4, 2), "{mode}");
    });
}

#[test]
fn an_unnamed_file_counts_once_until_it_is_closed_or_removed() {
    each_mode(|guest, rig, mode| {
        for (is_saved, is_named) in [(false, false), (false, true), (true, false), (true, true)] {
            let file = guest.tmpfile("", 0o600).unwrap();
            write(guest, file, 0, 3).unwrap();
            if is_saved {
                Snapshot::take(guest, rig, &[]);
            }
            if is_named {
                guest.link_node(file.node, "named").unwrap();
            }
            assert_eq!(left(guest), (1, 2), "{mode} {is_saved} {is_named}");
            guest.close(file);
            assert_eq!(guest.unlink("named").is_ok(), is_named);
            assert_eq!(left(guest), (4, 3), "{mode} {is_saved} {is_named}");
        }
    });
}

#[test]
fn holes_are_free_until_they_are_filled() {
    each_mode(|guest, _, mode| {
        let file = guest.create("sparse", 0o644).unwrap();
        guest.truncate(file.node, 1 << 40).unwrap();
        write(guest, file, 1000, 3).unwrap();
        assert_eq!(write(guest, file, 0, 2), FULL, "{mode}");
        write(guest, file, 999, 4).unwrap();
        let punch = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        allocate(guest, file, 999, 2, punch).unwrap();
        assert_eq!(left(guest).0, 2, "{mode}");
    });
}

#[test]
fn fallocate_pays_in_advance() {
    each_mode(|guest, _, mode| {
        let file = guest.create("reserved", 0o644).unwrap();
        for flags in [0, libc::FALLOC_FL_KEEP_SIZE, libc::FALLOC_FL_ZERO_RANGE] {
            assert_eq!(allocate(guest, file, 0, 5, flags), FULL, "{mode}");
        }
        allocate(guest, file, 0, 3, 0).unwrap();
        assert_eq!(left(guest).0, 1, "{mode}");
        allocate(guest, file, 3, 1, 0).unwrap();
        assert_eq!(allocate(guest, file, 4, 1, 0), FULL, "{mode}");
        write(guest, file, 0, 4).unwrap();
        assert_eq!(left(guest).0, 0, "{mode}");
    });
}

#[test]
fn every_kind_of_inode_counts_and_is_freed() {
    each_mode(|guest, _, mode| {
        guest.mkdir("directory").unwrap();
        guest.symlink("nowhere", "link").unwrap();
        guest.mknod("fifo", libc::S_IFIFO | 0o600).unwrap();
        let refusals = [
            guest.put("new", ""),
            guest.mkdir("new").map(drop),
            guest.symlink("nowhere", "new").map(drop),
            guest.tmpfile("", 0o600).map(drop),
        ];
        assert_eq!(refusals, [FULL; 4], "{mode}");
        guest.rename("link", "directory/link").unwrap();
        guest.rename("fifo", "directory/link").unwrap();
        guest.unlink("directory/link").unwrap();
        guest.rmdir("directory").unwrap();
        assert_eq!(left(guest).1, 3, "{mode}");
    });
}

#[test]
fn the_use_is_saved_with_the_state() {
    each_mode(|guest, rig, mode| {
        let file = guest.create("file", 0o644).unwrap();
        write(guest, file, 0, 4).unwrap();
        Snapshot::take(guest, rig, &[]).resume(guest, rig, limited(rig, mode));
        assert_eq!(write(guest, file, 4, 1), FULL, "{mode}");
        write(guest, file, 0, 1).unwrap();
        assert_eq!(left(guest), (0, 2), "{mode}");
    });
}

#[test]
fn a_copied_file_counts_with_its_original() {
    let rig = Rig::new(&[]);
    for (path, units) in [("small", 1), ("large", 3)] {
        fs::write(rig.host(path), vec![2; (units * UNIT) as usize]).unwrap();
    }
    let mut guest = serve(limited(&rig, Mode::Copy));
    let [small, large] = ["small", "large"].map(|it| guest.open(it, OFlags::RDWR).unwrap());
    assert_eq!(guest.write(large, 0, b"x"), FULL);
    assert_eq!((guest.server.changes(), left(&mut guest)), (0, (4, 3)));
    guest.write(small, 0, b"x").unwrap();
    assert_eq!(left(&mut guest), (2, 3));
}

#[test]
fn deleting_the_hosts_files_earns_no_more_than_the_quota() {
    for mode in WRITABLE {
        let rig = Rig::new(&[]);
        fs::write(rig.host("large"), vec![2; 8 * UNIT as usize]).unwrap();
        let mut guest = serve(limited(&rig, mode));
        guest.unlink("large").unwrap();
        assert_eq!(left(&mut guest), (4, 3), "{mode}");
    }
}

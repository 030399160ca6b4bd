//! The read-only directories beside the workspace.

use std::os::unix::fs::symlink;

use keiki_workspace::{Binding, Error, MAX_MOUNTS, Masks, Mode, Server, mount_name};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::confinement::{attempts, creations};
use crate::guest::ROOT;
use crate::rig::*;
use crate::snapshot::Snapshot;
use crate::wire::*;

fn within(index: usize, path: &str) -> String {
    format!("{}/{path}", String::from_utf8(mount_name(index)).unwrap())
}

fn with_mount(rig: &Rig, mode: Mode, mounted: &Rig) -> Binding {
    Binding {
        mounts: vec![open_path(&mounted.host(""))],
        masks: Masks::stock(),
        ..rig.binding(mode)
    }
}

#[test]
fn a_mount_refuses_every_change_in_every_mode() {
    let (rig, data) = (Rig::new(&["own"]), Rig::new(&["file", "spare"]));
    let before = survey(&data.host(""));
    let [file, spare, new] = ["file", "spare", "new"].map(|it| within(0, it));
    for mode in MODES {
        let mut guest = serve(with_mount(&rig, mode, &data));
        assert_eq!(guest.get(&file).unwrap(), "file");
        for spare in [&spare, "own"] {
            let mut errors = [
                attempts(&mut guest, &file, spare),
                creations(&mut guest, &new, spare),
            ]
            .concat();
            // That is for a link from the mount into the workspace.
            errors.retain(|it| *it != Some(Errno::ROFS));
            assert_eq!(
                errors,
                Vec::from_iter((mode != Mode::ReadOnly).then_some(Some(Errno::XDEV)))
            );
        }
        assert_eq!(
            guest.tmpfile(&within(0, ""), 0o600).err(),
            Some(Errno::ROFS)
        );
        // A request goes by its handle, whichever inode it names.
        let mut reader = guest.open(&file, OFlags::RDONLY).unwrap();
        reader.node = guest.node("own").unwrap();
        assert_eq!(guest.write(reader, 0, b"x"), Err(Errno::ROFS));
        assert_eq!(guest.server.changes(), 0);
    }
    assert_eq!(survey(&data.host("")), before);
}

#[test]
fn a_mount_is_unlisted_confined_and_masked() {
    let (rig, data) = (Rig::new(&["directory/own"]), Rig::new(&[".ssh/id"]));
    symlink("../outside", data.host("out")).unwrap();
    let mut guest = serve(with_mount(&rig, Mode::Copy, &data));
    assert_eq!(guest.list("").unwrap(), ["directory"]);
    assert_eq!(guest.list(&within(0, "")).unwrap(), ["out"]);
    for (path, errno) in [
        (within(0, "../outside/file"), Errno::INVAL),
        (within(0, "out/file"), Errno::NOTDIR),
        (within(0, ".ssh/id"), Errno::NOENT),
        (within(1, ""), Errno::NOENT),
        (format!("directory/{}", within(0, "")), Errno::NAMETOOLONG),
    ] {
        assert_eq!(guest.get(&path), Err(errno), "{path}");
    }
    let removal = guest.call(RMDIR, ROOT, body().string(mount_name(0)));
    assert_eq!(removal, Err(Errno::NAMETOOLONG));
    assert_eq!(guest.server.masked()[0].mount, Some(0));
}

#[test]
fn the_workspace_mounted_again_is_another_tree_and_is_saved_as_one() {
    let rig = Rig::new(&["file"]);
    let (binding, mounted) = (|| with_mount(&rig, Mode::Copy, &rig), within(0, "file"));
    let mut guest = serve(binding());
    let reader = guest.open(&mounted, OFlags::RDONLY).unwrap();
    guest.put("file", "changed").unwrap();
    let snapshot = Snapshot::take(&mut guest, &rig, &[]);
    let served = Vec::from_iter(snapshot.state.served());
    assert_eq!(served, [(None, &b"file"[..]), (Some(0), b"file")]);

    snapshot.resume(&mut guest, &rig, binding());
    assert_eq!(guest.read(reader, 0, 99).unwrap(), b"file");
    assert_eq!(guest.get("file").unwrap(), "changed");
    assert_ne!(
        guest.stat("file").unwrap().number,
        guest.stat(&mounted).unwrap().number
    );
}

#[test]
fn too_many_mounts_or_a_file_are_refused() {
    let rig = Rig::new(&["file"]);
    let bind = |path, count| {
        let mounts = (0..count).map(|_| open_path(&rig.host(path))).collect();
        Server::new(OWNER).bind(Binding {
            mounts,
            ..rig.binding(Mode::Copy)
        })
    };
    bind("", MAX_MOUNTS).unwrap();
    assert!(matches!(
        bind("", MAX_MOUNTS + 1),
        Err(Error::TooManyMounts)
    ));
    assert!(matches!(bind("file", 1), Err(Error::Mount(0, _))));
}

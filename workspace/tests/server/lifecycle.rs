//! Mounting, binding, saving and restoring.

use keiki_workspace::{Binding, Error, Masks, Mode, Server};
use rustix::io::Errno;
use serde_json::json;

use crate::guest::{Guest, ROOT};
use crate::rig::*;
use crate::wire::*;

/// For how many seconds the guest may keep the root's attributes and a name's absence.
fn timeouts(guest: &mut Guest) -> (u64, u64) {
    let attributes = guest.call(GETATTR, ROOT, body().zeros(16)).unwrap();
    let absence = guest.call(LOOKUP, ROOT, body().string("absent")).unwrap();
    (u64_at(&attributes, 0), u64_at(&absence, 16))
}

fn over_nothing(rig: &Rig, mode: Mode) -> Binding {
    Binding {
        directory: None,
        ..rig.binding(mode)
    }
}

#[test]
fn init_takes_only_the_features_that_suit_every_mode() {
    let mut guest = Guest::new(Server::new(OWNER));
    let offer = |major, flags| {
        body()
            .u32(major)
            .u32(41)
            .u32(128 << 10)
            .u32(flags)
            .zeros(48)
    };
    let reply = guest.call(INIT, 0, offer(7, u32::MAX)).unwrap();
    let taken: Vec<_> = (0..32)
        .filter(|bit| u32_at(&reply, 12) >> bit & 1 == 1)
        .collect();
    assert_eq!(taken, [0, 5, 12, 13, 15, 18, 22, 28]);
    assert_eq!(
        (reply.len(), u32_at(&reply, 20), u32_at(&reply, 28)),
        (64, 1 << 20, 256)
    );
    assert_eq!(u32_at(&guest.call(INIT, 0, offer(7, 0)).unwrap(), 12), 0);
    assert_eq!(guest.call(INIT, 0, offer(8, 0)), Err(Errno::PROTO));
}

#[test]
fn an_unbound_root_is_empty_and_uncached_until_a_directory_is_bound() {
    let mut guest = Guest::new(Server::new(OWNER));
    assert_eq!(guest.list("").unwrap(), [""; 0]);
    assert_eq!(guest.stat("").unwrap().owner, (OWNER.uid, OWNER.gid));
    assert_eq!(guest.put("file", ""), Err(Errno::ROFS));
    assert!(guest.call(STATFS, ROOT, body()).is_ok());
    assert_eq!(timeouts(&mut guest), (0, 0));

    let rig = Rig::new(&["file"]);
    guest.server.bind(rig.binding(Mode::Copy)).unwrap();
    assert_eq!(guest.list("").unwrap(), ["file"]);
    assert_eq!(timeouts(&mut guest), (1, 1));
}

#[test]
fn attaching_only_asks_what_each_directory_is() {
    let rig = Rig::new(&["directory/file", ".env"]);
    for mode in MODES {
        let binding = Binding {
            mounts: vec![open_path(&rig.outside())],
            masks: Masks::stock(),
            ..rig.binding(mode)
        };
        let guest = confined(&[libc::SYS_newfstatat], || serve(binding));
        assert_eq!(
            guest.server.save().unwrap(),
            Server::new(OWNER).save().unwrap()
        );
    }
}

#[test]
fn a_binding_that_cannot_work_is_refused() {
    let rig = Rig::new(&["file"]);
    let mut server = Server::new(OWNER);
    let file = Binding {
        directory: Some(open_path(&rig.host("file"))),
        ..rig.binding(Mode::Copy)
    };
    assert!(matches!(server.bind(file), Err(Error::Directory(_))));
    assert!(matches!(
        server.bind(over_nothing(&rig, Mode::WriteThrough)),
        Err(Error::NoDirectory)
    ));
    server.bind(rig.binding(Mode::Copy)).unwrap();
    assert!(matches!(
        server.bind(rig.binding(Mode::Copy)),
        Err(Error::AlreadyBound)
    ));
}

#[test]
fn an_emptied_workspace_is_saved_with_its_root_handles() {
    let rig = Rig::new(&["file"]);
    let mut guest = Guest::new(Server::new(OWNER));
    guest.server.bind(over_nothing(&rig, Mode::Copy)).unwrap();
    assert_eq!(timeouts(&mut guest).1, 0);
    let root = guest.opendir("").unwrap();
    let temporary = guest.create("temporary", 0o600).unwrap();
    assert!(guest.server.save().unwrap().needs_data());
    guest.unlink("temporary").unwrap();
    assert!(guest.server.save().unwrap().needs_data());
    guest.close(temporary);
    assert!(!guest.server.save().unwrap().needs_data());

    let saved = serde_json::to_string(&guest.server.save().unwrap()).unwrap();
    guest.server = Server::restore(serde_json::from_str(&saved).unwrap()).unwrap();
    assert_eq!(timeouts(&mut guest), (0, 0));
    guest.server.bind(rig.binding(Mode::ReadOnly)).unwrap();
    assert_eq!(guest.page(READDIR, root, 2).unwrap()[0].name, "file");
    assert_eq!(
        guest.stat("").unwrap(),
        rig.mount(Mode::Copy).stat("").unwrap()
    );
    assert_ne!(guest.node("file").unwrap(), temporary.node);
    assert_ne!(guest.opendir("").unwrap().handle, root.handle);
}

#[test]
fn a_share_carries_on_in_a_copy_of_its_directory() {
    let (rig, copy) = (Rig::new(&[]), Rig::new(&[]));
    let mut guest = rig.mount(Mode::WriteThrough);
    guest.mkdir("logs").unwrap();
    let log = guest.create("logs/today", 0o644).unwrap();
    let temporary = guest.create("temporary", 0o600).unwrap();
    guest.unlink("temporary").unwrap();
    assert!(matches!(
        guest.server.save(),
        Err(Error::SaveWithPinnedFile)
    ));
    guest.close(temporary);
    let saved = serde_json::to_value(guest.server.save().unwrap()).unwrap();

    std::fs::create_dir(copy.host("logs")).unwrap();
    std::fs::write(copy.host("logs/today"), "one").unwrap();
    guest.server = Server::restore(serde_json::from_value(saved.clone()).unwrap()).unwrap();
    guest.server.bind(copy.binding(Mode::WriteThrough)).unwrap();
    guest.write(log, 3, b" two").unwrap();
    assert_eq!(guest.node("logs/today").unwrap(), log.node);
    assert_eq!(std::fs::read(copy.host("logs/today")).unwrap(), b"one two");

    for (parent, name) in [(2, "itself"), (3, "in a file")] {
        let mut state = saved.clone();
        state["inodes"][0]["places"] = json!([{"parent": parent, "name": name.as_bytes()}]);
        let error = Server::restore(serde_json::from_value(state).unwrap()).unwrap_err();
        assert!(error.to_string().contains("do not form a tree"), "{error}");
    }
}

#[test]
fn a_damaged_or_newer_state_is_refused() {
    let mut guest = Guest::new(Server::new(OWNER));
    guest.opendir("").unwrap();
    let sound = serde_json::to_value(guest.server.save().unwrap()).unwrap();
    let handle = |id, node| json!([id, {"node": node, "access": "Read"}]);
    for (field, value, complaint) in [
        ("version", json!(3), "has format 3"),
        ("next_node", json!(1), "out of range"),
        ("next_handle", json!(u64::MAX), "out of range"),
        ("handles", json!([handle(1, 1), handle(1, 1)]), "repeated"),
        ("handles", json!([handle(2, 1)]), "never issued"),
        ("handles", json!([handle(1, 9)]), "no inode"),
    ] {
        let mut state = sound.clone();
        state[field] = value;
        let error = Server::restore(serde_json::from_value(state).unwrap()).unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}

#[test]
fn unmounting_drops_handles_and_keeps_changes() {
    let rig = Rig::new(&[]);
    let mut guest = rig.mount(Mode::Copy);
    guest.put("kept", "kept").unwrap();
    let file = guest.create("temporary", 0o600).unwrap();
    guest.unlink("temporary").unwrap();
    guest.call(DESTROY, 0, body()).unwrap();
    assert_eq!(guest.read(file, 0, 1), Err(Errno::BADF));
    assert_eq!(rig.data_files(), ["kept"]);
    assert_eq!(guest.list("").unwrap(), ["kept"]);
}

#[test]
fn modes_are_spelled_alike_in_options_and_in_json() {
    for (mode, name) in MODES
        .into_iter()
        .zip(["copy", "write-through", "read-only"])
    {
        assert_eq!(
            (mode.to_string().as_str(), json!(mode)),
            (name, json!(name))
        );
        assert_eq!(name.parse::<Mode>().unwrap(), mode);
    }
    assert!("rw".parse::<Mode>().is_err());
}

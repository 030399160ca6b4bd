//! States, packs and scratch directories that are not as the server left them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, symlink};

use keiki_workspace::{
    Binding, Error, Mode, Review, Server, Side, State, choose_packs, write_pack,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rustix::fs::{CWD, OFlags, mkfifoat};
use rustix::io::Errno;
use serde_json::{Value, json};

use crate::guest::{Guest, Open, ROOT};
use crate::rig::*;
use crate::snapshot::{Snapshot, duplicate, sealed_state};
use crate::wire::*;

/// A snapshot with something in each of its tables.
fn busy() -> (Rig, Snapshot) {
    let rig = Rig::new(&["a/b/file", "a/removed", "c/file"]);
    fs::hard_link(rig.host("c/file"), rig.host("c/twin")).unwrap();
    let mut guest = rig.mount(Mode::Copy);
    guest.put("c/file", "changed").unwrap();
    guest.open("a/removed", OFlags::RDWR).unwrap();
    guest.unlink("a/removed").unwrap();
    guest.rename("a/b", "c/b").unwrap();
    let made = guest.mkdir("made").unwrap();
    guest.set_xattr(made, "user.a", b"v").unwrap();
    guest.symlink("t", "made/link").unwrap();
    guest.tmpfile("made", 0o600).unwrap();
    let directory = guest.opendir("c").unwrap();
    guest.page(READDIRPLUS, directory, 0).unwrap();
    let snapshot = Snapshot::take(&mut guest, &rig, &[]);
    rig.clear_scratch();
    (rig, snapshot)
}

/// The JSON pointer to each array and to each number or truth value, less the bytes of names.
fn spots(value: &Value, pointer: String, found: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            let fields = fields
                .iter()
                .filter(|it| !["name", "accessed", "changed"].contains(&it.0.as_str()));
            fields.for_each(|(key, it)| spots(it, format!("{pointer}/{key}"), found));
        }
        Value::Array(items) => {
            let items = items.iter().enumerate();
            items.for_each(|(index, it)| spots(it, format!("{pointer}/{index}"), found));
            found.push(pointer);
        }
        Value::Number(_) | Value::Bool(_) => found.push(pointer),
        Value::Null | Value::String(_) => {}
    }
}

fn spoil(value: &mut Value, number: u64) {
    match value {
        Value::Array(items) if !items.is_empty() => {
            let index = number as usize / 2 % items.len();
            match number % 2 {
                0 => drop(items.remove(index)),
                _ => items.push(items[index].clone()),
            }
        }
        Value::Bool(truth) => *truth = !*truth,
        _ => *value = json!(number),
    }
}

/// Uses every inode and handle that the state could have. Any request may fail.
fn exercise(guest: &mut Guest) {
    for node in 1..14 {
        guest.getattr(node).ok();
        guest.xattrs(node).ok();
        guest.call(READLINK, node, body()).ok();
        guest.link_node(node, &format!("link{node}")).ok();
        let file = Open { node, handle: node };
        guest.read(file, 0, 99).ok();
        guest.page(READDIRPLUS, file, 1).ok();
        guest.write(file, 1, b"x").ok();
        let rename = body().u64(node).zeros(8).string("c").string("inside");
        guest.call(RENAME2, ROOT, rename).ok();
        let rename = body().u64(ROOT).zeros(8).string("inside").string("c");
        guest.call(RENAME2, node, rename).ok();
        guest.call(UNLINK, node, body().string("file")).ok();
    }
    guest.call(STATFS, ROOT, body()).ok();
    guest.server.tend();
    guest.call(DESTROY, 0, body()).unwrap();
}

fn read_all(mut review: Review) -> io::Result<()> {
    for change in review.changes()? {
        for side in [Side::Before, Side::After] {
            if let Some((_, reader)) = review.read(side, &change.path)? {
                io::copy(&mut reader.take(1 << 20), &mut io::sink())?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_spoiled_state_is_refused_or_harmless() {
    let (rig, snapshot) = busy();
    let before = (survey(&rig.host("")), survey(&rig.outside()));
    let (sound, mut pointers) = (serde_json::to_value(&snapshot.state).unwrap(), Vec::new());
    spots(&sound, String::new(), &mut pointers);
    let kinds = [libc::S_IFDIR, libc::S_IFREG, libc::S_IFLNK].map(u64::from);
    let extremes = [u64::MAX, u64::MAX >> 1, u32::MAX.into(), 1 << 56 | 1];
    let number = prop_oneof![3 => 0..14u64, 1 => select([&kinds[..], &extremes].concat())];
    let accepted = std::cell::Cell::new(0);
    proptest!(seeded(400), |(damage in vec((any::<Index>(), number), 1..4))| {
        let mut state = sound.clone();
        for (spot, number) in damage {
            if let Some(value) = state.pointer_mut(spot.get::<String>(&pointers)) {
                spoil(value, number);
            }
        }
        let Ok(state) = serde_json::from_value::<State>(state) else { return Ok(()) };
        let binding = || Binding { packs: duplicate(&snapshot.packs), ..rig.binding(Mode::Copy) };
        state.has_files();
        Review::open(state.clone(), binding()).map(read_all).ok();
        if let Ok(server) = Server::restore(state) {
            accepted.set(accepted.get() + 1);
            let mut guest = Guest::new(server);
            guest.server.bind(binding()).unwrap();
            exercise(&mut guest);
            rig.clear_scratch();
        }
    });
    assert!(accepted.get() > 50);
    assert_eq!((survey(&rig.host("")), survey(&rig.outside())), before);
}

#[test]
fn a_layer_that_breaks_a_rule_is_refused() {
    let sound = serde_json::to_value(busy().1.state).unwrap();
    for (pointer, value, complaint) in [
        ("/data", json!([]), "data files"),
        ("/data/0/1/size", json!(u64::MAX), "data files"),
        ("/next_data", json!(0), "data files"),
        (
            "/served/0/0/bytes",
            json!(b"../outside/file"),
            "does not lead down",
        ),
        ("/served/0/0/volume", json!(99), "does not lead down"),
        ("/records/0/0", json!(99), "does not fit"),
        (
            "/records/0/1/content",
            json!({"Symlink": b"t"}),
            "does not fit",
        ),
        ("/records/0/1/parent", json!(2), "tree"),
        ("/entries/0/1", json!({"Node": 1}), "tree"),
        ("/entries/0/0/parent", json!(99), "tree"),
        ("/entries/0/0/name", json!(b".."), "one step down"),
        ("/listings/0/0", json!(99), "no handle"),
    ] {
        let mut state = sound.clone();
        *state.pointer_mut(pointer).unwrap() = value;
        let error = match serde_json::from_value(state) {
            Ok(state) => Server::restore(state).unwrap_err().to_string(),
            Err(error) => error.to_string(),
        };
        assert!(error.contains(complaint), "{pointer}: {error}");
    }
}

#[test]
fn a_pack_that_is_cut_short_or_has_a_wrong_number_is_refused() {
    let rig = Rig::new(&[]);
    let mut guest = rig.mount(Mode::Copy);
    guest.put("file", "8 bytes.").unwrap();
    let snapshot = Snapshot::take(&mut guest, &rig, &[]);
    let mut sound = [0; 80];
    snapshot.packs[0].read_exact_at(&mut sound, 0).unwrap();
    let mut damaged = Vec::from_iter((0..sound.len()).step_by(5).map(|len| sound[..len].to_vec()));
    // The file's own bytes, at 32, are for the snapshot's checksums to guard.
    for at in (0..sound.len()).step_by(8).filter(|&at| at != 32) {
        for number in [u64_at(&sound, at) + 1, 1 << 40, u64::MAX] {
            damaged.push([&sound[..at], &number.to_le_bytes(), &sound[at + 8..]].concat());
        }
    }
    for bytes in damaged {
        let mut pack = tempfile::tempfile().unwrap();
        pack.write_all(&bytes).unwrap();
        let (state, output) = (snapshot.state.clone(), tempfile::tempfile().unwrap());
        rig.clear_scratch();
        let (scratch, packs) = (open_path(&rig.scratch()), [pack.as_fd()]);
        let repacked = choose_packs(&state, &packs)
            .and_then(|_| write_pack(&state, scratch.as_fd(), &[], &packs, &output));
        assert!(repacked.is_err(), "{bytes:?}");
        guest.server.revert(state, vec![pack.into()]).unwrap();
        assert_eq!(guest.get("file"), Err(Errno::IO), "{bytes:?}");
    }
}

#[test]
fn a_data_file_that_is_not_what_the_state_says_is_never_read() {
    let rig = Rig::new(&[]);
    let mut guest = rig.mount(Mode::Copy);
    guest.put("file", &"x".repeat(SECRET.len())).unwrap();
    let state = sealed_state(&mut guest.server);
    let (data, scratch) = (rig.scratch().join("0"), open_path(&rig.scratch()));
    let substitutes: [&dyn Fn(); 4] = [
        &|| symlink(rig.outside().join("file"), &data).unwrap(),
        &|| mkfifoat(CWD, &data, 0o600.into()).unwrap(),
        &|| drop(File::create(&data).unwrap()),
        &|| {},
    ];
    for substitute in substitutes {
        fs::remove_file(&data).unwrap();
        substitute();
        let packed = write_pack(
            &state,
            scratch.as_fd(),
            &[],
            &[],
            &tempfile::tempfile().unwrap(),
        );
        assert!(matches!(packed, Err(Error::DataMissing(0))));
        let review = Review::open(state.clone(), rig.binding(Mode::Copy)).unwrap();
        assert!(read_all(review).is_err());
    }
}

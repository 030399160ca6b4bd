//! All that a snapshot holds: the machine's state, the workspace's state and packs, and the store's
//! manifest, memory map and working set. The first byte says which of them the rest is.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::time::SystemTime;

use keiki_snapshot::{Layer, MemoryMap, PAGE_SIZE, PageSet, Snapshot, WorkingSet};
use keiki_vmm::fuzzing::{restore_machine, sound_machine};
use keiki_workspace::{Mode, Server, State};
use serde_json::{Map, json};
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64;

use crate::fuse::guest::Part::{Node, Word, Zeros};
use crate::fuse::guest::{Guest, Step, repack, review};
use crate::fuse::opcode::*;
use crate::fuse::rig::Rig;
use crate::fuse::{OWNER, ask, name, sessions, transfer};

const MACHINE: u8 = 0;
const WORKSPACE: u8 = 1;
const MEMORY_MAP: u8 = 2;
const WORKING_SET: u8 = 3;
const MANIFEST: u8 = 4;

/// The most inodes and handles of a restored workspace that are used.
const IDS: u8 = 10;
const PAGES: usize = 4;

pub(crate) fn run(input: &[u8]) {
    match input {
        [MACHINE, state @ ..] => restore_machine(state),
        [WORKSPACE, rest @ ..] => {
            if let Ok((state, pack)) = postcard::take_from_bytes(rest) {
                Rig::watch(Mode::Copy, |rig| restore_workspace(rig, state, pack));
            }
        }
        [MEMORY_MAP, map @ ..] => open(&store(map, &working_set())),
        [WORKING_SET, set @ ..] => open(&store(&memory_map(), set)),
        [MANIFEST, manifest @ ..] => {
            let store = store(&memory_map(), &working_set());
            fs::write(store.path().join("manifest.json"), manifest).unwrap();
            open(&store);
        }
        _ => {}
    }
}

fn restore_workspace(rig: &Rig, state: State, pack: &[u8]) {
    let (scratch, mut packs) = (rig.new_scratch(), Vec::new());
    if !pack.is_empty() {
        packs.push(rig.new_file());
        packs[0].write_all(pack).unwrap();
    }
    let _ = (state.has_files(), state.served().count());
    repack(rig, &state, &scratch, &packs);
    (rig.binding(Mode::Copy, &scratch, &packs)).and_then(|it| review(state.clone(), it));
    let Ok(server) = Server::restore(state) else {
        return;
    };
    let mut guest = Guest::new(rig, Mode::Copy, server, packs);
    guest.nodes = (1..=IDS.into()).collect();
    guest.handles.clone_from(&guest.nodes);
    for id in 0..IDS {
        let steps = [
            ask(GETATTR, id, [Zeros(16)]),
            ask(READLINK, id, []),
            ask(LISTXATTR, id, [Word(99), Word(0)]),
            transfer(READ, id, id),
            transfer(READDIRPLUS, id, id),
            transfer(WRITE, id, id),
            ask(LINK, 0, [Node(id), name("c")]),
            ask(RENAME, 0, [Node(id), name("a"), name("b")]),
            ask(UNLINK, 0, [name("c")]),
            ask(RMDIR, id, [name("a")]),
        ];
        steps.iter().for_each(|step| guest.perform(step));
    }
    for step in [ask(STATFS, 0, []), Step::Save, ask(DESTROY, 0, [])] {
        guest.perform(&step);
    }
}

fn saved_workspace(steps: &[Step]) -> Vec<u8> {
    Rig::watch(Mode::Copy, |rig| {
        let mut guest = Guest::new(rig, Mode::Copy, Server::new(OWNER), Vec::new());
        (steps.iter().chain([&Step::Save])).for_each(|step| guest.perform(step));
        let (state, packs) = guest.saved.unwrap();
        let mut bytes = postcard::to_extend(&state, vec![WORKSPACE]).unwrap();
        for mut pack in packs {
            pack.read_to_end(&mut bytes).unwrap();
        }
        bytes
    })
}

fn memory_map() -> Vec<u8> {
    let layer = |data, zero| Layer {
        data: PageSet::from(data),
        zero: PageSet::from(zero),
    };
    let layers = vec![layer(0..PAGES, 9..20), layer(1..2, 3..12)];
    postcard::to_stdvec(&MemoryMap { pages: 99, layers }).unwrap()
}

fn working_set() -> Vec<u8> {
    let set = WorkingSet {
        written: [0..2, 5..9].into_iter().collect(),
        read: (2..6).into(),
        image: (7..8).into(),
    };
    postcard::to_stdvec(&set).unwrap()
}

/// A snapshot whose checksums are right, since no fuzzer would guess them.
fn store(memory_map: &[u8], working_set: &[u8]) -> TempDir {
    let (directory, mut files) = (TempDir::new().unwrap(), Map::new());
    for (name, bytes) in [
        ("memory-map", memory_map),
        ("working-set", working_set),
        ("state", b"state"),
        ("metadata", b"metadata"),
        ("files-0", b"pack"),
    ] {
        fs::write(directory.path().join(name), bytes).unwrap();
        let entry = json!({"size": bytes.len(), "xxh3": xxh3_64(bytes)});
        files.insert(name.into(), entry);
    }
    // A layer whose time is its checksum counts as checked.
    for name in ["memory-0", "memory-1", "memory-2"] {
        let layer = File::create(directory.path().join(name)).unwrap();
        layer.set_len((PAGES * PAGE_SIZE) as u64).unwrap();
        layer.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        files.insert(name.into(), json!({"size": PAGES * PAGE_SIZE, "xxh3": 0}));
    }
    let manifest = json!({"version": 1, "files": files}).to_string();
    fs::write(directory.path().join("manifest.json"), manifest).unwrap();
    directory
}

fn open(store: &TempDir) {
    let Ok(snapshot) = Snapshot::open(store.path()) else {
        return;
    };
    let (map, set) = (snapshot.memory.map(), &snapshot.contents.working_set);
    let extents = Vec::from_iter(map.extents().into_iter().map(|it| it.pages));
    let mapped = PageSet::from_iter(extents.iter().cloned());
    assert_eq!(
        mapped.len(),
        extents.iter().map(|it| it.len()).sum::<usize>()
    );
    assert!(mapped.end() <= map.pages.min(PAGES));
    assert_eq!(set.shared_with(set).written, set.written);
    assert!(set.read.difference(&Layer::cover(&set.read)).is_empty());
    let _ = Snapshot::verify(store.path());
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let store = store(&memory_map(), &working_set());
    Snapshot::open(store.path()).unwrap();
    let manifest = fs::read(store.path().join("manifest.json")).unwrap();
    let tagged = [
        (MACHINE, sound_machine()),
        (MEMORY_MAP, memory_map()),
        (WORKING_SET, working_set()),
        (MANIFEST, manifest),
    ];
    let tagged = tagged.map(|(tag, bytes)| [vec![tag], bytes].concat());
    [tagged, sessions().map(|steps| saved_workspace(&steps))].concat()
}

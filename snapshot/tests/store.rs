//! Snapshots written to a real directory and read back.
#![cfg(test)]

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use keiki_snapshot::{
    Contents, Draft, Error, Layer, LiveDisk, MAX_LAYERS, PAGE_SIZE, PageSet, Part, Snapshot, Stack,
    byte_range,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const PAGES: usize = 2048;
const DISK: [u8; 4] = [1, 0, 2, 0];

fn save(path: &Path, parent: Option<&Snapshot>, memory: &[u8], changed: &PageSet) -> Snapshot {
    let mut draft = Draft::new(path, memory.len() / PAGE_SIZE).unwrap();
    if let Some(parent) = parent {
        draft.inherit(&parent.memory).unwrap();
    }
    let file = draft.create_layer().unwrap();
    let layer = Layer::write(&file, memory, changed).unwrap();
    draft.add_layer(&file, layer).unwrap();
    let fill = |mut file: &File| {
        file.write_all(b"pack")
            .map(|()| true)
            .map_err(Box::<dyn std::error::Error>::from)
    };
    draft.write_pack(fill).unwrap();
    if let Some(disk) = parent.and_then(|it| it.disk.as_ref()) {
        let top = tempfile::tempfile().unwrap();
        let unchanged = LiveDisk::new(disk, &top, Layer::default()).unwrap();
        draft.write_disk(&unchanged).unwrap();
    } else {
        write_disk(&mut draft);
    }
    let contents = Contents {
        state: b"state".into(),
        metadata: b"metadata".into(),
        workspace: b"workspace".into(),
        ..Contents::default()
    };
    draft.commit(&contents).unwrap();
    Snapshot::open(path).unwrap()
}

/// An image whose blocks are 1, 1, 1, 0, after a guest has made them [`DISK`].
fn write_disk(draft: &mut Draft) {
    let (image, top) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
    image.write_all_at(&[1; 3 * PAGE_SIZE], 0).unwrap();
    image.set_len(4 * PAGE_SIZE as u64).unwrap();
    top.write_all_at(&[2; 4 * PAGE_SIZE], 0).unwrap();
    let (data, zero) = ((2..3).into(), (1..2).into());
    let image = Stack::of_image(image).unwrap();
    let disk = LiveDisk::new(&image, &top, Layer { data, zero }).unwrap();
    draft.write_disk(&disk).unwrap();
}

fn blocks(snapshot: &Snapshot) -> Vec<u8> {
    let bytes = read(snapshot.disk.as_ref().unwrap());
    bytes.into_iter().step_by(PAGE_SIZE).collect()
}

fn load(snapshot: &Snapshot) -> Vec<u8> {
    read(&snapshot.memory)
}

fn read(stack: &Stack) -> Vec<u8> {
    let mut memory = vec![0; stack.map().pages * PAGE_SIZE];
    for extent in stack.map().extents() {
        let bytes = byte_range(&extent.pages);
        let file = stack.files().nth(extent.layer).unwrap();
        file.read_exact_at(&mut memory[bytes.clone()], bytes.start as u64)
            .unwrap();
    }
    memory
}

fn small(path: &Path) -> Snapshot {
    save(path, None, &[7; 4 * PAGE_SIZE], &(0..4).into())
}

fn runs(limit: usize, longest: usize) -> impl Strategy<Value = Range<usize>> {
    (0..limit, 0..longest).prop_map(move |(start, len)| start..limit.min(start + len))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn page_sets_behave_like_sets(
        left in prop::collection::vec(runs(200, 20), 0..12),
        right in prop::collection::vec(runs(200, 20), 0..12),
    ) {
        let plain = |runs: &[Range<usize>]| runs.iter().cloned().flatten().collect::<BTreeSet<_>>();
        let (a, b) = (plain(&left), plain(&right));
        let (left, right) = (PageSet::from_iter(left), PageSet::from_iter(right));
        prop_assert_eq!(left.len(), a.len());
        prop_assert_eq!(plain(left.union(&right).runs()), &a | &b);
        prop_assert_eq!(plain(left.intersection(&right).runs()), &a & &b);
        prop_assert_eq!(plain(left.difference(&right).runs()), &a - &b);
    }

    #[test]
    fn a_chain_of_layers_gives_back_the_memory(
        generations in prop::collection::vec(
            prop::collection::vec((runs(PAGES, 700), prop_oneof![Just(0u8), any::<u8>()]), 0..5),
            1..4,
        ),
    ) {
        let root = tempfile::tempdir().unwrap();
        let mut memory = vec![0; PAGES * PAGE_SIZE];
        let mut parent = None;
        for (number, writes) in generations.iter().enumerate() {
            for (pages, byte) in writes {
                memory[byte_range(pages)].copy_from_slice(&vec![*byte; pages.len() * PAGE_SIZE]);
            }
            let changed = writes.iter().map(|(pages, _)| pages.clone()).collect();
            let path = root.path().join(number.to_string());
            let snapshot = save(&path, parent.as_ref(), &memory, &changed);
            prop_assert!(load(&snapshot) == memory);
            parent = Some(snapshot);
        }
    }
}

#[test]
fn scattered_changes_make_few_mappings() {
    let memory = vec![0; 40_000 * PAGE_SIZE];
    let changed = (0..2000).map(|n| n * 20..n * 20 + 1).collect();
    let layer = Layer::write(&tempfile::tempfile().unwrap(), &memory, &changed).unwrap();
    assert!(layer.zero.runs().len() <= 1024);
    assert!(changed.difference(&layer.zero).is_empty());
}

#[test]
fn a_child_shares_its_parents_layers_and_outlives_it() {
    let root = tempfile::tempdir().unwrap();
    let parent = small(&root.path().join("parent"));
    let memory = load(&parent);
    let nothing = PageSet::default();
    let linked = save(&root.path().join("a"), Some(&parent), &memory, &nothing);
    let inode = |snapshot: &Snapshot| {
        let file = snapshot.memory.files().next().unwrap();
        file.metadata().unwrap().ino()
    };
    assert_eq!(inode(&linked), inode(&parent));

    fs::remove_dir_all(root.path().join("parent")).unwrap();
    save(
        &root.path().join("parent"),
        None,
        &[9; PAGE_SIZE],
        &(0..1).into(),
    );
    let copied = save(&root.path().join("b"), Some(&parent), &memory, &nothing);
    assert!(load(&copied) == memory);
}

#[test]
fn an_unchanged_disk_is_shared_and_a_moved_one_stays_whole() {
    let root = tempfile::tempdir().unwrap();
    let path = |name| root.path().join(name);
    let parent = small(&path("parent"));
    let child = save(
        &path("child"),
        Some(&parent),
        &load(&parent),
        &(0..1).into(),
    );
    assert_eq!([blocks(&parent), blocks(&child)], [DISK, DISK]);
    let files = child.disk.iter().flat_map(Stack::files);
    assert!(files.map(|it| it.metadata().unwrap().nlink()).eq([2]));

    let mut draft = Draft::new(&path("moved"), 4).unwrap();
    draft.take_layers(child.memory).unwrap();
    draft.take_disk(child.disk).unwrap();
    draft.commit(&child.contents).unwrap();
    assert_eq!(blocks(&Snapshot::verify(&path("moved")).unwrap()), DISK);
}

#[test]
fn a_monitors_false_word_about_its_disk_is_refused() {
    let (beneath, top) = (Stack::zeroed(4), tempfile::tempfile().unwrap());
    let disk = |data: Range<usize>, zero: Range<usize>| {
        let (data, zero) = (data.into(), zero.into());
        LiveDisk::new(&beneath, &top, Layer { data, zero })
    };
    assert!(disk(0..5, 0..0).is_err() && disk(0..2, 1..3).is_err());
    let (never_written, copy) = (disk(0..4, 0..0).unwrap(), tempfile::tempfile().unwrap());
    assert!(never_written.write_layer(&beneath, &copy).is_err());
}

#[test]
fn hidden_pages_are_left_behind_by_the_next_merge() {
    let mut stack = Stack::zeroed(PAGES);
    let push = |stack: &mut Stack, data: Range<usize>, free: Range<usize>| {
        let mut layer = Layer {
            data: data.into(),
            ..Layer::default()
        };
        stack.hide(&free.into(), &mut layer);
        let file = tempfile::tempfile().unwrap();
        stack.push(layer, Part::unnamed(file)).unwrap();
    };
    push(&mut stack, 0..600, 0..0);
    push(&mut stack, 1000..2000, 0..0);
    (2..MAX_LAYERS).for_each(|_| push(&mut stack, 1000..1001, 0..1900));
    let in_use = PageSet::from_iter([1000..1001, 1900..2000]);
    assert_eq!(stack.foundation(false).1, in_use);
    assert_eq!(stack.map().filled(), in_use.union(&(0..600).into()));
}

#[test]
fn every_truncated_altered_or_missing_file_is_refused_by_name() {
    let harms: [fn(&Path); 3] = [
        |path| {
            let file = File::options().write(true).open(path).unwrap();
            file.set_len(file.metadata().unwrap().len() - 1).unwrap();
        },
        |path| {
            let mut bytes = fs::read(path).unwrap();
            bytes[0] ^= 1;
            fs::write(path, bytes).unwrap();
        },
        |path| fs::remove_file(path).unwrap(),
    ];
    let names = [
        "manifest.json",
        "state",
        "metadata",
        "memory-map",
        "memory-0",
        "working-set",
        "workspace",
        "files-0",
        "disk-map",
        "disk-0",
    ];
    for name in names {
        for harm in harms {
            let root = tempfile::tempdir().unwrap();
            let directory = root.path().join("snapshot");
            small(&directory);
            harm(&directory.join(name));
            match Snapshot::open(&directory) {
                Err(Error::Damaged { path, .. }) => assert_eq!(path, directory.join(name)),
                other => panic!("{name}: {other:?}"),
            }
        }
    }
}

#[test]
fn a_copied_snapshot_opens() {
    let root = tempfile::tempdir().unwrap();
    let original = small(&root.path().join("original"));
    let copy = root.path().join("copy");
    fs::create_dir(&copy).unwrap();
    for entry in fs::read_dir(root.path().join("original")).unwrap() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), copy.join(entry.file_name())).unwrap();
    }
    assert!(load(&Snapshot::open(&copy).unwrap()) == load(&original));
}

#[test]
fn a_newer_format_is_refused_before_it_is_parsed() {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("manifest.json"), r#"{"version": 99}"#).unwrap();
    let error = Snapshot::open(root.path()).unwrap_err();
    assert!(matches!(error, Error::Newer { version: 99, .. }), "{error}");
}

#[test]
fn an_abandoned_or_refused_draft_leaves_nothing() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("snapshot");
    Draft::new(&path, 4).unwrap().create_layer().unwrap();

    let mut draft = Draft::new(&path, 2).unwrap();
    let file = draft.create_layer().unwrap();
    let too_long = Layer::write(&file, &[1; 4 * PAGE_SIZE], &(0..4).into()).unwrap();
    let refused = draft.add_layer(&file, too_long);
    assert!(matches!(refused, Err(Error::Damaged { .. })));
    drop(draft);
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
}

#[test]
fn an_existing_snapshot_is_never_replaced() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("snapshot");
    let late = Draft::new(&path, 4).unwrap();
    small(&path);
    assert!(matches!(Draft::new(&path, 4), Err(Error::Exists(_))));
    let refused = late.commit(&Contents::default());
    assert!(matches!(refused, Err(Error::Exists(_))));
    assert_eq!(Snapshot::open(&path).unwrap().contents.state, b"state");
}

#[test]
fn overlapping_runs_are_refused_on_the_way_in() {
    let bytes = postcard::to_stdvec(&vec![0..4usize, 3..9]).unwrap();
    assert!(postcard::from_bytes::<PageSet>(&bytes).is_err());
}

#[test]
fn verifying_finds_a_change_that_kept_the_files_time() {
    for name in ["memory-0", "files-0"] {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("snapshot");
        small(&directory);
        Snapshot::verify(&directory).unwrap();
        let file = File::options().write(true).open(directory.join(name));
        let file = file.unwrap();
        let time = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"?", 1).unwrap();
        file.set_modified(time).unwrap();
        let error = Snapshot::verify(&directory).unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
    }
}

fn lay(stack: &Stack, page: usize) -> Stack {
    let layer = Layer {
        data: (page..page + 1).into(),
        zero: PageSet::default(),
    };
    let mut stack = stack.clone();
    let part = Part::unnamed(tempfile::tempfile().unwrap());
    stack.push(layer, part).unwrap();
    stack
}

#[test]
fn a_full_stack_keeps_its_lowest_layer_and_a_stored_one_no_unnamed_layer() {
    let full = (0..MAX_LAYERS).fold(Stack::zeroed(PAGES), |stack, page| lay(&stack, page));
    let (kept, rest) = full.foundation(false);
    assert_eq!((kept.files().count(), rest), (1, (1..MAX_LAYERS).into()));

    let root = tempfile::tempdir().unwrap();
    let mixed = lay(&small(&root.path().join("snapshot")).memory, 2);
    let (kept, rest) = mixed.foundation(true);
    assert_eq!((kept.files().count(), rest), (1, (2..3).into()));
    assert!(mixed.foundation(false).1.is_empty());
}

#[test]
fn stacks_differ_only_above_the_layers_that_they_share() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("snapshot");
    let (once, again) = (small(&path), Snapshot::open(&path).unwrap());
    let differences = lay(&once.memory, 1).differences(&lay(&again.memory, 3));
    assert_eq!(differences.runs(), [1..2, 3..4]);
}

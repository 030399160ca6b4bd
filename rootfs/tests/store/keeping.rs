//! Caching, damage, races and pruning.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::SystemTime;

use keiki_rootfs::{Error, Freed, Image, Memo};

use crate::archives::tar;
use crate::rig::{Rig, job, outline};

fn memo(image: &Image) -> Memo {
    Memo {
        layers: image.layers().to_vec(),
        note: "note".into(),
    }
}

#[test]
fn a_composed_image_is_found_with_no_other_files_than_it_lists() {
    let rig = Rig::new();
    let image = rig.image(&[tar().file("a", "1")]);
    fs::remove_file(image.files()[2].with_file_name("index")).unwrap();
    let composed = rig.store.compose(image.layers(), &job()).unwrap();
    assert_eq!(outline(&rig.store.image(composed.id()).unwrap()), "a=1");
}

#[test]
fn a_damaged_file_is_named_and_building_again_mends_it() {
    let harms: [fn(&Path); 3] = [
        |path| fs::write(path, "").unwrap(),
        |path| fs::remove_file(path).unwrap(),
        |path| {
            let file = File::options().write(true).open(path).unwrap();
            file.write_all_at(b"!", 20).unwrap();
        },
    ];
    let (rig, layers) = (Rig::new(), [tar().file("a", "1")]);
    let image = rig.image(&layers);
    rig.store.remember("step", &memo(&image)).unwrap();
    let index = image.files()[2].with_file_name("index");
    for file in image.files().into_iter().chain([index]) {
        for harm in harms {
            harm(&file);
            let used = (rig.store.image(image.id())).and_then(|it| it.open().and(it.tree()));
            assert!(matches!(used, Err(Error::Damaged { path }) if path == file));
            let is_of_layer = file.starts_with(rig.store.directory().join("layers"));
            assert_eq!(rig.store.recall("step").is_none(), is_of_layer);
            assert_eq!(outline(&rig.image(&layers)), "a=1");
        }
    }
}

#[test]
fn a_piece_that_was_only_touched_is_still_good_and_stays_in_place() {
    let (rig, layers) = (Rig::new(), [tar().sparse("a", 300_000, "1")]);
    let image = rig.image(&layers);
    let data = File::open(&image.files()[2]).unwrap();
    let before = data.metadata().unwrap();
    data.set_modified(SystemTime::now()).unwrap();
    let after = rig.image(&layers).open().unwrap()[1].metadata().unwrap();
    assert_eq!((after.ino(), after.mtime()), (before.ino(), before.mtime()));
}

#[test]
fn a_flat_image_is_made_again_only_if_it_was_touched() {
    let rig = Rig::new();
    let image = rig.image(&[tar().file("a", "1")]);
    let flat = image.flat(&job()).unwrap();
    let (first, bytes) = (File::open(&flat).unwrap(), fs::read(&flat).unwrap());
    image.flat(&job()).unwrap();
    assert_eq!(first.metadata().unwrap().nlink(), 1);
    fs::write(&flat, vec![1; bytes.len()]).unwrap();
    assert!(fs::read(image.flat(&job()).unwrap()).unwrap() == bytes);
}

/// Builds share their lock, so this is also what happens where locks exclude nothing.
#[test]
fn builds_of_the_same_thing_at_once_all_succeed() {
    let (rig, start) = (Rig::new(), Barrier::new(4));
    let build = |round: usize| {
        start.wait();
        let image = rig.image(&[tar().file("d/a", &round.to_string())]);
        rig.store.remember("step", &memo(&image)).unwrap();
        image.flat(&job()).unwrap();
        let copy = image.extract(Path::new("d"), &job()).unwrap();
        assert_eq!(
            fs::read_to_string(copy.join("a")).unwrap(),
            round.to_string()
        );
        assert_eq!(outline(&image), format!("d/ d/a={round}"));
    };
    for round in 0..10 {
        thread::scope(|scope| [(); 4].map(|()| scope.spawn(|| build(round))).len());
    }
    assert_eq!(
        ["layers", "images", "tmp"].map(|it| rig.count(it)),
        [10, 10, 0]
    );
}

#[test]
fn a_prune_leaves_what_is_kept_or_pinned_and_the_layers_that_they_share() {
    let rig = Rig::new();
    let [kept, pinned, unused] =
        ["1", "2", "3"].map(|it| rig.image(&[tar().file("base", "0"), tar().file("top", it)]));
    pinned.pin().unwrap();
    let long_key = "../\0".repeat(1000);
    rig.store.remember(&long_key, &memo(&kept)).unwrap();
    rig.store.remember("dead", &memo(&unused)).unwrap();
    let leftover = rig.store.directory().join("tmp/killed");
    fs::create_dir(&leftover).unwrap();
    fs::write(leftover.join("data"), vec![1; 1 << 20]).unwrap();

    let keep = [kept.id().clone(), unused.id().clone()];
    let freed = rig.store.prune(&keep[..1]).unwrap();
    assert_eq!((freed.images, freed.layers), (1, 1));
    assert!(freed.bytes > 1 << 20);
    assert_eq!(
        [&kept, &pinned].map(outline),
        ["base=0 top=1", "base=0 top=2"]
    );
    assert!(matches!(
        rig.store.image(unused.id()),
        Err(Error::UnknownImage(_))
    ));
    let composed = rig.store.compose(unused.layers(), &job());
    assert!(matches!(composed, Err(Error::UnknownLayer(_))));
    assert_eq!(rig.store.recall(&long_key), Some(memo(&kept)));
    assert_eq!(rig.store.recall("dead"), None);
    assert_eq!([rig.count("memos"), rig.count("tmp")], [1, 0]);
    assert_eq!(rig.store.prune(&keep).unwrap(), Freed::default());
}

#[test]
fn a_prune_removes_nothing_during_a_build_or_when_it_cannot_tell_what_is_needed() {
    let rig = Rig::new();
    let holds = [rig.store.hold().unwrap(), rig.store.hold().unwrap()];
    let image = rig.image(&[tar().file("a", "1")]);
    assert!(matches!(rig.store.prune(&[]), Err(Error::Busy(_))));
    drop(holds);
    fs::write(&image.files()[0], "{").unwrap();
    let pruned = rig.store.prune(&[image.id().clone()]);
    assert!(matches!(pruned, Err(Error::Damaged { .. })));
    assert_eq!(rig.store.prune(&[]).unwrap().layers, 1);
}

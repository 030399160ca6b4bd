//! Random trees come out of a patch, and out of an output directory, as they went in.

use keiki_patch::{Kind, Options, write_files};
use tempfile::TempDir;

use crate::git::Checkout;
use crate::random::{pick, seeds, trees};
use crate::tree::{Pair, Tree, assert_holds, files, load, with};

#[track_caller]
pub(crate) fn assert_applies_both_ways(
    checkout: &Checkout,
    patch: &[u8],
    before: &Tree,
    after: &Tree,
) {
    checkout.git(&["apply"], patch);
    assert_holds(checkout.path(), after);
    checkout.git(&["apply", "--reverse"], patch);
    // Git 2.47 brings every deleted file back as a plain one, from its own patches too.
    let mut restored = load(checkout.path());
    for (path, (kind, _)) in before {
        let stayed = after
            .get(path)
            .is_some_and(|file| (file.0 == Kind::Link) == (*kind == Kind::Link));
        if !stayed {
            restored.get_mut(path).unwrap().0 = *kind;
        }
    }
    assert_eq!(&restored, before);
}

#[test]
fn git_applies_and_reverses_a_patch_outside_a_repository() {
    for mut rng in seeds(40) {
        let (before, after) = trees(&mut rng);
        let (patch, _) = Pair::new(before.clone(), after.clone()).patch(&Options::default());
        assert_applies_both_ways(&Checkout::plain(&before), &patch, &before, &after);
    }
}

#[test]
fn git_applies_a_patch_in_a_repository_of_either_object_format() {
    for mut rng in seeds(40) {
        let (before, after) = trees(&mut rng);
        let checkout = Checkout::repository(&before, if rng.bool() { "sha1" } else { "sha256" });
        let config = std::fs::read(checkout.path().join(".git/config")).unwrap();
        let host = with(before, ".git/config", Kind::File, config);
        let (patch, _) = Pair::new(host, after.clone()).patch(&Options::default());
        checkout.git(&["add", "--all"], b"");
        checkout.git(
            if rng.bool() {
                &["apply"]
            } else {
                &["apply", "--index"]
            },
            &patch,
        );
        assert_holds(checkout.path(), &after);
    }
}

#[test]
fn an_output_directory_holds_exactly_the_files_that_differ() {
    for mut rng in seeds(20) {
        let (before, mut after) = trees(&mut rng);
        let mut pair = Pair::new(before.clone(), after.clone());
        let scratch = TempDir::new().unwrap();
        let output = scratch.path().join("made/here");
        let summary = write_files(&mut pair, &Options::default(), &output).unwrap();
        assert_eq!(summary, pair.patch(&Options::default()).1);
        let deleted = before
            .keys()
            .filter(|path| !after.contains_key(*path))
            .count();
        after.retain(|path, file| before.get(path) != Some(file));
        assert_eq!(summary.changed.len(), after.len() + deleted);
        assert_holds(&output, &after);
    }
}

#[test]
fn a_directory_replaces_a_link_to_another_without_writing_through_it() {
    let before = with(files(&[("real/file", "old")]), "link", Kind::Link, "real");
    let after = files(&[("real/file", "old"), ("link/file", "new")]);
    let (patch, _) = Pair::new(before.clone(), after.clone()).patch(&Options::default());
    assert_applies_both_ways(&Checkout::plain(&before), &patch, &before, &after);
}

#[test]
fn long_files_with_moved_and_repeated_lines_apply_exactly() {
    for mut rng in seeds(10) {
        let distinct = pick(&mut rng, &[2, 300, 3000, u32::MAX]);
        let mut lines: Vec<_> = (0..3000).map(|_| rng.u32(..distinct).to_string()).collect();
        let before = files(&[("long", &lines.join("\n"))]);
        for _ in 0..6 {
            let start = rng.usize(..lines.len() - 200);
            let mut block: Vec<_> = lines.drain(start..start + rng.usize(..200)).collect();
            block.resize(rng.usize(..200), "filler".into());
            let to = rng.usize(..=lines.len());
            lines.splice(to..to, block);
        }
        let after = files(&[("long", &lines.join("\n"))]);
        let (patch, _) = Pair::new(before.clone(), after.clone()).patch(&Options::default());
        assert_applies_both_ways(&Checkout::plain(&before), &patch, &before, &after);
    }
}

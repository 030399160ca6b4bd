//! What a patch looks like.

use keiki_patch::limits::TEXT_LINES;
use keiki_patch::{Kind, Options};

use crate::git::Checkout;
use crate::round_trip::assert_applies_both_ways;
use crate::tree::{Pair, Tree, files, with};

fn patch_text(before: &Tree, after: &Tree) -> String {
    let (patch, _) = Pair::new(before.clone(), after.clone()).patch(&Options::default());
    String::from_utf8(patch).unwrap()
}

#[test]
fn a_text_patch_is_the_one_that_git_writes() {
    let numbers: String = (0..40).map(|number| format!("{number}\n")).collect();
    let edited = numbers
        .replace("\n3\n", "\nx\n")
        .replace("\n10\n", "\n")
        .replace("\n30\n", "\n30\ny\n");
    let before = files(&[
        ("a b", &numbers),
        ("gone", ""),
        ("mode", "m"),
        ("old", "moved\n"),
        ("type", "t"),
    ]);
    let after = files(&[
        ("a b", &edited),
        ("caf\u{e9} \"\t", "no newline"),
        ("older", "moved\n"),
    ]);
    let after = with(
        with(after, "mode", Kind::Executable, "m"),
        "type",
        Kind::Link,
        "mode",
    );
    let patch = patch_text(&before, &after);
    let checkout = Checkout::repository(&before, "sha1");
    checkout.git(&["add", "--all"], b"");
    let base = String::from_utf8(checkout.git(&["write-tree"], b"")).unwrap();
    checkout.git(&["apply", "--index"], patch.as_bytes());
    let gits = checkout.git(&["diff", "--cached", "--full-index", base.trim()], b"");
    assert_eq!(patch, String::from_utf8(gits).unwrap());
}

#[test]
fn a_directory_that_ends_in_a_space_is_quoted_for_older_gits() {
    let patch = patch_text(&Tree::new(), &files(&[("d /empty", "")]));
    assert!(patch.starts_with("diff --git \"a/d /empty\" \"b/d /empty\"\n"));
}

#[test]
fn equal_trees_give_an_empty_patch() {
    let tree = files(&[("same", "text")]);
    let (patch, summary) = Pair::new(tree.clone(), tree).patch(&Options::default());
    assert_eq!((patch, summary), Default::default());
}

#[test]
fn a_moved_directory_costs_only_headers() {
    let text = "line\n".repeat(1000);
    let patch = patch_text(
        &files(&[("old/a", &text), ("old/b", &text)]),
        &files(&[("new/a", &text), ("new/b", &text)]),
    );
    assert!(patch.ends_with("rename from old/b\nrename to new/b\n") && patch.len() < 200);
}

#[test]
fn large_files_are_streamed_as_binary_hunks() {
    let mut noise = vec![0; 512 << 10];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let before = files(&[("lines", "one\n"), ("noise", "")]);
    let after = files(&[("lines", &"\n".repeat(TEXT_LINES as usize + 1))]);
    let after = with(after, "noise", Kind::File, noise);
    let patch = patch_text(&before, &after);
    assert_eq!(patch.matches("GIT binary patch\n").count(), 2);
    assert_applies_both_ways(&Checkout::plain(&before), patch.as_bytes(), &before, &after);
}

#[test]
fn small_edits_far_apart_in_a_long_file_give_a_small_patch() {
    let text: String = (0..5000).map(|number| format!("{number}\n}}\n")).collect();
    let edited = text
        .replace("\n7\n", "\n7\nadded\n")
        .replace("\n4990\n", "\n");
    let patch = patch_text(&files(&[("long", &text)]), &files(&[("long", &edited)]));
    assert!(
        patch.matches("@@ -").count() == 2 && patch.len() < 300,
        "{patch}"
    );
}

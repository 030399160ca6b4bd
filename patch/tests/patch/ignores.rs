//! New files are ignored exactly when git ignores them.

use std::collections::BTreeSet;

use keiki_patch::{Kind, Options, quote};

use crate::git::Checkout;
use crate::random::{join, pick, place, seeds};
use crate::tree::{Pair, Tree, everything, files, store, with};

#[track_caller]
fn assert_agrees_with_git(after: &Tree, exclude: &[u8]) {
    let before = with(Tree::new(), ".git/info/exclude", Kind::File, exclude);
    let checkout = Checkout::repository(after, "sha1");
    store(&before, checkout.path());
    let status = checkout.git(&["status", "-z", "--untracked-files=all"], b"");
    let entries = status.split(|&byte| byte == 0);
    let gits: BTreeSet<_> = entries
        .filter_map(|entry| entry.strip_prefix(b"?? "))
        .map(quote)
        .collect();
    let (_, summary) = Pair::new(before, after.clone()).patch(&Options::default());
    let ours: BTreeSet<_> = summary
        .changed
        .iter()
        .map(|change| quote(&change.path))
        .collect();
    let rules = after
        .iter()
        .filter(|(path, _)| path.ends_with(b".gitignore"));
    let rules: Vec<_> = rules
        .map(|(path, file)| (quote(path), quote(&file.1)))
        .collect();
    let differences: Vec<_> = ours.symmetric_difference(&gits).collect();
    assert!(
        differences.is_empty(),
        "{differences:?} under {rules:?} and {}",
        quote(exclude)
    );
    assert_eq!(summary.ignored as usize, after.len() - ours.len());
}

#[test]
fn random_rules_in_nested_files_agree_with_git() {
    const NAMES: &[&[u8]] = &[
        b"a", b"b", b"ab", b"a.o", b"a ", b"#a", b"!a", b"\xe9", b"{a,b}", b"1", b"A",
    ];
    const GLOBS: &[&[u8]] = &[
        b"a",
        b"b",
        b"ab",
        b"*",
        b"**",
        b"**",
        b"***",
        b"?",
        b"*.o",
        b"a*",
        b"*a*",
        b"?**",
        b"[ab]",
        b"[!a]",
        b"a\\ ",
        b"#a",
        b"\\#a",
        b"\\!a",
        b"\xe9",
        b"{a,b}",
        b"[[:digit:]]",
        b"[a",
        b"[a/]",
        b"a\\",
        b"a\0b",
    ];
    let rules = |rng: &mut fastrand::Rng| {
        let mut text = pick(rng, &[&b""[..], b"\xef\xbb\xbf"]).to_vec();
        for _ in 0..rng.u8(..6) {
            text.extend(pick(rng, &["", "", "!", "/", "!/"]).bytes());
            text.extend(join(rng, GLOBS, 3, b"/"));
            text.extend(pick(rng, &["\n", "\n", "\r\n", "/\n", "  \n", "/ \r\n"]).bytes());
        }
        text.truncate(text.len().saturating_sub(rng.usize(..2)));
        text
    };
    for mut rng in seeds(40) {
        let mut after = Tree::new();
        for _ in 0..80 {
            let path = [
                join(&mut rng, &NAMES[..3], 3, b"/"),
                join(&mut rng, NAMES, 2, b"/"),
            ];
            place(&mut after, path.join(&b'/'), (Kind::File, Vec::new()));
        }
        for directory in ["", "a/", "b/", "a/b/", "ab/a/"] {
            let path = format!("{directory}.gitignore").into_bytes();
            place(&mut after, path, (Kind::File, rules(&mut rng)));
        }
        assert_agrees_with_git(&after, &rules(&mut rng));
    }
}

#[test]
fn random_bracket_expressions_agree_with_git() {
    const PIECES: &[&[u8]] = &[
        b"a",
        b"c",
        b"-",
        b"-",
        b"]",
        b"[",
        b"[:",
        b":",
        b":]",
        b"!",
        b"^",
        b"\\",
        b"\xe9",
        b"[:alpha:]",
        b"[:space:]",
        b"[:punct:]",
        b"[:print:]",
        b"[:cntrl:]",
        b"[:upper:]",
        b"[:nothing:]",
    ];
    for mut rng in seeds(3) {
        let mut after = Tree::new();
        for index in 0..40 {
            let rule = [b"[", &join(&mut rng, PIECES, 5, b"")[..], b"]"].concat();
            after = with(after, format!("{index}/.gitignore"), Kind::File, rule);
            for name in b"a b c Z - ] [ : ! ^ \\ \xe9 \t \x0c a] :] -]".split(|&byte| byte == b' ')
            {
                after = with(
                    after,
                    [format!("{index}/").as_bytes(), name].concat(),
                    Kind::File,
                    "",
                );
            }
        }
        assert_agrees_with_git(&after, b"");
    }
}

#[test]
fn a_new_link_named_gitignore_holds_no_rules() {
    assert_agrees_with_git(
        &with(files(&[("a", "a")]), ".gitignore", Kind::Link, "a"),
        b"",
    );
}

#[test]
fn only_new_files_are_ignored_and_only_by_default() {
    let before = files(&[(".gitignore", "*.o"), ("edited.o", "1"), ("gone.o", "2")]);
    let mut pair = Pair::new(
        before,
        files(&[(".gitignore", "*.o"), ("edited.o", "3"), ("new.o", "4")]),
    );
    let (_, summary) = pair.patch(&Options::default());
    assert_eq!((summary.changed.len(), summary.ignored), (2, 1));
    let (_, summary) = pair.patch(&everything());
    assert_eq!((summary.changed.len(), summary.ignored), (3, 0));
}

#[test]
fn the_guests_exclude_file_hides_nothing() {
    let after = files(&[(".git/info/exclude", "*"), ("new", "")]);
    assert_eq!(
        Pair::new(Tree::new(), after)
            .patch(&Options::default())
            .1
            .ignored,
        0
    );
}

#[test]
fn nothing_beneath_an_ignored_directory_is_read() {
    let after = files(&[
        (".gitignore", "target/"),
        ("target/.gitignore", "!*"),
        ("target/a/b", ""),
    ]);
    let mut pair = Pair::new(Tree::new(), with(after, "target/link", Kind::Link, "a"));
    assert_eq!(pair.patch(&Options::default()).1.ignored, 3);
    assert!(!pair.reads.iter().any(|path| path.starts_with(b"target/")));
}

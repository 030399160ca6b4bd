//! Paths that must not leave the sandbox.

use keiki_patch::{Kind, Options, Summary, quote, write_files};
use tempfile::TempDir;

use crate::git::Checkout;
use crate::random::{join, pick, seeds};
use crate::tree::{Pair, Tree, assert_holds, files, with};

fn refused(summary: &Summary) -> Vec<&[u8]> {
    summary.refused.iter().map(|(path, _)| &path[..]).collect()
}

#[test]
fn nothing_in_a_git_directory_is_written_or_reported() {
    let after = files(&[(".git/hooks/pre-commit", "x"), ("sub/.git", "gitdir: x")]);
    let mut pair = Pair::new(files(&[(".git/HEAD", "x")]), after);
    assert_eq!(pair.patch(&Options::default()), Default::default());
}

#[test]
fn unusable_paths_are_refused_without_being_read() {
    let (long_name, long_path) = ("n".repeat(256), "d/".repeat(2048) + "f");
    let paths = [
        "",
        "../up",
        "/root",
        "a//b",
        "a/./b",
        "a/",
        "nul\0",
        &long_name,
        &long_path,
        ".GIT/config",
        "GIT~1/config",
        ".git. ./x",
        ".git::$INDEX_ALLOCATION/x",
        "x\\.git\\y",
        ".g\u{200c}it/x",
    ];
    for path in paths {
        let mut pair = Pair::new(Tree::new(), files(&[(path, "x")]));
        let (patch, summary) = pair.patch(&Options::default());
        assert_eq!(
            (&patch[..], refused(&summary)),
            (&[][..], vec![path.as_bytes()])
        );
        assert_eq!(pair.reads, [b".git/config"]);
        let scratch = TempDir::new().unwrap();
        let output = scratch.path().join("output");
        assert_eq!(
            write_files(&mut pair, &Options::default(), &output).unwrap(),
            summary
        );
        assert_holds(scratch.path(), &Tree::new());
    }
}

#[test]
fn impossible_links_are_refused() {
    for (path, target) in [
        (".gitmodules", "x"),
        ("l", ""),
        ("l", "a\0b"),
        ("l", &"x".repeat(4096)),
    ] {
        let after = with(Tree::new(), path, Kind::Link, target);
        let (_, summary) = Pair::new(Tree::new(), after).patch(&Options::default());
        assert_eq!(refused(&summary), [path.as_bytes()]);
    }
}

#[test]
fn a_file_cannot_replace_a_directory_whose_repository_stays() {
    let before = files(&[("sub/.git/HEAD", "x"), ("sub/code", "y")]);
    let (patch, summary) =
        Pair::new(before.clone(), files(&[("sub", "z")])).patch(&Options::default());
    assert_eq!(refused(&summary), [b"sub"]);
    let checkout = Checkout::plain(&before);
    checkout.git(&["apply"], &patch);
    assert_holds(checkout.path(), &files(&[("sub/.git/HEAD", "x")]));
}

#[test]
fn a_file_beneath_a_new_link_is_refused() {
    let after = with(files(&[("link/file", "x")]), "link", Kind::Link, "..");
    let (_, summary) = Pair::new(Tree::new(), after).patch(&Options::default());
    assert_eq!(refused(&summary), [b"link/file"]);
}

#[test]
fn git_takes_every_name_that_is_not_refused() {
    const STEMS: &[&[u8]] = &[
        b".git",
        b".GiT",
        b"git~1",
        b"git~2",
        b".gitmodules",
        b".GITMODULES",
        b"gitmod~4",
        b"gitmod~5",
        b"gi7eba~9",
        b"GI7~1234",
        b"~1234567",
        b".gi\xe2\x80\x8dt",
        b".git\xef\xbb\xbfmodules",
        b"x",
    ];
    const EDGES: &[&[u8]] = &[
        b"",
        b"",
        b"",
        b".",
        b" ",
        b":",
        b"\\",
        b"x",
        b"/x",
        b"\xff",
        b"\xe2\x80\x8c",
        b"\xef\xbf\xbf",
    ];
    let checkout = Checkout::plain(&Tree::new());
    for mut rng in seeds(10) {
        let mut after = Tree::new();
        for index in 0..300 {
            let name = [
                join(&mut rng, EDGES, 1, b""),
                pick(&mut rng, STEMS).to_vec(),
                join(&mut rng, EDGES, 3, b""),
            ];
            let path = [format!("{index}/").into_bytes(), name.concat()].concat();
            after = with(after, path, pick(&mut rng, &[Kind::File, Kind::Link]), "x");
        }
        let (patch, _) = Pair::new(Tree::new(), after).patch(&Options::default());
        checkout.git(
            &[
                "-c",
                "core.protectHFS",
                "-c",
                "core.protectNTFS",
                "apply",
                "--check",
            ],
            &patch,
        );
    }
}

#[test]
fn a_quoted_name_cannot_drive_a_terminal() {
    assert_eq!(quote(b"plain name"), "plain name");
    assert_eq!(quote(b"\x1b[2J\n\xe9"), r#""\033[2J\n\351""#);
}

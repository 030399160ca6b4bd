//! Indexes that the real git wrote.

use std::fs;

use keiki_masks::is_staged;
use tempfile::TempDir;

use crate::git;

const FILES: &[&str] = &[".env", ".env.local", "a/.env", "a/b/.env", "z"];

/// A repository in which each staged file holds its own path and a newline.
fn repository(hash: &str) -> TempDir {
    let root = TempDir::new().unwrap();
    git(root.path(), &["init", "--object-format", hash]);
    fs::create_dir_all(root.path().join("a/b")).unwrap();
    // Version 4 needs two bytes to say how much of this name the next one drops.
    let long = format!("a/a{}", "x".repeat(200));
    for path in FILES.iter().chain([&long.as_str()]) {
        fs::write(root.path().join(path), format!("{path}\n")).unwrap();
    }
    git(root.path(), &["add", "."]);
    git(root.path(), &["write-tree"]);
    root
}

fn index_after(root: &TempDir, command: &str) -> Vec<u8> {
    git(root.path(), &command.split(' ').collect::<Vec<_>>());
    fs::read(root.path().join(".git/index")).unwrap()
}

fn has(index: &[u8], path: &str) -> bool {
    is_staged(index, path.as_bytes(), format!("{path}\n").as_bytes())
}

#[test]
fn only_the_staged_content_counts_in_every_version_and_hash() {
    for hash in ["sha1", "sha256"] {
        let root = repository(hash);
        for (version, command) in [
            (2, "update-index --index-version 2"),
            (3, "update-index --skip-worktree z"),
            (4, "update-index --index-version 4"),
            (4, "-c index.skipHash=true update-index --chmod=+x .env"),
        ] {
            let index = index_after(&root, command);
            assert_eq!(index[7], version);
            assert!(
                FILES.iter().all(|path| has(&index, path)),
                "{hash} {command}"
            );
            assert!(is_staged(&index, b"a/.env", b"a/.env\r\n"));
            assert!(!is_staged(&index, b"a/.env", b"a/.env\nKEY=new\n"));
            for other in ["", "a", ".en", ".env.", "b/.env", ".ENV"] {
                assert!(!is_staged(&index, other.as_bytes(), b".env\n"), "{other}");
            }
        }
    }
}

#[test]
fn an_intent_to_add_a_link_and_a_split_index_do_not_count() {
    let root = repository("sha1");
    fs::write(root.path().join("new"), "").unwrap();
    std::os::unix::fs::symlink("link\n", root.path().join("link")).unwrap();
    assert!(!has(&index_after(&root, "add link"), "link"));
    assert!(!is_staged(&index_after(&root, "add -N new"), b"new", b""));
    assert!(is_staged(&index_after(&root, "add new"), b"new", b""));

    index_after(&root, "update-index --split-index");
    fs::write(root.path().join("late"), "late\n").unwrap();
    let split = index_after(&root, "-c splitIndex.maxPercentChange=100 add late");
    assert!(!has(&split, "late") && !has(&split, ".env"));
}

#[test]
fn a_sparse_index_has_the_files_outside_its_directories() {
    let index = index_after(&repository("sha1"), "sparse-checkout set --sparse-index c");
    assert!(has(&index, ".env"));
}

#[test]
fn a_damaged_index_stages_nothing() {
    let root = repository("sha1");
    for version in [2, 4] {
        let index = index_after(&root, &format!("update-index --index-version {version}"));
        for at in 0..index.len() {
            assert!(!has(&index[..at], ".env"));
            let mut damaged = index.clone();
            damaged[at] ^= 0xff;
            assert!(!has(&damaged, ".env"));
        }
    }
}

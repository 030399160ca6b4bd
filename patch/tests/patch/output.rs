//! What an output directory keeps, replaces and refuses.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use keiki_patch::{Error, Kind, Options, Summary, write_files};
use tempfile::TempDir;

use crate::tree::{Pair, Tree, assert_holds, files, load, store, with};

fn write_new(tree: &Tree, directory: &Path) -> Result<Summary, Error> {
    write_files(
        &mut Pair::new(Tree::new(), tree.clone()),
        &Options::default(),
        directory,
    )
}

#[test]
fn files_and_links_are_replaced_and_never_written_through() {
    let scratch = TempDir::new().unwrap();
    let existing = files(&[
        ("outside", "kept"),
        ("out/file", "old"),
        ("out/deleted", "kept"),
    ]);
    store(
        &with(existing, "out/soft", Kind::Link, "../outside"),
        scratch.path(),
    );
    let output = scratch.path().join("out");
    fs::hard_link(scratch.path().join("outside"), output.join("hard")).unwrap();
    let after = with(
        files(&[("soft", "new"), ("hard", "new")]),
        "file",
        Kind::Link,
        "soft",
    );
    let mut pair = Pair::new(files(&[("deleted", "kept")]), after.clone());
    write_files(&mut pair, &Options::default(), &output).unwrap();
    assert_holds(&output, &with(after, "deleted", Kind::File, "kept"));
    assert_eq!(fs::read(scratch.path().join("outside")).unwrap(), b"kept");
}

#[test]
fn an_obstacle_is_named_and_neither_followed_nor_removed() {
    let scratch = TempDir::new().unwrap();
    let existing = files(&[("out/file", ""), ("out/directory/kept", "")]);
    store(
        &with(existing, "out/link", Kind::Link, ".."),
        scratch.path(),
    );
    let untouched = load(scratch.path());
    for (path, obstacle) in [
        ("link/x", "link"),
        ("file/x", "file"),
        ("directory", "directory"),
    ] {
        let error = write_new(&files(&[(path, "x")]), &scratch.path().join("out")).unwrap_err();
        assert!(matches!(error, Error::InTheWay { path, .. } if path == obstacle.as_bytes()));
        assert_holds(scratch.path(), &untouched);
    }
}

#[test]
fn modes_are_plain_and_zeros_become_holes() {
    let output = TempDir::new().unwrap();
    let mut sparse = vec![0; 1 << 20];
    sparse[300_000..305_000].fill(1);
    let tree = with(files(&[("plain", "")]), "sparse", Kind::Executable, sparse);
    write_new(&tree, output.path()).unwrap();
    assert_holds(output.path(), &tree);
    let [plain, sparse] =
        ["plain", "sparse"].map(|name| output.path().join(name).metadata().unwrap());
    assert_eq!([plain.mode(), sparse.mode()], [0o100644, 0o100755]);
    assert!(sparse.blocks() * 512 < sparse.len() / 2);
}

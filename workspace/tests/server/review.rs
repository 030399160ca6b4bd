//! The owner's comparison of a saved workspace with the host's directory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::Path;

use keiki_workspace::{Binding, Error, Kind, Mode, Review, Side};

use crate::guest::Guest;
use crate::rig::*;
use crate::snapshot::sealed_state;

pub(crate) fn review(guest: &mut Guest, binding: Binding) -> Review {
    Review::open(sealed_state(&mut guest.server), binding).unwrap()
}

pub(crate) fn read(review: &mut Review, side: Side, path: &str) -> Option<String> {
    let (size, mut reader) = review.read(side, path.as_bytes()).unwrap()?;
    let mut text = String::new();
    assert_eq!(reader.read_to_string(&mut text).unwrap() as u64, size);
    Some(text)
}

pub(crate) fn changed_paths(review: &mut Review) -> Vec<String> {
    let changes = review.changes().unwrap().into_iter();
    changes
        .map(|it| String::from_utf8(it.path).unwrap())
        .collect()
}

/// Every path beneath `root`, with what git would hold there.
fn as_git_sees(root: &Path) -> BTreeMap<String, Option<(Kind, String)>> {
    let describe = |item: Item| {
        let kind = match item.mode & libc::S_IFMT {
            libc::S_IFLNK => Kind::Link,
            libc::S_IFREG if item.mode & 0o100 != 0 => Kind::Executable,
            libc::S_IFREG => Kind::File,
            _ => return None,
        };
        Some((kind, String::from_utf8(item.content).unwrap()))
    };
    let items = survey(root).into_iter();
    items
        .map(|(path, it)| (path.to_str().unwrap().into(), describe(it)))
        .collect()
}

/// Holds `review` to a full survey of two plain directories.
pub(crate) fn assert_compares(review: &mut Review, before: &Path, after: &Path) {
    let trees = [before, after].map(as_git_sees);
    let changes = review.changes().unwrap();
    assert!(changes.is_sorted_by(|a, b| a.path < b.path));
    let mut changes = BTreeMap::from_iter(
        changes
            .into_iter()
            .map(|it| (it.path, [it.before, it.after])),
    );
    for path in BTreeSet::from_iter(trees.iter().flat_map(BTreeMap::keys)) {
        let sides = trees.each_ref().map(|it| it.get(path).cloned().flatten());
        match changes.remove(path.as_bytes()) {
            Some(kinds) => assert_eq!(
                kinds,
                sides.each_ref().map(|it| Some(it.as_ref()?.0)),
                "{path}"
            ),
            None => assert_eq!(sides[0], sides[1], "{path} is not listed"),
        }
        let contents = [Side::Before, Side::After].map(|side| read(review, side, path));
        assert_eq!(contents, sides.map(|it| Some(it?.1)), "{path}");
    }
    assert_eq!(changes, BTreeMap::new());
}

#[test]
fn only_files_and_links_within_the_tree_can_be_read() {
    let rig = Rig::new(&["directory/file"]);
    symlink(rig.outside(), rig.host("out")).unwrap();
    let mut guest = rig.mount(Mode::Copy);
    guest.mkdir("made").unwrap();
    guest.put("made/file", "").unwrap();
    guest.mknod("fifo", libc::S_IFIFO).unwrap();
    guest.symlink("directory", "link").unwrap();
    let mut review = review(&mut guest, rig.binding(Mode::Copy));
    let no_files = [
        "",
        "directory",
        "made",
        "fifo",
        "absent",
        "directory/",
        "/directory/file",
    ];
    let beneath_files = [
        "directory/file/x",
        "made/file/x",
        "link/file",
        "out/file",
        "../outside/file",
    ];
    for path in [&no_files[..], &beneath_files].concat() {
        for side in [Side::Before, Side::After] {
            assert_eq!(read(&mut review, side, path), None, "{path} {side:?}");
        }
    }
    assert_eq!(changed_paths(&mut review), ["link", "made/file"]);
}

#[test]
fn what_the_guest_left_alone_or_did_in_git_is_not_listed() {
    let rig = Rig::new(&["a/changed", "a/read", "a/touched", "b/other", ".git/HEAD"]);
    let mut guest = rig.mount(Mode::Copy);
    guest.get("a/read").unwrap();
    guest.set_modified("a/touched", (1, 0)).unwrap();
    guest.rename("b", "c").unwrap();
    guest.rename("c", "b").unwrap();
    guest.mkdir("a/.git").unwrap();
    for path in ["a/changed", ".git/HEAD", "a/.git/config", ".GIT"] {
        guest.put(path, "new").unwrap();
    }
    let mut review = review(&mut guest, rig.binding(Mode::Copy));
    // It is for a patch to refuse a name that only stands for `.git`, and to say so.
    assert_eq!(changed_paths(&mut review), [".GIT", "a/changed"]);
}

#[test]
fn later_edits_on_either_side_do_not_show() {
    let rig = Rig::new(&["file"]);
    let mut guest = rig.mount(Mode::Copy);
    guest.put("file", "reviewed").unwrap();
    let mut review = review(&mut guest, rig.binding(Mode::Copy));
    guest.put("file", "the guest's next").unwrap();
    fs::write(rig.host("file"), "the host's next").unwrap();
    let sides = [Side::Before, Side::After].map(|it| read(&mut review, it, "file").unwrap());
    assert_eq!(sides, ["file", "reviewed"]);
}

#[test]
fn other_modes_and_endless_depths_are_refused() {
    let rig = Rig::new(&[]);
    let mut guest = rig.mount(Mode::Copy);
    guest.mkdir("top").unwrap();
    for _ in 0..2048 {
        guest.mkdir("new").unwrap();
        guest.rename("top", "new/d").unwrap();
        guest.rename("new", "top").unwrap();
    }
    let state = guest.server.save().unwrap();
    let open = |mode| Review::open(state.clone(), rig.binding(mode)).unwrap_err();
    assert!(matches!(
        open(Mode::WriteThrough),
        Error::NothingToReview(_)
    ));
    assert!(matches!(open(Mode::Copy), Error::TooDeep(2048)));
}

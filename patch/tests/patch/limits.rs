//! Trees that are too large, too slow or untruthful give an error that names the file.

use std::io::{self, Read};

use keiki_patch::limits::{IGNORE_BYTES_PER_PATH, PATCH_BYTES};
use keiki_patch::{Change, Error, Kind, Options, Side, Trees, write_files, write_patch};
use tempfile::TempDir;

use crate::tree::{Pair, Tree, assert_holds, everything, files};

/// New files that state a size, and whose bytes depend on how often the tree has been read.
struct Stated<F> {
    sizes: Vec<(&'static str, u64)>,
    content: F,
    reads: u8,
}

fn stated<R: Read + 'static>(
    sizes: &[(&'static str, u64)],
    content: impl Fn(u8) -> R,
) -> impl Trees {
    Stated {
        sizes: sizes.to_vec(),
        content,
        reads: 0,
    }
}

impl<R: Read + 'static, F: Fn(u8) -> R> Trees for Stated<F> {
    fn changes(&mut self) -> io::Result<Vec<Change>> {
        let change = |&(path, _): &(&str, u64)| Change {
            path: path.into(),
            before: None,
            after: Some(Kind::File),
        };
        Ok(self.sizes.iter().map(change).collect())
    }

    fn read(&mut self, _: Side, path: &[u8]) -> io::Result<Option<(u64, Box<dyn Read + '_>)>> {
        self.reads += 1;
        let file = self.sizes.iter().find(|file| file.0.as_bytes() == path);
        Ok(file.map(|file| (file.1, Box::new((self.content)(self.reads)) as _)))
    }
}

fn patch_error(trees: &mut dyn Trees) -> Error {
    write_patch(trees, &Options::default(), &mut io::sink()).unwrap_err()
}

/// The errors of both outputs. The directory must be left empty.
fn errors(trees: &mut dyn Trees) -> [Error; 2] {
    let output = TempDir::new().unwrap();
    let error = write_files(trees, &Options::default(), output.path()).unwrap_err();
    assert_holds(output.path(), &Tree::new());
    [patch_error(trees), error]
}

#[test]
fn a_huge_sparse_file_is_an_error_before_any_content_is_read() {
    for size in [1 << 40, u64::MAX] {
        for error in errors(&mut stated(&[("first", 1), ("huge", size)], |_| {
            io::empty()
        })) {
            assert!(matches!(error, Error::FileTooLarge { .. }));
            assert!(error.to_string().starts_with("huge has"));
        }
    }
}

#[test]
fn too_large_a_total_names_the_largest_file() {
    let mut sizes = ["a", "b", "c", "d", "e"].map(|path| (path, PATCH_BYTES - 1));
    sizes[2].1 += 1;
    let error = patch_error(&mut stated(&sizes, |_| io::empty()));
    assert!(matches!(error, Error::TotalTooLarge { path, .. } if path == b"c"));
}

#[test]
fn a_size_that_lies_is_an_error() {
    for (size, length) in [
        (10, 9),
        (10, 11),
        (0, 1),
        (10, u64::MAX),
        (256 << 10, u64::MAX),
    ] {
        for error in errors(&mut stated(&[("liar", size)], |_| {
            io::repeat(0).take(length)
        })) {
            assert!(matches!(error, Error::Unstable { path } if path == b"liar"));
        }
    }
}

#[test]
fn a_file_that_changes_between_reads_is_an_error() {
    for error in errors(&mut stated(&[("busy", 4)], |reads| {
        io::repeat(reads).take(4)
    })) {
        assert!(matches!(error, Error::Unstable { path } if path == b"busy"));
    }
}

#[test]
fn a_full_destination_is_an_error() {
    let mut pair = Pair::new(Tree::new(), files(&[("new", "text")]));
    let result = write_patch(&mut pair, &Options::default(), &mut &mut [0; 10][..]);
    assert!(matches!(result, Err(Error::Output(_))));
}

#[test]
fn ignore_files_that_are_too_large_together_are_an_error_unless_unused() {
    let half = "#".repeat(IGNORE_BYTES_PER_PATH as usize / 2 + 1);
    let mut pair = Pair::new(
        Tree::new(),
        files(&[(".gitignore", &half), ("a/.gitignore", &half)]),
    );
    assert!(
        matches!(patch_error(&mut pair), Error::IgnoreRules { path } if path == b"a/.gitignore")
    );
    pair.patch(&everything());
}

#[test]
fn rules_that_make_a_matcher_backtrack_finish() {
    let rules = [
        "**/".repeat(60) + "b/**/a",
        "*a".repeat(60) + "b*",
        format!("[{}]", "[:z".repeat(50_000)),
    ];
    let after = files(&[
        (".gitignore", &rules.join("\n")),
        (&("a/".repeat(60) + &"a".repeat(255)), ""),
    ]);
    assert_eq!(
        Pair::new(Tree::new(), after)
            .patch(&Options::default())
            .1
            .ignored,
        0
    );
}

#[test]
fn rules_that_take_too_many_steps_are_an_error() {
    let rules = format!("b{}*\n", "a".repeat(120)).repeat(2000);
    let mut pair = Pair::new(
        Tree::new(),
        files(&[(".gitignore", &rules), (&"a".repeat(255), "")]),
    );
    assert!(matches!(patch_error(&mut pair), Error::IgnoreRules { path } if path == b".gitignore"));
}

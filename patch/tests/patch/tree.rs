//! Trees in memory, and their copies on disk.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use keiki_patch::{Change, Kind, Options, Side, Summary, Trees, quote, write_patch};

pub(crate) type Tree = BTreeMap<Vec<u8>, (Kind, Vec<u8>)>;

/// A tree of regular files.
pub(crate) fn files(files: &[(&str, &str)]) -> Tree {
    files
        .iter()
        .map(|&(path, text)| (path.into(), (Kind::File, text.into())))
        .collect()
}

pub(crate) fn with(
    mut tree: Tree,
    path: impl AsRef<[u8]>,
    kind: Kind,
    content: impl AsRef<[u8]>,
) -> Tree {
    tree.insert(path.as_ref().to_vec(), (kind, content.as_ref().to_vec()));
    tree
}

pub(crate) fn everything() -> Options {
    let mut options = Options::default();
    options.include_ignored = true;
    options
}

/// Two trees, which list every path as a candidate and note what is read.
pub(crate) struct Pair {
    pub(crate) before: Tree,
    pub(crate) after: Tree,
    pub(crate) reads: Vec<Vec<u8>>,
}

impl Pair {
    pub(crate) fn new(before: Tree, after: Tree) -> Self {
        Self {
            before,
            after,
            reads: Vec::new(),
        }
    }

    pub(crate) fn patch(&mut self, options: &Options) -> (Vec<u8>, Summary) {
        let mut patch = Vec::new();
        let summary = write_patch(self, options, &mut patch).unwrap();
        (patch, summary)
    }
}

impl Trees for Pair {
    fn changes(&mut self) -> io::Result<Vec<Change>> {
        let paths: BTreeSet<_> = self.before.keys().chain(self.after.keys()).collect();
        let change = |path: &Vec<u8>| Change {
            path: path.clone(),
            before: self.before.get(path).map(|file| file.0),
            after: self.after.get(path).map(|file| file.0),
        };
        Ok(paths.into_iter().map(change).collect())
    }

    fn read(&mut self, side: Side, path: &[u8]) -> io::Result<Option<(u64, Box<dyn Read + '_>)>> {
        self.reads.push(path.to_vec());
        let tree = if side == Side::Before {
            &self.before
        } else {
            &self.after
        };
        Ok(tree
            .get(path)
            .map(|(_, bytes)| (bytes.len() as u64, Box::new(&bytes[..]) as _)))
    }
}

pub(crate) fn store(tree: &Tree, root: &Path) {
    for (path, (kind, bytes)) in tree {
        let path = root.join(OsStr::from_bytes(path));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if *kind == Kind::Link {
            symlink(OsStr::from_bytes(bytes), path).unwrap();
        } else {
            fs::write(&path, bytes).unwrap();
            let mode = if *kind == Kind::File { 0o644 } else { 0o755 };
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        }
    }
}

/// What is beneath `root`, less its `.git`.
pub(crate) fn load(root: &Path) -> Tree {
    let mut tree = Tree::new();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let metadata = path.symlink_metadata().unwrap();
        let name = path
            .strip_prefix(root)
            .unwrap()
            .as_os_str()
            .as_bytes()
            .to_vec();
        if metadata.is_symlink() {
            let target = path.read_link().unwrap().into_os_string().into_vec();
            tree.insert(name, (Kind::Link, target));
        } else if metadata.is_file() {
            let executable = metadata.permissions().mode() & 0o100 != 0;
            let kind = if executable {
                Kind::Executable
            } else {
                Kind::File
            };
            tree.insert(name, (kind, fs::read(path).unwrap()));
        } else if name != b".git" {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        }
    }
    tree
}

#[track_caller]
pub(crate) fn assert_holds(root: &Path, expected: &Tree) {
    let found = load(root);
    for path in found.keys().chain(expected.keys()) {
        let [found, expected] = [&found, expected].map(|tree| tree.get(path));
        let show = |file: Option<&(Kind, Vec<u8>)>| file.map(|file| (file.0, quote(&file.1)));
        assert!(
            found == expected,
            "{} is {:?}, not {:?}",
            quote(path),
            show(found),
            show(expected)
        );
    }
}

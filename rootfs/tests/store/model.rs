//! Random layers, against a model that keeps the tree as a flat table of paths.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;

use crate::archives::{Tar, tar};
use crate::rig::{Disk, Rig};

#[derive(Clone, Debug)]
enum Step {
    File,
    Directory(u32),
    /// Picks its target among the files that there are.
    Link(usize),
    Whiteout,
    Opaque,
}

/// A file's number is also its contents, so hard links have the same.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Thing {
    File(usize),
    Directory(u32),
}

#[derive(Default)]
struct Model {
    paths: BTreeMap<String, Thing>,
    files: usize,
}

impl Model {
    fn empty(&mut self, directory: &str) {
        let prefix = format!("{directory}/");
        self.paths.retain(|path, _| !path.starts_with(&prefix));
    }

    fn put(&mut self, path: &str, thing: Thing) {
        for (end, _) in path.match_indices('/') {
            if !matches!(self.paths.get(&path[..end]), Some(Thing::Directory(_))) {
                self.paths
                    .insert(path[..end].into(), Thing::Directory(0o755));
            }
        }
        if let Thing::File(_) = thing {
            self.empty(path);
        }
        self.paths.insert(path.into(), thing);
    }

    fn apply(&mut self, steps: &[(String, Step)]) -> Tar {
        for (path, step) in steps {
            if let Step::Whiteout | Step::Opaque = step {
                self.empty(path);
            }
            if let Step::Whiteout = step {
                self.paths.remove(path);
            }
        }
        steps.iter().fold(tar(), |tar, (path, step)| match *step {
            Step::File => {
                self.files += 1;
                self.put(path, Thing::File(self.files));
                tar.file(path, &self.files.to_string())
            }
            Step::Directory(mode) => {
                self.put(path, Thing::Directory(mode));
                tar.dir(path, mode)
            }
            Step::Link(pick) => {
                let files = Vec::from_iter(self.paths.clone()).into_iter();
                let mut files = files.filter(|it| matches!(it.1, Thing::File(_))).cycle();
                let Some((target, thing)) = files.nth(pick) else {
                    return tar;
                };
                self.put(path, thing);
                tar.link(path, &target)
            }
            Step::Whiteout => {
                let (directory, name) = path.split_at(path.len() - 1);
                tar.file(format!("{directory}.wh.{name}"), "")
            }
            Step::Opaque => tar.file(format!("{path}/.wh..wh..opq"), ""),
        })
    }
}

fn steps() -> impl Strategy<Value = Vec<(String, Step)>> {
    // One name sorts before the dots.
    let path = vec(proptest::sample::select(&["+", "a", "b"][..]), 1..4);
    let step = prop_oneof![
        4 => Just(Step::File),
        2 => (0..0o10000_u32).prop_map(Step::Directory),
        2 => (0..9_usize).prop_map(Step::Link),
        1 => Just(Step::Whiteout),
        1 => Just(Step::Opaque),
    ];
    vec((path.prop_map(|names| names.join("/")), step), 0..12)
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, cases: 128, ..Default::default() })]

    #[test]
    fn any_layers_merge_as_the_model_does_and_survive_export(layers in vec(steps(), 1..5)) {
        let (rig, mut model) = (Rig::new(), Model::default());
        let image = rig.image(&Vec::from_iter(layers.iter().map(|it| model.apply(it))));
        let mut found = BTreeMap::new();
        for (path, inode) in Disk::of(&image).walk().into_iter().skip(1) {
            let mut thing = Thing::Directory(inode.mode as u32 & 0o7777);
            if inode.mode >> 12 == 0o10 {
                thing = Thing::File(String::from_utf8(inode.data).unwrap().parse().unwrap());
                let names = model.paths.values().filter(|it| **it == thing).count();
                prop_assert_eq!(inode.links, names as u64);
            }
            found.insert(path, thing);
        }
        prop_assert_eq!(found, model.paths);
        for layer in image.layers() {
            prop_assert_eq!(&rig.import(&rig.export(layer)).unwrap(), layer);
        }
    }
}

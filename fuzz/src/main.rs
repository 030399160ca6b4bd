//! keiki's fuzz targets. `docs/fuzzing.md` says how to run them and how to add one.
//!
//! With the feature `libfuzzer`, this is a fuzzer for the target that `FUZZ_TARGET` names. As a
//! test, it runs every target's seeds and what the fuzzer has found.

#![cfg_attr(all(feature = "libfuzzer", not(test)), no_main)]
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    clippy::indexing_slicing,
    reason = "a panic is how a fuzzer learns of a fault"
)]

mod api;
mod egress;
mod files;
mod frames;
mod fuse;
mod layer;
mod recipe;
mod script;
mod service;
mod snapshot;
mod virtio;
mod vsock;

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, process};

struct Target {
    name: &'static str,
    /// Panics if the input shows a fault.
    run: fn(&[u8]),
    /// Sound inputs to start from.
    seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($module:ident),*) => {
        [$(Target { name: stringify!($module), run: $module::run, seeds: $module::seeds }),*]
    };
}

const TARGETS: &[Target] = &targets![
    virtio, vsock, fuse, frames, snapshot, api, files, layer, recipe, egress, service
];

/// Without a name, the program lists the targets and ends.
static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|target| target.name == name);
    found.unwrap_or_else(|| {
        let names = Vec::from_iter(TARGETS.iter().map(|target| target.name)).join(" ");
        if name.is_empty() {
            println!("{names}");
            process::exit(0);
        }
        eprintln!("keiki: there is no fuzz target {name:?}; choose one of: {names}");
        process::exit(2)
    })
});

/// Writes the target's seeds to the directory `FUZZ_CORPUS`.
fn sow() {
    let seeds = (CHOSEN.seeds)();
    if let Some(corpus) = env::var_os("FUZZ_CORPUS") {
        for (number, seed) in seeds.iter().enumerate() {
            fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
        }
    }
}

#[cfg(all(feature = "libfuzzer", not(test)))]
libfuzzer_sys::fuzz_target!(init: sow(), |input: &[u8]| (CHOSEN.run)(input));

/// Without libFuzzer, it runs the files that it is given.
#[cfg(any(test, not(feature = "libfuzzer")))]
fn main() {
    sow();
    for path in env::args_os().skip(1) {
        (CHOSEN.run)(&fs::read(path).unwrap());
    }
}

#[test]
fn every_seed_passes_whole_and_cut_short() {
    for target in TARGETS {
        for seed in (target.seeds)() {
            (target.run)(&seed);
            (target.run)(&seed[..seed.len() / 2]);
        }
        (target.run)(&[]);
    }
}

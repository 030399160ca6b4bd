//! Seeded trees with the names and contents that break patches.

use fastrand::Rng;
use keiki_patch::Kind;

use crate::tree::Tree;

const NAMES: &[&[u8]] = &[
    b"a",
    b"b",
    b"a.txt",
    b"a b",
    b"x b",
    b" lead",
    b"trail ",
    b" ",
    b"new\nline",
    b"\n",
    b"tab\t",
    b"cr\r",
    b"\"quoted\"",
    b"back\\slash",
    b"caf\xe9",
    b"caf\xc3\xa9",
    b"\x01\x07\x08\x0b\x0c\x7f",
    b"-",
    b"--- a",
    b"dev",
    b"null",
    b"...",
    b"*",
    b"c:",
    b".gitx",
    b"x 2020-01-01 00:00:00 +0000",
    &[b'n'; 255],
];

const LINES: &[&[u8]] = &[
    b"one\n",
    b"two\n",
    b"three\n",
    b"}\n",
    b"\n",
    b"\r\n",
    b"one\r\n",
    b"lone\r",
    b"caf\xe9\n",
    b"blank at the end \t\n",
    b"-- a/x\n",
    b"++ b/x\n",
    b"@@ -1 +1 @@\n",
    b"diff --git a/x b/x\n",
    b"\\ No newline at end of file\n",
    b"\xef\xbb\xbf",
    b"unfinished",
    b"GIT binary patch\n",
];

/// The seeds to run. `KEIKI_PATCH_SEEDS` asks for a longer run.
pub(crate) fn seeds(default: u64) -> impl Iterator<Item = Rng> {
    let count = std::env::var("KEIKI_PATCH_SEEDS").map_or(default, |count| count.parse().unwrap());
    (0..count)
        .inspect(|seed| println!("seed {seed}"))
        .map(Rng::with_seed)
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

/// Up to `most` of `pieces`, joined.
pub(crate) fn join(rng: &mut Rng, pieces: &[&[u8]], most: usize, separator: &[u8]) -> Vec<u8> {
    let chosen: Vec<_> = (0..rng.usize(1..=most))
        .map(|_| pick(rng, pieces))
        .collect();
    chosen.join(separator)
}

/// Adds a file, and removes those that are above or beneath it.
pub(crate) fn place(tree: &mut Tree, path: Vec<u8>, file: (Kind, Vec<u8>)) {
    let beneath = |low: &[u8], high: &[u8]| low.starts_with(&[high, b"/"].concat());
    tree.retain(|other, _| !beneath(other, &path) && !beneath(&path, other));
    tree.insert(path, file);
}

fn path(rng: &mut Rng) -> Vec<u8> {
    if rng.u8(..8) > 0 {
        return join(rng, NAMES, 3, b"/");
    }
    (0..4)
        .map(|_| rng.u8(1..))
        .map(|byte| if b"/.".contains(&byte) { b' ' } else { byte })
        .collect()
}

fn file(rng: &mut Rng) -> (Kind, Vec<u8>) {
    let kind = pick(rng, &[Kind::File, Kind::File, Kind::Executable]);
    match rng.u8(..10) {
        0 => (kind, Vec::new()),
        1 => (
            Kind::Link,
            [b"to-", &path(rng)[..]]
                .concat()
                .into_iter()
                .take(200)
                .collect(),
        ),
        2 => (
            Kind::Link,
            pick(rng, &[&b"../up"[..], b"missing\n"]).to_vec(),
        ),
        3 => (
            kind,
            (0..rng.usize(..300))
                .map(|_| rng.u8(..))
                .chain([0])
                .collect(),
        ),
        4 => (kind, join(rng, LINES, 2, b"")),
        5 => (kind, join(rng, &LINES[..2], 60, b"")),
        _ => (kind, join(rng, LINES, 60, b"")),
    }
}

fn edit(rng: &mut Rng, content: &mut Vec<u8>) {
    for _ in 0..rng.u8(1..5) {
        let start = rng.usize(..=content.len());
        let start = pick(rng, &[0, start, start, start, content.len()]);
        let end = content.len().min(start + rng.usize(..12));
        let insert: &[u8] = match rng.u8(..20) {
            0 => b"\0",
            1..6 => b"",
            _ => pick(rng, LINES),
        };
        content.splice(start..end, insert.iter().copied());
    }
}

/// A tree, and the same after some changes.
pub(crate) fn trees(rng: &mut Rng) -> (Tree, Tree) {
    let mut before = Tree::new();
    for _ in 0..24 {
        place(&mut before, path(rng), file(rng));
    }
    let mut after = before.clone();
    for _ in 0..30 {
        let Some((old, (kind, mut content))) = rng.choice(after.clone()) else {
            break;
        };
        let top = old.split(|&byte| byte == b'/').next().unwrap().to_vec();
        let moved = [path(rng), [&old[..], b"/a"].concat(), top.clone()];
        let moved = moved[rng.usize(..3)].clone();
        match rng.u8(..12) {
            0 => drop(after.remove(&old)),
            1 => place(&mut after, old, file(rng)),
            2 | 3 => place(&mut after, moved, file(rng)),
            4 => place(&mut after, moved, (kind, content)),
            5 | 6 => {
                after.remove(&old);
                place(&mut after, moved, (kind, content));
            }
            7 => {
                let (directory, renamed) = ([&top[..], b"/"].concat(), pick(rng, NAMES));
                let inside: Vec<_> = after
                    .extract_if(.., |path, _| path.starts_with(&directory))
                    .collect();
                for (path, file) in inside {
                    place(&mut after, [renamed, &path[top.len()..]].concat(), file);
                }
            }
            8 => place(
                &mut after,
                old,
                (pick(rng, &[Kind::File, Kind::Executable]), content),
            ),
            _ if kind == Kind::Link => place(&mut after, old, (kind, b"elsewhere".to_vec())),
            _ => {
                edit(rng, &mut content);
                place(&mut after, old, (kind, content));
            }
        }
    }
    (before, after)
}

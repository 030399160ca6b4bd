//! The files that the host reads in a workspace: those with secrets, git's index, and ignore files
//! on the way to a patch. The first byte says which the rest is.

use std::collections::BTreeMap;
use std::io::{self, Read};

use keiki_masks::{Format, Masks, is_staged};
use keiki_patch::{Change, Kind, Options, Side, Trees, write_patch};

/// With a byte for the format.
const SECRETS: u8 = 0;
const INDEX: u8 = 1;
/// A mask, an exemption and a path, with NULs between them.
const PATTERNS: u8 = 2;
/// Paths and their new contents, with NULs between them.
const TREE: u8 = 3;

const FORMATS: [(Format, &str); 6] = [
    (
        Format::Env,
        "# note\nexport API_KEY='a\nb' # c\nURL=\"x://u:p@h/?token=${Y:-z}\"\r\nDEBUG=1\n",
    ),
    (Format::Npmrc, "; note\n//h/:_authToken=abc\nfund=false\n"),
    (Format::Pypirc, "[a]\nusername = u\npassword: p\n  more\n"),
    (
        Format::Netrc,
        "machine h login u password \"p q\"\nmacdef m\nx\n\ndefault account a\n",
    ),
    (Format::GitCredentials, "https://u:p@h/r\n"),
    (
        Format::GitConfig,
        "[remote \"o\"]\n\turl = https://u:p@h/r\n[http]\nextraheader = \"A: b\\\n c\" ; d\n",
    ),
];

pub(crate) fn run(input: &[u8]) {
    match input {
        [SECRETS, format, text @ ..] => {
            let (format, _) = FORMATS[usize::from(*format) % FORMATS.len()];
            let masked = format.mask(text);
            assert_eq!(format.mask(&masked), masked);
        }
        [INDEX, index @ ..] => drop(is_staged(index, b".env", b"")),
        [PATTERNS, rest @ ..] => judge(&String::from_utf8_lossy(rest)),
        [TREE, rest @ ..] => {
            let mut parts = rest.split(|byte| *byte == 0);
            let files = std::iter::from_fn(|| parts.next().zip(parts.next()));
            let mut tree = Tree(files.collect());
            let _ = write_patch(&mut tree, &Options::default(), &mut io::sink());
        }
        _ => {}
    }
}

fn judge(text: &str) {
    let (mut masks, mut parts) = (Masks::stock(), text.split('\0'));
    let [added, exempt, path] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let _ = (masks.add(added), masks.exempt(exempt));
    let path = Vec::from_iter(path.split('/').map(str::as_bytes));
    masks.anchors(&path);
    // The server skips the rules for a name that cannot match.
    if let Some((name, parent)) = path.split_last()
        && masks.rule(parent, true).is_none()
        && !masks.may_match(name)
    {
        assert_eq!([true, false].map(|it| masks.rule(&path, it)), [None; 2]);
    }
}

/// The guest's files. The host has those whose names end in a tilde, with [`BEFORE`] in them.
struct Tree<'a>(BTreeMap<&'a [u8], &'a [u8]>);

const BEFORE: &[u8] = b"a\nb\nc\nd\ne\nf\ng\nh\ni";

impl Trees for Tree<'_> {
    fn changes(&mut self) -> io::Result<Vec<Change>> {
        let change = |path: &&[u8]| Change {
            path: path.to_vec(),
            before: path.ends_with(b"~").then_some(Kind::File),
            after: Some(Kind::File),
        };
        Ok(self.0.keys().map(change).collect())
    }

    fn read(&mut self, side: Side, path: &[u8]) -> io::Result<Option<(u64, Box<dyn Read + '_>)>> {
        let bytes = match side {
            Side::Before => path.ends_with(b"~").then_some(BEFORE),
            Side::After => self.0.get(path).copied(),
        };
        Ok(bytes.map(|it| (it.len() as u64, Box::new(it) as _)))
    }
}

/// One that stages an empty `.env`, and has no checksum.
fn index(version: u8) -> Vec<u8> {
    let empty_blob =
        b"\xe6\x9d\xe2\x9b\xb2\xd1\xd6\x43\x4b\x8b\x29\xae\x77\x5a\xd8\xc2\xe4\x8c\x53\x91";
    let name: &[u8] = match version {
        4 => b"\0.env\0",
        _ => b".env\0\0\0\0\0\0",
    };
    let (header, mode) = ([0, 0, 0, version, 0, 0, 0, 1], 0o100_644_u32.to_be_bytes());
    let entry = [&[0; 24], &mode[..], &[0; 12], empty_blob, &[0, 4], name].concat();
    let index = [&b"DIRC"[..], &header, &entry, b"TREE", &[0; 24]].concat();
    assert!(is_staged(&index, b".env", b""));
    [vec![INDEX], index].concat()
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let tree = b".gitignore\0*.o\n!/a/**/[b-d[:digit:]]?.o\nt/\n\\#x\\ \n\0a/x/b1.o\0new\0\
                 t/f\0\0a/.gitignore\0!*\0old~\0a\nc\nz\ni\n";
    let mut seeds = vec![
        index(2),
        index(4),
        [&[PATTERNS], &b"a/**/*.k?y\0b/\0a/b/c.key"[..]].concat(),
        [&[TREE], &tree[..]].concat(),
    ];
    for (number, (_, text)) in (0..).zip(FORMATS) {
        seeds.push([&[SECRETS, number], text.as_bytes()].concat());
    }
    seeds
}

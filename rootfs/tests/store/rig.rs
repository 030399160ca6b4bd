//! A store in a temporary directory, and a reader of its images that shares no code with it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use keiki_rootfs::{Image, LayerId, Limits, Result, Store};
use keiki_toolchain::Job;
use tempfile::TempDir;

use crate::archives::Tar;

pub(crate) fn job() -> Job<'static> {
    Job::unattended()
}

pub(crate) struct Rig {
    pub(crate) store: Store,
    directory: TempDir,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(Limits::default())
    }

    /// In memory, since the store syncs all that it writes.
    pub(crate) fn with(limits: Limits) -> Self {
        let directory = TempDir::new_in("/dev/shm").unwrap();
        let store = Store::new(directory.path().join("store")).with_limits(limits);
        Self { store, directory }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(crate) fn import(&self, mut bytes: &[u8]) -> Result<LayerId> {
        self.store.import(&mut bytes, &job())
    }

    pub(crate) fn try_image(&self, layers: &[Tar]) -> Result<Image> {
        let layers: Result<Vec<_>> = layers.iter().map(|it| self.import(&it.bytes())).collect();
        self.store.compose(&layers?, &job())
    }

    pub(crate) fn image(&self, layers: &[Tar]) -> Image {
        self.try_image(layers).unwrap()
    }

    pub(crate) fn export(&self, layer: &LayerId) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.store.export(layer, &mut bytes, &job()).unwrap();
        bytes
    }

    /// How many things are in one of the store's directories.
    pub(crate) fn count(&self, name: &str) -> usize {
        fs::read_dir(self.store.directory().join(name)).map_or(0, Iterator::count)
    }
}

/// Runs a shell script in `directory`, and returns what it printed.
pub(crate) fn sh(directory: &Path, script: &str, input: &[u8]) -> Vec<u8> {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(directory);
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = piped.stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{script}: {complaint}");
    output.stdout
}

#[derive(Debug, Default)]
pub(crate) struct Inode {
    pub(crate) number: u64,
    pub(crate) mode: u64,
    pub(crate) size: u64,
    /// Its first block, or its device number.
    pub(crate) location: u64,
    pub(crate) owner: (u64, u64),
    pub(crate) mtime: (i64, u64),
    pub(crate) links: u64,
    pub(crate) xattrs: Vec<(u8, String, Vec<u8>)>,
    /// Left empty if it is over a mebibyte.
    pub(crate) data: Vec<u8>,
}

/// An image's pieces, side by side.
pub(crate) struct Disk(Vec<(File, u64)>);

fn number(bytes: &[u8]) -> u64 {
    (bytes.iter().rev()).fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

impl Disk {
    pub(crate) fn of(image: &Image) -> Self {
        let measure = |file: File| {
            let bytes = file.metadata().unwrap().len();
            assert!(bytes > 0 && bytes.is_multiple_of(4096));
            (file, bytes)
        };
        Self(image.open().unwrap().into_iter().map(measure).collect())
    }

    pub(crate) fn read(&self, mut at: u64, size: u64) -> Vec<u8> {
        for (file, bytes) in &self.0 {
            if at < *bytes {
                let mut data = vec![0; size as usize];
                file.read_exact_at(&mut data, at).unwrap();
                return data;
            }
            at -= bytes;
        }
        panic!("past the end of the image");
    }

    fn inode(&self, nid: u64) -> Inode {
        let raw = self.read(nid * 32, 64);
        let field = |at: usize, bytes: usize| number(&raw[at..at + bytes]);
        let mut inode = Inode {
            number: nid,
            mode: field(4, 2),
            size: field(8, 8),
            location: field(16, 4),
            owner: (field(24, 4), field(28, 4)),
            mtime: (field(32, 8) as i64, field(40, 4)),
            links: field(44, 4),
            ..Inode::default()
        };
        let mut at = nid * 32 + 64;
        if field(2, 2) > 0 {
            let end = at + 8 + 4 * field(2, 2);
            at += 12;
            while at < end {
                let entry = self.read(at, 4);
                let (name, value) = (u64::from(entry[0]), number(&entry[2..]));
                let text = String::from_utf8(self.read(at + 4, name)).unwrap();
                (inode.xattrs).push((entry[1], text, self.read(at + 4 + name, value)));
                at = (at + 4 + name + value).next_multiple_of(4);
            }
        }
        let tail = if field(0, 2) == 5 {
            inode.size % 4096
        } else {
            0
        };
        assert!(
            tail == 0 || inode.mode >> 12 != 0o10,
            "DAX needs whole blocks"
        );
        assert!(at % 4096 + tail <= 4096);
        if tail < inode.size && inode.size <= 1 << 20 {
            inode.data = self.read(inode.location * 4096, inode.size - tail);
        }
        if tail > 0 {
            inode.data.extend(self.read(at, tail));
        }
        inode
    }

    /// Every path, escaped, with the root as the empty one.
    pub(crate) fn walk(&self) -> BTreeMap<String, Inode> {
        let root = number(&self.read(1024 + 14, 2));
        let (mut pending, mut all) = (vec![(String::new(), root, root)], BTreeMap::new());
        while let Some((path, nid, parent)) = pending.pop() {
            let inode = self.inode(nid);
            let listing = if inode.mode >> 12 == 4 {
                &inode.data[..]
            } else {
                &[]
            };
            let names = Vec::from_iter(listing.chunks(4096).flat_map(dirents));
            assert!(names.is_sorted_by(|a, b| a.0 < b.0));
            for (name, child) in names {
                match name {
                    b"." => assert_eq!(child, nid),
                    b".." => assert_eq!(child, parent),
                    _ => pending.push((format!("{path}/{}", name.escape_ascii()), child, nid)),
                }
            }
            all.insert(path.trim_start_matches('/').to_owned(), inode);
        }
        all
    }
}

fn dirents(block: &[u8]) -> impl Iterator<Item = (&[u8], u64)> {
    let start = |index: usize| number(&block[index * 12 + 8..][..2]) as usize;
    let count = start(0) / 12;
    (0..count).map(move |index| {
        let end = if index + 1 < count {
            start(index + 1)
        } else {
            block.len()
        };
        let mut name = block[start(index)..end].split(|&byte| byte == 0);
        (name.next().unwrap(), number(&block[index * 12..][..8]))
    })
}

/// The image's paths in a line: `dir/ dir/file=text link->target`.
pub(crate) fn outline(image: &Image) -> String {
    let show = |(path, inode): (String, Inode)| match inode.mode >> 12 {
        0o04 => format!("{path}/"),
        0o12 => format!("{path}->{}", inode.data.escape_ascii()),
        _ => format!("{path}={}", inode.data.escape_ascii()),
    };
    Vec::from_iter(Disk::of(image).walk().into_iter().skip(1).map(show)).join(" ")
}

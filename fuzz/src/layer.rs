//! Archives, through the image store. The input is layers with [`SEPARATOR`] between them.

use std::path::Path;

use keiki_rootfs::{Limits, Store};
use keiki_toolchain::Job;

const SEPARATOR: &[u8] = b"NEXT LAYER";
const BLOCK: usize = 512;
const CHECKSUM: std::ops::Range<usize> = 148..156;

const LIMITS: Limits = Limits {
    entries: 1000,
    table_bytes: 1 << 20,
    bytes: 1 << 20,
};

pub(crate) fn run(mut input: &[u8]) {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::unattended());
    let store = Store::new(directory.path()).with_limits(LIMITS);
    // An exported layer has PAX headers, which count as bytes, where the input may have had none.
    let roomy = Store::new(directory.path());
    let mut layers = Vec::new();
    while !input.is_empty() && layers.len() < 4 {
        let end = input
            .windows(SEPARATOR.len())
            .position(|it| it == SEPARATOR);
        let (archive, rest) = input.split_at(end.unwrap_or(input.len()));
        input = rest.get(SEPARATOR.len()..).unwrap_or_default();
        let Ok(layer) = store.import_verified(&mut &*with_checksums(archive), &job) else {
            return;
        };
        let mut exported = Vec::new();
        store.export(&layer, &mut exported, &job).unwrap();
        assert_eq!(roomy.import(&mut &*exported, &job).unwrap(), layer);
        layers.push(layer);
    }
    if let Ok(image) = store.compose(&layers, &job) {
        let pieces = image.open().unwrap().into_iter();
        let lengths = Vec::from_iter(pieces.map(|piece| piece.metadata().unwrap().len()));
        assert!(lengths.iter().all(|bytes| bytes.is_multiple_of(4096)));
        assert_eq!(lengths.iter().sum::<u64>(), image.bytes());
        image
            .tree()
            .unwrap()
            .read(Path::new("l/f"), LIMITS.bytes)
            .unwrap();
    }
}

/// Fills in the checksum of each block that has spaces for one.
fn with_checksums(archive: &[u8]) -> Vec<u8> {
    let mut archive = archive.to_vec();
    for block in archive.chunks_exact_mut(BLOCK) {
        if block[CHECKSUM] == [b' '; 8] {
            let sum: u32 = block.iter().copied().map(u32::from).sum();
            block[CHECKSUM].copy_from_slice(format!("{sum:07o}\0").as_bytes());
        }
    }
    archive
}

fn entry(kind: u8, name: &str, link: &str, data: &str) -> Vec<u8> {
    let mut bytes = vec![0; BLOCK + data.len().next_multiple_of(BLOCK)];
    let size = format!("{:011o}", data.len());
    let fields = [
        (0, name),
        (100, "644"),
        (124, &size),
        (148, "        "),
        (157, link),
    ];
    for (at, text) in fields.into_iter().chain([(257, "ustar"), (BLOCK, data)]) {
        bytes[at..at + text.len()].copy_from_slice(text.as_bytes());
    }
    bytes[156] = kind;
    bytes
}

fn pax(records: &[&str]) -> Vec<u8> {
    let record = |text: &&str| format!("{:03} {text}\n", text.len() + 5);
    entry(
        b'x',
        "",
        "",
        &records.iter().map(record).collect::<String>(),
    )
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let file = |name: &str, data: &str| entry(b'0', name, "", data);
    let merged = [
        entry(b'5', "d/", "", ""),
        file("d/f", "text"),
        entry(b'2', "l", "../d", ""),
        entry(b'3', "c", "", ""),
        SEPARATOR.to_vec(),
        entry(b'1', "h", "l/f", ""),
        file("l/.wh.f", ""),
        file("d/.wh..wh..opq", ""),
        vec![0; 2 * BLOCK],
    ];
    let acl = "SCHILY.acl.access=user::rw-,user:a:r--:7,group::r--,mask::r--,other::---";
    let extended = [
        pax(&["mtime=-1.5", "uid=70000", "SCHILY.xattr.user.a%3D=b", acl]),
        entry(b'L', "", "", "l/f"),
        file("short", "text"),
    ];
    let sparse = [
        pax(&["GNU.sparse.size=9000", "GNU.sparse.map=1,1,8200,1"]),
        file("a", "xy"),
        pax(&[
            "GNU.sparse.major=1",
            "GNU.sparse.realsize=9",
            "GNU.sparse.name=b",
        ]),
        file("c", &format!("{:\0<BLOCK$}x", "1\n8\n1\n")),
        entry(b'S', "d", "", ""),
    ];
    // One stored block each, so that the archive in them can still be changed.
    let plain = file("f", "");
    let zstd = [
        &b"\x28\xb5\x2f\xfd\0\0\x01\x10\0"[..],
        &with_checksums(&plain),
    ]
    .concat();
    let gzip = [
        &b"\x1f\x8b\x08\0\0\0\0\0\0\0\x01\0\x02\xff\xfd"[..],
        &with_checksums(&plain),
    ]
    .concat();
    let xz =
        b"\xfd7zXZ\0\0\0\xff\x12\xd9\x41\0\0\0\0\x1c\xdf\x44\x21\x06\x72\x9e\x7a\x01\0\0\0\0\0YZ";
    let bzip2 = b"BZh1\x17\x72\x45\x38\x50\x90\0\0\0\0";
    vec![
        merged.concat(),
        extended.concat(),
        sparse.concat(),
        zstd,
        gzip,
        xz.to_vec(),
        bzip2.to_vec(),
    ]
}

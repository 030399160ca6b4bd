//! Archives that are unsound or past a limit.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering};

use keiki_rootfs::{Error, Limits, MAX_LAYERS};
use keiki_toolchain::Job;
use tar::EntryType;

use crate::archives::{Tar, header, tar};
use crate::rig::{Rig, job, sh};

const SMALL: Limits = Limits {
    entries: 10,
    table_bytes: 1000,
    bytes: 16 << 10,
};

/// A reader that is a function.
struct Reader<F>(F);

impl<F: FnMut(&mut [u8]) -> io::Result<usize>> Read for Reader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0(buffer)
    }
}

#[track_caller]
fn assert_refused(rig: &Rig, layers: &[Tar], reason: &str) {
    let message = rig.try_image(layers).unwrap_err().to_string();
    assert!(message.contains(reason) && message.len() < 600, "{message}");
    assert_eq!([rig.count("images"), rig.count("tmp")], [0, 0]);
}

#[test]
fn an_archive_that_is_cut_anywhere_is_an_error_and_leaves_nothing() {
    let rig = Rig::new();
    let whole = tar()
        .file("a", "1")
        .sparse("b", 9, "2")
        .dir("c", 0o755)
        .bytes();
    for cut in (0..whole.len()).step_by(128).chain([whole.len() - 1]) {
        let error = rig.import(&whole[..cut]).unwrap_err();
        assert!(matches!(error, Error::Truncated), "{cut}: {error}");
    }
    assert_eq!([rig.count("layers"), rig.count("tmp")], [0, 0]);
}

#[test]
fn a_verified_archive_may_lack_its_end_but_not_its_contents() {
    let (rig, whole) = (Rig::new(), tar().file("a", "text").bytes());
    let import = |cut: usize| rig.store.import_verified(&mut &whole[..cut], &job());
    for cut in [516, 1024, 1536] {
        assert_eq!(import(cut).unwrap(), rig.import(&whole).unwrap());
    }
    assert!(matches!(
        [import(100), import(515)],
        [Err(Error::Truncated), Err(Error::Truncated)]
    ));
}

#[test]
fn a_reader_that_fails_at_its_very_end_leaves_nothing() {
    let (rig, plain) = (Rig::new(), tar().file("a", "1").bytes());
    for program in ["cat", "gzip", "zstd", "xz -0", "bzip2 -1"] {
        let bytes = sh(&rig.path(""), program, &plain);
        let mismatch = Reader(|_: &mut [u8]| Err(io::Error::other("wrong digest")));
        let result = rig.store.import(&mut bytes.chain(mismatch), &job());
        assert!(matches!(result, Err(Error::Read(it)) if it.to_string() == "wrong digest"));
    }
    assert_eq!([rig.count("layers"), rig.count("tmp")], [0, 0]);
}

#[test]
fn a_cancelled_import_stops_and_leaves_nothing() {
    let (rig, cancel) = (Rig::new(), AtomicBool::new(false));
    let start = tar().entry(header(EntryType::Regular, 0, 100 << 30), b"f", b"", b"");
    let endless = Reader(|buffer: &mut [u8]| {
        assert!(!cancel.swap(true, Ordering::Relaxed));
        Ok(buffer.len())
    });
    let result = (rig.store).import(&mut start.0.chain(endless), &Job::new(&cancel, &|_| {}));
    assert_eq!(result.unwrap_err().to_string(), "the build was cancelled");
    assert_eq!([rig.count("layers"), rig.count("tmp")], [0, 0]);
}

#[test]
fn a_huge_size_is_refused_from_its_header() {
    let rig = Rig::new();
    let claim =
        |kind, name: &str, size| tar().entry(header(kind, 0, size), name.as_bytes(), b"", b"");
    for (layer, reason) in [
        (
            claim(EntryType::Regular, "f", 129 << 30),
            "137438953472 unpacked bytes",
        ),
        (claim(EntryType::Regular, "f", u64::MAX), "unpacked bytes"),
        (
            claim(EntryType::Regular, ".wh.f", u64::MAX),
            "unpacked bytes",
        ),
        (tar().sparse("f", u64::MAX, "x"), "unpacked bytes"),
        (claim(EntryType::XHeader, "x", 1 << 40), "a PAX header"),
        (
            claim(EntryType::GNULongName, "x", (1 << 20) + 1),
            "a long name",
        ),
    ] {
        assert_refused(&rig, &[layer], reason);
    }
}

#[test]
fn an_entry_that_no_image_could_hold_is_refused_by_name() {
    let rig = Rig::new();
    let xattrs = |sizes: [usize; 3]| {
        let [a, b, c] = sizes.map(|it| vec![1; it]);
        let names = [
            "SCHILY.xattr.user.a",
            "SCHILY.xattr.user.b",
            "SCHILY.xattr.user.c",
        ];
        tar()
            .pax(&Vec::from_iter(names.into_iter().zip([&*a, &b, &c])))
            .file("f", "")
    };
    let sparse = |map: &[u8]| tar().pax(&[("GNU.sparse.size", b"9"), ("GNU.sparse.map", map)]);
    let deep = "d/".repeat(200);
    for (layer, reason) in [
        (tar().file("n".repeat(256), ""), "more than 255 bytes"),
        (
            tar().file(format!("{}/", "n".repeat(99)).repeat(41) + "f", ""),
            "longer than 4095",
        ),
        (tar().file("d/".repeat(256) + "f", ""), "256 names deep"),
        (
            tar().symlink("l", &deep).file(format!("l/{deep}f"), ""),
            "256 names deep",
        ),
        (
            tar().symlink("l", &"n".repeat(256)).file("l/f", ""),
            "too long a name",
        ),
        (tar().symlink("l", "l").file("l/f", ""), "loop"),
        (
            tar().symlink("l\x1b", ""),
            "\"l\\u{1b}\" cannot be part of an image: its target",
        ),
        (tar().pax(&[("path", b"a\0b")]).file("f", ""), "has a NUL"),
        (tar().file("..", "x"), "the root must be a directory"),
        (tar().file("d/.wh...", ""), "whiteout of no name"),
        (tar().link("l", "missing"), "hard link to \"missing\""),
        (tar().dir("d", 0o755).link("d/l", "d"), "which is no file"),
        (
            tar().special("c", EntryType::Char, 4096, 0),
            "device number",
        ),
        (
            tar().special("m", EntryType::new(b'M'), 0, 0),
            "'M', is unknown",
        ),
        (
            tar().pax(&[("uid", b"4294967296")]).file("f", ""),
            "out of range",
        ),
        (xattrs([65_536, 0, 0]), "65535 in its value"),
        (xattrs([65_535, 65_535, 0]), "more than 131072 bytes"),
        (sparse(b"5,1,0,1").file("f", "xx"), "map is garbled"),
        (sparse(b"8,2").file("f", "xx"), "map is garbled"),
        (
            (0..9).fold(tar(), |it, _| it.pax(&[])).file("f", ""),
            "too many extension",
        ),
        (Tar(b"<html>".repeat(200)), "not a sound tar file"),
        (
            Tar([&[0; 512], &tar().file("f", "").0[..]].concat()),
            "blank",
        ),
    ] {
        assert_refused(&rig, &[layer], reason);
    }
    rig.image(&[xattrs([65_535, 65_000, 0]).file("d/".repeat(255) + "f", "")]);
}

#[test]
fn the_limits_hold_for_a_layer_and_for_an_image() {
    let rig = Rig::with(SMALL);
    let dirs = |count, bytes| (0..count).fold(tar(), |it, _| it.dir(&"d".repeat(bytes), 0o755));
    let files = |count| (0..count).fold(tar(), |it, _| it.file("f", "x"));
    assert_refused(
        &rig,
        &[dirs(11, 1)],
        "the layer is over keiki's limit of 10 entries",
    );
    assert_refused(
        &rig,
        &[dirs(6, 1), dirs(5, 1)],
        "the image is over keiki's limit of 10",
    );
    assert_refused(&rig, &[tar().file("d/".repeat(10) + "f", "")], "10 entries");
    assert_refused(&rig, &[dirs(5, 201)], "1000 bytes of names");
    assert_refused(&rig, &[files(5)], "16384 unpacked bytes");
    assert_refused(&rig, &vec![tar(); MAX_LAYERS + 1], "127 layers");
    rig.image(&[dirs(6, 1), files(4)]);
    rig.image(&vec![tar(); MAX_LAYERS]);
}

#[test]
fn endless_padding_is_refused() {
    let zeros = &mut std::fs::File::open("/dev/zero").unwrap();
    let error = Rig::new().store.import(zeros, &job()).unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("the padding after the archive is over")
    );
}

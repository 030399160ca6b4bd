//! Archives in and out, and EROFS out, against other programs.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::archives::{ACL, tar, tricky};
use crate::rig::{Disk, Rig, job, outline, sh};

#[test]
fn owners_modes_times_attributes_links_and_devices_are_kept() {
    let all = Disk::of(&Rig::new().image(&[tricky()])).walk();
    let su = &all["bin/su"];
    assert_eq!((su.mode, su.owner), (0o106_755, (3_000_000, 70_000)));
    assert_eq!(su.mtime, (1_700_000_000, 123_456_789));
    assert_eq!((su.links, su.number), (2, all["bin/sudo"].number));
    assert_eq!(su.data, b"su".repeat(3000));
    let xattr = |namespace, name: &str, value: &[u8]| (namespace, name.to_owned(), value.to_vec());
    let xattrs = [
        xattr(6, "s", &[7; 9000]),
        xattr(4, "t", b"t"),
        xattr(1, "a=b", b"line\n\0\xff"),
        xattr(1, "empty", b""),
    ];
    assert_eq!(su.xattrs, xattrs);
    assert_eq!(all["acl"].xattrs, [xattr(2, "", ACL)]);
    assert_eq!(all["acl"].mtime, (-2, 750_000_000));
    assert_eq!(all[""].mode, 0o40751);
    assert_eq!(all["caf\\xe9\\n"].data, b"latin");
    assert_eq!(all[str::from_utf8(&all["far"].data).unwrap()].data, b"long");
    assert_eq!(all["farthest"].data, b"x/".repeat(2047));
    assert_eq!(all["holes"].data, [&[0; 99_997][..], b"end"].concat());
    assert_eq!(
        ["dev/big", "dev/disk", "dev/pipe"].map(|it| (all[it].mode, all[it].location)),
        [(0o20640, 0x111f_ff70), (0o60640, 0x801), (0o10640, 0)]
    );
    assert!(!all.contains_key("dev/whiteout"));
}

#[test]
fn a_file_may_be_over_four_gibibytes() {
    let rig = Rig::new();
    let image = rig.image(&[tar().sparse("big", 5 << 30, "end").file("next", "after")]);
    let disk = Disk::of(&image);
    let all = disk.walk();
    assert_eq!(
        (all["big"].size, &*all["next"].data),
        (5 << 30, &b"after"[..])
    );
    assert_eq!(
        disk.read(all["big"].location * 4096 + (5 << 30) - 4, 4),
        b"\0end"
    );
}

/// Saved guests and pushed templates depend on these. If they change, so must a version.
#[test]
fn ids_and_heads_are_the_same_everywhere() {
    let rig = Rig::new();
    let image = rig.image(&[tricky()]);
    let head = keiki_toolchain::sha256_file(&image.files()[1]).unwrap();
    let sums = [image.layers()[0].to_string(), image.id().to_string(), head];
    assert_eq!(
        sums.map(|it| it[..16].to_owned()),
        ["53b4a6f48990a858", "077f109530b578db", "380d5d155756960d"]
    );
}

#[test]
fn an_exported_layer_is_imported_under_the_same_id_and_tar_reads_it() {
    let (rig, other) = (Rig::new(), Rig::new());
    let layer = rig.import(&tricky().bytes()).unwrap();
    let exported = rig.export(&layer);
    assert_eq!(other.import(&exported).unwrap(), layer);
    assert_eq!(other.export(&layer), exported);

    let list = |bytes: &[u8]| sh(&rig.path(""), "tar --list", bytes);
    assert_eq!(list(&exported), list(&tricky().bytes()));
    let describe = "tar -tv --utc --full-time bin/su | tr -s ' '";
    let listing = sh(&rig.path(""), describe, &exported);
    let expected = "-rwsr-sr-x 3000000/70000 6000 2023-11-14 22:13:20.123456789 bin/su\n";
    assert_eq!(String::from_utf8(listing).unwrap(), expected);
}

#[test]
fn compression_changes_nothing_even_in_several_members() {
    let (rig, plain) = (Rig::new(), tricky().bytes());
    let layer = rig.import(&plain).unwrap();
    for program in ["gzip", "zstd", "xz -0", "bzip2 -1"] {
        let halves = [&plain[..700], &plain[700..]].map(|it| sh(&rig.path(""), program, it));
        let whole = halves.concat();
        assert_eq!(rig.import(&whole).unwrap(), layer, "{program}");
        for cut in [9, halves[0].len(), whole.len() - 1] {
            assert!(rig.import(&whole[..cut]).is_err(), "{program} {cut}");
        }
        let mut damaged = whole.clone();
        damaged[whole.len() - 2] ^= 1;
        assert!(rig.import(&damaged).is_err(), "{program}");
    }
    let skippable = b"\x50\x2a\x4d\x18\x02\0\0\0..";
    let frames = [skippable, &sh(&rig.path(""), "zstd", &plain)[..], skippable].concat();
    assert_eq!(rig.import(&frames).unwrap(), layer);
    assert_eq!(
        outline(&rig.image(&[tar().file("BZh9", "plain")])),
        "BZh9=plain"
    );
}

#[test]
fn every_format_of_gnu_tar_gives_the_same_files() {
    let rig = Rig::new();
    let name = format!("{}/{}", "d".repeat(90), "f".repeat(90));
    let path = rig.path("in").join(&name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let file = fs::File::create(&path).unwrap();
    // More extents than the old format's header and its first extra block hold.
    for extent in 1..40 {
        file.write_all_at(b"data", extent * 12_289).unwrap();
    }
    file.set_len(600_000).unwrap();
    for format in [
        "ustar",
        "gnu --sparse",
        "pax --sparse-version=0.0",
        "pax --sparse-version=0.1",
        "pax --sparse-version=1.0",
    ] {
        let archive = sh(&rig.path("in"), &format!("tar -c --format={format} ."), b"");
        assert_eq!(archive.len() < 600_000, format.contains("sparse"));
        let layer = rig.import(&archive).unwrap();
        let tree = rig.store.compose(&[layer], &job()).unwrap().tree().unwrap();
        let contents = tree.read(Path::new(&name), 1 << 20).unwrap().unwrap();
        assert!(contents == fs::read(&path).unwrap(), "{format}");
    }
}

#[test]
fn fsck_accepts_flat_images_and_extracts_the_same_tree() {
    let rig = Rig::new();
    let mut crowd = tar();
    for number in 0..3000 {
        crowd = crowd.file(format!("crowd/{number}{}", "+".repeat(number % 250)), "");
    }
    // Directories and links on both sides of each size at which they stop fitting in a block.
    for bytes in (4020..4040).chain([4095]) {
        crowd = crowd.symlink(&format!("links/{bytes}"), &"l".repeat(bytes));
    }
    for last in 1..=130 {
        for (first, bytes) in ('a'..'p').map(|it| (it, 252)).chain([('z', last)]) {
            crowd = crowd.file(
                format!("full/{last}/{}", first.to_string().repeat(bytes)),
                "",
            );
        }
    }
    let upper = tar().file(".wh.dev", "").file("bin/new", "from above");
    for (layers, checks) in [
        (vec![], "--extract"),
        (vec![tricky()], "--extract"),
        (vec![tricky(), crowd, upper], "--extract=out --no-preserve"),
    ] {
        let image = rig.image(&layers);
        let flat = image.flat(&job()).unwrap();
        let pieces = image.files().into_iter().skip(1);
        let mut joined = Vec::from_iter(pieces.map(|it| fs::read(it).unwrap())).concat();
        joined.extend(vec![0; joined.len().wrapping_neg() % (2 << 20)]);
        assert!(fs::read(&flat).unwrap() == joined);
        // Some versions report a fault and still succeed.
        let fsck = format!("PATH=$PATH:/usr/sbin fsck.erofs {checks} {flat:?} 2>&1");
        assert_eq!(
            String::from_utf8(sh(&rig.path(""), &fsck, b"")).unwrap(),
            ""
        );
        if layers.len() > 1 {
            let copy = image.extract(Path::new("/"), &job()).unwrap();
            assert_eq!(fs::read_dir(copy.join("crowd")).unwrap().count(), 3000);
            sh(
                &rig.path(""),
                &format!("diff -r --no-dereference out {copy:?} >&2"),
                b"",
            );
            assert!(Disk::of(&image).walk().len() > 5000);
        }
    }
}

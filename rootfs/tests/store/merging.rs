//! What tree layers come to.

use std::path::Path;

use keiki_rootfs::Kind;
use tar::EntryType;

use crate::archives::{Tar, tar};
use crate::rig::{Disk, Rig, job, outline};

fn merged(layers: &[Tar]) -> String {
    outline(&Rig::new().image(layers))
}

#[test]
fn layers_add_delete_add_again_and_make_a_directory_opaque() {
    let layers = [
        tar().file("a", "1").file("d/old", "1").file("e/s/f", "1"),
        tar().file(".wh.a", "").file("e/.wh.s", ""),
        tar()
            .file("a", "3")
            .file("d/new", "3")
            .file("d/.wh..wh..opq", ""),
    ];
    assert_eq!(merged(&[]), "");
    assert_eq!(merged(&layers[..2]), "d/ d/old=1 e/");
    assert_eq!(merged(&layers), "a=3 d/ d/new=3 e/");
}

#[test]
fn a_whiteout_spares_its_own_layer() {
    let upper = tar().file("d/new", "2").file(".wh.d", "");
    assert_eq!(merged(&[tar().file("d/old", "1"), upper]), "d/ d/new=2");
}

#[test]
fn a_directory_becomes_a_file_and_then_an_empty_directory() {
    let layers = [
        tar().file("d/f", "1"),
        tar().file("d", "2"),
        tar().dir("d", 0o755),
    ];
    assert_eq!(merged(&layers[..2]), "d=2");
    assert_eq!(merged(&layers), "d/");
}

#[test]
fn an_implied_directory_keeps_the_attributes_that_it_had() {
    let layers = [tar().dir("tmp", 0o1777), tar().file("tmp/new/f", "")];
    let all = Disk::of(&Rig::new().image(&layers)).walk();
    assert_eq!([all["tmp"].mode, all["tmp/new"].mode], [0o41777, 0o40755]);
    assert_eq!(["", "tmp", "tmp/new"].map(|it| all[it].links), [3, 3, 2]);
}

#[test]
fn hard_links_outlive_changes_to_their_other_names() {
    let layers = [
        tar().file("a", "1").link("b", "a").link("c", "a"),
        tar().link("d", "a").file("b", "2").file(".wh.a", ""),
    ];
    let rig = Rig::new();
    let image = rig.image(&layers);
    assert_eq!(outline(&image), "b=2 c=1 d=1");
    let all = Disk::of(&image).walk();
    assert_eq!(all["c"].number, all["d"].number);
    assert_eq!([all["b"].links, all["c"].links], [1, 2]);
}

#[test]
fn no_name_or_link_leads_out_of_the_image() {
    let rig = Rig::new();
    let outside = rig.path("outside");
    std::fs::create_dir(&outside).unwrap();
    std::fs::write(outside.join("keep"), "host").unwrap();
    let image = rig.image(&[
        tar()
            .symlink("abs", outside.to_str().unwrap())
            .symlink("up", "../../../../outside"),
        (tar()
            .file("abs/.wh.keep", "")
            .file("abs/a", "1")
            .file("up/b", "2"))
        .file("../../../../outside/c", "3")
        .file("/d", "4"),
    ]);
    let (tree, copy) = (
        image.tree().unwrap(),
        image.extract(Path::new("/"), &job()).unwrap(),
    );
    assert_eq!(tree.read(&outside.join("a"), 9).unwrap().unwrap(), b"1");
    assert_eq!(tree.kind(Path::new("abs/keep")), None);
    assert!(outline(&image).contains(" d=4 "));
    assert!(copy.join("outside/b").is_file() && copy.join("outside/c").is_file());
    assert_eq!(std::fs::read_dir(&outside).unwrap().count(), 1);
}

#[test]
fn marks_follow_a_link_unless_their_layer_replaces_it() {
    let lower = || {
        tar()
            .file("usr/lib/a", "1")
            .file("usr/lib/b", "1")
            .symlink("lib", "usr/lib")
    };
    assert_eq!(
        merged(&[lower(), tar().file("lib/.wh.a", "")]),
        "lib->usr/lib usr/ usr/lib/ usr/lib/b=1"
    );
    assert_eq!(
        merged(&[
            lower(),
            tar().dir("lib", 0o755).file("lib/.wh..wh..opq", "")
        ]),
        "lib/ usr/ usr/lib/ usr/lib/a=1 usr/lib/b=1"
    );
}

#[test]
fn what_other_union_file_systems_leave_in_a_layer_is_dropped() {
    let upper = tar().special("a", EntryType::Char, 0, 0).link("b", "a");
    let upper = upper
        .dir(".wh..wh.plnk", 0o700)
        .file(".wh..wh.plnk/1.2", "x")
        .file("c", "2");
    assert_eq!(merged(&[tar().file("a", "1"), upper]), "c=2");
}

#[test]
fn a_repeated_layer_applies_again_but_is_mapped_once() {
    let (first, second) = (tar().file("a", "1"), tar().file("a", "2").file("b", "2"));
    let rig = Rig::new();
    let image = rig.image(&[first.clone(), tar(), second, first]);
    assert_eq!(outline(&image), "a=1 b=2");
    assert_eq!((image.layers().len(), image.open().unwrap().len()), (4, 3));
    assert_eq!(image.bytes(), 4 * 4096);
}

#[test]
fn an_image_with_no_shell_can_be_asked_for_its_users_and_programs() {
    let layer = tar()
        .file("usr/etc/passwd", "app:x:70000:70000::/srv:")
        .symlink("etc", "/usr/etc")
        .file_with("lib/ld-musl-x86_64.so.1", 0o755, b"musl")
        .symlink("opt/bin/app", "../../lib/ld-musl-x86_64.so.1")
        .special("pipe", EntryType::Fifo, 0, 0)
        .symlink("loop", "loop")
        .dir("srv", 0o755);
    let tree = Rig::new().image(&[layer]).tree().unwrap();
    let kinds = [
        "/opt/bin/app",
        "etc/../../srv",
        "pipe",
        "/bin/sh",
        "loop",
        "pipe/x",
    ];
    assert_eq!(
        kinds.map(|it| tree.kind(Path::new(it))),
        [
            Some(Kind::File),
            Some(Kind::Directory),
            Some(Kind::Other),
            None,
            None,
            None
        ]
    );
    let empty = ["/srv", "/missing", "/etc"].map(|it| tree.is_empty(Path::new(it)));
    assert_eq!(empty, [true, true, false]);
    let read = |path, most| tree.read(Path::new(path), most);
    assert!(
        read("/etc/passwd", 24)
            .unwrap()
            .unwrap()
            .starts_with(b"app:")
    );
    assert_eq!(read("/etc", 24).unwrap(), None);
    assert_eq!(
        read("/etc/passwd", 23).unwrap_err().to_string(),
        "the image's \"/etc/passwd\" is over keiki's limit of 23 bytes"
    );
}

//! Archives in the shapes that Docker and others write, and damaged ones.

use std::fs;
use std::io;

use keiki_oci::Error;
use serde_json::json;
use tar::{EntryType, Header};

use crate::fixture::{Blobs, config_file, digest, fails, gzip, pattern, pull, settings};

#[derive(Default)]
struct Tar(Vec<u8>);

impl Tar {
    fn add(mut self, kind: EntryType, name: &str, target: &str, content: &[u8]) -> Self {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_link_name_literal(target).unwrap();
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_data(&mut header, name, content).unwrap();
        self.0.append(builder.get_mut());
        self
    }

    fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.add(EntryType::Regular, name, "", content.as_ref())
    }

    fn link(self, name: &str, target: &str) -> Self {
        self.add(EntryType::Symlink, name, target, b"")
    }

    /// Adds the config and the `manifest.json` of an image with these layers in these files.
    fn legacy(self, layers: &[&[u8]], files: &[&str]) -> Vec<u8> {
        let config = config_file("amd64", layers);
        let name = format!("{}.json", &digest(config.as_bytes())[7..]);
        let list = json!([{"Config": name, "RepoTags": null, "Layers": files}]);
        self.file(&name, config)
            .file("./manifest.json", list.to_string())
            .0
    }
}

fn pull_archive(content: &[u8], name: &str) -> Result<Vec<Vec<u8>>, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    pull(
        &format!("docker-archive:{}:{name}", file.path().display()),
        &settings(),
    )
}

#[test]
fn a_legacy_archive_may_link_and_gzip_its_layers_and_be_gzipped() {
    let layer = pattern(100_000);
    let archive = Tar::default()
        .link("b/layer.tar", "../a/layer.tar")
        .file("a/layer.tar", &layer)
        .add(EntryType::Link, "c/layer.tar", "a/layer.tar", b"")
        .file("d.tar.gz", gzip(&layer))
        .legacy(
            &[&layer[..]; 4],
            &["a/layer.tar", "b/layer.tar", "c/layer.tar", "d.tar.gz"],
        );
    for archive in [gzip(&archive), archive] {
        assert!(pull_archive(&archive, "").unwrap() == [&layer[..]; 4]);
    }
}

#[test]
fn a_legacy_layer_is_held_to_its_diff_id() {
    for stored in [b"LAYER".to_vec(), gzip(b"LAYER")] {
        let archive = Tar::default().file("l", stored).legacy(&[b"layer"], &["l"]);
        fails(pull_archive(&archive, ""), "is damaged");
    }
}

#[test]
fn no_name_or_link_leads_out_of_an_archive() {
    let outside = tempfile::NamedTempFile::new().unwrap();
    fs::write(&outside, "layer").unwrap();
    let absolute = outside.path().to_str().unwrap();
    let relative = format!("../../..{absolute}");
    for name in [absolute, &relative, "absolute", "relative", "circle"] {
        let links = Tar::default()
            .link("absolute", absolute)
            .link("relative", &relative);
        let archive = links.link("circle", "circle").legacy(&[b"layer"], &[name]);
        fails(pull_archive(&archive, ""), "is missing");
    }
}

#[test]
fn an_image_in_a_newer_docker_archive_is_chosen_by_name() {
    let mut blobs = Blobs::default();
    let entries = ["one", "two"].map(|name| {
        let mut entry = blobs.image("amd64", &[name.as_bytes()]);
        entry["annotations"] = json!({
            "io.containerd.image.name": format!("docker.io/library/{name}:latest"),
            "org.opencontainers.image.ref.name": "latest",
        });
        entry
    });
    let index = blobs.index(&entries);
    let mut archive = Tar::default().file("index.json", blobs.get(&index));
    for (digest, content) in blobs.0 {
        archive = archive.file(&format!("blobs/sha256/{}", &digest[7..]), content);
    }
    for name in ["two", "two:latest", entries[1]["digest"].as_str().unwrap()] {
        assert_eq!(pull_archive(&archive.0, name).unwrap(), [b"two"]);
    }
    let both = "docker.io/library/one:latest, docker.io/library/two:latest";
    for name in ["", "latest", "three"] {
        fails(pull_archive(&archive.0, name), both);
    }
}

#[test]
fn what_is_no_whole_archive_says_so() {
    let whole = Tar::default().file("l", pattern(9000)).legacy(&[], &[]);
    for (content, hint) in [
        (&whole[..5000], "ends too soon"),
        (&gzip(&whole[..5000]), "ends too soon"),
        (&gzip(&whole)[..500], "a damaged one"),
        (&pattern(2000), "no tar file"),
        (b"\xfd7zXZ\0", "compressed with xz"),
        (&Tar::default().file("etc/passwd", "").0, "no index.json"),
        (b"", "no index.json"),
    ] {
        fails(pull_archive(content, ""), hint);
    }
}

#[test]
fn an_archive_past_a_limit_is_refused_from_its_headers() {
    let mut header = Header::new_gnu();
    header.set_size(1 << 40);
    let mut builder = tar::Builder::new(Vec::new());
    builder
        .append_data(&mut header, "huge", io::empty())
        .unwrap();
    fails(
        pull_archive(&gzip(builder.get_ref()), ""),
        "limit of 256 GiB",
    );
    let long_name = Tar::default().file(&"n".repeat(70_000), "").0;
    fails(pull_archive(&long_name, ""), "limit of 64 KiB");
    let many = Tar::default().link("a", "b").0.repeat(65_537);
    fails(pull_archive(&many, ""), "limit of 65536 files");
}

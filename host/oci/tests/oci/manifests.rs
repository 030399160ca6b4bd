//! Indexes, platforms, digests and limits.

use keiki_oci::{Config, Error};
use keiki_toolchain::Job;
use serde_json::{Value, json};

use crate::fixture::{Blobs, MANIFEST, config_file, digest, fails, open, pull, push, settings};
use crate::mock::{Mock, reply};

fn pull_from(blobs: Blobs) -> Result<Vec<Vec<u8>>, Error> {
    pull(&Mock::serving(blobs).image(), &settings())
}

fn for_platform(blobs: &mut Blobs, os: &str, architecture: &str, variant: &str) -> Value {
    let layer = format!("{os} {architecture}{variant}");
    let mut entry = blobs.image(architecture, &[layer.as_bytes()]);
    entry["platform"] = json!({"os": os, "architecture": architecture, "variant": variant});
    entry
}

/// An image whose manifest has been edited.
fn edited(edit: impl FnOnce(&mut Value)) -> Blobs {
    let mut blobs = Blobs::with(b"layer");
    let mut manifest = serde_json::from_slice(&blobs.0["latest"]).unwrap();
    edit(&mut manifest);
    let entry = blobs.add(MANIFEST, manifest.to_string());
    blobs.tag(&entry)
}

#[test]
fn plain_amd64_is_found_in_nested_indexes() {
    let mut blobs = Blobs::default();
    let mut attestation = blobs.image("amd64", &[b"attestation"]);
    attestation["annotations"] = json!({"vnd.docker.reference.type": "attestation-manifest"});
    let arm = for_platform(&mut blobs, "linux", "arm64", "");
    let newer = for_platform(&mut blobs, "linux", "amd64", "v3");
    let plain = for_platform(&mut blobs, "linux", "amd64", "");
    let dead_end = blobs.index(&[arm]);
    let inner = blobs.index(&[newer, plain.clone()]);
    let outer = blobs.index(&[attestation, dead_end, inner]);
    let mock = Mock::serving(blobs.tag(&outer));
    assert_eq!(pull(&mock.image(), &settings()).unwrap(), [b"linux amd64"]);
    let image = open(&mock.image(), &settings(), &Job::unattended()).unwrap();
    assert_eq!(image.digest, plain["digest"]);
    let nulls_as_empty = Config {
        cmd: vec!["sh".into()],
        labels: [("empty".into(), String::new())].into(),
        ..Config::default()
    };
    assert_eq!(image.config, nulls_as_empty);
}

#[test]
fn an_image_for_other_platforms_lists_them() {
    let mut blobs = Blobs::default();
    let entries = [
        ("linux", "arm", "v7"),
        ("unknown", "unknown", ""),
        ("windows", "amd64", ""),
    ];
    let entries = entries.map(|(os, cpu, variant)| for_platform(&mut blobs, os, cpu, variant));
    let index = blobs.index(&entries);
    fails(
        pull_from(blobs.clone().tag(&index)),
        "only for: linux/arm/v7, windows/amd64",
    );
    let single = blobs.image("riscv64", &[]);
    fails(pull_from(blobs.tag(&single)), "only for: linux/riscv64");
}

#[test]
fn an_altered_manifest_or_config_is_refused() {
    let mut blobs = Blobs::default();
    let image = blobs.image("amd64", &[b"layer"]);
    let index = blobs.index(std::slice::from_ref(&image));
    let blobs = blobs.tag(&index);
    let name = |entry: &Value| entry["digest"].as_str().unwrap().to_owned();
    let config = digest(config_file("amd64", &[b"layer"]).as_bytes());
    for altered in [name(&index), name(&image), config] {
        let mut blobs = blobs.clone();
        blobs.0.get_mut(&altered).unwrap()[3] ^= 1;
        let pinned = format!("{}@{}", Mock::serving(blobs).image(), name(&index));
        fails(pull(&pinned, &settings()), &format!("{altered} is damaged"));
    }
    let mock = Mock::start(move |request| {
        blobs
            .answer(request)
            .header("Docker-Content-Digest", digest(b"other"))
    });
    fails(pull(&mock.image(), &settings()), "is damaged");
}

#[test]
fn what_is_no_usable_image_is_named() {
    for (place, value, hint) in [
        ("/schemaVersion", json!(1), "schema 1"),
        ("/config/mediaType", json!("application/x.chart"), "x.chart"),
        ("/config/size", json!(1 << 30), "limit of 8 MiB"),
        ("/config/size", json!(-1), "malformed"),
        ("/layers", json!(null), "lists 0 layers, and its config 1"),
        ("/layers/0/digest", json!("sha256:../../x"), "not a whole"),
        ("/layers/0/mediaType", json!("text/plain"), "cannot unpack"),
    ] {
        let blobs = edited(|manifest| *manifest.pointer_mut(place).unwrap() = value);
        fails(pull_from(blobs), hint);
    }
}

#[test]
fn layers_nesting_and_size_have_limits() {
    let (job, many) = (Job::unattended(), [&b"layer"[..]; 128]);
    let open_with = |layers| {
        let mut blobs = Blobs::default();
        let image = blobs.image("amd64", layers);
        open(&Mock::serving(blobs.tag(&image)).image(), &settings(), &job)
    };
    assert_eq!(open_with(&many[1..]).unwrap().layers.len(), 127);
    fails(open_with(&many), "limit of 127 layers");

    let mut blobs = Blobs::default();
    let mut entry = blobs.image("amd64", &[]);
    for _ in 0..8 {
        entry = blobs.index(&[entry]);
    }
    pull_from(blobs.clone().tag(&entry)).unwrap();
    let deeper = blobs.index(&[entry]);
    fails(pull_from(blobs.clone().tag(&deeper)), "limit of 8 indexes");
    let empty = blobs.index(&[]);
    let wide = blobs.index(&vec![empty; 65]);
    fails(pull_from(blobs.tag(&wide)), "limit of 64 manifests");

    let large = Mock::start(|_| reply(200, vec![b' '; (4 << 20) + 1]));
    fails(pull(&large.image(), &settings()), "limit of 4 MiB");
    let pushed = push(&large.image(), &Config::default(), &many, &settings(), &job);
    fails(pushed, "limit of 127 layers");
}

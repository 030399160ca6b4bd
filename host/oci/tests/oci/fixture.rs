//! Images made by hand, and short ways to use the crate.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use flate2::write::GzEncoder;
use keiki_oci::{Config, Error, Image, Settings, Source};
use keiki_toolchain::Job;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub(crate) const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

/// Blobs by digest. The one under `latest` is what that tag names.
#[derive(Clone, Default)]
pub(crate) struct Blobs(pub(crate) BTreeMap<String, Vec<u8>>);

impl Blobs {
    /// An image of one layer, tagged `latest`.
    pub(crate) fn with(layer: &[u8]) -> Self {
        let mut blobs = Self::default();
        let image = blobs.image("amd64", &[layer]);
        blobs.tag(&image)
    }

    pub(crate) fn add(&mut self, media_type: &str, content: impl Into<Vec<u8>>) -> Value {
        let content = content.into();
        let entry =
            json!({"mediaType": media_type, "digest": digest(&content), "size": content.len()});
        self.0.insert(digest(&content), content);
        entry
    }

    pub(crate) fn image(&mut self, architecture: &str, layers: &[&[u8]]) -> Value {
        let config = self.add(CONFIG, config_file(architecture, layers));
        let layers: Vec<_> = layers.iter().map(|l| self.add(LAYER, *l)).collect();
        let manifest = json!({"schemaVersion": 2, "config": config, "layers": layers});
        self.add(MANIFEST, manifest.to_string())
    }

    pub(crate) fn index(&mut self, entries: &[Value]) -> Value {
        let index = json!({"schemaVersion": 2, "manifests": entries});
        self.add(INDEX, index.to_string())
    }

    pub(crate) fn get(&self, entry: &Value) -> Vec<u8> {
        self.0[entry["digest"].as_str().unwrap()].clone()
    }

    pub(crate) fn tag(mut self, entry: &Value) -> Self {
        self.0.insert("latest".into(), self.get(entry));
        self
    }
}

pub(crate) fn config_file(architecture: &str, layers: &[&[u8]]) -> String {
    let diff_ids: Vec<_> = layers.iter().map(|layer| digest(layer)).collect();
    let config = json!({"Env": null, "User": null, "Cmd": ["sh"], "Labels": {"empty": null}});
    let rootfs = json!({"diff_ids": diff_ids});
    json!({"os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs})
        .to_string()
}

pub(crate) fn digest(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

pub(crate) fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// Bytes in which a shift or a gap shows.
pub(crate) fn pattern(bytes: usize) -> Vec<u8> {
    (0u32..).flat_map(u32::to_le_bytes).take(bytes).collect()
}

pub(crate) fn settings() -> Settings {
    Settings {
        backoff: Duration::ZERO,
        scratch: env!("CARGO_TARGET_TMPDIR").into(),
        ..Settings::default()
    }
}

/// Settings whose Docker config and credential helpers are in `home`.
pub(crate) fn logged_in(home: &Path, config: Value) -> Settings {
    std::fs::write(home.join("config.json"), format!("\u{feff}{config}")).unwrap();
    Settings {
        docker_config: Some(home.into()),
        helper_path: home.into(),
        ..settings()
    }
}

pub(crate) fn open(name: &str, settings: &Settings, job: &Job) -> Result<Image, Error> {
    Source::parse(name, Path::new("/"))?.open_with(settings, job)
}

pub(crate) fn layers(image: &Image, job: &Job) -> Result<Vec<Vec<u8>>, Error> {
    let read = |layer| {
        let mut content = Vec::new();
        image.read(layer, job)?.read_to_end(&mut content)?;
        assert_eq!(digest(&content), layer.digest);
        Ok(content)
    };
    image.layers.iter().map(read).collect()
}

/// Every layer's bytes.
pub(crate) fn pull(name: &str, settings: &Settings) -> Result<Vec<Vec<u8>>, Error> {
    let job = Job::unattended();
    layers(&open(name, settings, &job)?, &job)
}

pub(crate) fn push(
    name: &str,
    config: &Config,
    layers: &[&[u8]],
    settings: &Settings,
    job: &Job,
) -> Result<String, Error> {
    let mut write = |index: usize, out: &mut dyn Write| out.write_all(layers[index]);
    let (to, scratch) = (name.parse()?, &settings.scratch);
    keiki_oci::push_with(
        &to,
        config,
        layers.len(),
        &mut write,
        scratch,
        settings,
        job,
    )
}

/// Asserts a failure whose message, with its causes, has `wanted` in it, and returns that message.
#[track_caller]
pub(crate) fn fails<T>(result: Result<T, Error>, wanted: &str) -> String {
    let error = result.err().expect("it succeeded");
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
    let message = chain.map(|e| e.to_string()).collect::<Vec<_>>().join(": ");
    assert!(message.contains(wanted), "no '{wanted}' in: {message}");
    message
}

//! The JSON documents that describe an image. Docker's and the OCI's differ only in their media
//! types. Go writes an empty list or map as `null`, so that reads as empty everywhere.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::error::{Error, Result, shown};

pub(crate) const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub(crate) const OCI_GZIP_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";

pub(crate) const MANIFEST_TYPES: [&str; 4] =
    [OCI_INDEX, OCI_MANIFEST, DOCKER_INDEX, DOCKER_MANIFEST];

/// A kind of document that is held in memory, and how large it may be.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    name: &'static str,
    max_mib: u64,
}

impl Kind {
    /// The size is what the distribution specification asks registries to take.
    pub(crate) const MANIFEST: Self = Self::new("the manifest", 4);
    pub(crate) const CONFIG: Self = Self::new("the image's config", 8);

    pub(crate) const fn new(name: &'static str, max_mib: u64) -> Self {
        Self { name, max_mib }
    }

    pub(crate) fn check(self, bytes: u64) -> Result<()> {
        if bytes > self.max_mib << 20 {
            return Err(Error::limit(self.name, self.max_mib, "MiB"));
        }
        Ok(())
    }

    pub(crate) fn parse<T: DeserializeOwned>(self, json: &[u8]) -> Result<T> {
        serde_json::from_slice(without_bom(json)).map_err(|error| {
            let problem = shown(&error.to_string());
            Error::Invalid(format!("{} is malformed: {problem}", self.name))
        })
    }
}

/// Editors on Windows start a file with a byte order mark.
pub(crate) fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json)
}

/// How an image wants to be run. In JSON it is the `config` object of the image's config.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Config {
    /// Variables, each as `NAME=VALUE`.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    /// `USER[:GROUP]`, by name or number.
    #[serde(
        deserialize_with = "nullable",
        skip_serializing_if = "String::is_empty"
    )]
    pub user: String,
    /// Where commands start.
    #[serde(
        deserialize_with = "nullable",
        skip_serializing_if = "String::is_empty"
    )]
    pub working_dir: String,
    /// What comes before the command.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    /// The command, if none is given.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
    /// What runs a Dockerfile's shell-form commands.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    /// Free-form notes.
    #[serde(
        deserialize_with = "labels",
        skip_serializing_if = "BTreeMap::is_empty"
    )]
    pub labels: BTreeMap<String, String>,
}

/// An image's config, whole.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct ConfigFile {
    #[serde(flatten)]
    pub(crate) platform: Platform,
    #[serde(deserialize_with = "nullable")]
    pub(crate) config: Config,
    #[serde(deserialize_with = "nullable")]
    pub(crate) rootfs: RootFs,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct RootFs {
    /// The digest of each layer when it is not compressed.
    #[serde(deserialize_with = "nullable")]
    pub(crate) diff_ids: Vec<String>,
}

/// An image's manifest if it has a `config`, and otherwise an index. Its own media type is
/// optional, so only the shape tells.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Manifest {
    pub(crate) schema_version: u32,
    pub(crate) config: Option<Descriptor>,
    #[serde(deserialize_with = "nullable")]
    pub(crate) layers: Vec<Descriptor>,
    #[serde(deserialize_with = "nullable")]
    pub(crate) manifests: Vec<Descriptor>,
}

/// A pointer to a blob or a manifest.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default, deserialize_with = "nullable")]
    pub(crate) media_type: String,
    /// Checked only when it is followed, so that an odd neighbour in an index does no harm.
    pub(crate) digest: String,
    pub(crate) size: u64,
    pub(crate) platform: Option<Platform>,
    artifact_type: Option<String>,
    #[serde(default, deserialize_with = "labels")]
    pub(crate) annotations: BTreeMap<String, String>,
}

impl Descriptor {
    /// Whether an index's entry may lead to an image, and is no attestation, signature or the like.
    pub(crate) fn may_be_image(&self) -> bool {
        let is_unknown = |platform: &Platform| platform.os == "unknown";
        (self.media_type.is_empty() || MANIFEST_TYPES.contains(&self.media_type.as_str()))
            && self.artifact_type.as_deref().is_none_or(is_image_config)
            && !self.platform.as_ref().is_some_and(is_unknown)
            && !self.annotations.contains_key("vnd.docker.reference.type")
    }

    /// Whether this is a tar file of changes that can be read without a key.
    pub(crate) fn is_layer(&self) -> bool {
        let families = [
            "application/vnd.oci.image.layer.",
            "application/vnd.docker.image.rootfs.",
        ];
        families.iter().any(|f| self.media_type.starts_with(f))
            && !self.media_type.ends_with("+encrypted")
    }
}

pub(crate) fn is_image_config(media_type: &str) -> bool {
    // Some images from the first days of Docker's second schema have the last.
    ["", OCI_CONFIG, DOCKER_CONFIG, "application/octet-stream"].contains(&media_type)
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    #[serde(deserialize_with = "nullable")]
    os: String,
    #[serde(deserialize_with = "nullable")]
    architecture: String,
    #[serde(deserialize_with = "nullable")]
    pub(crate) variant: String,
}

impl Platform {
    /// Whether keiki's guests run it. What is left unsaid is not held against it.
    pub(crate) fn fits(&self) -> bool {
        matches!(self.os.as_str(), "" | "linux")
            && matches!(self.architecture.as_str(), "" | "amd64" | "x86_64")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = format!("{}/{}/{}", self.os, self.architecture, self.variant);
        f.write_str(name.trim_end_matches('/'))
    }
}

pub(crate) fn nullable<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

fn labels<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    let labels: BTreeMap<String, Option<String>> = nullable(from)?;
    let filled = |(key, value): (_, Option<_>)| (key, value.unwrap_or_default());
    Ok(labels.into_iter().map(filled).collect())
}

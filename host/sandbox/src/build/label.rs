//! A template as an OCI image: its layers, its settings, and a label for the rest.

use std::fs::{self, File};
use std::io::{self, Write};

use keiki_oci::{Config, Reference, Source};
use serde::{Deserialize, Serialize};

use super::kernel;
use crate::template::{FORMAT_VERSION, Traits, check_version};
use crate::warming::WARM_TIME;
use crate::{Build, Error, Result, Template};

const NAME: &str = "keiki.template";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Label {
    version: u32,
    /// Whether the last layer holds a kernel, and is no part of the root.
    pub(super) has_kernel: bool,
    pub(super) traits: Traits,
}

impl Label {
    /// An ordinary image has the default one.
    pub(super) fn read(config: &Config, source: &Source) -> Result<Self> {
        let Some(text) = config.labels.get(NAME) else {
            return Ok(Self::default());
        };
        let damaged = |_| Error::Invalid(format!("the label {NAME} of {source} is damaged"));
        let value: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        let version = value.get("version").and_then(serde_json::Value::as_u64);
        check_version(
            &source.to_string(),
            version.unwrap_or(0).try_into().unwrap_or(u32::MAX),
        )?;
        let mut label: Self = serde_json::from_value(value).map_err(damaged)?;
        if let Some(start) = &mut label.traits.start {
            start.timeout = start.timeout.min(WARM_TIME);
        }
        Ok(label)
    }
}

impl Template {
    /// Uploads the template to a registry, and returns its manifest's digest. To pull it,
    /// [build](Self::build) a recipe that has the reference as its base.
    pub fn push(&self, reference: &str, build: &Build<'_>) -> Result<String> {
        let reference: Reference = reference.parse()?;
        let (_hold, store) = (self.home.hold_images()?, self.home.images());
        let manifest = &self.manifest;
        let (image, settings) = (
            manifest.root.image(&self.home)?,
            manifest.root.settings.clone(),
        );
        let label = Label {
            version: FORMAT_VERSION,
            has_kernel: !manifest.kernel.is_stock,
            traits: manifest.traits.clone(),
        };
        let config = Config {
            env: settings.env,
            user: settings.user,
            working_dir: settings.workdir,
            entrypoint: settings.entrypoint,
            cmd: settings.cmd,
            shell: settings.shell,
            labels: [(NAME.into(), serde_json::json!(label).to_string())].into(),
        };
        let mut write = |index: usize, output: &mut dyn Write| match image.layers().get(index) {
            Some(layer) => store.export(layer, output, build).map_err(io::Error::other),
            None => self.write_kernel(output),
        };
        let (count, scratch) = (
            image.layers().len() + usize::from(label.has_kernel),
            self.home.cache(),
        );
        fs::create_dir_all(&scratch).map_err(Error::file("create", &scratch))?;
        Ok(keiki_oci::push(
            &reference, &config, count, &mut write, &scratch, build,
        )?)
    }

    fn write_kernel(&self, output: &mut dyn Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(output);
        archive.mode(tar::HeaderMode::Deterministic);
        archive.append_file(kernel::FILE, &mut File::open(self.kernel())?)?;
        archive.finish()
    }
}

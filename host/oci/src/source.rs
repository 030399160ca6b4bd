//! Where an image is, spelled as skopeo and podman spell it.

use std::fmt;
use std::path::{Path, PathBuf};

use keiki_toolchain::Job;

use crate::error::{Error, Result, heed, shown};
use crate::local::{self, Files};
use crate::registry::Registry;
use crate::store::Store;
use crate::{Image, Reference, Settings, platform};

/// An image's place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A name in a registry, with or without `docker://`.
    Registry(Reference),
    /// `oci:DIRECTORY[:TAG]`.
    Layout {
        /// The directory that holds `index.json`.
        path: PathBuf,
        /// Which image, where there are several.
        tag: Option<String>,
    },
    /// `oci-archive:FILE[:TAG]` or `docker-archive:FILE[:NAME]`.
    Archive {
        /// Which of the two it was called. Its content decides how it is read.
        format: ArchiveFormat,
        /// The tar file, which may be gzipped.
        path: PathBuf,
        /// Which image, where there are several.
        name: Option<String>,
    },
}

/// What an archive was called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArchiveFormat {
    /// An OCI layout in a tar file.
    Oci,
    /// What `docker save` writes.
    Docker,
}

impl Source {
    /// Reads an image's name. A relative path in it starts at `relative_to`.
    pub fn parse(text: &str, relative_to: &Path) -> Result<Self> {
        let (format, rest) = match text.split_once(':') {
            Some(("oci", rest)) => (None, rest),
            Some(("oci-archive", rest)) => (Some(ArchiveFormat::Oci), rest),
            Some(("docker-archive", rest)) => (Some(ArchiveFormat::Docker), rest),
            _ => return text.parse().map(Self::Registry),
        };
        // A name can hold colons, and so can a path, if it exists.
        let (path, name) = rest
            .match_indices(':')
            .map(|(at, _)| rest.split_at(at))
            .chain([(rest, "")])
            .find(|(path, _)| relative_to.join(path).exists())
            .unwrap_or_else(|| rest.split_at(rest.find(':').unwrap_or(rest.len())));
        if path.is_empty() {
            return Err(Error::Invalid(format!(
                "'{}' needs a path after its first colon",
                shown(text)
            )));
        }
        let path = relative_to.join(path);
        let name = name.strip_prefix(':').filter(|name| !name.is_empty());
        let name = name.map(str::to_owned);
        Ok(match format {
            None => Self::Layout { path, tag: name },
            Some(format) => Self::Archive { format, path, name },
        })
    }

    /// Reads the image's manifest and config.
    pub fn open(&self, job: &Job) -> Result<Image> {
        self.open_with(&Settings::from_env(), job)
    }

    /// [`Source::open`] with settings that are not the environment's.
    pub fn open_with(&self, settings: &Settings, job: &Job) -> Result<Image> {
        heed(job)?;
        job.step("reading the image's manifest");
        self.find(settings, job)
            .map_err(|error| error.about("open", self))
    }

    fn find(&self, settings: &Settings, job: &Job) -> Result<Image> {
        match self {
            Self::Registry(reference) => {
                let registry = Registry::connect(reference, "pull", settings, job)?;
                let (digest, manifest) = registry.named_manifest(job)?;
                let store = Store::Registry(Box::new(registry));
                platform::from_manifest(store, digest, &manifest, job)
            }
            Self::Layout { path, tag } => local::open(Files::directory(path)?, tag.as_deref(), job),
            Self::Archive { path, name, .. } => {
                let files = Files::archive(path, &settings.scratch, job)?;
                local::open(files, name.as_deref(), job)
            }
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, path, name) = match self {
            Self::Registry(reference) => return reference.fmt(f),
            Self::Layout { path, tag } => ("oci", path, tag),
            Self::Archive { format, path, name } => match format {
                ArchiveFormat::Oci => ("oci-archive", path, name),
                ArchiveFormat::Docker => ("docker-archive", path, name),
            },
        };
        write!(f, "{prefix}:{}", path.display())?;
        name.iter().try_for_each(|name| write!(f, ":{name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_ends_at_the_first_colon_unless_a_longer_one_exists() {
        let home = tempfile::tempdir().unwrap();
        let parse = |text| Source::parse(text, home.path());
        std::fs::write(home.path().join("app:1.tar"), "").unwrap();
        for (text, file, name) in [
            ("docker-archive:a.tar", "a.tar", None),
            ("docker-archive:a.tar:me/app:1", "a.tar", Some("me/app:1")),
            ("docker-archive:app:1.tar", "app:1.tar", None),
            ("docker-archive:app:1.tar:app:1", "app:1.tar", Some("app:1")),
        ] {
            let expected = Source::Archive {
                format: ArchiveFormat::Docker,
                path: home.path().join(file),
                name: name.map(str::to_owned),
            };
            assert_eq!(parse(text).unwrap(), expected);
            let again = Source::parse(&expected.to_string(), Path::new("/"));
            assert_eq!(again.unwrap(), expected);
        }
        assert!(parse("oci:").is_err());
    }
}

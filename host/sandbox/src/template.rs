//! Templates: a root image and how to start it, stored as `templates/NAME.json`.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::home::{check_name, names_in, remove_tree};
use crate::metadata::Metadata;
use crate::{Build, Error, Home, Machine, Result};

const FORMAT_VERSION: u32 = 1;
/// Beside a root image, this says that a snapshot outside the home needs it.
const KEEP_FILE: &str = "needed-by-snapshots";
const PLAIN_REHEARSAL: &str = "len(str(sum([1, 2.5]) * 2))";
const DEFAULT_MEMORY_BYTES: u64 = 1 << 30;

/// What a template is made from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recipe {
    /// The stock template whose root image it uses.
    pub base: String,
    /// Python modules to import before the freeze, in place of the base's own.
    pub preload: Option<Vec<String>>,
    /// The number of vCPUs that its sandboxes get by default.
    pub cpus: u8,
    /// The RAM that they get by default.
    pub memory_bytes: u64,
}

impl Recipe {
    /// The stock template `base` as it comes.
    pub fn stock(base: &str) -> Self {
        Self {
            base: base.into(),
            preload: None,
            cpus: 1,
            memory_bytes: DEFAULT_MEMORY_BYTES,
        }
    }
}

/// A root image, and how programs run in it. A snapshot carries this too.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Root {
    /// Relative to the home, so that the home can be moved.
    pub(crate) image: PathBuf,
    pub(crate) sha256: String,
    /// `NAME=VALUE` entries.
    pub(crate) env: Vec<String>,
    pub(crate) user: String,
    /// That user's id and group.
    #[serde(default = "stock_ids")]
    pub(crate) ids: (u32, u32),
    /// A cell that stands for the first cell of any sandbox. It is run before the freeze, to record
    /// the working set, and in each clone of a pool.
    pub(crate) rehearsal: String,
}

fn stock_ids() -> (u32, u32) {
    (1000, 1000)
}

impl Root {
    /// Opens the image, unless other bytes have taken its place: a saved guest has cached some.
    pub(crate) fn open_image(&self, home: &Home) -> Result<Vec<File>> {
        let path = home.path().join(&self.image);
        let problem =
            match keiki_rootfs::sha256_of(&path).and_then(|sum| Ok((sum, File::open(&path)?))) {
                Ok((sum, file)) if sum == self.sha256 => return Ok(vec![file]),
                Ok(_) => "has been rebuilt since this was made with it".into(),
                Err(error) => format!("cannot be opened ({error})"),
            };
        Err(Error::Image { path, problem })
    }

    /// Whom the guest sees as the owner of the workspace's files.
    pub(crate) fn owner(&self) -> keiki_workspace::Owner {
        let (uid, gid) = self.ids;
        keiki_workspace::Owner { uid, gid }
    }

    pub(crate) fn keep_image(&self, home: &Home) -> Result<()> {
        let path = home.path().join(&self.image).with_file_name(KEEP_FILE);
        if !path.exists() {
            File::create(&path).map_err(Error::file("create", &path))?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    version: u32,
    pub(crate) root: Root,
    /// Relative to the home.
    pub(crate) kernel: PathBuf,
    pub(crate) preload: Vec<String>,
    cpus: u8,
    memory_bytes: u64,
}

/// A built template.
#[derive(Clone, Debug)]
pub struct Template {
    pub(crate) home: Home,
    name: String,
    pub(crate) manifest: Manifest,
}

impl Template {
    /// The names of the templates that keiki can build from nothing.
    pub const STOCK: &[&str] = keiki_rootfs::STOCK;

    /// Opens the template `name`.
    pub fn open(home: &Home, name: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let path = manifest_path(home, name)?;
        let text = fs::read(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::UnknownTemplate(name.into()),
            _ => Error::file("read", &path)(error),
        })?;
        let damaged = |error| Error::DamagedTemplate {
            name: name.into(),
            problem: format!("{path:?} is not a manifest ({error})"),
        };
        let Versioned { version } = serde_json::from_slice(&text).map_err(damaged)?;
        if version > FORMAT_VERSION {
            return Err(Error::Invalid(format!(
                "the template {name:?} has format version {version}, and this keiki reads up to \
                 {FORMAT_VERSION}; upgrade keiki"
            )));
        }
        Ok(Self {
            home: home.clone(),
            name: name.into(),
            manifest: serde_json::from_slice(&text).map_err(damaged)?,
        })
    }

    /// Opens the template `name`, first building it if it is a stock one that is not there yet.
    pub fn open_or_build(home: &Home, name: &str, build: &Build<'_>) -> Result<Self> {
        match Self::open(home, name) {
            Err(Error::UnknownTemplate(_)) if Self::STOCK.contains(&name) => {
                let template = Self::build(home, name, &Recipe::stock(name), build)?;
                template.store().map(|()| template)
            }
            opened => opened,
        }
    }

    /// Builds the kernel and the root image, unless they are cached. This needs no KVM.
    ///
    /// The template can be [warmed](Self::warm) to see that it works before it is
    /// [stored](Self::store).
    pub fn build(home: &Home, name: &str, recipe: &Recipe, build: &Build<'_>) -> Result<Self> {
        manifest_path(home, name)?;
        Machine::new(recipe.cpus, recipe.memory_bytes).check()?;
        // The image comes first, since it is the quicker to fail.
        let image = keiki_rootfs::build_stock(&recipe.base, &home.cache(), build)?;
        let kernel = keiki_kernel::build(&home.cache(), build)?;
        let relative = |path: &Path| path.strip_prefix(home.path()).unwrap_or(path).to_owned();
        let preload = recipe.preload.clone().unwrap_or(image.preload);
        let rehearsals = (image.rehearsals.iter())
            .filter(|(module, _)| preload.contains(module))
            .map(|(_, cell)| cell.as_str());
        let manifest = Manifest {
            version: FORMAT_VERSION,
            root: Root {
                image: relative(&image.path),
                sha256: image.sha256,
                env: image
                    .env
                    .iter()
                    .map(|(name, value)| format!("{name}={value}"))
                    .collect(),
                user: image.user,
                ids: stock_ids(),
                rehearsal: [PLAIN_REHEARSAL]
                    .into_iter()
                    .chain(rehearsals)
                    .collect::<Vec<_>>()
                    .join("\n"),
            },
            kernel: relative(&kernel.vmlinux),
            preload,
            cpus: recipe.cpus,
            memory_bytes: recipe.memory_bytes,
        };
        Ok(Self {
            home: home.clone(),
            name: name.into(),
            manifest,
        })
    }

    /// Makes this the template that its name stands for, and removes the warm snapshots that no
    /// machine of it can use.
    pub fn store(&self) -> Result<()> {
        let path = manifest_path(&self.home, &self.name)?;
        store(&self.manifest, &self.home.templates(), &path)
            .map_err(Error::file("write", &path))?;
        self.remove_stale_snapshots();
        Ok(())
    }

    /// The names of the stored templates, in order.
    pub fn list(home: &Home) -> Result<Vec<String>> {
        names_in(&home.templates(), ".json")
    }

    /// Removes the template `name`, its warm snapshots, and its root image unless another template
    /// uses that or a snapshot has been saved with it outside the home. Sandboxes that are running
    /// go on. A template that a [named](crate::Sandbox::save_as) snapshot needs is not removed.
    pub fn remove(home: &Home, name: &str) -> Result<()> {
        let path = manifest_path(home, name)?;
        let image = Self::open(home, name).map(|template| template.image());
        let snapshots = crate::catalog::all_metadata(home)?;
        let image_of = |metadata: &Metadata| home.path().join(&metadata.root.image);
        let needy = snapshots
            .iter()
            .filter(|(_, it)| it.template == name && path.exists());
        if let names @ [_, ..] = &Vec::from_iter(needy.map(|(name, _)| name.as_str()))[..] {
            return Err(Error::Invalid(format!(
                "snapshots need the template {name:?}; remove them first with \
                 `keiki snapshot rm {}`",
                names.join(" ")
            )));
        }
        fs::remove_file(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::UnknownTemplate(name.into()),
            _ => Error::file("remove", &path)(error),
        })?;
        remove_tree(&home.warm_snapshots(name))?;
        let Ok(image) = image else { return Ok(()) };
        // A template that cannot be read may be using it.
        let is_elsewhere =
            |other: &String| Self::open(home, other).is_ok_and(|t| t.image() != image);
        match image.parent() {
            Some(entry)
                if entry.parent() == Some(&home.cache())
                    && !entry.join(KEEP_FILE).exists()
                    && snapshots.iter().all(|(_, it)| image_of(it) != image)
                    && Self::list(home)?.iter().all(is_elsewhere) =>
            {
                remove_tree(entry)
            }
            _ => Ok(()),
        }
    }

    /// The template's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The root image's file.
    pub fn image(&self) -> PathBuf {
        self.home.path().join(&self.manifest.root.image)
    }

    /// The files that are opened to use it, apart from a kernel and a warm snapshot.
    pub fn files(&self) -> Vec<PathBuf> {
        let manifest = manifest_path(&self.home, &self.name);
        let digest = keiki_rootfs::digest_path(&self.image());
        manifest.into_iter().chain([self.image(), digest]).collect()
    }

    /// The SHA-256 of the root image, in hexadecimal.
    pub fn image_sha256(&self) -> &str {
        &self.manifest.root.sha256
    }

    /// keiki's own kernel, which the template boots unless a [`Machine`] names another.
    pub fn kernel(&self) -> PathBuf {
        self.home.path().join(&self.manifest.kernel)
    }

    /// The modules that its warm interpreter has imported.
    pub fn preload(&self) -> &[String] {
        &self.manifest.preload
    }

    /// The machine that its sandboxes get by default.
    pub fn machine(&self) -> Machine {
        Machine::new(self.manifest.cpus, self.manifest.memory_bytes)
    }
}

pub(crate) fn manifest_path(home: &Home, name: &str) -> Result<PathBuf> {
    check_name("template", name)?;
    Ok(home.templates().join(format!("{name}.json")))
}

fn store(manifest: &Manifest, directory: &Path, path: &Path) -> std::io::Result<()> {
    fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&serde_json::to_vec_pretty(manifest)?)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(directory)?.sync_all()
}

//! Templates: a root image and how to start it, stored as `templates/NAME.json`.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keiki_recipe::{Recipe, Start};
use serde::{Deserialize, Serialize};

use crate::home::{check_name, names_in, remove_tree};
use crate::root::Root;
use crate::{Build, Error, Home, Language, Machine, Result};

pub(crate) const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) version: u32,
    pub(crate) root: Root,
    pub(crate) kernel: Kernel,
    pub(crate) traits: Traits,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Kernel {
    /// Relative to the home, so that the home can be moved.
    pub(crate) path: PathBuf,
    /// Whether every keiki can build it, so that it need not travel with the template.
    pub(crate) is_stock: bool,
}

/// What a template says and an OCI image cannot. One that is built on another inherits these.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Traits {
    /// `None` is whichever the image has.
    pub(crate) language: Option<keiki_recipe::Language>,
    pub(crate) preload: Vec<String>,
    /// For some modules, a short cell that touches what most uses of the module touch.
    pub(crate) rehearsals: Vec<(String, String)>,
    pub(crate) start: Option<Start>,
    pub(crate) workspace: Option<PathBuf>,
    pub(crate) cpus: u8,
    pub(crate) memory_bytes: u64,
    pub(crate) disk_bytes: Option<u64>,
    pub(crate) kernel_args: String,
}

impl Default for Traits {
    fn default() -> Self {
        Self {
            language: None,
            preload: Vec::new(),
            rehearsals: Vec::new(),
            start: None,
            workspace: None,
            cpus: 1,
            memory_bytes: 1 << 30,
            disk_bytes: None,
            kernel_args: String::new(),
        }
    }
}

impl Traits {
    pub(crate) fn machine(&self) -> Machine {
        let mut machine = Machine::new(self.cpus, self.memory_bytes);
        machine.disk_bytes = self.disk_bytes;
        machine.kernel_args.clone_from(&self.kernel_args);
        machine
    }
}

/// A built template.
#[derive(Clone, Debug)]
pub struct Template {
    pub(crate) home: Home,
    pub(crate) name: String,
    pub(crate) manifest: Manifest,
    /// Until it is stored, only its being open keeps a new image from being pruned.
    pub(crate) open_image: Arc<[File]>,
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
        check_version(name, version)?;
        Ok(Self {
            home: home.clone(),
            name: name.into(),
            manifest: serde_json::from_slice(&text).map_err(damaged)?,
            open_image: Arc::default(),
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

    /// Says whether a template could be stored under `name`.
    pub fn check_name(name: &str) -> Result<()> {
        check_name("template", name)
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

    /// Removes the template `name` and its warm snapshots. Its layers stay until a
    /// [prune](Home::prune), and sandboxes that are running go on. A template that a
    /// [named](crate::Sandbox::save_as) snapshot came from is not removed.
    pub fn remove(home: &Home, name: &str) -> Result<()> {
        let path = manifest_path(home, name)?;
        let snapshots = crate::catalog::all_metadata(home)?;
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
        remove_tree(&home.warm_snapshots(name))
    }

    /// The template's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Names the root image's contents.
    pub fn image_id(&self) -> String {
        self.manifest.root.image.to_string()
    }

    /// The size of the root image, with the layers that it shares. This fails if it is damaged.
    pub fn image_bytes(&self) -> Result<u64> {
        let image = self.manifest.root.image(&self.home)?;
        Ok(image.open().map(|_| image.bytes())?)
    }

    /// The root image as one EROFS file, for another monitor. It is written when first asked for.
    pub fn flat_image(&self, build: &Build<'_>) -> Result<PathBuf> {
        Ok(self.manifest.root.image(&self.home)?.flat(build)?)
    }

    /// The files that are opened to use it, apart from a kernel and a warm snapshot.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files = self.manifest.root.image(&self.home)?.files();
        files.push(manifest_path(&self.home, &self.name)?);
        Ok(files)
    }

    /// The kernel that the template boots, unless a [`Machine`] names another.
    pub fn kernel(&self) -> PathBuf {
        self.home.path().join(&self.manifest.kernel.path)
    }

    /// The language of code that names none.
    pub fn language(&self) -> Language {
        self.manifest.root.language
    }

    /// Whether that language's interpreter is in the warm snapshot. If not, it starts when needed.
    pub fn has_warm_interpreter(&self) -> bool {
        self.manifest.root.rehearsal.is_some()
    }

    /// The modules that its warm interpreter has imported.
    pub fn preload(&self) -> &[String] {
        &self.manifest.traits.preload
    }

    /// The directory of its image that is the workspace of a sandbox which is given none.
    pub fn workspace_from(&self) -> Option<&Path> {
        self.manifest.root.seed.as_deref()
    }

    /// The `USER[:GROUP]` that its jobs run as. Empty means root.
    pub fn user(&self) -> &str {
        &self.manifest.root.settings.user
    }

    /// The directory in which its image has jobs start, if it names one.
    pub fn directory(&self) -> Option<&Path> {
        self.manifest.root.workdir().or(self.workspace_from())
    }

    /// What its image says to put before a command. [`Job::command`](crate::Job::command) does not.
    pub fn entrypoint(&self) -> &[String] {
        &self.manifest.root.settings.entrypoint
    }

    /// What its image says to put after the entry point, if there is no command.
    pub fn default_command(&self) -> &[String] {
        &self.manifest.root.settings.cmd
    }

    /// The machine that its sandboxes get by default.
    pub fn machine(&self) -> Machine {
        self.manifest.traits.machine()
    }
}

pub(crate) fn check_version(name: &str, version: u32) -> Result<()> {
    match version {
        ..=FORMAT_VERSION => Ok(()),
        _ => Err(Error::Invalid(format!(
            "the template {name:?} has format version {version}, and this keiki reads up to \
             {FORMAT_VERSION}; upgrade keiki"
        ))),
    }
}

pub(crate) fn manifest_path(home: &Home, name: &str) -> Result<PathBuf> {
    Template::check_name(name)?;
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

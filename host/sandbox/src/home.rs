//! Where keiki keeps its state, and where its launcher is.

use std::io::ErrorKind;
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{env, fs};

use keiki_egress::Authority;
use keiki_rootfs::{Hold, Store};
use keiki_vmm::{Gap, Launcher, Place};

use crate::{Error, Result};

const LAUNCHER: &str = "keiki-launcher";
const MAX_NAME_BYTES: usize = 64;
const DEFAULT_WARM_BUDGET: u64 = 20 << 30;

/// The directory that holds all of keiki's state.
#[derive(Clone, Debug)]
pub struct Home {
    path: PathBuf,
    warm_budget: u64,
    authority: Arc<OnceLock<Arc<Authority>>>,
}

impl Home {
    /// The state under `path`, which is created when it is first needed.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self {
            path: path::absolute(path).map_err(Error::file("find", path))?,
            warm_budget: DEFAULT_WARM_BUDGET,
            authority: Arc::default(),
        })
    }

    /// The same, in which the warm snapshots may take up `bytes` of the disk together, in place of
    /// 20 GiB. When a new one is made, those that were used longest ago go.
    #[must_use]
    pub fn with_warm_budget(mut self, bytes: u64) -> Self {
        self.warm_budget = bytes;
        self
    }

    pub(crate) fn warm_budget(&self) -> u64 {
        self.warm_budget
    }

    /// `$KEIKI_HOME`, or else `keiki` in the XDG data directory, with `$KEIKI_WARM_BUDGET`.
    pub fn from_env() -> Result<Self> {
        let data = variable("XDG_DATA_HOME").filter(|path| path.is_absolute());
        let data = || data.or_else(|| Some(env::home_dir()?.join(".local/share")));
        let budget =
            variable("KEIKI_WARM_BUDGET").map(|it| keiki_text::parse_size(&it.to_string_lossy()));
        let budget = (budget.unwrap_or(Ok(DEFAULT_WARM_BUDGET)))
            .map_err(|why| Error::Invalid(format!("cannot use KEIKI_WARM_BUDGET: {why}")))?;
        match variable("KEIKI_HOME").or_else(|| Some(data()?.join("keiki"))) {
            Some(path) => Ok(Self::new(path)?.with_warm_budget(budget)),
            None => Err(Error::Invalid(
                "there is no home directory; set KEIKI_HOME to a directory for keiki's state"
                    .into(),
            )),
        }
    }

    /// The directory itself.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Kernels, and the layers of root images.
    pub fn cache(&self) -> PathBuf {
        self.path.join("cache")
    }

    pub(crate) fn images(&self) -> Store {
        Store::new(self.cache().join("images"))
    }

    /// Keeps a [prune](Self::prune) from removing images that no stored template uses yet.
    pub fn hold_images(&self) -> Result<Hold> {
        Ok(self.images().hold()?)
    }

    /// The certificate authority that its guests trust, which the first call may make.
    pub(crate) fn authority(&self) -> Result<Arc<Authority>> {
        if let Some(known) = self.authority.get() {
            return Ok(known.clone());
        }
        let authority = Authority::open(&self.keys().join("authority.pem"))?;
        Ok(self.authority.get_or_init(|| authority.into()).clone())
    }

    /// Holds what no guest may see. A workspace hides a folder of this name.
    pub fn keys(&self) -> PathBuf {
        self.path.join(".keiki-keys")
    }

    /// The audit log.
    pub fn audit(&self) -> PathBuf {
        self.path.join("audit")
    }

    pub(crate) fn templates(&self) -> PathBuf {
        self.path.join("templates")
    }

    pub(crate) fn snapshots(&self) -> PathBuf {
        self.path.join("snapshots")
    }

    /// The warm snapshots of all templates.
    pub fn warm(&self) -> PathBuf {
        self.path.join("warm")
    }

    pub(crate) fn warm_snapshots(&self, template: &str) -> PathBuf {
        self.warm().join(template)
    }

    /// The layers of the jail that this host cannot provide, found by building one.
    pub fn jail_gaps(&self) -> Result<Vec<Gap>> {
        Ok(Launcher::probe(&find_launcher()?, self.place())?)
    }

    /// `$KEIKI_CGROUP` chooses the parent of the monitors' cgroups.
    pub(crate) fn place(&self) -> Place {
        Place {
            scratch: self.scratch(),
            cgroup: variable("KEIKI_CGROUP").and_then(|path| path::absolute(path).ok()),
        }
    }

    /// Holds the changes to copied workspaces, for as long as their sandboxes live.
    pub fn scratch(&self) -> PathBuf {
        // The emulated host's share has no locks, and cannot hold a deleted file open.
        match keiki_emulator_agent::is_inside() {
            true => env::temp_dir().join("keiki-scratch"),
            false => self.path.join("scratch"),
        }
    }
}

/// The `keiki-launcher` executable: `$KEIKI_LAUNCHER`, or else the one beside this program, in the
/// directory above it (where Cargo's examples and tests find it), or on `PATH`.
pub fn find_launcher() -> Result<PathBuf> {
    if let Some(path) = variable("KEIKI_LAUNCHER") {
        return Ok(path);
    }
    let program = env::current_exe().unwrap_or_default();
    let nearby = program.ancestors().skip(1).take(2).map(Path::to_owned);
    let search = env::var_os("PATH").unwrap_or_default();
    let searched = env::split_paths(&search).filter(|directory| directory.is_absolute());
    let mut candidates = nearby
        .chain(searched)
        .map(|directory| directory.join(LAUNCHER));
    candidates.find(|path| path.is_file()).ok_or_else(|| {
        Error::Invalid(format!(
            "{LAUNCHER} is missing: install it beside {program:?}, or set KEIKI_LAUNCHER"
        ))
    })
}

/// Checks the name of a `kind` of thing that the home holds.
pub(crate) fn check_name(kind: &str, name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if !starts_well || !name.chars().all(allowed) || name.len() > MAX_NAME_BYTES {
        return Err(Error::Invalid(format!(
            "{name:?} cannot name a {kind}: use up to {MAX_NAME_BYTES} letters, digits, dots, \
             dashes and underscores, starting with a letter or a digit"
        )));
    }
    Ok(())
}

/// The names in `directory` that end in `suffix`, in order and without it.
pub(crate) fn names_in(directory: &Path, suffix: &str) -> Result<Vec<String>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(Error::file("list", directory))?,
    };
    let name = |it: fs::DirEntry| Some(it.file_name().to_str()?.strip_suffix(suffix)?.to_owned());
    let mut names: Vec<_> = entries.flatten().filter_map(name).collect();
    names.sort();
    Ok(names)
}

pub(crate) fn remove_tree(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(Error::file("remove", path)(error))
        }
        _ => Ok(()),
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

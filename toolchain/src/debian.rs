//! Fetches packages from Debian's archive.
//!
//! apt does the work and checks the signatures, in a directory of its own. So this needs no root
//! and no earlier `apt-get update`, and is the same on any distribution that has apt and Debian's
//! keys. Of the host's apt configuration, only the settings for reaching the network apply.

use std::env;
use std::fs;
use std::path::{self, Path, PathBuf};

use tempfile::TempDir;

use crate::{Call, Error, IoContext, Job, Tool};

/// Names a server that has `debian/` and `debian-security/`, to use instead of Debian's own.
pub const MIRROR_VARIABLE: &str = "KEIKI_DEBIAN_MIRROR";
const DEFAULT_MIRROR: &str = "http://deb.debian.org";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The release that [`download`] reads. It has Linux 6.12, and old hosts know its keys.
pub const DOWNLOAD_SUITE: &str = "bookworm";

/// The parts of the host's apt configuration that a network may depend on: proxies, certificates,
/// and whether a mirror's dates are believed.
const NETWORK_SETTINGS: [&str; 4] = [
    "Acquire::http",
    "Acquire::https",
    "Acquire::Check-Date",
    "Acquire::Check-Valid-Until",
];

const APT_CACHE: Tool = Tool::new("apt-cache", "apt");
const APT_CONFIG: Tool = Tool::new("apt-config", "apt");
const APT_GET: Tool = Tool::new("apt-get", "apt");
const DPKG_DEB: Tool = Tool::new("dpkg-deb", "dpkg");

/// A downloaded `.deb`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Package {
    /// The file.
    pub path: PathBuf,
    /// The real package's name, if a metapackage was asked for.
    pub name: String,
    /// Debian's version of it.
    pub version: String,
}

impl Package {
    /// Unpacks the package's files into `directory`, running none of its scripts.
    pub fn extract(&self, directory: &Path, job: &Job<'_>) -> Result<(), Error> {
        job.step(&format!("unpacking {}", self.name));
        let call = DPKG_DEB.call().arg("--extract");
        call.arg(&self.path).arg(directory).run(job)
    }
}

/// Downloads the newest amd64 `package` of Debian 12 into the existing directory `dest_dir`.
///
/// A metapackage, such as `linux-image-6.12-amd64`, stands for the package that it depends on.
pub fn download(package: &str, dest_dir: &Path, job: &Job<'_>) -> Result<Package, Error> {
    Archive::new(DOWNLOAD_SUITE)?.download(package, dest_dir, job)
}

/// One release of Debian, with its security updates.
#[derive(Clone, Debug)]
pub struct Archive {
    /// The URL above `debian/` and `debian-security/`.
    pub mirror: String,
    /// The release's code name.
    pub suite: String,
    /// The keys that may sign it.
    pub keyring: PathBuf,
}

impl Archive {
    /// Debian's own archive, or the mirror that [`MIRROR_VARIABLE`] names.
    ///
    /// Fails with [`Error::Missing`] on a host that lacks apt or Debian's keys.
    pub fn new(suite: &str) -> Result<Self, Error> {
        APT_GET.find()?;
        if !Path::new(KEYRING).exists() {
            return Err(Error::Missing {
                what: KEYRING,
                package: "debian-archive-keyring",
            });
        }
        Ok(Self {
            mirror: env::var(MIRROR_VARIABLE).unwrap_or_else(|_| DEFAULT_MIRROR.to_owned()),
            suite: suite.to_owned(),
            keyring: KEYRING.into(),
        })
    }

    /// The archive as the text of a `sources.list`.
    pub fn sources_list(&self) -> String {
        let (mirror, suite) = (self.mirror.trim_end_matches('/'), &self.suite);
        let deb = format!("deb [signed-by={}] {mirror}", self.keyring.display());
        format!("{deb}/debian {suite} main\n{deb}/debian-security {suite}-security main\n")
    }

    /// As [`download`], from this archive.
    pub fn download(&self, name: &str, dest_dir: &Path, job: &Job<'_>) -> Result<Package, Error> {
        job.step("reading Debian's package lists");
        let apt = PrivateApt::new(self, dest_dir, job)?;
        let mut record = apt.record(name, job)?;
        if let Some(real) = record.stands_for() {
            record = apt.record(real, job)?;
        }
        let (name, version) = (record.field("Package"), record.field("Version"));

        job.step(&format!("downloading {name}"));
        let wanted = format!("{name}={version}");
        apt.call(APT_GET).args(["download", &wanted]).run(job)?;
        let file_name = format!(
            "{name}_{}_{}.deb",
            version.replace(':', "%3a"),
            record.field("Architecture")
        );
        let path = dest_dir.join(&file_name);
        fs::rename(apt.root.path().join(file_name), &path).cannot("write", &path)?;
        Ok(Package {
            path,
            name: name.to_owned(),
            version: version.to_owned(),
        })
    }
}

/// The host's apt settings for reaching the network, as the text of an `apt.conf`.
pub fn network_settings(job: &Job<'_>) -> Result<String, Error> {
    let dump = APT_CONFIG.call().args(["dump", "--no-empty"]);
    let text = dump.args(NETWORK_SETTINGS).output(job)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// An apt whose configuration and package lists are in a temporary directory.
struct PrivateApt {
    root: TempDir,
}

impl PrivateApt {
    fn new(archive: &Archive, parent: &Path, job: &Job<'_>) -> Result<Self, Error> {
        let root = path::absolute(parent)
            .and_then(|parent| TempDir::with_prefix_in("apt-", parent))
            .cannot("write to", parent)?;
        // apt's own account could not enter this directory, so it fetches as whoever runs it.
        let settings = format!(
            "Dir \"{root}\";\n\
             Dir::State::status \"/dev/null\";\n\
             APT::Architecture \"amd64\";\n\
             APT::Architectures \"amd64\";\n\
             APT::Sandbox::User \"root\";\n\
             APT::Update::Error-Mode \"any\";\n\
             Acquire::Languages \"none\";\n\
             Acquire::Retries \"2\";\n\
             {network}",
            root = root.path().display(),
            network = network_settings(job)?,
        );
        let at = |name| root.path().join(name);
        [
            "etc/apt/apt.conf.d",
            "etc/apt/preferences.d",
            "var/cache/apt/archives/partial",
            "var/lib/apt/lists/partial",
        ]
        .into_iter()
        .try_for_each(|directory| fs::create_dir_all(at(directory)))
        .and_then(|()| fs::write(at("apt.conf"), settings))
        .and_then(|()| fs::write(at("etc/apt/sources.list"), archive.sources_list()))
        .cannot("write to", root.path())?;

        let apt = Self { root };
        apt.call(APT_GET).arg("update").run(job)?;
        Ok(apt)
    }

    fn call(&self, tool: Tool) -> Call {
        let root = self.root.path();
        let call = tool.call().dir(root).env("TMPDIR", root);
        call.env("APT_CONFIG", root.join("apt.conf"))
    }

    /// Describes the newest version of a package.
    fn record(&self, name: &str, job: &Job<'_>) -> Result<Record, Error> {
        let show = self.call(APT_CACHE).args(["show", "--no-all-versions"]);
        let record = match show.args(["--", name]).output(job) {
            Ok(text) => Record(String::from_utf8_lossy(&text).into_owned()),
            Err(Error::ToolFailed { .. }) => Record(String::new()),
            Err(error) => return Err(error),
        };
        // apt reads a name that it does not know as a pattern.
        if record.field("Package") != name {
            return Err(Error::UnknownPackage(name.to_owned()));
        }
        Ok(record)
    }
}

/// A package's paragraph in the archive's index.
struct Record(String);

impl Record {
    /// A field's first line, which is empty if there is no such field.
    fn field(&self, name: &str) -> &str {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
            .unwrap_or_default()
    }

    /// The first dependency, if this is a metapackage.
    fn stands_for(&self) -> Option<&str> {
        let is_meta = self.field("Section") == "metapackages"
            || self.field("Description").contains("meta-package");
        let first = self.field("Depends").split([' ', ',']).next();
        first.filter(|name| is_meta && !name.is_empty())
    }
}

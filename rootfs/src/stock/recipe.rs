//! The stock recipes, and the files that all of them share.

use std::collections::BTreeSet;

use crate::limits::within;
use crate::{Error, Result};

/// The Debian release that stock images are made of.
pub const SUITE: &str = "trixie";
/// That release's Python, which decides the wheels to fetch.
pub(super) const PYTHON_VERSION: &str = "3.13";
/// The ordinary account that `base.sh` makes.
pub(super) const USER: &str = "user";
/// The environment of every root.
pub(super) const ENV: &[(&str, &str)] = &[
    (
        "PATH",
        "/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    ),
    ("LANG", "C.UTF-8"),
];
const PLOTS: (&str, &str) = ("MPLBACKEND", "Agg");
/// Where `npm install --global` puts things, for the user and for root.
const MODULES: (&str, &str) = (
    "NODE_PATH",
    "/home/user/.local/lib/node_modules:/usr/local/lib/node_modules",
);

/// Turns a recipe's files into an archive.
pub(super) const ASSEMBLE_SCRIPT: &str = include_str!("../../scripts/assemble.sh");

/// What `base.sh` needs.
const BASE_PACKAGES: &str = "passwd\nsudo\n";
/// With these, the list fits in one argument of a program.
const MAX_PACKAGES: u64 = 1000;
const MAX_NAME_BYTES: usize = 100;

macro_rules! template {
    ($($file:literal),+) => {
        concat!($(include_str!(concat!("../../templates/", $file))),+)
    };
}

/// What makes one root differ from a bare Debian.
#[derive(Default)]
pub(super) struct Recipe {
    pub(super) suite: String,
    /// Debian packages, one a line.
    packages: String,
    /// Wheels, in pip's format.
    pub(super) requirements: &'static str,
    /// A shell script that runs in the image, beside the directory `wheels`.
    setup: &'static str,
    pub(super) env: &'static [(&'static str, &'static str)],
    pub(super) language: Option<&'static str>,
    pub(super) preload: &'static [&'static str],
    pub(super) rehearsals: &'static [(&'static str, &'static str)],
}

impl Recipe {
    pub(super) fn stock(name: &str) -> Result<Self> {
        let stock = |packages, setup| Self {
            suite: SUITE.to_owned(),
            packages: [BASE_PACKAGES, template!("packages.txt"), packages].concat(),
            setup,
            ..Self::default()
        };
        Ok(match name {
            "python" => Self {
                requirements: template!("python/requirements.txt"),
                env: &[PLOTS],
                language: Some("python"),
                preload: &["numpy", "pandas"],
                rehearsals: &[(
                    "numpy",
                    "import numpy\n(numpy.arange(300.0) + numpy.full(300, 0.5)).max()",
                )],
                ..stock(
                    template!("python/packages.txt"),
                    template!("python/setup.sh"),
                )
            },
            "node" => Self {
                language: Some("javascript"),
                env: &[MODULES],
                ..stock(template!("node/packages.txt"), template!("node/setup.sh"))
            },
            "browser" => stock(
                template!("browser/packages.txt"),
                template!("browser/setup.sh"),
            ),
            // E2B's SDKs ask for these two by default. They share one layer.
            "base" => Self {
                requirements: template!("python/requirements.txt", "base/requirements.txt"),
                env: &[PLOTS, MODULES],
                language: Some("python"),
                ..stock(
                    template!("python/packages.txt", "node/packages.txt"),
                    template!("node/setup.sh", "python/setup.sh", "base/setup.sh"),
                )
            },
            "code-interpreter-v1" => {
                let Self {
                    preload,
                    rehearsals,
                    ..
                } = Self::stock("python")?;
                Self {
                    preload,
                    rehearsals,
                    ..Self::stock("base")?
                }
            }
            _ => return Err(Error::UnknownTemplate(name.to_owned())),
        })
    }

    pub(super) fn debian(suite: &str, packages: &[String]) -> Result<Self> {
        if !is_name(suite, "-") {
            return Err(Error::bad_name(suite, "a Debian release, such as trixie"));
        }
        within("the list", packages.len() as u64, MAX_PACKAGES, "packages")?;
        if let Some(wrong) = packages.iter().find(|name| !is_name(name, "+-.")) {
            return Err(Error::bad_name(wrong, "the name of a Debian package"));
        }
        let names = packages.iter().map(String::as_str);
        let names = BTreeSet::from_iter(names.chain(BASE_PACKAGES.lines()));
        Ok(Self {
            suite: suite.to_owned(),
            packages: names.into_iter().flat_map(|name| [name, "\n"]).collect(),
            setup: template!("debian/setup.sh"),
            ..Self::default()
        })
    }

    /// The names and contents of the files that [`ASSEMBLE_SCRIPT`] expects from a recipe.
    pub(super) fn files(&self) -> [(&str, &str); 6] {
        [
            ("base.sh", include_str!("../../scripts/base.sh")),
            ("bytecode.sh", include_str!("../../scripts/bytecode.sh")),
            ("dpkg.cfg", include_str!("../../scripts/dpkg.cfg")),
            ("packages.txt", &self.packages),
            ("requirements.txt", self.requirements),
            ("setup.sh", self.setup),
        ]
    }

    /// Stands for everything that shapes the layer.
    pub(super) fn key(&self) -> String {
        let files = self.files().map(|(_, text)| text);
        let shared = [&self.suite, PYTHON_VERSION, ASSEMBLE_SCRIPT];
        let fingerprint = keiki_toolchain::fingerprint(shared.into_iter().chain(files));
        format!("debian root {fingerprint}")
    }
}

/// As in Debian Policy 5.6.1, but for a hyphen at the end, which asks apt to remove a package.
fn is_name(name: &str, punctuation: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    (2..=MAX_NAME_BYTES).contains(&name.len())
        && name.starts_with(is_plain)
        && !name.ends_with('-')
        && name
            .chars()
            .all(|it| is_plain(it) || punctuation.contains(it))
}

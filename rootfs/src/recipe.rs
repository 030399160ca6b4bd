//! The stock recipes, and the files that all of them share.

use crate::Error;

/// The Debian release that stock images are made of.
pub(crate) const SUITE: &str = "trixie";
/// That release's Python, which decides the wheels to fetch.
pub(crate) const PYTHON_VERSION: &str = "3.13";
/// The ordinary account that `base.sh` makes.
pub(crate) const USER: &str = "user";

/// Turns a recipe's files into an image.
pub(crate) const ASSEMBLE_SCRIPT: &str = include_str!("../scripts/assemble.sh");

pub(crate) const PYTHON: Recipe = Recipe {
    name: "python",
    packages: include_str!("../templates/python/packages.txt"),
    requirements: include_str!("../templates/python/requirements.txt"),
    setup: include_str!("../templates/python/setup.sh"),
    env: &[
        (
            "PATH",
            "/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        ),
        ("LANG", "C.UTF-8"),
        ("MPLBACKEND", "Agg"),
    ],
    preload: &["numpy", "pandas"],
    rehearsals: &[(
        "numpy",
        "import numpy\n(numpy.arange(300.0) + numpy.full(300, 0.5)).max()",
    )],
};

/// What makes one stock template differ from a bare Debian.
pub(crate) struct Recipe {
    pub(crate) name: &'static str,
    /// Debian packages, one a line.
    packages: &'static str,
    /// Wheels, in pip's format.
    requirements: &'static str,
    /// A shell script that runs in the image, beside the directory `wheels`.
    setup: &'static str,
    pub(crate) env: &'static [(&'static str, &'static str)],
    pub(crate) preload: &'static [&'static str],
    pub(crate) rehearsals: &'static [(&'static str, &'static str)],
}

impl Recipe {
    pub(crate) fn named(name: &str) -> Result<&'static Self, Error> {
        [&PYTHON]
            .into_iter()
            .find(|recipe| recipe.name == name)
            .ok_or_else(|| Error::UnknownTemplate(name.to_owned()))
    }

    /// The names and contents of the files that [`ASSEMBLE_SCRIPT`] expects from a recipe.
    pub(crate) fn files(&self) -> [(&'static str, &'static str); 5] {
        [
            ("base.sh", include_str!("../scripts/base.sh")),
            ("dpkg.cfg", include_str!("../scripts/dpkg.cfg")),
            ("packages.txt", self.packages),
            ("requirements.txt", self.requirements),
            ("setup.sh", self.setup),
        ]
    }

    pub(crate) fn fingerprint(&self) -> String {
        let files = self.files().map(|(_, text)| text);
        let shared = [SUITE, PYTHON_VERSION, ASSEMBLE_SCRIPT];
        keiki_toolchain::fingerprint(shared.into_iter().chain(files))
    }
}

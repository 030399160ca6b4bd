//! The guest kernel's configuration and build.
//!
//! The kernel is Linux 6.12's `tinyconfig` plus the commented fragments in `fragments/` and the changes
//! in `patches/`, which are compiled in, so building needs no checkout.
//! [`build_with`] adds a user's own fragment, and [`missing_options`] checks a user's own kernel.

#![forbid(unsafe_code)]

mod compile;
mod config;
mod inspect;
mod patches;
mod source;

use std::path::{Path, PathBuf};

use keiki_toolchain::{Job, cache};

pub use config::REQUIRED;
pub use inspect::missing_options;
pub use source::{MIRROR_VARIABLE, Source};

/// The long-term series that keiki builds.
pub const SERIES: &str = "6.12";

/// A built kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// The ELF file, which boots fastest.
    pub vmlinux: PathBuf,
    /// The same kernel, compressed.
    pub bzimage: PathBuf,
    /// Its whole configuration, whose header gives the exact version.
    pub config: PathBuf,
}

impl Kernel {
    fn in_directory(directory: &Path) -> Self {
        Self {
            vmlinux: directory.join("vmlinux"),
            bzimage: directory.join("bzImage"),
            config: directory.join("config"),
        }
    }
}

/// Why a kernel could not be built or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Kconfig overruled the fragments, because of a dependency or because an option is gone.
    #[error("these settings of the kernel's configuration did not take: {}", .0.join(", "))]
    SettingsIgnored(Vec<String>),
    /// A user's fragment has a line that is neither a setting nor a comment.
    #[error(
        "line {line} of the kernel's fragment, {text:?}, is neither CONFIG_NAME=VALUE nor a comment"
    )]
    NotASetting {
        /// Its number, from 1.
        line: usize,
        /// What it says, or the start of that.
        text: String,
    },
    /// A user's fragment is larger than any configuration.
    #[error("the kernel's fragment is larger than {} MiB", config::MAX_FRAGMENT_BYTES >> 20)]
    FragmentTooLarge,
    /// A user's fragment leaves a kernel that could not run a sandbox.
    #[error("the kernel's fragment takes away what a sandbox needs built in: {}", .0.join(", "))]
    RequiredRemoved(Vec<String>),
    /// The list of checksums names no release of [`SERIES`].
    #[error("{url} lists no release of Linux {SERIES}")]
    NoRelease {
        /// Where the list came from.
        url: String,
    },
    /// A download is not what its site says it should be.
    #[error("{url} has the SHA-256 {actual}, but its site lists {expected}; try again")]
    WrongChecksum {
        /// Where the file came from.
        url: String,
        /// The published sum.
        expected: String,
        /// The sum of what arrived.
        actual: String,
    },
    /// The file has the header of neither format.
    #[error("{} is not a Linux kernel: it is neither an ELF vmlinux nor a bzImage", .0.display())]
    NotAKernel(PathBuf),
    /// A tool, a download or the cache failed, or the job was cancelled.
    #[error(transparent)]
    Toolchain(#[from] keiki_toolchain::Error),
}

/// A hash of everything compiled in that shapes the kernel: its series, fragments and patches.
///
/// The point release is left out, since only the network could say which is the newest.
pub fn fingerprint() -> String {
    fingerprint_with("")
}

fn fingerprint_with(settings: &str) -> String {
    keiki_toolchain::fingerprint(
        [SERIES]
            .into_iter()
            .chain(config::FRAGMENTS)
            .chain(patches::PATCHES)
            .chain(Some(settings).filter(|it| !it.is_empty())),
    )
}

/// Returns the kernel from `cache_dir`, building it first if it is not there.
///
/// Finding it there takes no tool and no network.
pub fn build(cache_dir: &Path, job: &Job<'_>) -> Result<Kernel, Error> {
    build_with(cache_dir, "", job)
}

/// As [`build`], with the settings in `extra_fragment` laid over keiki's own.
///
/// It has the form of a `.config` file. Fragments with the same settings
/// share a kernel, whatever their order and comments.
pub fn build_with(cache_dir: &Path, extra_fragment: &str, job: &Job<'_>) -> Result<Kernel, Error> {
    build_from(&Source::for_this_host(), cache_dir, extra_fragment, job)
}

/// As [`build_with`], with a choice of where the source comes from.
pub fn build_from(
    source: &Source,
    cache_dir: &Path,
    extra_fragment: &str,
    job: &Job<'_>,
) -> Result<Kernel, Error> {
    let extra = config::settings_of(extra_fragment)?;
    let entry = format!("kernel-{}", fingerprint_with(&extra));
    let directory = cache::get_or_build(cache_dir, &entry, job, |workshop| {
        compile::find_tools()?;
        let tree = source.unpack(&workshop.scratch, job)?;
        patches::apply(&tree, job)?;
        compile::compile(&tree, &extra, &Kernel::in_directory(&workshop.output), job)
    })?;
    Ok(Kernel::in_directory(&directory))
}

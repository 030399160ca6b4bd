//! The guest kernel's configuration and build.
//!
//! The kernel is Linux 6.12's `tinyconfig` plus the commented fragments in `fragments/` and the changes
//! in `patches/`, which are compiled in, so building needs no checkout.
//! [`missing_options`] checks a user's own kernel.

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
pub enum Error {
    /// Kconfig overruled the fragments, because of a dependency or because an option is gone.
    #[error("these settings of the kernel's configuration did not take: {}", .0.join(", "))]
    SettingsIgnored(Vec<String>),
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
    keiki_toolchain::fingerprint(
        [SERIES]
            .into_iter()
            .chain(config::FRAGMENTS)
            .chain(patches::PATCHES),
    )
}

/// Returns the kernel from `cache_dir`, building it first if it is not there.
///
/// Finding it there takes no tool and no network.
pub fn build(cache_dir: &Path, job: &Job<'_>) -> Result<Kernel, Error> {
    build_from(&Source::for_this_host(), cache_dir, job)
}

/// As [`build`], with a choice of where the source comes from.
pub fn build_from(source: &Source, cache_dir: &Path, job: &Job<'_>) -> Result<Kernel, Error> {
    let entry = format!("kernel-{}", fingerprint());
    let directory = cache::get_or_build(cache_dir, &entry, job, |workshop| {
        compile::find_tools()?;
        let tree = source.unpack(&workshop.scratch, job)?;
        patches::apply(&tree, job)?;
        compile::compile(&tree, &Kernel::in_directory(&workshop.output), job)
    })?;
    Ok(Kernel::in_directory(&directory))
}

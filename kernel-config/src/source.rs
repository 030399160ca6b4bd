//! Fetches and unpacks the kernel's source.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use keiki_toolchain::debian::{self, Archive};
use keiki_toolchain::{Call, IoContext, Job, Tool, sha256_file};

use crate::{Error, SERIES};

/// Names a directory laid out as kernel.org's `v6.x/`, to fetch the source from.
pub const MIRROR_VARIABLE: &str = "KEIKI_KERNEL_MIRROR";
const KERNEL_ORG: &str = "https://cdn.kernel.org/pub/linux/kernel/v6.x";

const CURL: Tool = Tool::new("curl", "curl");
const TAR: Tool = Tool::new("tar", "tar");
const XZ: Tool = Tool::new("xz", "xz-utils");

/// Directories, separated by spaces, that hold three quarters of the tree and no code that we
/// compile. Their makefiles and Kconfig files are still read.
const UNUSED_DIRECTORIES: &str = "Documentation sound tools/perf tools/testing \
    arch/arm arch/arm64 arch/m68k arch/mips arch/powerpc arch/riscv arch/s390 arch/sh arch/sparc \
    drivers/accel drivers/clk drivers/crypto drivers/gpu drivers/hwmon drivers/iio \
    drivers/infiniband drivers/media drivers/net/ethernet drivers/net/wireless drivers/pinctrl \
    drivers/scsi drivers/staging drivers/usb";
const UNUSED_FILES: [&str; 5] = ["*.[chS]", "*.dts*", "*.json", "*.rst", "*.yaml"];

/// Where the newest release of [`SERIES`] comes from.
#[derive(Clone, Debug)]
pub enum Source {
    /// Debian's source package, which apt checks against the archive's signature.
    Debian(Archive),
    /// A tarball, checked against the `sha256sums.asc` beside it.
    Tarball {
        /// The directory that holds both.
        base_url: String,
    },
}

impl Source {
    /// The mirror that [`MIRROR_VARIABLE`] names; or else Debian, if this host has apt and
    /// Debian's keys; or else kernel.org.
    pub(crate) fn for_this_host() -> Self {
        if let Ok(base_url) = env::var(MIRROR_VARIABLE) {
            return Self::Tarball { base_url };
        }
        match Archive::new(debian::DOWNLOAD_SUITE) {
            Ok(archive) => Self::Debian(archive),
            Err(_) => Self::Tarball {
                base_url: KERNEL_ORG.to_owned(),
            },
        }
    }

    /// Returns a source tree, made inside `scratch`.
    pub(crate) fn unpack(&self, scratch: &Path, job: &Job<'_>) -> Result<PathBuf, Error> {
        for tool in [TAR, XZ] {
            tool.find()?;
        }
        let downloads = scratch.join("downloads");
        fs::create_dir(&downloads).cannot("create", &downloads)?;
        let top = match self {
            Self::Debian(archive) => fetch_package(archive, &downloads, job)?,
            Self::Tarball { base_url } => fetch_release(base_url, &downloads, job)?,
        };

        job.step("unpacking the kernel's source");
        TAR.call()
            .dir(scratch)
            .args(["--extract", "--no-same-owner", "--anchored"])
            .args(["--use-compress-program", "xz --threads=0"])
            .args(exclusions(&top))
            .arg("--file")
            .arg(downloads.join(format!("{top}.tar.xz")))
            .run(job)?;
        fs::remove_dir_all(&downloads).cannot("remove", &downloads)?;
        Ok(scratch.join(top))
    }
}

fn exclusions(top: &str) -> impl Iterator<Item = String> {
    UNUSED_DIRECTORIES.split(' ').flat_map(move |directory| {
        UNUSED_FILES.map(|files| format!("--exclude={top}/{directory}/{files}"))
    })
}

/// Leaves `NAME.tar.xz` in `downloads` and returns NAME, which is also its top directory.
fn fetch_package(archive: &Archive, downloads: &Path, job: &Job<'_>) -> Result<String, Error> {
    let name = format!("linux-source-{SERIES}");
    let package = archive.download(&name, downloads, job)?;
    package.extract(downloads, job)?;
    let tarball = format!("{name}.tar.xz");
    let packaged = downloads.join("usr/src").join(&tarball);
    fs::rename(&packaged, downloads.join(tarball)).cannot("move", &packaged)?;
    Ok(name)
}

/// As [`fetch_package`], from kernel.org or a mirror of it.
fn fetch_release(base_url: &str, downloads: &Path, job: &Job<'_>) -> Result<String, Error> {
    job.step("downloading the kernel's source");
    let base_url = base_url.trim_end_matches('/');
    let url = format!("{base_url}/sha256sums.asc");
    let sums = curl(&url).output(job)?;
    let sums = String::from_utf8_lossy(&sums);
    let (patch, expected) = newest_release(&sums).ok_or(Error::NoRelease { url })?;

    let name = format!("linux-{SERIES}.{patch}");
    let url = format!("{base_url}/{name}.tar.xz");
    let tarball = downloads.join(format!("{name}.tar.xz"));
    curl(&url).arg("--output").arg(&tarball).run(job)?;
    let actual = sha256_file(&tarball)?;
    if actual != expected {
        return Err(Error::WrongChecksum {
            url,
            expected: expected.to_owned(),
            actual,
        });
    }
    Ok(name)
}

fn curl(url: &str) -> Call {
    let quiet = ["--fail", "--silent", "--show-error"];
    let call = CURL.call().args(quiet);
    call.args(["--location", "--retry", "2", "--url", url])
}

/// The highest patch level of [`SERIES`] in a list of checksums, and its tarball's sum.
fn newest_release(sums: &str) -> Option<(u32, &str)> {
    let prefix = format!("linux-{SERIES}.");
    sums.lines()
        .filter_map(|line| {
            let (sum, file) = line.split_once("  ")?;
            let patch = file.strip_prefix(&prefix)?.strip_suffix(".tar.xz")?;
            Some((patch.parse().ok()?, sum))
        })
        .max()
}

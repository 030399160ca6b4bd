//! Gathers a recipe's inputs on the host, and has `scripts/assemble.sh` make an image of them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use keiki_toolchain::debian::{self, Archive};
use keiki_toolchain::{Call, IoContext, Job, Tool};

use crate::Error;
use crate::recipe::{ASSEMBLE_SCRIPT, PYTHON_VERSION, Recipe, SUITE};

/// Linux adds device memory in units of this many bytes.
const PMEM_ALIGNMENT: u64 = 2 << 20;

/// The tags of the wheels that the image can load. Older versions of pip match them literally.
const WHEEL_PLATFORMS: [&str; 2] = ["manylinux_2_28_x86_64", "manylinux2014_x86_64"];

const MKFS_EROFS: Tool = Tool::new("mkfs.erofs", "erofs-utils");
const MMDEBSTRAP: Tool = Tool::new("mmdebstrap", "mmdebstrap");
const NEWUIDMAP: Tool = Tool::new("newuidmap", "uidmap");
const PIP: Tool = Tool::new("pip3", "python3-pip");
const SH: Tool = Tool::new("sh", "dash");
const TAR: Tool = Tool::new("tar", "tar");

/// Builds `recipe` into the new file `image`, working in the empty directory `scratch`.
pub(crate) fn assemble(
    recipe: &Recipe,
    scratch: &Path,
    image: &Path,
    job: &Job<'_>,
) -> Result<(), Error> {
    for tool in [MMDEBSTRAP, MKFS_EROFS, PIP, TAR] {
        tool.find()?;
    }
    let script = script_as_root(scratch, job)?;
    let inputs = gather_inputs(recipe, scratch, job)?;

    script
        .arg(SUITE)
        .stdin(File::open(&inputs).cannot("read", &inputs)?)
        .stdout(File::create(image).cannot("create", image)?)
        .watch(job, |line| {
            if let Some(step) = line.strip_prefix("step: ") {
                job.step(step);
            }
        })?;
    Ok(pad(image).cannot("write", image)?)
}

/// Prepares to run the script as root, since an image's files have several owners. An ordinary
/// user becomes root of a user namespace through mmdebstrap, which knows how to map the ids.
fn script_as_root(scratch: &Path, job: &Job<'_>) -> Result<Call, Error> {
    let script = ["-c", ASSEMBLE_SCRIPT, "assemble.sh"];
    if rustix::process::geteuid().is_root() {
        return Ok(SH.call().dir(scratch).args(script).arg("here"));
    }
    NEWUIDMAP.find()?;
    let unshared = || {
        let call = MMDEBSTRAP.call().dir(Path::new("/"));
        call.arg("--unshare-helper")
    };
    let probe = unshared().args(["mount", "-t", "tmpfs", "keiki", "/tmp"]);
    probe.run(job).map_err(|error| match error {
        keiki_toolchain::Error::ToolFailed { .. } => Error::NoUserNamespace(error),
        other => other.into(),
    })?;
    Ok(unshared().arg("sh").args(script).arg("in-memory"))
}

/// Writes a tar archive of the recipe's files, its wheels and apt's settings. They travel on a
/// descriptor because root of a user namespace may not be allowed into the user's home.
fn gather_inputs(recipe: &Recipe, scratch: &Path, job: &Job<'_>) -> Result<PathBuf, Error> {
    let directory = scratch.join("inputs");
    fs::create_dir(&directory).cannot("create", &directory)?;
    let sources = Archive::new(SUITE)?.sources_list();
    let network = debian::network_settings(job)?;
    let for_apt = [("sources.list", &*sources), ("apt.conf", &*network)];
    for (name, text) in recipe.files().into_iter().chain(for_apt) {
        fs::write(directory.join(name), text).cannot("write to", &directory)?;
    }

    // The host's pip fetches, so that its index and certificates apply and stay out of the image.
    job.step("downloading Python packages");
    PIP.call()
        .dir(&directory)
        .env("TMPDIR", scratch)
        .args(["download", "--no-cache-dir", "--disable-pip-version-check"])
        .args(["--no-deps", "--only-binary=:all:", "--dest=wheels"])
        .args(["--python-version", PYTHON_VERSION])
        .args(WHEEL_PLATFORMS.map(|platform| format!("--platform={platform}")))
        .arg("--requirement=requirements.txt")
        .run(job)?;

    let archive = scratch.join("inputs.tar");
    let tar = TAR.call().dir(&directory).args(["--create", "--file"]);
    tar.arg(&archive).arg(".").run(job)?;
    Ok(archive)
}

fn pad(image: &Path) -> std::io::Result<()> {
    let file = File::options().write(true).open(image)?;
    file.set_len(file.metadata()?.len().next_multiple_of(PMEM_ALIGNMENT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_grows_to_the_next_two_mebibytes_and_no_further() {
        let image = tempfile::NamedTempFile::new().unwrap();
        fs::write(&image, "superblock").unwrap();
        for _ in 0..2 {
            pad(image.path()).unwrap();
            let bytes = fs::read(&image).unwrap();
            assert_eq!(bytes.len(), 2 << 20);
            assert!(bytes.starts_with(b"superblock"));
        }
    }
}

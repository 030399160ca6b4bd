//! Gathers a recipe's inputs on the host, and has `scripts/assemble.sh` make a root of them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use keiki_toolchain::debian::{self, Archive};
use keiki_toolchain::{Call, IoContext, Job, Tool};

use super::recipe::{ASSEMBLE_SCRIPT, PYTHON_VERSION, Recipe};
use crate::Error;

/// The tags of the wheels that the image can load. Older versions of pip match them literally.
const WHEEL_PLATFORMS: [&str; 2] = ["manylinux_2_28_x86_64", "manylinux2014_x86_64"];

const MMDEBSTRAP: Tool = Tool::new("mmdebstrap", "mmdebstrap");
const NEWUIDMAP: Tool = Tool::new("newuidmap", "uidmap");
const PIP: Tool = Tool::new("pip3", "python3-pip");
const SH: Tool = Tool::new("sh", "dash");
const TAR: Tool = Tool::new("tar", "tar");

/// Builds `recipe` into the new tar file `archive`, working in the empty directory `scratch`.
pub(super) fn assemble(
    recipe: &Recipe,
    scratch: &Path,
    archive: &Path,
    job: &Job<'_>,
) -> Result<(), Error> {
    for tool in [MMDEBSTRAP, TAR] {
        tool.find()?;
    }
    let script = script_as_root(scratch, job)?;
    let inputs = gather_inputs(recipe, scratch, job)?;

    script
        .arg(&recipe.suite)
        .stdin(File::open(&inputs).cannot("read", &inputs)?)
        .stdout(File::create(archive).cannot("create", archive)?)
        .watch(job, |line| {
            if let Some(step) = line.strip_prefix("step: ") {
                job.step(step);
            }
        })?;
    Ok(())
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
    let sources = Archive::new(&recipe.suite)?.sources_list();
    let network = debian::network_settings(job)?;
    let for_apt = [("sources.list", &*sources), ("apt.conf", &*network)];
    for (name, text) in recipe.files().into_iter().chain(for_apt) {
        fs::write(directory.join(name), text).cannot("write to", &directory)?;
    }

    if !recipe.requirements.is_empty() {
        download_wheels(&directory, scratch, job)?;
    }

    let archive = scratch.join("inputs.tar");
    let tar = TAR.call().dir(&directory).args(["--create", "--file"]);
    tar.arg(&archive).arg(".").run(job)?;
    Ok(archive)
}

/// The host's pip fetches, so that its index and certificates apply and stay out of the image.
fn download_wheels(directory: &Path, scratch: &Path, job: &Job<'_>) -> Result<(), Error> {
    job.step("downloading Python packages");
    PIP.call()
        .dir(directory)
        .env("TMPDIR", scratch)
        .args(["download", "--no-cache-dir", "--disable-pip-version-check"])
        .args(["--no-deps", "--only-binary=:all:", "--dest=wheels"])
        .args(["--python-version", PYTHON_VERSION])
        .args(WHEEL_PLATFORMS.map(|platform| format!("--platform={platform}")))
        .arg("--requirement=requirements.txt")
        .run(job)?;
    Ok(())
}

//! Builds a static binary of this workspace from a build script, so that a crate can embed it.
//!
//! keiki carries programs that run as PID 1 of an otherwise empty machine. They must be static
//! and small however keiki itself is built, and Cargo's artifact dependencies are not stable, so
//! a second Cargo builds them.
//!
//! ```no_run
//! let init = keiki_embed::static_binary("keiki-init", "keiki-init");
//! println!("cargo::rustc-env=GUEST_INIT={}", init.display());
//! // The crate then says `include_bytes!(env!("GUEST_INIT"))`.
//! ```

#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs, io};

const TARGET: &str = "x86_64-unknown-linux-gnu";

/// Variables through which the outer build's wrappers, flags and profile would reach the inner.
const OUTER_SETTINGS: [&str; 7] = [
    "CARGO_BUILD_RUSTC_WORKSPACE_WRAPPER",
    "CARGO_BUILD_BUILD_DIR",
    "CARGO_INCREMENTAL",
    "CARGO_PROFILE_",
    "CLIPPY_",
    "RUSTC_WORKSPACE_WRAPPER",
    "RUSTFLAGS",
];

/// Builds the binary `bin` of `package`, static, optimised and stripped, and returns its path.
///
/// Call it from a build script. It tells Cargo to run the script again when a source of the binary
/// changes. If the build fails, it ends the script, and Cargo shows the compiler's messages.
/// `package` must not depend on the calling crate.
pub fn static_binary(package: &str, bin: &str) -> PathBuf {
    build(package, bin).unwrap_or_else(|error| {
        eprintln!("cannot build {bin} of {package}: {error}");
        process::exit(1)
    })
}

fn build(package: &str, bin: &str) -> io::Result<PathBuf> {
    let out_dir = path_from_cargo("OUT_DIR")?;
    let target_dir = shared_target_dir(&out_dir);
    let status = isolated_cargo()?
        .args(["build", "--release", "--target", TARGET])
        .args(["--package", package, "--bin", bin, "--target-dir"])
        .arg(&target_dir)
        // Cargo reads a build script's standard output as instructions.
        .stdout(io::stderr())
        .status()?;
    if !status.success() {
        return Err(io::Error::other(format!("cargo ended with {status}")));
    }

    let built = target_dir.join(TARGET).join("release").join(bin);
    watch_inputs(&built.with_extension("d"), &target_dir)?;
    // Another profile's build may replace the shared file while this one's compiler reads it.
    let copy = out_dir.join(bin);
    fs::copy(built, &copy)?;
    Ok(copy)
}

fn isolated_cargo() -> io::Result<Command> {
    let mut cargo = Command::new(path_from_cargo("CARGO")?);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if OUTER_SETTINGS.iter().any(|outer| text.starts_with(outer)) {
            cargo.env_remove(name);
        }
    }
    cargo
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_PROFILE_RELEASE_STRIP", "symbols");
    Ok(cargo)
}

/// One directory for debug, release and clippy runs. It cannot be the outer build's own, which
/// that build keeps locked.
fn shared_target_dir(out_dir: &Path) -> PathBuf {
    // OUT_DIR is <target directory>[/<triple>]/<profile>/build/<package>/out.
    let above_profile = out_dir.ancestors().nth(4).unwrap_or(out_dir);
    above_profile.join("embedded")
}

/// Has Cargo watch the binary's sources, and the manifests and lock file above them.
fn watch_inputs(dep_info: &Path, target_dir: &Path) -> io::Result<()> {
    let mut inputs = prerequisites(&fs::read_to_string(dep_info)?);
    // What this build has generated would count as changed, and have the next build do it all again.
    inputs.retain(|it| !it.starts_with(target_dir));
    let manifests: Vec<_> = inputs
        .iter()
        .flat_map(|source| source.ancestors().skip(1))
        .flat_map(|directory| ["Cargo.toml", "Cargo.lock"].map(|name| directory.join(name)))
        .filter(|manifest| manifest.is_file())
        .collect();
    inputs.extend(manifests);
    inputs.sort();
    inputs.dedup();
    for input in inputs {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    Ok(())
}

/// The paths after the colon of a Makefile rule, in which a backslash protects a space.
fn prerequisites(rule: &str) -> Vec<PathBuf> {
    rule.replace("\\ ", "\0")
        .split_ascii_whitespace()
        .skip(1)
        .map(|path| path.replace('\0', " ").into())
        .collect()
}

fn path_from_cargo(variable: &str) -> io::Result<PathBuf> {
    env::var_os(variable)
        .map(PathBuf::from)
        .ok_or_else(|| io::Error::other(format!("{variable} is unset: call from a build script")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_space_in_a_source_path_does_not_split_it() {
        assert_eq!(
            prerequisites("/my\\ work/init: /my\\ work/main.rs /lib.rs\n"),
            [Path::new("/my work/main.rs"), Path::new("/lib.rs")]
        );
    }

    #[test]
    fn profiles_share_one_target_directory() {
        assert_eq!(
            shared_target_dir(Path::new("/target/debug/build/a-1/out")),
            shared_target_dir(Path::new("/target/release/build/b-2/out"))
        );
    }
}

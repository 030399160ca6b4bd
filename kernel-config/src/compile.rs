//! Configures and compiles a source tree.

use std::fs;
use std::num::NonZero;
use std::path::Path;
use std::thread;

use keiki_toolchain::{Call, IoContext, Job, Tool};

use crate::config::{Config, FRAGMENTS};
use crate::patches::PATCH;
use crate::{Error, Kernel};

const MAKE: Tool = Tool::new("make", "make");
const CALLED_BY_MAKE: [Tool; 6] = [
    Tool::new("bc", "bc"),
    Tool::new("bison", "bison"),
    Tool::new("flex", "flex"),
    Tool::new("gcc", "gcc"),
    Tool::new("lz4", "lz4"),
    Tool::new("perl", "perl"),
];

/// About how many C files the configuration compiles. Only the progress report depends on it.
const C_FILES: u64 = 1020;

/// Fails if a tool is missing, before anything has been downloaded.
pub(crate) fn find_tools() -> Result<(), Error> {
    for tool in [MAKE, PATCH].into_iter().chain(CALLED_BY_MAKE) {
        tool.find()?;
    }
    Ok(())
}

/// Builds the kernel in `tree` with the `extra` settings, and moves its files to the places that
/// `kernel` names.
pub(crate) fn compile(
    tree: &Path,
    extra: &str,
    kernel: &Kernel,
    job: &Job<'_>,
) -> Result<(), Error> {
    configure(tree, extra, job)?;

    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let mut compiled = 0;
    let result = make(tree, "bzImage")
        .arg(format!("--jobs={cores}"))
        .watch(job, |line| {
            if line.starts_with("  CC ") {
                compiled += 1;
                job.count("compiling the kernel", compiled, C_FILES);
            }
        });
    result.map_err(name_missing_headers)?;

    for (built, kept) in [
        ("vmlinux", &kernel.vmlinux),
        ("arch/x86/boot/bzImage", &kernel.bzimage),
        (".config", &kernel.config),
    ] {
        fs::rename(tree.join(built), kept).cannot("write", kept)?;
    }
    Ok(())
}

/// Kconfig drops a setting whose dependencies are not met and says nothing, so check its result.
fn configure(tree: &Path, extra: &str, job: &Job<'_>) -> Result<(), Error> {
    job.step("configuring the kernel");
    let path = tree.join(".config");
    let read = || fs::read_to_string(&path).cannot("read", &path);
    let stock = FRAGMENTS.concat();

    make(tree, "tinyconfig").run(job)?;
    // Of two settings of one option, the later wins.
    fs::write(&path, read()? + &stock + extra).cannot("write", &path)?;
    make(tree, "olddefconfig").run(job)?;

    // What a user asks for may well overrule keiki's other choices, by selecting or hiding them.
    let (result, wanted) = (read()?, if extra.is_empty() { &stock } else { extra });
    let result = Config::parse(&result);
    match (result.departures_from(wanted), result.missing()) {
        (ignored, _) if !ignored.is_empty() => Err(Error::SettingsIgnored(ignored)),
        (_, missing) if !missing.is_empty() => Err(Error::RequiredRemoved(missing)),
        _ => Ok(()),
    }
}

/// Kbuild takes dozens of settings from the environment, and an outer make adds its own. It would
/// also write the builder's name and host into every guest's `/proc/version`.
fn make(tree: &Path, target: &str) -> Call {
    MAKE.call()
        .isolated()
        .dir(tree)
        .env("TMPDIR", tree)
        .env("KBUILD_BUILD_USER", "keiki")
        .env("KBUILD_BUILD_HOST", "keiki")
        .arg(target)
}

/// The build's own tools need libelf's headers, which no search of `PATH` would find.
fn name_missing_headers(error: keiki_toolchain::Error) -> keiki_toolchain::Error {
    use keiki_toolchain::Error::{Missing, ToolFailed};
    match error {
        ToolFailed { last_lines, .. } if last_lines.contains("elf.h: No such file") => Missing {
            what: "libelf.h",
            package: "libelf-dev",
        },
        other => other,
    }
}

//! Directories for guests to work on.

use std::fs;
use std::path::Path;
use std::process::Command;

use keiki_sandbox::{Options, Sandbox, WorkspaceMode};
use tempfile::TempDir;

use crate::fixture::warm;

/// Keeps the user's own settings out of a test.
pub(crate) const GIT: &str = "git -c user.name=test -c user.email=test@example.org";

/// A directory with each of `files` in it.
pub(crate) fn project(files: &[(&str, &str)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    directory
}

pub(crate) fn options(directory: &Path, mode: WorkspaceMode) -> Options {
    let mut options = Options::default();
    (options.workspace, options.workspace_mode) = (Some(directory.into()), mode);
    options
}

pub(crate) fn attach(directory: &Path, mode: WorkspaceMode) -> Sandbox {
    warm().spawn(&options(directory, mode)).unwrap()
}

/// What a shell script prints in a directory of the host.
#[track_caller]
pub(crate) fn on_host(directory: &Path, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(directory);
    shell
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .env("GIT_CONFIG_NOSYSTEM", "1");
    let output = shell.output().unwrap();
    assert!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into()
}

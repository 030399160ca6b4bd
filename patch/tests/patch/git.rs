//! The real git, in a scratch directory and without the user's settings.

use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::tree::{Tree, store};

pub(crate) struct Checkout(TempDir);

impl Checkout {
    /// A directory that is not a repository.
    pub(crate) fn plain(tree: &Tree) -> Self {
        let checkout = Self(TempDir::new().unwrap());
        store(tree, checkout.path());
        checkout
    }

    pub(crate) fn repository(tree: &Tree, object_format: &str) -> Self {
        let checkout = Self::plain(tree);
        checkout.git(
            &["init", "--template=", "--object-format", object_format],
            b"",
        );
        checkout
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    #[track_caller]
    pub(crate) fn git(&self, arguments: &[&str], input: &[u8]) -> Vec<u8> {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input).unwrap();
        stdin.rewind().unwrap();
        let output = Command::new("git")
            .args(arguments)
            .current_dir(self.path())
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("GIT_CEILING_DIRECTORIES", self.path().parent().unwrap())
            .stdin(stdin)
            .output()
            .expect("these tests need git");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "git {arguments:?}: {errors}");
        output.stdout
    }
}

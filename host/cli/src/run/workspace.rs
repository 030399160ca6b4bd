//! The options of `keiki run` and `keiki mcp` that say what the guest sees of this machine's files.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::value_parser;
use keiki_sandbox::{Masks, Mount, Options, WorkspaceMode};

use crate::units;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Workspace")]
pub(crate) struct Args {
    /// A directory for the guest to see at /workspace, its working directory
    #[arg(long, value_name = "DIR", group = "files")]
    workspace: Option<PathBuf>,
    /// A directory of the image to use as the workspace, where it is
    #[arg(long, value_name = "PATH", conflicts_with = "workspace")]
    workspace_from: Option<PathBuf>,
    /// copy (DIR is never changed), read-only or write-through
    #[arg(long, value_name = "MODE", default_value_t, requires = "files")]
    workspace_mode: WorkspaceMode,
    /// Where the guest sees the workspace [default: /workspace]
    #[arg(long, value_name = "PATH")]
    workspace_path: Option<PathBuf>,
    /// A further directory for the guest to read at PATH; may be repeated
    #[arg(long, value_name = "DIR:PATH", value_parser = OsStringValueParser::new().try_map(|it| mount(&it)))]
    mount: Vec<Mount>,
    /// The most data that the guest may add to the workspace [default: 16G]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    quota: Option<u64>,
    /// The most files and directories that it may add [default: 1048576]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    inodes: Option<u64>,
    /// Mask these files too, besides .env and the like; may be repeated
    #[arg(long, value_name = "PATTERN")]
    mask: Vec<String>,
    /// Show these files as they are; may be repeated
    #[arg(long, value_name = "PATTERN")]
    unmask: Vec<String>,
    /// Mask nothing but what --mask names
    #[arg(long)]
    no_masks: bool,
}

impl Args {
    pub(crate) fn options(&self) -> Result<Options> {
        let mut options = Options::default();
        options.workspace = self.workspace.clone();
        options.workspace_from = self.workspace_from.clone();
        options.workspace_mode = self.workspace_mode;
        options.workspace_path = self.workspace_path.clone();
        options.mounts = self.mount.clone();
        (options.quota_bytes, options.inodes) = (self.quota, self.inodes);
        if self.no_masks {
            options.masks = Masks::none();
        }
        for pattern in &self.mask {
            options.masks.add(pattern).context("cannot use --mask")?;
        }
        for pattern in &self.unmask {
            options
                .masks
                .exempt(pattern)
                .context("cannot use --unmask")?;
        }
        Ok(options)
    }
}

/// `DIR` may hold colons, and Docker's `:ro` may follow.
fn mount(text: &OsStr) -> Result<Mount, &'static str> {
    let bytes = text.as_bytes();
    if bytes.ends_with(b":rw") {
        return Err("a mount is read-only; only the workspace can be written to");
    }
    let bytes = bytes.strip_suffix(b":ro").unwrap_or(bytes);
    let colon = bytes.windows(2).rposition(|pair| pair == b":/");
    match colon.map(|colon| bytes.split_at(colon)) {
        Some((directory @ [_, ..], [_, path @ ..])) => Ok(Mount::new(
            OsStr::from_bytes(directory),
            OsStr::from_bytes(path),
        )),
        _ => Err("expected a directory and an absolute path in the guest, such as data:/data"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_split_before_the_guests_path() {
        for (text, directory) in [
            ("a:/b", "a"),
            ("10:30:/b:ro", "10:30"),
            ("/a:/c:/b", "/a:/c"),
        ] {
            assert_eq!(mount(text.as_ref()), Ok(Mount::new(directory, "/b")));
        }
        for text in ["a", "a:b", ":/b", "a:/b:rw"] {
            assert!(mount(text.as_ref()).is_err(), "{text}");
        }
    }
}

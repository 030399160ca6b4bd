//! `keiki sandbox create`.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use flate2::{Compression, GzBuilder};
use keiki_client::{Client, Remote};
use serde_json::{Value, json};

use super::Lifetime;
use super::exec::Variables;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// A template, or a snapshot of yours [default: the service's]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    #[command(flatten)]
    lifetime: Lifetime,
    /// Pause it at its timeout, instead of ending it
    #[arg(long)]
    auto_pause: bool,
    #[command(flatten)]
    env: Variables,
    /// Let it use this secret of yours; may be repeated
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,

    /// Upload a directory of this machine
    #[arg(long, value_name = "DIR", group = "files", help_heading = "Workspace")]
    workspace: Option<PathBuf>,
    /// Upload a tar archive, which stays as an artifact
    #[arg(long, value_name = "FILE", group = "files", help_heading = "Workspace")]
    archive: Option<PathBuf>,
    /// Use a directory of the service's machine, beneath one of its roots
    #[arg(long, value_name = "DIR", group = "files", help_heading = "Workspace")]
    host_directory: Option<String>,
    /// Have the service check out a repository
    #[arg(long, value_name = "URL", group = "files", help_heading = "Workspace")]
    git: Option<String>,
    /// A whole hash, a branch or a tag [default: HEAD]
    #[arg(long, requires = "git", help_heading = "Workspace")]
    commit: Option<String>,
    /// The secret of yours that is the repository's token
    #[arg(
        long,
        value_name = "NAME",
        requires = "git",
        help_heading = "Workspace"
    )]
    git_secret: Option<String>,
    /// Whether the guest may write to a copy of it [default: copy]
    #[arg(long, value_name = "MODE", value_parser = ["copy", "read-only"], requires = "files", help_heading = "Workspace")]
    workspace_mode: Option<String>,
}

impl Args {
    pub(super) fn create(&self, client: &Client) -> Result<Remote> {
        let env = self.env.resolve()?;
        let packed = self
            .workspace
            .as_ref()
            .map(|it| pack(it).with_context(|| format!("cannot read {it:?}")));
        let given = self
            .archive
            .as_ref()
            .map(|it| File::open(it).with_context(|| format!("cannot read {it:?}")));
        let hash = packed
            .or(given)
            .map(|file| anyhow::Ok(client.upload(&mut file?)?))
            .transpose()?;
        let workspace = match (&hash, &self.host_directory, &self.git) {
            (Some(hash), ..) => json!({"archive": hash}),
            (_, Some(path), _) => json!({"directory": path}),
            (.., Some(url)) => {
                json!({"git": {"repository": url, "commit": self.commit, "secret": self.git_secret}})
            }
            _ => Value::Null,
        };
        let created = client.create(&json!({
            "template": self.template, "timeout": self.lifetime.seconds(), "auto_pause": self.auto_pause,
            "env": env, "secrets": self.secret, "workspace": workspace, "workspace_mode": self.workspace_mode,
        }));
        if let Some(hash) = hash.filter(|_| self.workspace.is_some()) {
            // If it stays, it only takes space.
            let _ = client.call(
                "DELETE",
                &format!("/keiki/v1/artifacts/{hash}"),
                &Value::Null,
            );
        }
        Ok(created?)
    }
}

fn pack(directory: &Path) -> Result<File> {
    // This makes its hash its own, so that removing it takes no other upload away.
    let mark = format!("{} {:?}", std::process::id(), SystemTime::now());
    let mut archive = tar::Builder::new(
        GzBuilder::new()
            .comment(mark)
            .write(tempfile::tempfile()?, Compression::fast()),
    );
    add(&mut archive, &directory.canonicalize()?, Path::new(""))?;
    let mut file = archive.into_inner()?.finish()?;
    Ok(file.rewind().map(|()| file)?)
}

/// Sockets and the like are left out.
fn add(archive: &mut tar::Builder<impl Write>, directory: &Path, name: &Path) -> Result<()> {
    archive.follow_symlinks(false);
    for entry in directory.read_dir()? {
        let (kind, path, name) =
            entry.and_then(|it| Ok((it.file_type()?, it.path(), name.join(it.file_name()))))?;
        if kind.is_dir() || kind.is_file() || kind.is_symlink() {
            archive
                .append_path_with_name(&path, &name)
                .with_context(|| format!("at {name:?}"))?;
        }
        if kind.is_dir() {
            add(archive, &path, &name)?;
        }
    }
    Ok(())
}

//! What `keiki run` makes its sandbox from: a template, an image, or a user's snapshot.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use keiki_sandbox::egress::Policy;
use keiki_sandbox::{
    Description, Foundation, Home, Machine, Options, Snapshot, Template, WorkspaceMode,
};

use super::Args;
use crate::signals::Signals;
use crate::{progress, template, units};

pub(super) enum Source<'a> {
    Template(&'a str),
    Image(&'a str),
    Snapshot(&'a str, Box<Description>),
}

/// The workspace that the sandbox will have.
pub(super) struct Workspace {
    pub(super) directory: Option<PathBuf>,
    pub(super) mode: WorkspaceMode,
    /// In the guest.
    pub(super) path: PathBuf,
    pub(super) has_mounts: bool,
}

/// A source whose files are all there.
pub(super) enum Ready<'a> {
    Template(Box<Template>),
    Snapshot(&'a str),
}

impl<'a> Source<'a> {
    /// Refuses at once what it can of a wrong `options`.
    pub(super) fn find(args: &'a Args, home: &Home, options: &Options) -> Result<Self> {
        let Some(name) = &args.from else {
            options.check()?;
            return Ok(args
                .image
                .as_deref()
                .map_or(Self::Template(args.template()), Self::Image));
        };
        Ok(Self::Snapshot(name, Snapshot::describe(home, name)?.into()))
    }

    pub(super) fn workspace(&self, options: &Options) -> Workspace {
        let saved = match self {
            Self::Template(_) | Self::Image(_) => None,
            Self::Snapshot(_, description) => Some(description),
        };
        let path = (options.workspace_path.as_deref()).or(saved.map(|it| &*it.workspace_path));
        let with_directory = saved.filter(|it| it.workspace.is_some());
        Workspace {
            directory: options
                .workspace
                .clone()
                .or_else(|| saved?.workspace.clone()),
            mode: with_directory.map_or(options.workspace_mode, |it| it.workspace_mode),
            path: path.unwrap_or(Path::new("/workspace")).into(),
            has_mounts: !options.mounts.is_empty() || saved.is_some_and(|it| !it.mounts.is_empty()),
        }
    }

    /// Its name, and for a snapshot what it is.
    pub(super) fn origin(&self) -> (&'a str, Option<Description>) {
        match self {
            Self::Template(name) | Self::Image(name) => (name, None),
            Self::Snapshot(name, description) => (name, Some(Description::clone(description))),
        }
    }

    pub(super) fn policy(&self) -> Option<&Policy> {
        match self {
            Self::Template(_) | Self::Image(_) => None,
            Self::Snapshot(_, description) => Some(&description.policy),
        }
    }

    pub(super) fn prepare(
        self,
        args: &Args,
        home: &Home,
        carried: &mut Vec<(OsString, OsString)>,
        signals: &Signals,
    ) -> Result<(Ready<'a>, Machine)> {
        let template = match self {
            Self::Template(name) => {
                progress::watch(signals, |build| Template::open_or_build(home, name, build))?
            }
            Self::Image(reference) => {
                let (foundation, variable) = template::fetch_once(signals, |build| {
                    Foundation::fetch_image(home, reference, template::cache(args.pull), build)
                })?;
                carried.push(variable);
                progress::watch(signals, |build| foundation.as_it_is(home, build))?
            }
            Self::Snapshot(name, description) => {
                let saved = description.machine;
                ensure!(
                    args.machine(saved.clone()).memory_bytes == saved.memory_bytes,
                    "the snapshot's machine has {} of RAM, which is too little for that --memory",
                    units::show_size(saved.memory_bytes)
                );
                return Ok((Ready::Snapshot(name), saved));
            }
        };
        let machine = args.machine(template.machine());
        Ok((Ready::Template(template.into()), machine))
    }
}

impl Ready<'_> {
    pub(super) fn template(&self) -> Option<&Template> {
        match self {
            Self::Template(template) => Some(template),
            Self::Snapshot(_) => None,
        }
    }

    pub(super) fn load(
        &self,
        home: &Home,
        machine: &Machine,
        signals: &Signals,
    ) -> Result<Snapshot> {
        Ok(match self {
            Self::Template(template) => {
                progress::watch(signals, |build| template.warm(machine, build))?
            }
            Self::Snapshot(name) => Snapshot::named(home, name)?,
        })
    }
}

//! All that a run's options ask for, read and checked before anything is built or booted.

use std::path::PathBuf;

use anyhow::Result;
use keiki_emulator::Outside;
use keiki_sandbox::{Home, Job, Options, WorkspaceMode};

use super::Args;
use super::policy_file::{PolicyFile, check_out_of_reach};
use super::script::Neighbours;
use super::source::{Source, Workspace};
use crate::carried::Files;
use crate::network::Values;

pub(super) struct Plan<'a> {
    pub(super) job: Job,
    pub(super) neighbours: Neighbours,
    pub(super) options: Options,
    pub(super) workspace: Workspace,
    pub(super) policy_file: Option<PolicyFile<'a>>,
    /// What the emulated host would need: directories to write in, and a way out.
    pub(super) writable: Vec<PathBuf>,
    pub(super) outside: Option<Outside>,
}

impl<'a> Plan<'a> {
    pub(super) fn new(
        args: &'a Args,
        home: &Home,
        source: &Source<'_>,
        mut options: Options,
        files: &mut Files,
    ) -> Result<Self> {
        let (workspace, access) = (source.workspace(&options), &args.network);
        let (job, neighbours) = args.job(files, &workspace)?;
        let directory = workspace.directory.as_deref();
        let mut writable = args.keep.prepare(home, directory, workspace.mode)?;
        if let Some(directory) = directory.filter(|_| workspace.mode == WorkspaceMode::WriteThrough)
        {
            check_out_of_reach(access.policy.iter().chain(&args.log.path), directory)?;
        }
        if options.workspace_mode == WorkspaceMode::WriteThrough {
            writable.extend(workspace.directory.clone());
        }

        let text = access
            .policy
            .as_ref()
            .map(|it| files.read(it))
            .transpose()?;
        let values = Values(job.env.iter().cloned().collect());
        let saved = source.policy().filter(|_| !args.offline);
        let policy = access.policy(text.as_deref(), saved, &values)?;
        let outside = access.reaches_out(&policy);
        let (network, log_directory) = access.network(policy, &args.log)?;
        options.network = network;
        writable.extend(log_directory);
        Ok(Self {
            job,
            neighbours,
            options,
            workspace,
            policy_file: PolicyFile::follow(access, text, values),
            writable,
            outside,
        })
    }
}

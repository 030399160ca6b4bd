//! keiki, through the library as any program would use it.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use keiki_sandbox::{Build, Job, Network, Options, Output, Phase, Sandbox, Snapshot};

use super::{Contender, Guest, KEIKI};
use crate::sample::{Counts, Mark};
use crate::{Result, Settings, host};

pub(super) struct Keiki<'a> {
    pub(super) settings: &'a Settings,
    /// Without one, it boots.
    pub(super) snapshot: Option<Snapshot>,
    pub(super) network: Network,
}

impl<'a> Keiki<'a> {
    pub(super) fn new(settings: &'a Settings, snapshot: Option<Snapshot>) -> Self {
        let network = Network::default();
        Self {
            settings,
            snapshot,
            network,
        }
    }
}

impl Contender for Keiki<'_> {
    fn name(&self) -> &'static str {
        KEIKI
    }

    fn start(&self) -> Result<Box<dyn Guest + '_>> {
        let Settings {
            template,
            boot_machine,
            prefetch,
            ..
        } = self.settings;
        let mut options = Options::default();
        (options.prefetch, options.network) = (*prefetch, self.network.clone());
        Ok(Box::new(match &self.snapshot {
            Some(snapshot) => snapshot.spawn(&options)?,
            None => template.boot(boot_machine, &Build::unattended())?,
        }))
    }

    fn files(&self) -> PathBuf {
        let Settings {
            template,
            boot_machine,
            ..
        } = self.settings;
        match &self.snapshot {
            Some(snapshot) => snapshot.directory().into(),
            None => boot_machine
                .kernel
                .clone()
                .unwrap_or_else(|| template.kernel()),
        }
    }
}

impl Guest for Sandbox {
    fn run(&mut self, job: &Job) -> Result<Output> {
        Ok(Sandbox::run(self, job)?)
    }

    fn connect(&mut self, port: u32) -> Result<UnixStream> {
        Ok(Sandbox::connect_to_vsock(self, port)?)
    }

    fn pid(&self) -> i32 {
        Sandbox::pid(self)
    }

    fn account(&mut self) -> Result<(Vec<Mark>, Counts)> {
        let outside = host::counts(Sandbox::pid(self));
        let own = self.statistics()?;
        let name = |phase| match phase {
            Phase::Fork => "start",
            Phase::Jail => "jail",
            Phase::Create => "create",
            Phase::Load => "load",
            Phase::Prefetch => "prefetch",
            Phase::Confine => "confine",
            _ => "other",
        };
        let marks = own.phases.iter().map(|(phase, end)| (name(*phase), *end));
        Ok((
            marks.collect(),
            Counts {
                exits: own.exits,
                guest_faults: own.faults,
                ..outside
            },
        ))
    }

    fn close(self: Box<Self>) {
        Sandbox::close(*self);
    }
}

//! The monitors that are measured, behind one interface.

mod firecracker;
mod keiki;
mod process;
mod qemu;
pub(crate) mod service;
mod virtiofsd;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use keiki_sandbox::{Build, Job, Network, Output, Snapshot};
use serde_json::json;

pub(crate) use self::firecracker::{Firecracker, Monitor};
use self::keiki::Keiki;
pub(crate) use self::process::new_directory;
pub(crate) use self::qemu::Qemu;
pub use self::virtiofsd::Virtiofsd;
use crate::sample::{Counts, Mark, Measure, Sample, now};
use crate::{Result, Settings, Suite, Workload, host};

pub(crate) const KEIKI: &str = "keiki";
pub(crate) const KEIKI_VMM: &str = "keiki-vmm";
pub(crate) const FIRECRACKER: &str = "firecracker";
pub(crate) const VSOCK: &str = "bare vsock";
pub(crate) const DIRECT: &str = "no gateway";
pub(crate) const VIRTIOFSD: &str = "virtiofsd";

/// One way of getting a guest under one monitor.
pub(crate) trait Contender: Sync {
    fn name(&self) -> &'static str;
    fn start(&self) -> Result<Box<dyn Guest + '_>>;
    /// What it reads, besides the root image.
    fn files(&self) -> PathBuf;
}

pub(crate) trait Guest {
    fn run(&mut self, job: &Job) -> Result<Output>;
    fn connect(&mut self, port: u32) -> Result<UnixStream>;
    fn pid(&self) -> i32;
    /// The phases of its start, and its counts so far.
    fn account(&mut self) -> Result<(Vec<Mark>, Counts)>;
    /// Ends it, and waits until its monitor has gone.
    fn close(self: Box<Self>);
}

/// All who take part in a run.
pub(crate) struct Field<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) build: &'a Build<'a>,
    /// keiki's warm snapshot, if sandboxes are cloned.
    pub(crate) snapshot: Option<Snapshot>,
    /// What keeping it hot has cost.
    pub(crate) hot_mib: Option<f64>,
    pub(crate) booters: Vec<Box<dyn Contender + 'a>>,
    pub(crate) cloners: Vec<Box<dyn Contender + 'a>>,
}

impl<'a> Field<'a> {
    pub(crate) fn new(settings: &'a Settings, build: &'a Build<'a>) -> Result<Self> {
        let mut field = Self {
            settings,
            build,
            snapshot: None,
            hot_mib: None,
            booters: Vec::new(),
            cloners: Vec::new(),
        };
        if settings.suites.contains(&Suite::Boot) {
            settings.boot_machine.check()?;
            field.booters.push(Box::new(Keiki::new(settings, None)));
            if let Some(program) = &settings.firecracker {
                field.booters.push(Box::new(Firecracker::booting(
                    settings,
                    (FIRECRACKER, program.clone()),
                    &settings.boot_machine,
                    &json!({}),
                )?));
            }
            if let Some(program) = &settings.qemu {
                field.booters.push(Box::new(Qemu::new(
                    settings,
                    program,
                    &settings.boot_machine,
                )?));
            }
        }
        if settings.suites.iter().any(|suite| {
            matches!(
                suite,
                Suite::Clone | Suite::Exec | Suite::Density | Suite::Egress | Suite::Service
            )
        }) {
            let snapshot = settings.template.warm(&settings.machine, build)?;
            if settings.is_hot() {
                let before = host::available_mib();
                snapshot.keep_hot()?;
                field.hot_mib = Some(before - host::available_mib());
            }
            field
                .cloners
                .push(Box::new(Keiki::new(settings, Some(snapshot.clone()))));
            if let Some(program) = &settings.firecracker {
                field.cloners.push(Box::new(Firecracker::cloning(
                    settings,
                    (FIRECRACKER, program.clone()),
                    &snapshot,
                    build,
                )?));
            }
            field.snapshot = Some(snapshot);
        }
        Ok(field)
    }

    /// keiki with a launcher of its own, which is not kept hot.
    pub(crate) fn plain_cloner(&self) -> Result<Box<dyn Contender + 'a>> {
        let settings = self.settings;
        let snapshot = Some(settings.template.warm(&settings.machine, self.build)?);
        Ok(Box::new(Keiki::new(settings, snapshot)))
    }

    /// keiki, whose clones have this `network`.
    pub(crate) fn cloner_with(&self, network: Network) -> Box<dyn Contender + 'a> {
        let plain = Keiki::new(self.settings, self.snapshot.clone());
        Box::new(Keiki { network, ..plain })
    }

    /// Takes `runs` rounds of samples, after one that is thrown away because it fills the caches.
    pub(crate) fn rounds(
        &self,
        measure: Measure,
        runs: usize,
        mut round: impl FnMut(usize) -> Result<Vec<Sample>>,
    ) -> Result<Vec<Sample>> {
        let step = format!("measuring {}", measure.name);
        self.build.step(&step);
        round(0)?;
        let mut samples = Vec::new();
        for index in 0..runs {
            self.build.check()?;
            self.build.count(&step, index as u64, runs as u64);
            samples.extend(round(index)?);
        }
        Ok(samples)
    }

    /// Times one guest from nothing to the workload's checked answer.
    pub(crate) fn first_result<'g>(
        &self,
        contender: &'g dyn Contender,
        workload: &Workload,
    ) -> Result<(Box<dyn Guest + 'g>, std::time::Duration, Mark)> {
        if self.settings.cold_cache {
            host::evict(&contender.files())?;
            host::evict(&self.settings.flat_image)?;
            (self.settings.template.files()?.iter()).try_for_each(|it| host::evict(it))?;
        }
        let began = now();
        let mut guest = contender.start()?;
        let output = guest.run(&workload.job)?;
        let answered = ("guest", now());
        workload.check(contender.name(), &output)?;
        Ok((guest, began, answered))
    }
}

//! The workspace, in both modes that can be written to, beside virtiofsd under QEMU.
//!
//! Each server has a guest and a directory of its own. Jobs are timed inside the guest, so that
//! the way in which a monitor carries them there does not count. They run as the guest's root,
//! since virtiofsd shows the host's owners.

mod project;

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;

use keiki_sandbox::{Home, Job, Machine, Options, WorkspaceMode};
use tempfile::TempDir;

use self::project::BLOCK_BYTES;
use crate::contenders::{Field, Guest, Qemu, VIRTIOFSD};
use crate::error::Context;
use crate::sample::{Measure, Sample};
use crate::{Error, Result, Virtiofsd, Workload};

const JOBS: &str = include_str!("jobs.sh");
/// One sample does the work of this many ordinary ones.
const RUNS_PER_SAMPLE: usize = 20;
const MODES: [(&str, WorkspaceMode); 2] = [
    ("keiki copy", WorkspaceMode::Copy),
    ("keiki write-through", WorkspaceMode::WriteThrough),
];

/// What is particular to this suite.
#[derive(Clone, Debug)]
pub struct FsSettings {
    /// The guest. All its RAM is touched first, so a small one is quicker to measure.
    pub machine: Machine,
    /// The size of the file that is read and written, in whole mebibytes.
    pub file_mib: usize,
    /// The files of the source tree, which is unpacked and is also the repository.
    pub source_files: usize,
    /// The files of the tree that is walked.
    pub walked_files: usize,
    /// The server to compare with.
    pub peer: Option<Virtiofsd>,
}

impl FsSettings {
    fn blocks(&self) -> usize {
        (self.file_mib << 20) / BLOCK_BYTES
    }
}

/// A call of a function in `jobs.sh`.
struct Task {
    measure: Measure,
    job: Job,
    /// What it prints after its time.
    right: Workload,
    /// The data that it moves, if its speed is the measure.
    mib: Option<f64>,
}

impl Task {
    fn timed(name: &'static str, function: &str, expected: &str) -> Self {
        Self {
            measure: Measure::time(name),
            job: call(function, &[]),
            right: Workload::code("", expected),
            mib: None,
        }
    }

    fn moving(name: &'static str, job: Job, blocks: usize, expected: &str) -> Self {
        Self {
            measure: Measure {
                name,
                unit: "MiB/s",
            },
            job,
            right: Workload::code("", expected),
            mib: Some((blocks * BLOCK_BYTES) as f64 / f64::from(1 << 20)),
        }
    }

    fn sample(&self, server: &'static str, guest: &mut dyn Guest, index: usize) -> Result<Sample> {
        let output = guest.run(&self.job)?;
        let (text, status) = (output.stdout.text(), output.outcome.status.into());
        let (time, answer) = text.split_once('\n').unwrap_or_default();
        let complaint = [output.stderr.bytes, answer.into()].concat();
        self.right.check_text(server, status, answer, &complaint)?;
        let micros: f64 = time.parse().map_err(|_| Error::WrongAnswer {
            monitor: server,
            got: format!("{time:?}"),
            expected: "a time".into(),
        })?;
        let value = self.mib.map_or(micros / 1e3, |mib| mib * 1e6 / micros);
        Ok(Sample::new(self.measure, server, index, value))
    }
}

fn call(function: &str, numbers: &[usize]) -> Job {
    let words = ["bash", "-c", JOBS, "jobs.sh", function].map(String::from);
    let mut job = Job::command(
        words
            .into_iter()
            .chain(numbers.iter().map(usize::to_string)),
    );
    job.user = Some("root".into());
    job
}

fn tasks(settings: &FsSettings) -> [Task; 7] {
    let sequential =
        |name, function| Task::moving(name, call(function, &[]), settings.blocks(), "");
    let blocks = project::scattered_blocks(settings);
    let all_right = blocks.len().to_string();
    let random =
        |name, function| Task::moving(name, call(function, &blocks), blocks.len(), &all_right);
    [
        sequential("sequential read", "sequential_read"),
        sequential("sequential write", "sequential_write"),
        random("random reads of 4 KiB", "random_read"),
        random("random writes of 4 KiB", "random_write"),
        Task::timed("unpacking a source tree", "unpack", ""),
        Task::timed("git status", "status", project::STATUS),
        Task::timed("walking a tree", "walk", &project::census(settings)),
    ]
}

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let (settings, own, build) = (field.settings, &field.settings.fs, field.build);
    let snapshot = settings.template.warm(&own.machine, build)?;
    let (place, _lock) = beside_the_layers(&settings.home).cannot("create a scratch directory")?;
    let project = |server: &str| {
        build.step(&format!("writing the files for {server}"));
        let directory = place.path().join(server.replace(' ', "-"));
        project::create(&directory, own, build).map(|()| directory)
    };

    let mut guests: Vec<(&str, Box<dyn Guest>)> = Vec::new();
    for (server, mode) in MODES {
        let mut options = Options::default();
        (options.workspace, options.workspace_mode) = (Some(project(server)?), mode);
        guests.push((server, Box::new(snapshot.spawn(&options)?)));
    }
    if let Some(peer) = &own.peer {
        let qemu = Qemu::new(settings, &peer.qemu, &own.machine)?;
        guests.push((VIRTIOFSD, peer.share(&qemu, &project(VIRTIOFSD)?)?));
    }
    for (server, guest) in &mut guests {
        build.step(&format!("touching the guest's memory for {server}"));
        Workload::code("", "").check(server, &guest.run(&call("prepare", &[own.blocks()]))?)?;
    }

    let (mut samples, runs) = (Vec::new(), settings.runs.div_ceil(RUNS_PER_SAMPLE));
    for task in tasks(own) {
        samples.extend(field.rounds(task.measure, runs, |index| {
            (guests.iter_mut())
                .map(|(server, guest)| task.sample(server, &mut **guest, index))
                .collect()
        })?);
    }
    guests.into_iter().for_each(|(_, guest)| guest.close());
    Ok(samples)
}

/// A directory on the file system that has `copy` mode's layers. A launcher sweeps it away once it
/// is not locked, so nothing stays of a run that is killed.
fn beside_the_layers(home: &Home) -> io::Result<(TempDir, File)> {
    let scratch = home.scratch();
    (DirBuilder::new().recursive(true).mode(0o700)).create(&scratch)?;
    let directory = tempfile::tempdir_in(scratch)?;
    let lock = File::open(directory.path())?;
    lock.lock()?;
    Ok((directory, lock))
}

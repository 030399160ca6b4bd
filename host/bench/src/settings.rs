//! What to measure, and how.

use std::path::PathBuf;
use std::str::FromStr;

use keiki_sandbox::{Home, Job, Machine, Output, Prefetch, Program, Template, printable};

use crate::contenders::{FIRECRACKER, KEIKI_VMM, Monitor};
use crate::{Error, FsSettings, Result, ServiceSettings};

/// A group of measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    /// From a monitor's start to a command's exit.
    Boot,
    /// From a snapshot to the first result, and clones a second.
    Clone,
    /// Further jobs in a live sandbox, and vsock's throughput.
    Exec,
    /// Memory, start times and wake-ups with many clones alive.
    Density,
    /// A fork's pause and first result, and a rollback.
    Fork,
    /// File I/O and jobs on many files, in the workspace.
    Fs,
    /// The network proxy's tunnel beside bare vsock, and clones that have a policy.
    Egress,
    /// `keiki serve`: its first result over HTTP, many clients, and its own memory.
    Service,
    /// What `keiki gateway` adds to a call.
    Gateway,
    /// Boot, snapshot load and the monitor's own memory, through Firecracker's API.
    Api,
    /// A drive's throughput, through that API.
    Block,
    /// A network interface's throughput, through that API.
    Network,
}

impl Suite {
    /// Whether it measures `keiki-vmm`, and not sandboxes.
    pub(crate) fn uses_the_api(self) -> bool {
        matches!(self, Self::Api | Self::Block | Self::Network)
    }
}

impl FromStr for Suite {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        Ok(match name {
            "boot" => Self::Boot,
            "clone" => Self::Clone,
            "exec" => Self::Exec,
            "density" => Self::Density,
            "fork" => Self::Fork,
            "fs" => Self::Fs,
            "egress" => Self::Egress,
            "service" => Self::Service,
            "gateway" => Self::Gateway,
            "api" => Self::Api,
            "block" => Self::Block,
            "network" => Self::Network,
            _ => {
                return Err(
                    "expected boot, clone, exec, density, fork, fs, egress, service, gateway, api, block or network",
                );
            }
        })
    }
}

/// A job and its right answer.
#[derive(Clone, Debug)]
pub struct Workload {
    /// What to run.
    pub job: Job,
    /// Its standard output and then its value, without the white space around them. Without this,
    /// the job need only succeed.
    pub expected: Option<String>,
}

impl Workload {
    pub(crate) fn code(code: &str, expected: &str) -> Self {
        Self {
            job: Job::code(code),
            expected: Some(expected.into()),
        }
    }

    pub(crate) fn standard() -> Self {
        Self::code("numpy.ones(1000).sum()", "np.float64(1000.0)")
    }

    /// A cell unlike any that a template runs before its freeze.
    pub(crate) fn unrehearsed() -> Self {
        let code = "pandas.DataFrame({'k': list('abab'), 'v': [1, 2, 3, 4]}).groupby('k').v.sum().tolist()";
        Self::code(code, "[4, 6]")
    }

    pub(crate) fn empty_command() -> Self {
        Self {
            job: Job::command(["/bin/true"]),
            expected: Some(String::new()),
        }
    }

    pub(crate) fn check(&self, monitor: &'static str, output: &Output) -> Result<()> {
        let answer = output.stdout.text() + &output.value().unwrap_or_default();
        self.check_text(
            monitor,
            output.outcome.status.into(),
            &answer,
            &output.stderr.bytes,
        )
    }

    pub(crate) fn check_text(
        &self,
        monitor: &'static str,
        status: i32,
        answer: &str,
        stderr: &[u8],
    ) -> Result<()> {
        let got = match &self.expected {
            _ if status != 0 => format!("status {status} ({})", printable(stderr.trim_ascii())),
            Some(expected) if expected.trim() != answer.trim() => format!("{:?}", answer.trim()),
            _ => return Ok(()),
        };
        let expected = self
            .expected
            .as_ref()
            .map_or("status 0".into(), |text| format!("{text:?}"));
        Err(Error::WrongAnswer {
            monitor,
            got,
            expected,
        })
    }
}

/// One run of the benchmark.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What to measure, in order.
    pub suites: Vec<Suite>,
    /// Where the template and the peers' snapshots are.
    pub home: Home,
    /// The guest.
    pub template: Template,
    /// Its root image as one file, for the peers.
    pub flat_image: PathBuf,
    /// The machine that is cloned.
    pub machine: Machine,
    /// The machine that is booted.
    pub boot_machine: Machine,
    /// The user's own job. The default is a numpy sum, and `/bin/true` for boot.
    pub workload: Option<Workload>,
    /// The samples of each measure.
    pub runs: usize,
    /// The clients that ask for clones at once, when the rate is measured.
    pub concurrency: usize,
    /// If set, clones are asked for this many times a second, however long they take.
    pub arrival_rate: Option<f64>,
    /// The clones that are kept alive for density.
    pub clones: usize,
    /// The host's CPUs to keep to, or none for any.
    pub pinned_cpus: Vec<usize>,
    /// Whether snapshots, the image and the kernel leave the page cache before each sample.
    pub cold_cache: bool,
    /// Whether this runs in an emulated host that was started for it alone, whose mounts it may change.
    pub owns_emulated_host: bool,
    /// Whether keiki maps its working set ahead.
    pub prefetch: Prefetch,
    /// The `keiki` program, to measure as a whole. `keiki-vmm` is beside it.
    pub keiki: PathBuf,
    /// A Firecracker binary to compare with.
    pub firecracker: Option<PathBuf>,
    /// A QEMU binary whose microvm to compare boot with.
    pub qemu: Option<PathBuf>,
    /// The guest, the sizes and the peer of the fs suite.
    pub fs: FsSettings,
    /// The sizes of the service suite.
    pub service: ServiceSettings,
}

impl Settings {
    /// Whether keiki's snapshot is kept hot, which would undo a cold cache or a lack of prefetch.
    pub(crate) fn is_hot(&self) -> bool {
        self.prefetch == Prefetch::On && !self.cold_cache
    }

    /// The `keiki-vmm` program, if a suite needs it.
    pub(crate) fn keiki_vmm(&self) -> Option<PathBuf> {
        (self.suites.iter().any(|it| it.uses_the_api()))
            .then(|| self.keiki.with_file_name(KEIKI_VMM))
    }

    /// The programs that serve Firecracker's API.
    pub(crate) fn api_monitors(&self) -> Vec<Monitor> {
        let programs = [
            (KEIKI_VMM, self.keiki_vmm()),
            (FIRECRACKER, self.firecracker.clone()),
        ];
        programs
            .into_iter()
            .filter_map(|(name, program)| Some((name, program?)))
            .collect()
    }

    pub(crate) fn workload(&self) -> Workload {
        self.workload.clone().unwrap_or_else(Workload::standard)
    }

    /// A booted guest has no interpreter.
    pub(crate) fn boot_workload(&self) -> Workload {
        let is_command = |it: &Workload| matches!(it.job.program, Program::Command(_));
        (self.workload.clone().filter(is_command)).unwrap_or_else(Workload::empty_command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_answer_or_a_failure_ends_the_run() {
        let workload = Workload::code("6 * 7", "42");
        workload.check_text("keiki", 0, "42\n", b"").unwrap();
        let complaint = |status, answer| {
            workload
                .check_text("keiki", status, answer, b"oh\n")
                .unwrap_err()
                .to_string()
        };
        assert_eq!(
            complaint(0, "41"),
            r#"under keiki, the guest answered "41" instead of "42""#
        );
        assert!(complaint(1, "42").contains("status 1 (oh)"));
    }
}

//! `keiki bench`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use keiki_bench::{FsSettings, ServiceSettings, Settings, Suite, Virtiofsd, Workload};
use keiki_emulator::{Choice, Clock, choose, find_qemu};
use keiki_sandbox::{Home, Job, MAX_VCPUS, Prefetch, Template};

use crate::host::{self, Emulation, Needs};
use crate::signals::Signals;
use crate::{notice, progress, units};

const OWNS_HOST: &str = "KEIKI_BENCH_OWNS_HOST";
const BOOT_MEMORY_BYTES: u64 = 128 << 20;
const FS_MEMORY_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Cache {
    Warm,
    Cold,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    host: host::Flag,
    /// For sandboxes: boot, clone, exec, density, fork, fs, egress, service, gateway. For keiki-vmm: api, block, network
    #[arg(required = true, value_name = "SUITE")]
    suites: Vec<Suite>,
    /// Where to write samples.json, samples.csv and report.html
    #[arg(short, long, value_name = "DIR", default_value = "keiki-bench")]
    output: PathBuf,
    /// Measure this Firecracker binary too
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
    /// Measure the boot of QEMU's microvm too; it needs /dev/vhost-vsock
    #[arg(long)]
    qemu: bool,
    /// The virtiofsd that the fs suite measures under QEMU; it needs root [default: the system's]
    #[arg(long, value_name = "PATH")]
    virtiofsd: Option<PathBuf>,

    /// The template to boot and clone
    #[arg(
        long,
        value_name = "NAME",
        default_value = "python",
        help_heading = "Guest"
    )]
    template: String,
    /// Python to run [default: numpy.ones(1000).sum()]
    #[arg(
        long,
        value_name = "TEXT",
        group = "workload",
        allow_hyphen_values = true,
        help_heading = "Guest"
    )]
    code: Option<String>,
    /// A command to run in its place; boot runs only commands [default: /bin/true]
    #[arg(last = true, group = "workload", help_heading = "Guest")]
    command: Vec<OsString>,
    /// What your workload must print [default: anything, with status 0]
    #[arg(
        long,
        value_name = "TEXT",
        requires = "workload",
        allow_hyphen_values = true,
        help_heading = "Guest"
    )]
    expect: Option<String>,
    /// The machine's CPUs [default: the template's]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_VCPUS.into()), help_heading = "Guest")]
    cpus: Option<u8>,
    /// The machine's RAM [default: the template's, 128M for boot and 256M for fs]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = "Guest")]
    memory: Option<u64>,
    /// Boot this kernel in place of keiki's
    #[arg(long, value_name = "PATH", help_heading = "Guest")]
    kernel: Option<PathBuf>,
    /// Add these parameters to the kernel's command line
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        help_heading = "Guest"
    )]
    kernel_args: Option<String>,

    /// The samples of each measure; forks take a fifth as many, transfers a tenth, files a twentieth
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=1_000_000), help_heading = "Method")]
    runs: u32,
    /// The clients that ask for clones at once, in the clone suite's last measure
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(1..=4096), help_heading = "Method")]
    concurrency: u16,
    /// Have them ask this many times a second, and measure the wait instead of the rate
    #[arg(long, value_name = "N", help_heading = "Method")]
    rate: Option<f64>,
    /// The clones to keep alive in the density suite
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u32).range(1..=100_000), help_heading = "Method")]
    clones: u32,
    /// Keep everything to these CPUs of the host
    #[arg(
        long,
        value_name = "CPU,...",
        value_delimiter = ',',
        help_heading = "Method"
    )]
    pin: Vec<usize>,
    /// With cold, each start finds its files out of the host's page cache
    #[arg(
        long,
        value_name = "STATE",
        default_value = "warm",
        help_heading = "Method"
    )]
    page_cache: Cache,
    /// Whether keiki maps a clone's working set ahead
    #[arg(
        long,
        value_name = "STATE",
        default_value = "on",
        help_heading = "Method"
    )]
    prefetch: Switch,
    /// Run in the emulated host, with one nanosecond for each instruction
    #[arg(long, help_heading = "Method")]
    instruction_clock: bool,
    /// The RAM of the emulated host
    #[arg(long, value_name = "SIZE", default_value = "8G", value_parser = units::size, help_heading = "Method")]
    host_memory: u64,

    /// The size of the file to read and write; the guest keeps a copy in its RAM
    #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = units::size, help_heading = "Files")]
    file_size: u64,
    /// The files of the source tree to unpack, and of the repository
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=1_000_000), help_heading = "Files")]
    source_files: u32,
    /// The files of the tree to walk
    #[arg(long, value_name = "N", default_value_t = 20_000, value_parser = value_parser!(u32).range(1..=1_000_000), help_heading = "Files")]
    walked_files: u32,
    /// The size of virtiofsd's thread pool
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Files")]
    virtiofsd_threads: u16,

    /// The clients that call the service at once
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u16).range(1..=1000), help_heading = "Service")]
    clients: u16,
    /// The runs that they share
    #[arg(
        long,
        value_name = "N",
        default_value_t = 5000,
        help_heading = "Service"
    )]
    calls: usize,
    /// The sandboxes that it holds when its memory is read
    #[arg(
        long,
        value_name = "N",
        default_value_t = 500,
        help_heading = "Service"
    )]
    sandboxes: usize,
    /// The size of a file and of an output that pass through it
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = units::size, help_heading = "Service")]
    stream: u64,
}

pub(crate) fn main(args: &Args, signals: &Signals) -> Result<u8> {
    let choice = args.host.choice;
    ensure!(
        !args.instruction_clock || choice != Choice::Kvm,
        "only the emulated host has an instruction clock"
    );
    ensure!(
        args.rate.is_none_or(|rate| rate >= 0.01),
        "--rate must be at least 0.01"
    );
    ensure!(
        args.code.is_none() || args.suites.iter().any(|suite| *suite != Suite::Boot),
        "a booted guest has no interpreter for --code; give a command after `--`"
    );
    for path in [&args.firecracker, &args.virtiofsd].into_iter().flatten() {
        fs::File::open(path).with_context(|| format!("cannot open {path:?}"))?;
    }
    let placement = choose(if args.instruction_clock {
        Choice::Emulated
    } else {
        choice
    })?;
    let home = Home::from_env()?;
    let template = progress::watch(signals, |build| {
        Template::open_or_build(&home, &args.template, build)
    })?;
    let mut settings = args.settings(home, template)?;
    fs::create_dir_all(&args.output).with_context(|| format!("cannot create {:?}", args.output))?;

    let needs = Needs {
        writable: vec![args.output.clone()],
        env: vec![(OWNS_HOST.into(), "1".into())],
        emulation: Emulation {
            clock: if args.instruction_clock {
                Clock::Instructions
            } else {
                Clock::Ordinary
            },
            fast_strings: true,
            memory_bytes: Some(args.host_memory),
        },
        ..Needs::new(&settings.home, &settings.machine)
    };
    if let Some(status) = host::delegate(&placement, needs, signals)? {
        return Ok(status);
    }
    host::warn_of(&settings.home.jail_gaps()?);
    if settings.suites.contains(&Suite::Fs) {
        settings.fs.peer = args.fs_peer()?;
    }
    let report = progress::watch(signals, |build| {
        keiki_bench::run(&settings, build, |so_far| {
            // The last write says if the disk is full.
            let _ = so_far.write(&args.output);
        })
    })?;
    // The table comes first, so that a full disk does not lose the run.
    io::stdout().write_all(report.to_string().as_bytes())?;
    report.write(&args.output)?;
    notice(format_args!(
        "the samples and report.html are in {:?}",
        args.output
    ));
    Ok(0)
}

impl Args {
    /// Only a peer that was asked for must be there.
    fn fs_peer(&self) -> Result<Option<Virtiofsd>> {
        match Virtiofsd::find(self.virtiofsd.as_deref(), self.virtiofsd_threads) {
            Err(lack) if self.virtiofsd.is_none() => {
                notice(format_args!("warning: the fs suite has no peer: {lack}"));
                Ok(None)
            }
            peer => Ok(Some(peer?)),
        }
    }

    fn settings(&self, home: Home, template: Template) -> Result<Settings> {
        let mut machine = template.machine();
        machine.cpus = self.cpus.unwrap_or(machine.cpus);
        machine.memory_bytes = self.memory.unwrap_or(machine.memory_bytes);
        machine.kernel = self.kernel.clone();
        machine.kernel_args = self.kernel_args.clone().unwrap_or_default();
        let mut boot_machine = machine.clone();
        boot_machine.memory_bytes = self.memory.unwrap_or(BOOT_MEMORY_BYTES);
        let mut fs_machine = machine.clone();
        fs_machine.memory_bytes = self.memory.unwrap_or(FS_MEMORY_BYTES);

        let command = (!self.command.is_empty()).then(|| Job::command(&self.command));
        let job = self.code.as_ref().map(Job::code).or(command);
        let mut suites = Vec::new();
        for suite in &self.suites {
            if !suites.contains(suite) {
                suites.push(*suite);
            }
        }
        Ok(Settings {
            suites,
            home,
            flat_image: template.flat_image(&keiki_sandbox::Build::unattended())?,
            template,
            machine,
            boot_machine,
            workload: job.map(|job| Workload {
                job,
                expected: self.expect.clone(),
            }),
            runs: self.runs as usize,
            concurrency: self.concurrency.into(),
            arrival_rate: self.rate,
            clones: self.clones as usize,
            pinned_cpus: self.pin.clone(),
            cold_cache: self.page_cache == Cache::Cold,
            owns_emulated_host: keiki_emulator::is_inside() && env::var_os(OWNS_HOST).is_some(),
            prefetch: if self.prefetch == Switch::On {
                Prefetch::On
            } else {
                Prefetch::Off
            },
            keiki: env::current_exe().context("cannot find keiki's own executable")?,
            firecracker: self.firecracker.clone(),
            qemu: self.qemu.then(find_qemu).transpose()?,
            service: ServiceSettings {
                clients: self.clients.into(),
                calls: self.calls,
                sandboxes: self.sandboxes,
                stream_bytes: self.stream,
            },
            fs: FsSettings {
                machine: fs_machine,
                file_mib: (self.file_size >> 20).min(u16::MAX.into()) as usize,
                source_files: self.source_files as usize,
                walked_files: self.walked_files as usize,
                peer: None,
            },
        })
    }
}

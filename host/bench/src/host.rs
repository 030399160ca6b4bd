//! The host: setting it up for a run, reading its counters, and describing it.

use std::fs::{self, File};
use std::path::Path;

use keiki_sandbox::Prefetch;
use keiki_toolchain::sha256_file;
use rustix::fs::{Advice, fadvise};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde_json::{Value, json};

use crate::contenders::Field;
use crate::error::Context;
use crate::sample::Counts;
use crate::{Result, Settings, Suite};

const USUAL_FILES: u64 = 1024;
const FILES_PER_GUEST: u64 = 6;
const KVM_COUNTERS: &str = "/sys/kernel/debug/kvm";

/// Every monitor inherits these settings.
pub(crate) fn prepare(settings: &Settings) -> Result<()> {
    let mut files = getrlimit(Resource::Nofile);
    // No higher than is needed: Firecracker fills a table of this size as it starts.
    let live = match settings.suites.contains(&Suite::Density) {
        true => settings.clones,
        false => settings.concurrency,
    };
    let needed = USUAL_FILES.max((live as u64 + 32) * FILES_PER_GUEST);
    files.current = Some(files.maximum.map_or(needed, |most| most.min(needed)));
    setrlimit(Resource::Nofile, files).cannot("set the limit on open files")?;
    if !settings.pinned_cpus.is_empty() {
        let mut set = CpuSet::new();
        (settings
            .pinned_cpus
            .iter()
            .filter(|cpu| **cpu < CpuSet::MAX_CPU))
        .for_each(|cpu| set.set(*cpu));
        sched_setaffinity(None, &set).cannot("keep to those CPUs")?;
    }
    Ok(())
}

/// Drops a file, or a directory's files, from the page cache.
pub(crate) fn evict(path: &Path) -> Result<()> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flatten().try_for_each(|entry| evict(&entry.path()));
    }
    let file = File::open(path).cannot("open a file to evict it")?;
    fadvise(file, 0, None, Advice::DontNeed).cannot("evict a file from the page cache")
}

/// The text after `name:` in a file such as `/proc/meminfo`.
fn field(path: impl AsRef<Path>, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    Some(
        pairs
            .find(|(key, _)| key.trim() == name)?
            .1
            .trim()
            .to_owned(),
    )
}

fn number(path: impl AsRef<Path>, name: &str) -> Option<u64> {
    field(path, name)?.split_whitespace().next()?.parse().ok()
}

/// One of the sizes in a process's status.
pub(crate) fn status_mib(pid: u32, name: &str) -> Result<f64> {
    let kib = number(format!("/proc/{pid}/status"), name).ok_or(std::io::ErrorKind::NotFound);
    Ok(kib.cannot("read a process's memory")? as f64 / 1024.0)
}

pub(crate) fn available_mib() -> f64 {
    number("/proc/meminfo", "MemAvailable").unwrap_or(0) as f64 / 1024.0
}

/// What a monitor has resident, apart from the mappings that are large enough to be its guest's.
pub(crate) fn own_mib(pid: i32) -> Result<f64> {
    const GUESTS_KIB: u64 = 16 << 10;
    let maps =
        fs::read_to_string(format!("/proc/{pid}/smaps")).cannot("read a monitor's memory map")?;
    let column = |name: &'static str| {
        maps.lines().filter_map(move |line| {
            line.strip_prefix(name)?
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        })
    };
    let own = column("Size:")
        .zip(column("Rss:"))
        .filter(|(size, _)| *size < GUESTS_KIB);
    Ok(own.map(|(_, resident)| resident).sum::<u64>() as f64 / 1024.0)
}

/// How often the threads of a process have gone to sleep.
pub(crate) fn sleeps(pid: i32) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    threads
        .filter_map(|thread| number(thread.path().join("status"), "voluntary_ctxt_switches"))
        .sum()
}

/// What can be seen of a monitor from outside. KVM's counts take root, and debugfs.
pub(crate) fn counts(pid: i32) -> Counts {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let fields: Vec<_> = stat
        .rsplit(')')
        .next()
        .unwrap_or_default()
        .split_whitespace()
        .collect();
    let faults = |index: usize| fields.get(index)?.parse::<u64>().ok();
    let machines = fs::read_dir(KVM_COUNTERS).into_iter().flatten().flatten();
    let prefix = format!("{pid}-");
    let machine = machines
        .into_iter()
        .find(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    let kvm = |name| {
        fs::read_to_string(machine.as_ref()?.path().join(name))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    Counts {
        exits: kvm("exits"),
        guest_faults: kvm("pf_taken"),
        // The minor and the major ones.
        host_faults: faults(7).zip(faults(9)).map(|(minor, major)| minor + major),
        private_pages: number(format!("/proc/{pid}/smaps_rollup"), "Anonymous").map(|kib| kib / 4),
    }
}

fn clock() -> &'static str {
    match keiki_emulator::tsc_khz() {
        None => "hardware",
        Some(keiki_emulator::INSTRUCTION_CLOCK_KHZ) => "emulated host, instruction clock",
        Some(_) => "emulated host, ordinary clock",
    }
}

/// All that someone would need to repeat the run.
pub(crate) fn describe(field: &Field<'_>) -> Result<Value> {
    let settings = field.settings;
    let files = settings.template.boot_files(&settings.machine)?;
    let hash = |path: &Option<_>| path.as_deref().map(sha256_file).transpose();
    let workload = settings.workload();
    let peer = settings.fs.peer.as_ref();
    Ok(json!({
        "clock": clock(),
        "host": {
            "cpu": self::field("/proc/cpuinfo", "model name"),
            "cpus": std::thread::available_parallelism().map(usize::from).ok(),
            "kernel": rustix::system::uname().release().to_string_lossy(),
            "memory_mib": number("/proc/meminfo", "MemTotal").map(|kib| kib / 1024),
            "jail_gaps": settings.home.jail_gaps()?,
        },
        "sha256": {
            "keiki": sha256_file(&settings.keiki)?,
            "keiki-launcher": sha256_file(&keiki_sandbox::find_launcher()?)?,
            "keiki-vmm": hash(&settings.keiki_vmm())?,
            "kernel": sha256_file(&files.kernel)?,
            "image": settings.template.image_id(),
            "firecracker": hash(&settings.firecracker)?,
            "qemu": hash(&settings.qemu.clone().or(peer.map(|it| it.qemu.clone())))?,
            "virtiofsd": hash(&peer.map(|it| it.program.clone()))?,
        },
        "settings": {
            "template": settings.template.name(),
            "workload": format!("{:?}", workload.job.program),
            "expected": workload.expected,
            "boot_workload": format!("{:?}", settings.boot_workload().job.program),
            "cpus": settings.machine.cpus,
            "memory_mib": settings.machine.memory_bytes >> 20,
            "boot_memory_mib": settings.boot_machine.memory_bytes >> 20,
            "command_line": files.command_line,
            "runs": settings.runs,
            "concurrency": settings.concurrency,
            "arrival_rate": settings.arrival_rate,
            "clones": settings.clones,
            "pinned_cpus": settings.pinned_cpus,
            "cold_cache": settings.cold_cache,
            "prefetch": settings.prefetch == Prefetch::On,
            "fs_memory_mib": settings.fs.machine.memory_bytes >> 20,
            "file_mib": settings.fs.file_mib,
            "source_files": settings.fs.source_files,
            "walked_files": settings.fs.walked_files,
            "virtiofsd_threads": peer.map(|it| it.threads),
        },
    }))
}

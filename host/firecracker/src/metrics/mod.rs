//! Metrics: one line of JSON for each flush, with Firecracker's keys. Counts start again after each.
//!
//! A dying process flushes from a signal handler, so a flush allocates nothing.

mod devices;
mod line;

use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use keiki_vmm::standalone::{Count, Meters};
use rustix::time::ClockId;

use self::devices::Devices;
use self::line::Line;
use crate::config::Config;
use crate::error::{Context, Result, refuse};
use crate::{lock, logger, microseconds};

const PERIOD: Duration = Duration::from_secs(60);
/// Room for a line with every device that a machine can have.
const LINE_BYTES: usize = 64 << 10;

pub(crate) static MISSED_LOG_LINES: Count = Count::new();
pub(crate) static DEPRECATED_CALLS: Count = Count::new();
/// The time and the CPU time from the jailer's start to the API's.
pub(crate) static STARTUP_US: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
pub(crate) static MMDS: Mmds = Mmds::new();
static MISSED_FLUSHES: Count = Count::new();

const GETS: [&str; 5] = [
    "instance_info",
    "machine_cfg",
    "mmds",
    "vmm_version",
    "hotplug_memory",
];
const PUTS: [&str; 13] = [
    "actions",
    "boot_source",
    "drive",
    "logger",
    "machine_cfg",
    "cpu_cfg",
    "metrics",
    "network",
    "mmds",
    "vsock",
    "pmem",
    "serial",
    "hotplug_memory",
];
const PATCHES: [&str; 6] = [
    "drive",
    "network",
    "machine_cfg",
    "mmds",
    "hotplug_memory",
    "pmem",
];
const METHODS: [(&str, &str, &[&str]); 3] = [
    ("GET", "get_api_requests", &GETS),
    ("PUT", "put_api_requests", &PUTS),
    ("PATCH", "patch_api_requests", &PATCHES),
];
/// For each method and resource, the requests and those that failed.
static REQUESTS: [[[Count; 2]; PUTS.len()]; 3] =
    [const { [const { [const { Count::new() }; 2] }; PUTS.len()] }; 3];

/// A request whose latest time is kept.
#[derive(Clone, Copy)]
pub(crate) enum Timed {
    FullSnapshot,
    DiffSnapshot,
    Load,
    Pause,
    Resume,
}

const TIMED: [&str; 5] = [
    "full_create_snapshot",
    "diff_create_snapshot",
    "load_snapshot",
    "pause_vm",
    "resume_vm",
];
/// For each, as the API's thread saw it and as the main one did.
static LATENCIES_US: [[AtomicU64; 2]; 5] = [const { [const { AtomicU64::new(0) }; 2] }; 5];

/// The metadata service's counts.
pub(crate) struct Mmds {
    pub(crate) frames_in: Count,
    pub(crate) unusual_frames: Count,
    pub(crate) frames_out: Count,
    pub(crate) bytes_out: Count,
    pub(crate) invalid_tokens: Count,
    pub(crate) missing_tokens: Count,
    pub(crate) opened: Count,
    pub(crate) closed: Count,
}

impl Mmds {
    const fn new() -> Self {
        Self {
            frames_in: Count::new(),
            unusual_frames: Count::new(),
            frames_out: Count::new(),
            bytes_out: Count::new(),
            invalid_tokens: Count::new(),
            missing_tokens: Count::new(),
            opened: Count::new(),
            closed: Count::new(),
        }
    }
}

struct Sink {
    file: File,
    line: Line,
    devices: Devices,
    /// When the next flush is due, once there is a machine.
    due: Option<Instant>,
}

static SINK: Mutex<Option<Sink>> = Mutex::new(None);

pub(crate) fn open(path: &Path) -> Result<()> {
    let mut sink = lock(&SINK);
    if sink.is_some() {
        refuse!("metrics are already being written, and their file cannot be changed");
    }
    let file = logger::open_output(path)?;
    *sink = Some(Sink {
        file,
        line: Line::with_capacity(LINE_BYTES),
        devices: Devices::default(),
        due: None,
    });
    Ok(())
}

/// Includes a new machine's devices, and starts the regular flushes.
pub(crate) fn attach(meters: Meters, config: &Config) {
    if let Some(sink) = &mut *lock(&SINK) {
        (sink.devices, sink.due) = (Devices::new(meters, config), Some(Instant::now()));
    }
}

pub(crate) fn count_request(method: &str, resource: &str, failed: bool) {
    for ((name, _, resources), counts) in METHODS.iter().zip(&REQUESTS) {
        let mut counts = resources.iter().zip(counts);
        if let Some((_, [all, failures])) =
            counts.find(|(it, _)| (*name, **it) == (method, resource))
        {
            all.add(1);
            failures.add(failed.into());
        }
    }
}

/// Keeps the `whole` time of a request, and that of the main thread's `work` on it.
pub(crate) fn time_request(request: Timed, whole: Duration, work: Duration) {
    let kept = LATENCIES_US.get(request as usize).into_iter().flatten();
    kept.zip([whole, work])
        .for_each(|(kept, time)| kept.store(time.as_micros() as u64, Relaxed));
}

pub(crate) fn flush() -> Result<()> {
    lock(&SINK)
        .as_mut()
        .map_or(Ok(()), |sink| sink.flush(None))
        .cannot("write the metrics")
}

/// Flushes if that is due, and returns the time until it is due again.
pub(crate) fn flush_when_due() -> Option<Duration> {
    let mut sink = lock(&SINK);
    let (sink, now) = (sink.as_mut()?, Instant::now());
    if sink.due? <= now {
        // A failure is counted, for a later line to report.
        let _ = sink.flush(None);
        sink.due = Some(now + PERIOD);
    }
    Some(sink.due? - now)
}

/// The last flush of a process that got `signal`, or else panicked.
pub(crate) fn flush_dying(signal: Option<c_int>) {
    if let Ok(Some(sink)) = SINK.try_lock().as_deref_mut() {
        let _ = sink.flush(Some(signal));
    }
}

impl Sink {
    fn flush(&mut self, death: Option<Option<c_int>>) -> std::io::Result<()> {
        let line = &mut self.line;
        line.begin(microseconds(ClockId::Realtime) / 1000);
        requests(line);
        process(line, death);
        mmds(line);
        self.devices.report(line);
        self.file
            .write_all(line.end())
            .inspect_err(|_| MISSED_FLUSHES.add(1))
    }
}

fn requests(line: &mut Line) {
    for ((method, section, resources), counts) in METHODS.iter().zip(&REQUESTS) {
        line.section(section);
        for (resource, [all, failures]) in resources.iter().zip(counts) {
            line.put(format_args!("{resource}_count"), all.take());
            if *method != "GET" {
                line.put(format_args!("{resource}_fails"), failures.take());
            }
        }
    }
    line.section("latencies_us");
    for (name, [whole, work]) in TIMED.iter().zip(&LATENCIES_US) {
        line.put(name, whole.load(Relaxed))
            .put(format_args!("vmm_{name}"), work.load(Relaxed));
    }
    line.section("deprecated_api")
        .put("deprecated_http_api_calls", DEPRECATED_CALLS.take());
}

fn process(line: &mut Line, death: Option<Option<c_int>>) {
    let [time, cpu_time] = STARTUP_US.each_ref().map(|it| it.load(Relaxed));
    line.section("api_server")
        .put("process_startup_time_us", time)
        .put("process_startup_time_cpu_us", cpu_time);
    line.section("logger")
        .put("missed_metrics_count", MISSED_FLUSHES.take())
        .put("missed_log_count", MISSED_LOG_LINES.take())
        .zeros("metrics_fails rate_limited_log_count");
    let died_of = |cause| u64::from(death == Some(cause));
    line.section("vmm").put("panic_count", died_of(None));
    line.section("seccomp")
        .put("num_faults", died_of(Some(libc::SIGSYS)));
    line.section("signals").zeros("sigpipe");
    for (name, signal) in [
        ("sigbus", libc::SIGBUS),
        ("sigsegv", libc::SIGSEGV),
        ("sigxfsz", libc::SIGXFSZ),
        ("sigxcpu", libc::SIGXCPU),
        ("sighup", libc::SIGHUP),
        ("sigill", libc::SIGILL),
    ] {
        line.put(name, died_of(Some(signal)));
    }
}

fn mmds(line: &mut Line) {
    let [frames_in, unusual, frames_out] =
        [&MMDS.frames_in, &MMDS.unusual_frames, &MMDS.frames_out].map(Count::take);
    line.section("mmds")
        .put("rx_accepted", frames_in + unusual)
        .put("rx_accepted_unusual", unusual)
        .put("rx_count", frames_in)
        .put("rx_invalid_token", MMDS.invalid_tokens.take())
        .put("rx_no_token", MMDS.missing_tokens.take())
        .put("tx_bytes", MMDS.bytes_out.take())
        .put("tx_count", frames_out)
        .put("tx_frames", frames_out)
        .put("connections_created", MMDS.opened.take())
        .put("connections_destroyed", MMDS.closed.take())
        .zeros("rx_accepted_err rx_bad_eth tx_errors");
}

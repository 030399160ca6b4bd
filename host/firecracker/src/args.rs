//! `keiki-vmm`'s command line.

use std::path::PathBuf;

use clap::Parser;

const MAX_ID_BYTES: usize = 64;

/// Runs one microVM, with Firecracker's command line and API.
#[derive(Parser)]
#[command(name = "keiki-vmm")]
pub(crate) struct Args {
    /// Where to serve the API; the path must not exist
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    pub(crate) api_sock: PathBuf,
    /// The machine's name: up to 64 letters, digits and hyphens
    #[arg(long, default_value = "anonymous-instance", value_parser = id, allow_hyphen_values = true)]
    pub(crate) id: String,
    /// Boot the machine that this JSON describes
    #[arg(long, value_name = "PATH")]
    pub(crate) config_file: Option<PathBuf>,
    /// Serve no API
    #[arg(long, requires = "config_file")]
    pub(crate) no_api: bool,
    /// Start the metadata service with this JSON
    #[arg(long, value_name = "PATH")]
    pub(crate) metadata: Option<PathBuf>,
    /// The largest body of a request
    #[arg(long, value_name = "BYTES", default_value_t = 51_200)]
    pub(crate) http_api_max_payload_size: usize,
    /// The most metadata [default: the largest body]
    #[arg(long, value_name = "BYTES")]
    pub(crate) mmds_size_limit: Option<usize>,
    /// Log the time at which the guest says that it has booted
    #[arg(long)]
    pub(crate) boot_timer: bool,
    /// Warn that there is no PCI, and attach the devices by MMIO
    #[arg(long)]
    pub(crate) enable_pci: bool,

    /// Run without seccomp
    #[arg(long, help_heading = "Confinement")]
    pub(crate) no_seccomp: bool,
    /// Use the filters that seccompiler-bin wrote to this file
    #[arg(
        long,
        value_name = "PATH",
        conflicts_with = "no_seccomp",
        help_heading = "Confinement"
    )]
    pub(crate) seccomp_filter: Option<PathBuf>,

    /// Log to this file or FIFO [default: standard output]
    #[arg(long, value_name = "PATH", help_heading = "Logs and metrics")]
    pub(crate) log_path: Option<PathBuf>,
    /// Off, Error, Warning, Info, Debug or Trace [default: Info]
    #[arg(long, help_heading = "Logs and metrics")]
    pub(crate) level: Option<String>,
    /// Log only from modules whose path starts so
    #[arg(long, value_name = "PREFIX", help_heading = "Logs and metrics")]
    pub(crate) module: Option<String>,
    /// Put the level in each line
    #[arg(long, help_heading = "Logs and metrics")]
    pub(crate) show_level: bool,
    /// Put the source file and line in each line
    #[arg(long, help_heading = "Logs and metrics")]
    pub(crate) show_log_origin: bool,
    /// Write metrics to this file or FIFO
    #[arg(long, value_name = "PATH", help_heading = "Logs and metrics")]
    pub(crate) metrics_path: Option<PathBuf>,
    /// When the jailer started, on the monotonic clock
    #[arg(long, value_name = "MICROSECONDS", help_heading = "Logs and metrics")]
    pub(crate) start_time_us: Option<u64>,
    /// The CPU time that this process had used by then
    #[arg(long, value_name = "MICROSECONDS", help_heading = "Logs and metrics")]
    pub(crate) start_time_cpu_us: Option<u64>,
    /// The CPU time that the jailer used
    #[arg(long, value_name = "MICROSECONDS", help_heading = "Logs and metrics")]
    pub(crate) parent_cpu_time_us: Option<u64>,

    /// Print the version of Firecracker's interface, and keiki's own
    #[arg(long)]
    pub(crate) version: bool,
    /// Print the version of the state files that it writes
    #[arg(long)]
    pub(crate) snapshot_version: bool,
    /// Print the version of this state file
    #[arg(long, value_name = "PATH")]
    pub(crate) describe_snapshot: Option<PathBuf>,
}

pub(crate) fn id(text: &str) -> Result<String, String> {
    let is_sound = (1..=MAX_ID_BYTES).contains(&text.len())
        && text.chars().all(|c| c == '-' || c.is_alphanumeric());
    is_sound.then(|| text.into()).ok_or(format!(
        "expected 1 to {MAX_ID_BYTES} letters, digits and hyphens"
    ))
}

/// What `--version` prints. Clients parse the first line.
pub(crate) fn version(counterpart: &str) -> String {
    format!(
        "{counterpart} v{}\n\nkeiki {}",
        crate::VERSION,
        env!("CARGO_PKG_VERSION")
    )
}

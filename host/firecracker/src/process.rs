//! `keiki-vmm`, from its arguments to its exit.

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use clap::Parser;
use keiki_vmm::Stop;
use keiki_vmm::standalone::prepare_process;
use log::{error, info, warn};
use rustix::time::ClockId;

use crate::api::Api;
use crate::args::{self, Args};
use crate::error::{Context, Fault, Result};
use crate::instance::Instance;
use crate::mmds::Store;
use crate::{VERSION, config, exit, logger, metrics, microseconds, seccomp, snapshot};

/// The whole of the `keiki-vmm` program.
pub fn main() -> ExitCode {
    let args = match Args::try_parse() {
        Ok(args) => args,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() {
                exit::BAD_ARGUMENTS.into()
            } else {
                ExitCode::SUCCESS
            };
        }
    };
    match describe(&args) {
        Ok(None) => {}
        Ok(Some(text)) => {
            let _ = writeln!(std::io::stdout(), "{text}");
            return ExitCode::SUCCESS;
        }
        Err(fault) => return complain(&fault, exit::FAILURE).into(),
    }
    if let Err(fault) = logger::level(args.level.as_deref()) {
        return complain(&fault, exit::BAD_LOG_LEVEL).into();
    }
    logger::start(&args.id);
    exit::exit(match run(args) {
        Ok(()) => 0,
        Err(fault) => {
            error!("{fault}");
            complain(&fault, exit::FAILURE)
        }
    })
}

fn complain(fault: &Fault, code: u8) -> u8 {
    let _ = std::io::stderr().write_all(format!("keiki-vmm: {fault}\n").as_bytes());
    code
}

/// The answer to a flag that only asks for a version.
fn describe(args: &Args) -> Result<Option<String>> {
    let format = match &args.describe_snapshot {
        _ if args.version => return Ok(Some(args::version("Firecracker"))),
        _ if args.snapshot_version => snapshot::FORMAT_VERSION,
        Some(path) => snapshot::format_version(path)?,
        None => return Ok(None),
    };
    Ok(Some(format!("v{format}.0.0")))
}

fn run(args: Args) -> Result<()> {
    logger::configure(config::Logger {
        log_path: args.log_path.clone(),
        level: args.level.clone(),
        show_level: Some(args.show_level),
        show_log_origin: Some(args.show_log_origin),
        module: args.module.clone(),
    })?;
    info!(
        "keiki-vmm {} is serving the interface of Firecracker v{VERSION}.",
        env!("CARGO_PKG_VERSION")
    );
    if args.enable_pci {
        warn!(
            "keiki-vmm does not support PCI, so --enable-pci has no effect: the devices are on MMIO."
        );
    }
    prepare_process(&exit::FATAL_SIGNALS, exit::last_words)?;
    args.metrics_path
        .iter()
        .try_for_each(|path| metrics::open(path))?;
    let mut metadata = Store::new(
        args.mmds_size_limit
            .unwrap_or(args.http_api_max_payload_size),
    );
    if let Some(path) = &args.metadata {
        metadata.put(config::read(path)?).cannot_at("use", path)?;
    }
    let seccomp = seccomp::choose(&args)?;
    let start_api = || Api::start(&args.api_sock, args.http_api_max_payload_size, seccomp);
    let api = (!args.no_api).then(start_api).transpose()?;
    note_startup(&args);

    let mut instance = Instance::new(args.id, seccomp, args.boot_timer, metadata);
    args.config_file
        .iter()
        .try_for_each(|path| instance.start_from(path))?;
    let stop = serve(&mut instance, api.as_ref());
    let flushed = instance.vm.iter_mut().try_for_each(|vm| vm.finish());
    api.into_iter().for_each(Api::finish);
    // A failure is no reason to hide why the machine stopped.
    let _ = metrics::flush();
    drop(instance.terminal.take());
    // Dropping a paused machine would resume it.
    std::mem::forget(instance);
    match stop {
        Stop::Reset => Ok(flushed?),
        Stop::Fault(why) => Err(Fault::Refused(why)),
    }
}

fn note_startup(args: &Args) {
    let since =
        |clock, start: Option<u64>| start.map_or(0, |it| microseconds(clock).saturating_sub(it));
    let [time, cpu_time] = &metrics::STARTUP_US;
    time.store(since(ClockId::Monotonic, args.start_time_us), Relaxed);
    let own = since(ClockId::ProcessCPUTime, args.start_time_cpu_us);
    cpu_time.store(
        own.saturating_add(args.parent_cpu_time_us.unwrap_or(0)),
        Relaxed,
    );
}

/// Serves the API and, once there is a machine, its devices, until it stops.
fn serve(instance: &mut Instance, api: Option<&Api>) -> Stop {
    if let Some(api) = api {
        while instance.vm.is_none() {
            api.attend(true, |action| instance.perform(action));
        }
        instance.vm.iter_mut().for_each(|vm| vm.wake_for(&api.bell));
    }
    loop {
        if let Some(stop) = instance
            .vm
            .as_mut()
            .and_then(|vm| vm.serve(metrics::flush_when_due()))
        {
            return stop;
        }
        api.inspect(|api| api.attend(false, |action| instance.perform(action)));
    }
}

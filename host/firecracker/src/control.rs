//! The requests that change a machine after its start. The configuration is kept in step, since
//! `GET /vm/config` and snapshots show it.

use std::sync::Arc;

use keiki_vmm::standalone::{Disk, Vm};
use serde_json::{Map, Value};

use crate::api::Change;
use crate::config::{self, Config, Named, PAGES_PER_MIB, RateLimiter};
use crate::error::{Context, Fault, Result, refuse};
use crate::metrics;
use crate::resources::Resources;

/// By their tags (virtio 1.2, section 5.5.6.3, and Linux 6.12 from `oom_kill` on).
const STATISTICS: [&str; 16] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free_memory",
    "total_memory",
    "available_memory",
    "disk_caches",
    "hugetlb_allocations",
    "hugetlb_failures",
    "oom_kill",
    "alloc_stall",
    "async_scan",
    "direct_scan",
    "async_reclaim",
    "direct_reclaim",
];

pub(crate) fn change(vm: &mut Vm, resources: &mut Resources, change: Change) -> Result<()> {
    let (config, limits) = (&mut resources.config, RateLimiter::limits);
    match change {
        Change::Pause => vm.pause(),
        Change::Resume => vm.resume(),
        Change::CtrlAltDel => vm.press_ctrl_alt_del()?,
        Change::FlushMetrics => metrics::flush()?,
        Change::Snapshot(create) => create.write(vm, resources)?,
        Change::Drive(change) => change_drive(vm, resources, change)?,
        Change::Pmem(change) => {
            let (index, pmem) = find(&mut config.pmem, "pmem device", change.id())?;
            vm.limit_pmem(index, limits(change.rate_limiter))?;
            pmem.rate_limiter = RateLimiter::changed(pmem.rate_limiter, change.rate_limiter);
        }
        Change::Interface(change) => {
            let (index, it) = find(
                &mut config.network_interfaces,
                "network interface",
                change.id(),
            )?;
            vm.limit_interface(
                index,
                limits(change.rx_rate_limiter),
                limits(change.tx_rate_limiter),
            )?;
            it.rx_rate_limiter = RateLimiter::changed(it.rx_rate_limiter, change.rx_rate_limiter);
            it.tx_rate_limiter = RateLimiter::changed(it.tx_rate_limiter, change.tx_rate_limiter);
        }
        Change::BalloonSize(amount_mib) => {
            let mut balloon = balloon(config)?;
            if !vm.has_balloon_driver() {
                refuse!("the guest has not started its balloon driver");
            }
            balloon.amount_mib = amount_mib;
            resources.set_balloon(balloon)?;
            vm.change_balloon(balloon.spec())?;
        }
        Change::BalloonInterval(seconds) => {
            let mut balloon = balloon(config)?;
            if (seconds == 0) != (balloon.stats_polling_interval_s == 0) {
                refuse!("statistics cannot be turned on or off after the start");
            }
            balloon.stats_polling_interval_s = seconds;
            resources.set_balloon(balloon)?;
            vm.change_balloon(balloon.spec())?;
        }
    }
    Ok(())
}

fn find<'a, T: Named>(devices: &'a mut [T], kind: &str, id: &str) -> Result<(usize, &'a mut T)> {
    let found = devices.iter_mut().enumerate().find(|(_, it)| it.id() == id);
    found.ok_or_else(|| Fault::Refused(format!("there is no {kind} {id:?}")))
}

fn change_drive(vm: &Vm, resources: &mut Resources, change: config::DriveChange) -> Result<()> {
    let (index, drive) = find(&mut resources.config.drives, "drive", change.id())?;
    if change.path_on_host.is_none() && change.rate_limiter.is_none() {
        refuse!("the body names nothing to change");
    }
    if let Some(path) = change.path_on_host {
        let disk = Disk::open(&path, drive.is_read_only == Some(true))
            .cannot_at("open the drive", &path)?;
        vm.change_disk(index, Arc::new(disk))?;
        // The old file is closed only when nothing holds it.
        resources.disks.remove(drive.id());
        drive.path_on_host = Some(path);
    }
    vm.limit_drive(index, RateLimiter::limits(change.rate_limiter))?;
    drive.rate_limiter = RateLimiter::changed(drive.rate_limiter, change.rate_limiter);
    Ok(())
}

pub(crate) fn balloon(config: &Config) -> Result<config::Balloon> {
    config
        .balloon
        .ok_or_else(|| Fault::Refused("the machine has no balloon".into()))
}

pub(crate) fn balloon_statistics(vm: Option<&Vm>, config: &Config) -> Result<Value> {
    let spec = balloon(config)?.spec();
    let Some(report) = vm
        .and_then(Vm::balloon_report)
        .filter(|_| spec.statistics_interval.is_some())
    else {
        refuse!(
            "statistics come from a started machine whose balloon has a stats_polling_interval_s"
        );
    };
    let sizes = [
        ("target_pages", spec.target_pages),
        ("actual_pages", report.actual_pages),
        ("target_mib", spec.target_pages / PAGES_PER_MIB),
        ("actual_mib", report.actual_pages / PAGES_PER_MIB),
    ];
    let reported = (0..)
        .zip(STATISTICS)
        .filter_map(|(tag, name)| Some((name, *report.statistics.get(&tag)?)));
    let all = sizes
        .into_iter()
        .map(|(name, value)| (name, value.into()))
        .chain(reported);
    Ok(Map::from_iter(all.map(|(name, value)| (name.into(), value.into()))).into())
}

//! The one machine of this process: first its settings, and then the machine itself.

use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex};

use keiki_vmm::FailureKind;
use keiki_vmm::standalone::{
    BootTimer, DriveSpec, InterfaceSpec, Owner, PmemSpec, Responder, Seccomp, ShareSpec, Spec, Vm,
};
use log::info;
use rustix::time::ClockId;
use serde_json::{Value, json};

use crate::api::{Action, Outcome, Query, Setting};
use crate::config::{self, CacheType, Config, HugePages, IoEngine, RateLimiter};
use crate::console::{self, RawTerminal};
use crate::error::{Context, Fault, Result, refuse};
use crate::mmds::{Service, Station, Store};
use crate::resources::{self, Resources};
use crate::{VERSION, control, lock, logger, metrics, microseconds, snapshot};

pub(crate) struct Instance {
    id: String,
    seccomp: Seccomp,
    has_boot_timer: bool,
    pub(crate) metadata: Arc<Mutex<Store>>,
    serial: config::Serial,
    resources: Resources,
    /// Whether something has been set that a snapshot would set too.
    is_configured: bool,
    pub(crate) vm: Option<Vm>,
    pub(crate) terminal: Option<RawTerminal>,
}

impl Instance {
    pub(crate) fn new(id: String, seccomp: Seccomp, has_boot_timer: bool, metadata: Store) -> Self {
        Self {
            id,
            seccomp,
            has_boot_timer,
            metadata: Arc::new(Mutex::new(metadata)),
            serial: config::Serial::default(),
            resources: Resources::default(),
            is_configured: false,
            vm: None,
            terminal: None,
        }
    }

    pub(crate) fn perform(&mut self, action: Action) -> Outcome {
        match (action, &mut self.vm) {
            (Action::Query(query), _) => return self.answer(&query).map(Some),
            (Action::PutMetadata(value), _) => lock(self.reachable_metadata()?).put(value),
            (Action::PatchMetadata(patch), _) => lock(self.reachable_metadata()?).patch(&patch),
            (Action::Set(setting), None) => self.set(setting),
            (Action::Start, None) => self.start(),
            (Action::Load(load), None) => self.load(&load),
            (Action::Change(change), Some(vm)) => control::change(vm, &mut self.resources, change),
            (Action::Change(_), None) => {
                refuse!("this can be done only after the microVM has been started")
            }
            (
                Action::Set(Setting::Drive(_) | Setting::Pmem(_) | Setting::Interface(_)),
                Some(_),
            ) => Err(Fault::Unsupported(
                "PCI, which adding a device after the start needs",
            )),
            (_, Some(_)) => refuse!("this can be done only before the microVM has been started"),
        }
        .map(|()| None)
    }

    fn answer(&self, query: &Query) -> Result<Value> {
        let config = &self.resources.config;
        Ok(match query {
            Query::Instance => {
                let state = self.vm.as_ref().map_or("Not started", |vm| {
                    if vm.is_paused() { "Paused" } else { "Running" }
                });
                json!({"id": self.id, "state": state, "vmm_version": VERSION, "app_name": "Firecracker"})
            }
            Query::Version => json!({"firecracker_version": VERSION}),
            Query::Config => serde_json::to_value(config).cannot("describe the machine")?,
            Query::Machine => json!(config.machine_config),
            Query::Balloon => json!(control::balloon(config)?),
            Query::BalloonStatistics => control::balloon_statistics(self.vm.as_ref(), config)?,
            Query::Metadata => lock(self.reachable_metadata()?).whole(),
        })
    }

    fn reachable_metadata(&self) -> Result<&Mutex<Store>> {
        if self.vm.is_some() && self.resources.config.mmds_config.is_none() {
            refuse!(
                "the machine was started without /mmds/config, so its guest can reach no metadata"
            );
        }
        Ok(&self.metadata)
    }

    fn set(&mut self, setting: Setting) -> Result<()> {
        let resources = &mut self.resources;
        let goes_with_a_snapshot = matches!(
            setting,
            Setting::Logger(_) | Setting::Metrics(_) | Setting::Serial(_)
        );
        match setting {
            Setting::Logger(it) => logger::configure(it)?,
            Setting::Metrics(it) => metrics::open(&it.metrics_path)?,
            Setting::Serial(it) => self.serial = it,
            Setting::Cpu(it) => resources.cpu_template = it.into(),
            Setting::Machine(it) => resources.set_machine(&it)?,
            Setting::BootSource(it) => resources.set_boot_source(it)?,
            Setting::Drive(it) => resources.set_drive(it)?,
            Setting::Pmem(it) => resources.set_pmem(it)?,
            Setting::Interface(it) => resources.set_interface(it)?,
            Setting::Share(it) => resources.set_share(it)?,
            Setting::Vsock(it) => resources.set_vsock(it)?,
            Setting::Entropy(it) => resources.set_entropy(it),
            Setting::Balloon(it) => resources.set_balloon(it)?,
            Setting::Mmds(it) => resources.set_mmds(it)?,
        }
        self.is_configured |= !goes_with_a_snapshot;
        Ok(())
    }

    /// Boots the machine that the file at `path` describes.
    pub(crate) fn start_from(&mut self, path: &Path) -> Result<()> {
        let mut config: Config = config::read(path)?;
        config
            .logger
            .take()
            .into_iter()
            .try_for_each(logger::configure)?;
        config
            .metrics
            .iter()
            .try_for_each(|it| metrics::open(&it.metrics_path))?;
        // Firecracker passes over these, so files that work there may have them. No log level hides this.
        for key in config.unknown.keys() {
            let _ = writeln!(
                std::io::stderr(),
                "keiki-vmm: warning: ignoring the unknown key {key:?} of {path:?}"
            );
        }
        if config.memory_hotplug.is_some() {
            return Err(Fault::Unsupported("memory hot-plug"));
        }
        if config.boot_source.kernel_image_path.as_os_str().is_empty() {
            refuse!("{path:?} needs a boot-source with a kernel_image_path");
        }
        let cpu: Option<config::Cpu> = match config.cpu_config.take() {
            Some(Value::String(file)) => Some(config::read(file.as_ref())?),
            inline => {
                serde_json::from_value(inline.into()).cannot_at("read the cpu-config of", path)?
            }
        };
        self.serial = config.serial.take().unwrap_or_default();
        self.resources.set_boot_source(config.boot_source.clone())?;
        self.resources.set_all(config)?;
        self.resources.cpu_template = cpu.map(Into::into).unwrap_or_default();
        self.start().inspect_err(|_| self.resources.remove_socket())
    }

    fn start(&mut self) -> Result<()> {
        let kernel = self.resources.kernel()?;
        let (spec, terminal) = self.spec(&self.resources)?;
        let vm = match Vm::boot(spec, kernel) {
            Err(failure) if failure.kind == FailureKind::Kernel => Err(failure)
                .cannot_at("boot", &self.resources.config.boot_source.kernel_image_path)?,
            booted => booted?,
        };
        self.adopt(vm, terminal);
        Ok(())
    }

    fn load(&mut self, load: &snapshot::Load) -> Result<()> {
        if self.is_configured {
            refuse!(
                "a snapshot can be loaded only if nothing but the logger, metrics, serial port and metadata has been set"
            );
        }
        let (mut resources, state) = load.open()?;
        let restored = self
            .spec(&resources)
            .and_then(|(spec, terminal)| Ok((load.restore(spec, &state)?, terminal)));
        let (mut vm, terminal) = restored.inspect_err(|_| resources.remove_socket())?;
        if load.resume_vm {
            vm.resume();
        }
        self.resources = resources;
        self.adopt(vm, terminal);
        Ok(())
    }

    fn adopt(&mut self, vm: Vm, terminal: Option<RawTerminal>) {
        metrics::attach(vm.meters(), &self.resources.config);
        (self.vm, self.terminal) = (Some(vm), terminal);
    }

    fn spec(&self, resources: &Resources) -> Result<(Spec, Option<RawTerminal>)> {
        let (config, limits) = (&resources.config, RateLimiter::limits);
        let machine = &config.machine_config;
        let drive = |it: &config::Drive| {
            Some(DriveSpec {
                disk: resources.disks.get(&it.drive_id)?.clone(),
                flushes: it.cache_type == CacheType::Writeback,
                asynchronous: it.io_engine == Some(IoEngine::Async),
                limits: limits(it.rate_limiter),
            })
        };
        let service = config
            .mmds_config
            .as_ref()
            .map(|it| Service::new(it, self.metadata.clone()))
            .transpose()?;
        let interface = |it: &config::Interface| {
            let mmds = config
                .mmds_config
                .as_ref()
                .filter(|mmds| mmds.network_interfaces.contains(&it.iface_id));
            let station = mmds
                .zip(service.clone())
                .map(|(mmds, service)| Station::new(mmds.address(), service));
            Some(InterfaceSpec {
                tap: resources.taps.get(&it.iface_id)?.clone(),
                mac: it.guest_mac.map(|mac| mac.0),
                mtu: it.mtu,
                to_guest: limits(it.rx_rate_limiter),
                from_guest: limits(it.tx_rate_limiter),
                responder: station.map(|it| Box::new(it) as Box<dyn Responder>),
            })
        };
        let pmem = |it: &config::Pmem| {
            let file = resources::open("pmem image", &it.path_on_host, !it.read_only)?;
            Ok(PmemSpec {
                file: Arc::new(file),
                writable: !it.read_only,
                limits: limits(it.rate_limiter),
            })
        };
        let share = |it: &config::Share| {
            Ok(ShareSpec {
                tag: it.fs_id.clone(),
                directory: resources::open_directory(&it.path_on_host)?,
                read_only: it.is_read_only,
                owner: Owner {
                    uid: it.guest_uid,
                    gid: it.guest_gid,
                },
            })
        };
        let (console, terminal) = console::open(&self.serial)?;
        let spec = Spec {
            vcpus: machine.vcpu_count,
            smt: machine.smt,
            cpu_template: resources.cpu_template.clone(),
            thread_prefix: "fc_vcpu ",
            memory_bytes: machine.mem_size_mib << 20,
            huge_pages: machine.huge_pages != HugePages::None,
            track_changes: machine.track_dirty_pages,
            seccomp: self.seccomp,
            console,
            boot_timer: self.has_boot_timer.then(boot_timer),
            balloon: config.balloon.map(config::Balloon::spec),
            drives: config.drives.iter().filter_map(drive).collect(),
            interfaces: config
                .network_interfaces
                .iter()
                .filter_map(interface)
                .collect(),
            pmem: config.pmem.iter().map(pmem).collect::<Result<_>>()?,
            vsock: config
                .vsock
                .as_ref()
                .map(|it| it.guest_cid)
                .zip(resources.exchange.clone()),
            entropy: config.entropy.as_ref().map(|it| limits(it.rate_limiter)),
            shares: config.fs.iter().map(share).collect::<Result<_>>()?,
        };
        Ok((spec, terminal))
    }
}

/// Logs the time since now, once, in the form that measuring scripts parse.
fn boot_timer() -> BootTimer {
    let now = || [ClockId::Monotonic, ClockId::ProcessCPUTime].map(microseconds);
    let ([start, cpu_start], once) = (now(), std::sync::Once::new());
    Box::new(move || {
        once.call_once(|| {
            let [time, cpu] = now();
            let (time, cpu) = (time - start, cpu - cpu_start);
            info!(
                "Guest-boot-time = {time:>6} us {} ms, {cpu:>6} CPU us {} CPU ms",
                time / 1000,
                cpu / 1000
            );
        });
    })
}

//! A sandbox's machine: its few devices, and the threads that serve them.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use keiki_snapshot::WorkingSet;
use keiki_workspace::{Owner, Server};
use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};

use super::messages::Prefetch;
use crate::devices::Devices;
use crate::devices::serial::Sink;
use crate::devices::virtio::balloon::{Balloon, BalloonSpec};
use crate::devices::virtio::block::{Layers, ScratchDisk};
use crate::devices::virtio::fs::Fs;
use crate::devices::virtio::mmio::Mmio;
use crate::devices::virtio::pmem::Pmem;
use crate::devices::virtio::vsock::Vsock;
use crate::error::{Context, Error, Result};
use crate::events::EventLoop;
use crate::host::Host;
use crate::jail::landlock::{self, Use};
use crate::machine::{Board, Built, Running};
use crate::memory::Memory;
use crate::seccomp::{Filters, Role};
use crate::state::{MachineState, Shape};
use crate::threads::Crew;
use crate::x86::boot::Boot;
use crate::{Phase, Statistics};

/// A machine to boot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BootConfig {
    /// From 1 to [`MAX_VCPUS`](crate::MAX_VCPUS).
    pub vcpus: u8,
    /// The size of RAM.
    pub memory_bytes: usize,
    /// The kernel's parameters. The monitor puts those for its devices in front.
    pub command_line: String,
    /// Whom the guest sees as the owner of the workspace's files.
    pub workspace_owner: Owner,
}

/// What the launcher has prepared for all its monitors.
pub(super) struct Plan {
    pub(super) kvm: Kvm,
    pub(super) host: &'static Host,
    pub(super) filters: &'static Filters,
    pub(super) memory: &'static Memory,
    pub(super) working_set: &'static WorkingSet,
    pub(super) disk: Option<Layers>,
    pub(super) start: Start,
}

pub(super) enum Start {
    /// With the kernel and the initramfs.
    Boot(BootConfig, File, File),
    Restore(Box<MachineState>),
}

/// What the devices are connected to on the host.
pub(super) struct Backends {
    /// Gets a copy of the serial console's output.
    pub(super) console: Option<File>,
    /// Takes over the vsock connection that a snapshot kept.
    pub(super) kept_connection: Option<OwnedFd>,
    /// Where the guest's own connections ask for their sockets.
    pub(super) switchboard: Option<OwnedFd>,
    /// Takes the writes to the scratch disk.
    pub(super) disk_top: Option<File>,
}

/// A sandbox's machine that has not run yet.
pub(super) struct Assembly {
    built: Built,
    root: Arc<Mmio<Pmem>>,
    pub(super) vsock: Arc<Mmio<Vsock>>,
    pub(super) fs: Arc<Mmio<Fs>>,
    balloon: Option<Arc<Mmio<Balloon>>>,
    pub(super) disk: Option<Arc<Mmio<ScratchDisk>>>,
}

impl Assembly {
    pub(super) fn new(
        plan: Plan,
        backends: Backends,
        prefetch: Prefetch,
        statistics: &mut Statistics,
    ) -> Result<Self> {
        let Plan { host, memory, .. } = plan;
        let (shape, owner) = match &plan.start {
            // The workspace's state names its owner.
            Start::Restore(state) => (state.shape.clone(), Owner { uid: 0, gid: 0 }),
            Start::Boot(config, ..) => {
                let cpu_model = host.cpu_model.clone();
                (
                    Shape {
                        vcpus: config.vcpus,
                        smt: false,
                        has_pit: false,
                        cpu_model,
                    },
                    config.workspace_owner,
                )
            }
        };
        let board = Board::new(
            &plan.kvm,
            host,
            shape,
            &memory.ram,
            std::slice::from_ref(&memory.image),
        )?;
        let console = backends.console.map(|file| Box::new(file) as Sink);
        let mut devices = Devices::new(&board.vm, &memory.ram, console);
        let vsock = Vsock::new(backends.kept_connection)
            .and_then(|it| it.with_switchboard(backends.switchboard))
            .context("create the vsock device")?;
        let has_balloon = match &plan.start {
            Start::Restore(state) => state.devices.has::<Balloon>(),
            Start::Boot(..) => true,
        };
        let balloon = Balloon::new(BalloonSpec {
            free_page_reporting: true,
            ..BalloonSpec::default()
        });
        let balloon = has_balloon.then_some(balloon.context("create the balloon")?);
        let disk = match (plan.disk, backends.disk_top) {
            (Some(layers), Some(top)) => Some(ScratchDisk::new(layers.beneath(top))),
            (None, None) => None,
            _ => return Err(Error::Config("a disk needs layers and a top".into())),
        };
        let this = Self {
            root: devices.attach_quiet(Pmem::new(memory.image.start, memory.image.bytes()))?,
            vsock: devices.attach(vsock)?,
            fs: devices.attach(Fs::new(Server::new(owner)))?,
            balloon: balloon.map(|it| devices.attach_quiet(it)).transpose()?,
            disk: disk.map(|it| devices.attach(it)).transpose()?,
            built: board.finish(devices)?,
        };
        statistics.mark(Phase::Create);

        match plan.start {
            Start::Boot(config, kernel, initramfs) => this.built.boot(&Boot {
                kernel: &kernel,
                initramfs: Some(&initramfs),
                command_line: &(this.built.machine.devices.kernel_parameters()
                    + &config.command_line),
                acpi_tables: &[],
            })?,
            Start::Restore(state) => this.built.restore(Box::leak(state), Duration::ZERO)?,
        }
        statistics.mark(Phase::Load);
        if prefetch == Prefetch::On {
            memory.prefetch(
                plan.working_set,
                this.built.vcpus.first().filter(|_| host.pre_faults),
            );
        }
        statistics.mark(Phase::Prefetch);
        Ok(this)
    }

    /// Starts the threads. Each, the caller too, is under seccomp before the guest runs. The caller
    /// must then turn the loop.
    ///
    /// Unless a workspace `will_be_bound`, its thread can reach no directory either.
    pub(super) fn start(
        self,
        filters: &'static Filters,
        landlock: Use,
        will_be_bound: bool,
    ) -> Result<(Running, EventLoop)> {
        let Self {
            built,
            root,
            vsock,
            fs,
            balloon,
            disk,
        } = self;
        let (machine, mut events) = (built.machine.clone(), EventLoop::new()?);
        events.serve(&machine, vsock);
        events.serve(&machine, root);
        if let Some(balloon) = balloon {
            events.serve(&machine, balloon);
        }

        let crew = Crew::new(filters, built.vcpus.len() + 1 + usize::from(disk.is_some()));
        // Threads inherit Landlock from the one that starts them.
        let shut_in = |now: bool| match now && landlock != Use::Never {
            true => landlock::confine(&[], &[]).context("apply Landlock"),
            false => Ok(()),
        };
        shut_in(!will_be_bound)?;
        let early = (landlock == Use::AtOnce).then(|| fs.clone());
        let prepare = move || early.iter().for_each(|fs| fs.with(Fs::attend));
        crew.spawn("workspace".into(), Role::Fs, prepare, move || {
            machine.serve_files(&fs)
        })?;
        shut_in(will_be_bound)?;
        if let Some(disk) = disk {
            let machine = built.machine.clone();
            let serve = move || machine.serve_alone(&*disk, || {});
            crew.spawn("disk".into(), Role::Disk, || {}, serve)?;
        }
        Ok((built.start(crew, "vcpu", false)?, events))
    }
}

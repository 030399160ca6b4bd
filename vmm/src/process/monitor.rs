//! A monitor: builds one machine, starts it, and serves its owner and its vsock until either ends.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use keiki_snapshot::WorkingSet;
use keiki_workspace::{Binding, Mode};
use kvm_ioctls::Kvm;

use super::channel::{Channel, Rights};
use super::messages::{Prefetch, Reply, Request};
use crate::devices::Backends;
use crate::devices::virtio::Device;
use crate::devices::virtio::mmio::{Mmio, Transport};
use crate::error::{Context, Error, Result};
use crate::fatal;
use crate::host::Host;
use crate::jail::landlock::Use;
use crate::jail::{Jail, Keys};
use crate::machine::{Built, Machine, Running};
use crate::memory::{Memory, Recording};
use crate::seccomp::Filters;
use crate::state::{MachineState, Shape};
use crate::{BootConfig, Phase, Statistics};

/// The descriptors that the main thread waits on.
const MAX_EVENTS: usize = 8;

/// What the launcher has prepared for all its monitors.
pub(super) struct Plan {
    pub(super) kvm: Kvm,
    pub(super) host: &'static Host,
    pub(super) filters: &'static Filters,
    pub(super) memory: &'static Memory,
    pub(super) working_set: &'static WorkingSet,
    pub(super) start: Start,
}

pub(super) enum Start {
    /// With the kernel and the initramfs.
    Boot(BootConfig, File, File),
    Restore(Box<MachineState>),
}

/// What is one monitor's own.
pub(super) struct Assignment {
    pub(super) owner: Channel,
    pub(super) backends: Backends,
    pub(super) workspace: Option<(Mode, Option<OwnedFd>)>,
    pub(super) prefetch: Prefetch,
}

pub(super) fn run(plan: Plan, jail: Jail, mut keys: Keys, assignment: Assignment) -> ! {
    let mut statistics = Statistics::default();
    statistics.mark(Phase::Fork);
    let Assignment {
        owner,
        backends,
        workspace,
        prefetch,
    } = assignment;
    let owner: &'static Channel = Box::leak(Box::new(owner));
    fatal::report_to(|message| owner.send_short(&Reply::Died(message)));

    let attempt = || {
        let (filters, landlock) = (plan.filters, jail.layers.landlock_use());
        let will_be_bound = workspace.is_some() || matches!(plan.start, Start::Restore(_));
        let pagemap = jail.lock(&mut keys)?;
        statistics.mark(Phase::Jail);
        let recording = (prefetch == Prefetch::Record).then(|| plan.memory.record());
        let built = build(plan, backends, prefetch, &mut statistics)?;
        let mut unbound = Unbound {
            scratch: Some(keys.scratch),
            _mount: keys.scratch_mount,
            landlock,
        };
        if let Some((mode, directory)) = workspace {
            unbound.bind(built.machine, mode, directory)?;
        }
        let mut events = watch_devices(built.machine)?;
        let running = built.start(filters, landlock, will_be_bound)?;
        statistics.mark(Phase::Confine);
        events.add_subscriber(Box::new(Control {
            owner,
            running,
            unbound,
            pagemap,
            recording,
            statistics,
        }));
        loop {
            events.run().context("wait for events")?;
        }
    };
    let Err::<Infallible, Error>(error) = attempt();
    last_word(owner, &Reply::Failed(error.into()))
}

fn build(
    plan: Plan,
    backends: Backends,
    prefetch: Prefetch,
    statistics: &mut Statistics,
) -> Result<Built> {
    let shape = match &plan.start {
        Start::Restore(state) => state.shape.clone(),
        Start::Boot(config, ..) => Shape {
            vcpus: config.vcpus,
            cpu_model: plan.host.cpu_model.clone(),
            workspace_owner: config.workspace_owner,
        },
    };
    let built = Built::new(&plan.kvm, plan.host, plan.memory, shape, backends)?;
    statistics.mark(Phase::Create);
    match plan.start {
        Start::Boot(config, kernel, initramfs) => built.boot(&config, &kernel, &initramfs)?,
        Start::Restore(state) => built.restore(Box::leak(state))?,
    }
    statistics.mark(Phase::Load);
    if prefetch == Prefetch::On {
        built.prefetch(plan.working_set);
    }
    statistics.mark(Phase::Prefetch);
    Ok(built)
}

fn watch_devices(machine: &'static Machine) -> Result<EventManager<Box<dyn MutEventSubscriber>>> {
    let mut events: EventManager<Box<dyn MutEventSubscriber>> =
        EventManager::new_with_capacity(MAX_EVENTS).context("create the event loop")?;
    let sockets = (machine.devices.vsock).with(|vsock| vsock.events().as_raw_fd());
    events.add_subscriber(Box::new(Served {
        machine,
        device: &machine.devices.vsock,
        host_side: Some(sockets),
    }));
    events.add_subscriber(Box::new(Served {
        machine,
        device: &machine.devices.root,
        host_side: None,
    }));
    Ok(events)
}

/// What a workspace needs besides its directory.
struct Unbound {
    scratch: Option<OwnedFd>,
    _mount: Option<OwnedFd>,
    landlock: Use,
}

impl Unbound {
    fn bind(&mut self, machine: &Machine, mode: Mode, directory: Option<OwnedFd>) -> Result<()> {
        let scratch = (self.scratch.take())
            .ok_or_else(|| Error::Config("this sandbox already has a workspace".into()))?;
        let binding = Binding {
            mode,
            directory,
            scratch,
        };
        machine
            .devices
            .fs
            .with(|fs| fs.bind(binding, self.landlock != Use::Never));
        if self.landlock == Use::AtOnce {
            machine.devices.fs.ring();
        }
        Ok(())
    }
}

fn last_word(owner: &Channel, reply: &Reply) -> ! {
    let _ = owner.send(reply, &[]);
    fatal::exit_now(0)
}

fn watch(ops: &mut EventOps<'_>, fd: RawFd, interest: EventSet) {
    if let Err(error) = ops.add(Events::new_raw(fd, interest)) {
        fatal::exit(format_args!(
            "the monitor cannot watch a descriptor: {error}"
        ));
    }
}

/// A device that the main thread serves.
struct Served<D: 'static> {
    machine: &'static Machine,
    device: &'static Mmio<D>,
    host_side: Option<RawFd>,
}

impl<D: Device> MutEventSubscriber for Served<D> {
    fn init(&mut self, ops: &mut EventOps<'_>) {
        // With edges, a doorbell need not be read.
        for fd in self
            .host_side
            .into_iter()
            .chain([self.device.doorbell().as_raw_fd()])
        {
            watch(ops, fd, EventSet::IN | EventSet::EDGE_TRIGGERED);
        }
    }

    fn process(&mut self, _: Events, _: &mut EventOps<'_>) {
        if let Err(failure) = self.device.process() {
            self.machine.stop(failure.into());
        }
    }
}

/// Answers the owner, and tells it when the machine stops.
struct Control {
    owner: &'static Channel,
    running: Running,
    unbound: Unbound,
    pagemap: File,
    recording: Option<Recording>,
    statistics: Statistics,
}

impl MutEventSubscriber for Control {
    fn init(&mut self, ops: &mut EventOps<'_>) {
        watch(ops, self.owner.as_fd().as_raw_fd(), EventSet::IN);
        watch(ops, self.running.machine.stopped.as_raw_fd(), EventSet::IN);
    }

    fn process(&mut self, _: Events, _: &mut EventOps<'_>) {
        let machine = self.running.machine;
        if let Some(why) = machine.stop_reason().cloned() {
            let console = machine.devices.serial.tail();
            last_word(self.owner, &Reply::Stopped { why, console });
        }
        let Ok((request, rights)) = self.owner.receive() else {
            fatal::exit_now(0)
        };
        let reply = (self.answer(request, rights)).unwrap_or_else(|e| Reply::Refused(e.into()));
        let _ = self.owner.send(&reply, &[]);
    }
}

impl Control {
    fn answer(&mut self, request: Request, mut rights: Rights) -> Result<Reply> {
        let Machine {
            devices, memory, ..
        } = self.running.machine;
        let mut file = || rights.take::<File>().context("receive a descriptor");
        Ok(match request {
            Request::Connect { port, keep } => {
                let socket = file()?.into();
                (devices
                    .vsock
                    .with(|vsock| vsock.connect(port, socket, keep)))
                .context("connect to the guest")?;
                devices.vsock.ring();
                Reply::Done
            }
            Request::Bind(bind) => {
                let (mode, directory) =
                    bind.receive(&mut rights).context("receive the workspace")?;
                self.unbound.bind(self.running.machine, mode, directory)?;
                Reply::Done
            }
            Request::Statistics => {
                let mut statistics = self.statistics.clone();
                self.running.pause().count(&mut statistics);
                statistics.private_pages = memory.private_pages(&self.pagemap)? as u64;
                Reply::Statistics(statistics)
            }
            Request::Changes => Reply::Changes(devices.fs.with(|fs| fs.changes())),
            Request::Console => Reply::Console(devices.serial.tail()),
            Request::Save { whole } => {
                let (state, layer) = self.running.pause().save(&file()?, &self.pagemap, whole)?;
                Reply::Saved { state, layer }
            }
            Request::WorkingSet => {
                let recording = (self.recording.as_ref())
                    .ok_or_else(|| Error::Config("this monitor is not recording".into()))?;
                Reply::WorkingSet(memory.working_set(recording, &self.pagemap)?)
            }
        })
    }
}

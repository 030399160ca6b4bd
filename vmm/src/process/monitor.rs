//! A monitor: builds one machine, starts it, and serves its owner and its vsock until either ends.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use keiki_workspace::Binding;

use super::assembly::{Assembly, Backends, Plan, Start};
use super::channel::{Channel, Rights};
use super::messages::{Prefetch, Reply, Request};
use super::saving::receive_disk;
use crate::devices::virtio::Device;
use crate::devices::virtio::block::ScratchDisk;
use crate::devices::virtio::fs::Fs;
use crate::devices::virtio::mmio::Mmio;
use crate::devices::virtio::vsock::Vsock;
use crate::error::{Context, Error, Result};
use crate::fatal;
use crate::jail::landlock::Use;
use crate::jail::{Jail, Keys};
use crate::machine::Running;
use crate::memory::{Memory, Recording, Stage};
use crate::{Phase, Statistics};

/// What is one monitor's own.
pub(super) struct Assignment {
    pub(super) owner: Channel,
    pub(super) backends: Backends,
    pub(super) workspace: Option<Binding>,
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
    fatal::report_to(|_, message| owner.send_short(&Reply::Died(message)));

    let attempt = || {
        let (filters, memory, landlock) = (plan.filters, plan.memory, jail.layers.landlock_use());
        let will_be_bound = workspace.is_some() || matches!(plan.start, Start::Restore(_));
        let pagemap = jail.lock(&mut keys)?;
        statistics.mark(Phase::Jail);
        let recording = (prefetch == Prefetch::Record).then(|| plan.memory.record());
        let assembly = Assembly::new(plan, backends, prefetch, &mut statistics)?;
        let (vsock, fs) = (assembly.vsock.clone(), assembly.fs.clone());
        let disk = assembly.disk.clone();
        let mut unbound = Unbound {
            scratch: Some(keys.scratch),
            _mount: keys.scratch_mount,
            landlock,
        };
        if let Some(binding) = workspace {
            unbound.bind(&fs, binding)?;
        }
        let (running, mut events) = assembly.start(filters, landlock, will_be_bound)?;
        statistics.mark(Phase::Confine);
        let sources = vec![
            owner.as_fd().as_raw_fd(),
            running.machine.stopped.as_raw_fd(),
        ];
        let mut control = Control {
            owner,
            running,
            memory,
            vsock,
            fs,
            disk,
            unbound,
            pagemap,
            recording,
            stage: None,
            statistics,
        };
        events.while_readable(sources, move || control.attend());
        loop {
            events.turn(-1)?;
        }
    };
    let Err::<Infallible, Error>(error) = attempt();
    last_word(owner, &Reply::Failed(error.into()))
}

/// What a workspace needs besides its directory.
struct Unbound {
    scratch: Option<OwnedFd>,
    _mount: Option<OwnedFd>,
    landlock: Use,
}

impl Unbound {
    fn bind(&mut self, fs: &Mmio<Fs>, mut binding: Binding) -> Result<()> {
        let scratch = (self.scratch.take())
            .ok_or_else(|| Error::Config("this sandbox already has a workspace".into()))?;
        binding.scratch = Some(scratch);
        fs.with(|fs| fs.bind(binding, self.landlock != Use::Never));
        if self.landlock == Use::AtOnce {
            fs.ring();
        }
        Ok(())
    }
}

fn last_word(owner: &Channel, reply: &Reply) -> ! {
    let _ = owner.send(reply, &[]);
    fatal::exit_now(0)
}

/// Answers the owner, and tells it when the machine stops.
pub(super) struct Control {
    owner: &'static Channel,
    pub(super) running: Running,
    pub(super) memory: &'static Memory,
    pub(super) vsock: Arc<Mmio<Vsock>>,
    pub(super) fs: Arc<Mmio<Fs>>,
    pub(super) disk: Option<Arc<Mmio<ScratchDisk>>>,
    unbound: Unbound,
    pub(super) pagemap: File,
    pub(super) stage: Option<Stage>,
    recording: Option<Recording>,
    statistics: Statistics,
}

impl Control {
    fn attend(&mut self) {
        let machine = &self.running.machine;
        if let Some(why) = machine.stop_reason().cloned() {
            let console = machine.devices.serial.tail();
            self.last_word(&Reply::Stopped { why, console });
        }
        let Ok((request, rights)) = self.owner.receive() else {
            fatal::exit_now(0)
        };
        let reply = (self.answer(request, rights)).unwrap_or_else(|e| Reply::Refused(e.into()));
        let _ = self.owner.send(&reply, &[]);
    }

    pub(super) fn last_word(&self, reply: &Reply) -> ! {
        last_word(self.owner, reply)
    }

    fn answer(&mut self, request: Request, mut rights: Rights) -> Result<Reply> {
        let memory = self.memory;
        let mut file = || rights.take::<File>().context("receive a descriptor");
        Ok(match request {
            Request::Connect { port, keep } => {
                let socket = file()?.into();
                (self.vsock.with(|vsock| vsock.connect(port, socket, keep)))
                    .context("connect to the guest")?;
                self.vsock.ring();
                Reply::Done
            }
            Request::Bind(bind) => {
                let binding = bind.receive(&mut rights).context("receive the workspace")?;
                self.unbound.bind(&self.fs, binding)?;
                Reply::Done
            }
            Request::Statistics => {
                let mut statistics = self.statistics.clone();
                self.running.pause().count(&mut statistics);
                statistics.private_pages = memory.private_pages(&self.pagemap)? as u64;
                Reply::Statistics(statistics)
            }
            Request::Changes => Reply::Changes(self.fs.with(|fs| fs.server().changes())),
            Request::Masked => Reply::Masked(self.fs.with(|fs| fs.server().masked())),
            Request::Console => Reply::Console(self.running.machine.devices.serial.tail()),
            Request::Save { also } => self.save(&file()?, &also)?,
            Request::ChangedPages => Reply::Pages(memory.changed(&self.pagemap)?),
            Request::Stage { pages, also } => {
                self.stage = Some(memory.stage(file()?, &pages, also, &self.pagemap)?);
                Reply::Done
            }
            Request::Capture => self.capture()?,
            Request::SealWorkspace => {
                Fs::seal(&self.fs);
                Reply::Workspace(Box::new(self.fs.with(|fs| fs.save())?))
            }
            Request::Release => {
                self.release();
                Reply::Done
            }
            Request::ReleaseDisk(map) => {
                // Even if there is nothing to move to, the guest must not be left waiting.
                match receive_disk(map.as_ref(), &mut rights) {
                    Ok(store) => self.release_disk(store),
                    Err(error) => {
                        self.release_disk(None);
                        return Err(error);
                    }
                }
                Reply::Done
            }
            Request::RollBack(order) => self.roll_back(order, rights)?,
            Request::WorkingSet => {
                let recording = (self.recording.as_ref())
                    .ok_or_else(|| Error::Config("this monitor is not recording".into()))?;
                Reply::WorkingSet(memory.working_set(recording, &self.pagemap)?)
            }
        })
    }
}

//! Puts a standalone machine together from its [`Spec`], and starts its threads.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use keiki_workspace::{Binding, Masks, Mode, Server};
use kvm_ioctls::Kvm;
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::Bytes;

use super::console::{self, Losses};
use super::{PmemSpec, Seccomp, ShareSpec, Spec};
use crate::devices::Devices;
use crate::devices::limiter::Limiter;
use crate::devices::platform::Platform;
use crate::devices::virtio::balloon::Balloon;
use crate::devices::virtio::block::Block;
use crate::devices::virtio::entropy::Entropy;
use crate::devices::virtio::fs::Fs;
use crate::devices::virtio::mmio::Mmio;
use crate::devices::virtio::net::Net;
use crate::devices::virtio::pmem::Pmem;
use crate::devices::virtio::vsock::Vsock;
use crate::error::{Context, Result};
use crate::events::EventLoop;
use crate::host::Host;
use crate::machine::{Board, Built, Running};
use crate::memory::{Image, Ram};
use crate::seccomp::Role;
use crate::state::Shape;
use crate::threads::Crew;
use crate::x86::layout::{self, EVENT_IRQ, GENERATION_ID, KEYBOARD_IRQ};

/// The devices by their types.
#[derive(Clone, Default)]
pub(super) struct Handles {
    pub(super) balloon: Option<Arc<Mmio<Balloon>>>,
    pub(super) drives: Vec<Arc<Mmio<Block>>>,
    pub(super) interfaces: Vec<Arc<Mmio<Net>>>,
    pub(super) pmem: Vec<Arc<Mmio<Pmem>>>,
    pub(super) vsock: Option<Arc<Mmio<Vsock>>>,
    pub(super) entropy: Option<Arc<Mmio<Entropy>>>,
    shares: Vec<Arc<Mmio<Fs>>>,
    pub(super) console: Arc<Losses>,
}

pub(super) struct Assembly {
    pub(super) built: Built,
    handles: Handles,
    input: Option<OwnedFd>,
    seccomp: Seccomp,
    thread_prefix: &'static str,
}

impl Assembly {
    /// A machine that is to be restored has the `saved` shape.
    pub(super) fn new(spec: Spec, ram: &'static Ram, saved: Option<&Shape>) -> Result<Self> {
        let kvm = Kvm::new().context("open /dev/kvm")?;
        let host = &*Box::leak(Box::new(Host::probe(&kvm, &spec.cpu_template)?));
        let shape = saved.cloned().unwrap_or_else(|| Shape {
            vcpus: spec.vcpus,
            smt: spec.smt,
            has_pit: true,
            cpu_model: host.cpu_model.clone(),
        });
        let mut images: Vec<Image> = Vec::new();
        for PmemSpec { file, writable, .. } in &spec.pmem {
            let start = images
                .last()
                .map_or(layout::image_start(ram.len()), Image::next_start);
            images.push(Image::new(file, *writable, start)?);
        }
        let board = Board::new(&kvm, host, shape, ram, &images)?;

        let mut handles = Handles::default();
        let output = console::output(
            spec.console.output,
            spec.console.limit,
            handles.console.clone(),
        );
        let mut devices = Devices::new(&board.vm, ram, Some(output));
        devices.platform = Some(Platform::new(devices.irq(KEYBOARD_IRQ), spec.boot_timer));
        if let Some(balloon) = spec.balloon {
            handles.balloon =
                Some(devices.attach(Balloon::new(balloon).context("create the balloon")?)?);
        }
        for drive in &spec.drives {
            let action = if drive.asynchronous {
                "set up io_uring for a drive"
            } else {
                "create a drive"
            };
            handles
                .drives
                .push(devices.attach(Block::new(drive).context(action)?)?);
        }
        for interface in spec.interfaces {
            handles
                .interfaces
                .push(devices.attach(Net::new(interface).context("create a network interface")?)?);
        }
        for (pmem, image) in spec.pmem.into_iter().zip(&images) {
            let mut device = Pmem::new(image.start, image.bytes());
            device.writable = pmem.writable.then_some(pmem.file);
            device.limiter = Some(Limiter::new(pmem.limits).context("create a pmem device")?);
            handles.pmem.push(devices.attach_quiet(device)?);
        }
        if let Some((cid, exchange)) = spec.vsock {
            let device = Vsock::with_exchange(cid, exchange).context("create the vsock device")?;
            handles.vsock = Some(devices.attach(device)?);
        }
        if let Some(limits) = spec.entropy {
            let device = Entropy(Limiter::new(limits).context("create the entropy device")?);
            handles.entropy = Some(devices.attach_quiet(device)?);
        }
        for share in spec.shares {
            handles.shares.push(devices.attach(file_system(share))?);
        }
        Ok(Self {
            built: board.finish(devices)?,
            handles,
            input: spec.console.input,
            seccomp: spec.seccomp,
            thread_prefix: spec.thread_prefix,
        })
    }

    /// Gives the machine a generation id that no other has.
    pub(super) fn renew_generation(&self) -> Result<()> {
        let (ram, mut id) = (self.built.machine.ram, [0; 16]);
        getrandom(&mut id, GetRandomFlags::empty()).context("make a generation id")?;
        ram.note_write_at(GENERATION_ID, id.len());
        ram.guest()
            .write_slice(&id, GENERATION_ID)
            .context("write the generation id")
    }

    /// Tells the guest of the new id, whereupon Linux reseeds its generator.
    pub(super) fn announce_generation(&self) {
        self.built.machine.devices.irq(EVENT_IRQ).pulse();
    }

    /// Starts the threads, and confines the caller too. If `held`, the guest does not run yet.
    pub(super) fn start(self, held: bool) -> Result<(Running, EventLoop, Handles)> {
        let (machine, shares, mut events) =
            (&self.built.machine, &self.handles.shares, EventLoop::new()?);
        // The shares come last.
        for device in machine.devices.virtio.iter().rev().skip(shares.len()) {
            events.serve(machine, device.clone());
        }
        if let Some(input) = self.input {
            console::forward(input, machine, &mut events)?;
        }
        // Landlock needs this, even of threads that go without seccomp.
        rustix::thread::set_no_new_privs(true).context("give up gaining privileges")?;
        let crew = Crew::new(self.seccomp.0, self.built.vcpus.len() + shares.len());
        for (index, share) in shares.iter().enumerate() {
            let (machine, early, share) = (machine.clone(), share.clone(), share.clone());
            let prepare = move || early.with(Fs::attend);
            crew.spawn(format!("fs {index}"), Role::Fs, prepare, move || {
                machine.serve_files(&share)
            })?;
        }
        Ok((
            self.built.start(crew, self.thread_prefix, held)?,
            events,
            self.handles,
        ))
    }
}

fn file_system(share: ShareSpec) -> Fs {
    let binding = Binding {
        mode: if share.read_only {
            Mode::ReadOnly
        } else {
            Mode::WriteThrough
        },
        directory: Some(share.directory),
        masks: Masks::none(),
        ..Binding::default()
    };
    Fs::share(Server::new(share.owner), &share.tag, binding)
}

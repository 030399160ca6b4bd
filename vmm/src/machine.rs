//! A machine's life: it is [`Built`] by booting or restoring, is then [`Running`], and can be
//! [`Paused`] for as long as it takes to save it or roll it back.
//!
//! A process runs one machine and ends with it, so its memory and its vCPUs are `'static`.

use std::sync::{Arc, MutexGuard, OnceLock};
use std::time::Duration;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vmm_sys_util::eventfd::EventFd;

use crate::devices::Devices;
use crate::devices::virtio::Failure;
use crate::devices::virtio::fs::Fs;
use crate::devices::virtio::mmio::{Mmio, Transport};
use crate::error::{Context, Error, Result};
use crate::host::Host;
use crate::memory::{Image, Ram};
use crate::seccomp::Role;
use crate::state::{MachineState, Shape};
use crate::statistics::{Statistics, counters};
use crate::threads::Crew;
use crate::vcpu::Vcpu;
use crate::x86::boot::{self, Boot};
use crate::x86::vcpu_state::{VcpuState, set_cpuid};
use crate::x86::vm_state::{self, VmState};
use crate::x86::{cpuid, msr};

/// The most vCPUs that a machine can have.
pub const MAX_VCPUS: u8 = 32;

/// Why a machine has stopped for good.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    /// The guest reset itself: it rebooted, or its kernel panicked.
    Reset,
    /// The guest did something that no machine allows, or the host failed it.
    Fault(String),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Fault(failure.to_string())
    }
}

/// A VM that has its memory and its interrupt controllers, and is ready for devices.
pub(crate) struct Board {
    host: &'static Host,
    shape: Shape,
    ram: &'static Ram,
    pub(crate) vm: Arc<VmFd>,
}

/// What the threads of a machine share.
pub(crate) struct Machine {
    pub(crate) host: &'static Host,
    shape: Shape,
    pub(crate) vm: Arc<VmFd>,
    pub(crate) ram: &'static Ram,
    pub(crate) devices: Devices,
    stop: OnceLock<Stop>,
    /// Rung when `stop` is set.
    pub(crate) stopped: EventFd,
}

/// A machine that has not run yet.
pub(crate) struct Built {
    pub(crate) machine: Arc<Machine>,
    pub(crate) vcpus: Vec<VcpuFd>,
}

#[derive(Clone)]
pub(crate) struct Running {
    pub(crate) machine: Arc<Machine>,
    vcpus: Vec<&'static Vcpu>,
}

/// A machine in which nothing moves. It resumes when this is dropped.
pub(crate) struct Paused {
    running: Running,
    vcpus: Vec<MutexGuard<'static, VcpuFd>>,
}

impl Board {
    pub(crate) fn new(
        kvm: &Kvm,
        host: &'static Host,
        shape: Shape,
        ram: &'static Ram,
        images: &[Image],
    ) -> Result<Self> {
        if !(1..=MAX_VCPUS).contains(&shape.vcpus) {
            return Err(Error::Config(format!(
                "a machine has 1 to {MAX_VCPUS} vCPUs"
            )));
        }
        let bits = cpuid::address_bits(&shape.cpu_model);
        let ram_end = crate::x86::layout::image_start(ram.len()).0;
        if images.last().map_or(ram_end, Image::end) >> bits != 0 {
            return Err(Error::Config(format!(
                "this much memory does not fit in the CPU's {bits}-bit physical addresses"
            )));
        }
        let vm = Arc::new(create_vm(kvm)?);
        // Memory comes first: once a device is on one of KVM's buses, each slot waits far longer.
        (0..)
            .zip(images)
            .try_for_each(|(index, image)| image.install(&vm, index))?;
        ram.install(&vm)?;
        vm_state::prepare(&vm, host, shape.has_pit)?;
        Ok(Self {
            host,
            shape,
            ram,
            vm,
        })
    }

    /// Adds the vCPUs, as they are after reset.
    pub(crate) fn finish(self, devices: Devices) -> Result<Built> {
        let Self {
            host,
            shape,
            ram,
            vm,
        } = self;
        let mut vcpus = Vec::new();
        for id in 0..shape.vcpus {
            let vcpu = vm.create_vcpu(id.into()).context("create a vCPU")?;
            set_cpuid(
                &vcpu,
                &cpuid::for_vcpu(&shape.cpu_model, id, shape.vcpus, shape.smt),
            )?;
            vcpus.push(vcpu);
        }
        let machine = Arc::new(Machine {
            host,
            shape,
            vm,
            ram,
            devices,
            stop: OnceLock::new(),
            stopped: EventFd::new(libc::EFD_CLOEXEC).context("create an event")?,
        });
        Ok(Built { machine, vcpus })
    }
}

/// KVM gives up on a new VM at any signal, and when the process is stopped or frozen.
fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            created => return created.context("create the virtual machine"),
        }
    }
}

impl Machine {
    /// Records the first reason for which the machine cannot go on.
    pub(crate) fn stop(&self, why: Stop) {
        self.stop.get_or_init(|| why);
        let _ = self.stopped.write(1);
    }

    pub(crate) fn stop_reason(&self) -> Option<&Stop> {
        self.stop.get()
    }

    /// The whole work of a file system's thread.
    pub(crate) fn serve_files(&self, fs: &Mmio<Fs>) {
        self.serve_alone(fs, || fs.with(Fs::attend));
    }

    /// The whole work of a thread that has one `device`, and must `prepare` for each of its turns.
    pub(crate) fn serve_alone(&self, device: &dyn Transport, prepare: impl Fn()) {
        while device.doorbell().read().is_ok() {
            prepare();
            if let Err(failure) = device.process() {
                self.stop(failure.into());
            }
        }
    }

    fn restore<'a>(
        &self,
        vcpus: impl Iterator<Item = &'a VcpuFd>,
        state: &MachineState,
        skipped: Duration,
    ) -> Result<()> {
        for (id, (vcpu, saved)) in vcpus.zip(&state.vcpus).enumerate() {
            saved.restore(vcpu, self.host, id == 0)?;
        }
        state.vm.restore(&self.vm, skipped)?;
        self.devices.restore(&state.devices)
    }
}

impl Built {
    pub(crate) fn boot(&self, boot: &Boot<'_>) -> Result<()> {
        let Machine {
            host, shape, ram, ..
        } = &*self.machine;
        (self.vcpus.iter()).try_for_each(|vcpu| msr::set_for_boot(vcpu, &host.msr_changes))?;
        // The others wait for the first to start them.
        (self.vcpus.iter().take(1)).try_for_each(|first| boot::load(ram, first, shape.vcpus, boot))
    }

    /// Loads `state`, with kvm-clock moved on by `skipped`.
    pub(crate) fn restore(&self, state: &MachineState, skipped: Duration) -> Result<()> {
        self.machine.restore(self.vcpus.iter(), state, skipped)
    }

    /// Starts the vCPUs' threads as the last of `crew`, each named `prefix` and its number. If
    /// `held`, they run no instruction until the machine has been paused and resumed.
    pub(crate) fn start(self, crew: Crew, prefix: &str, held: bool) -> Result<Running> {
        let Self { machine, vcpus } = self;
        let vcpus: Vec<_> = vcpus.into_iter().map(|fd| Vcpu::new(fd, held)).collect();
        for (id, &vcpu) in vcpus.iter().enumerate() {
            let machine = machine.clone();
            let work = move || machine.stop(vcpu.run(&machine.devices));
            crew.spawn(format!("{prefix}{id}"), Role::Vcpu, || vcpu.claim(), work)?;
        }
        crew.release()?;
        Ok(Running { machine, vcpus })
    }
}

impl Running {
    /// There must be no other [`Paused`] of this machine.
    pub(crate) fn pause(&self) -> Paused {
        self.vcpus.iter().for_each(|vcpu| vcpu.request_pause());
        let vcpus = self.vcpus.iter().map(|vcpu| vcpu.hold()).collect();
        for device in &self.machine.devices.virtio {
            if let Err(failure) = device.pause() {
                self.machine.stop(failure.into());
            }
        }
        Paused {
            running: self.clone(),
            vcpus,
        }
    }
}

impl Paused {
    /// Fills in KVM's counts, summed over the vCPUs, as far as the kernel has them.
    pub(crate) fn count(&self, statistics: &mut Statistics) {
        let names = ["exits", "pf_taken", "mmio_exits", "io_exits"];
        let each = Vec::from_iter(
            self.vcpus
                .iter()
                .map(|vcpu| counters(vcpu, names).unwrap_or_default()),
        );
        statistics.exits = each.iter().map(|[exits, ..]| *exits).sum();
        statistics.faults = each.iter().map(|[_, faults, ..]| *faults).sum();
        statistics.device_exits = each
            .iter()
            .flat_map(|[_, _, memory, ports]| [*memory, *ports])
            .sum();
    }

    /// Keeps the guest's watchdogs from taking the pause for a lock-up.
    pub(crate) fn excuse(&self) {
        // This fails for a vCPU that has no kvm-clock, which then has nothing to be told.
        self.vcpus.iter().for_each(|vcpu| _ = vcpu.kvmclock_ctrl());
    }

    /// Goes back to an earlier `state` of this machine, whose memory has been put back already.
    pub(crate) fn restore(&self, state: &MachineState) -> Result<()> {
        let vcpus = || self.vcpus.iter().map(|vcpu| &**vcpu);
        for (id, (vcpu, saved)) in vcpus().zip(&state.vcpus).enumerate() {
            saved.unsettle(vcpu, id == 0)?;
        }
        self.running.machine.restore(vcpus(), state, Duration::ZERO)
    }

    /// Everything but the memory.
    pub(crate) fn state(&self) -> Result<MachineState> {
        let machine = &self.running.machine;
        Ok(MachineState {
            shape: machine.shape.clone(),
            devices: machine.devices.save()?,
            vcpus: (self.vcpus.iter())
                .map(|vcpu| VcpuState::save(vcpu, machine.host))
                .collect::<Result<_>>()?,
            // After the TSCs, so that neither of the guest's clocks is saved ahead of kvm-clock.
            vm: VmState::save(&machine.vm, machine.shape.has_pit)?,
        })
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        self.running
            .machine
            .devices
            .virtio
            .iter()
            .for_each(|device| device.resume());
        for (vcpu, held) in self.running.vcpus.iter().zip(self.vcpus.drain(..)) {
            vcpu.resume(held);
        }
    }
}

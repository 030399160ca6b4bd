//! A machine's life: it is [`Built`] by booting or restoring, is then [`Running`], and can be
//! [`Paused`] for as long as it takes to save it.
//!
//! A process has one machine and ends with it, so the parts that threads share are `'static`.

use std::fs::File;
use std::sync::{Arc, MutexGuard, OnceLock};

use keiki_snapshot::{Layer, WorkingSet};
use keiki_workspace::Owner;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vmm_sys_util::eventfd::EventFd;

use crate::devices::virtio::Failure;
use crate::devices::virtio::fs::Fs;
use crate::devices::virtio::mmio::Transport;
use crate::devices::{Backends, Devices};
use crate::error::{Context, Error, Result};
use crate::host::Host;
use crate::jail::landlock::{self, Use};
use crate::memory::Memory;
use crate::seccomp::{Filters, Role};
use crate::state::{MachineState, Shape};
use crate::statistics::{Statistics, counters};
use crate::threads::Crew;
use crate::vcpu::Vcpu;
use crate::x86::vcpu_state::{VcpuState, set_cpuid};
use crate::x86::vm_state::{self, VmState};
use crate::x86::{boot, cpuid, msr};

/// The most vCPUs that a machine can have.
pub const MAX_VCPUS: u8 = 32;

/// A machine to boot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BootConfig {
    /// From 1 to [`MAX_VCPUS`].
    pub vcpus: u8,
    /// The size of RAM.
    pub memory_bytes: usize,
    /// The kernel's parameters. The monitor puts those for its devices in front.
    pub command_line: String,
    /// Whom the guest sees as the owner of the workspace's files.
    pub workspace_owner: Owner,
}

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

/// What the threads of a machine share.
pub(crate) struct Machine {
    host: &'static Host,
    shape: Shape,
    vm: Arc<VmFd>,
    pub(crate) memory: &'static Memory,
    pub(crate) devices: Devices,
    stop: OnceLock<Stop>,
    /// Rung when `stop` is set.
    pub(crate) stopped: EventFd,
}

/// A machine that has not run yet.
pub(crate) struct Built {
    pub(crate) machine: &'static Machine,
    vcpus: Vec<VcpuFd>,
}

pub(crate) struct Running {
    pub(crate) machine: &'static Machine,
    vcpus: Vec<&'static Vcpu>,
}

/// A machine in which nothing moves. It resumes when this is dropped.
pub(crate) struct Paused<'a> {
    running: &'a Running,
    vcpus: Vec<MutexGuard<'static, VcpuFd>>,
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

    fn serve_workspace(&self) {
        let fs = &self.devices.fs;
        while fs.doorbell().read().is_ok() {
            fs.with(Fs::take_up_binding);
            if let Err(failure) = fs.process() {
                return self.stop(failure.into());
            }
        }
    }
}

impl Built {
    /// A machine with its vCPUs and devices as they are after reset.
    pub(crate) fn new(
        kvm: &Kvm,
        host: &'static Host,
        memory: &'static Memory,
        shape: Shape,
        backends: Backends,
    ) -> Result<Self> {
        if !(1..=MAX_VCPUS).contains(&shape.vcpus) {
            return Err(Error::Config(format!(
                "a machine has 1 to {MAX_VCPUS} vCPUs"
            )));
        }
        let bits = cpuid::address_bits(&shape.cpu_model);
        if (memory.image_start().0 + memory.image_bytes()) >> bits != 0 {
            return Err(Error::Config(format!(
                "this much RAM does not fit in the CPU's {bits}-bit physical addresses"
            )));
        }
        let vm = Arc::new(kvm.create_vm().context("create the virtual machine")?);
        // Memory comes first: once a device is on one of KVM's buses, each slot waits far longer.
        memory.install(&vm)?;
        vm_state::prepare(&vm)?;
        let devices = Devices::new(&vm, memory, shape.workspace_owner, backends)?;
        let mut vcpus = Vec::new();
        for id in 0..shape.vcpus {
            let vcpu = vm.create_vcpu(id.into()).context("create a vCPU")?;
            set_cpuid(&vcpu, &cpuid::for_vcpu(&shape.cpu_model, id, shape.vcpus))?;
            vcpus.push(vcpu);
        }
        let machine = Box::leak(Box::new(Machine {
            host,
            shape,
            vm,
            memory,
            devices,
            stop: OnceLock::new(),
            stopped: EventFd::new(libc::EFD_CLOEXEC).context("create an event")?,
        }));
        Ok(Self { machine, vcpus })
    }

    pub(crate) fn boot(&self, config: &BootConfig, kernel: &File, initramfs: &File) -> Result<()> {
        self.vcpus.iter().try_for_each(msr::set_for_boot)?;
        let command_line = Devices::kernel_parameters() + &config.command_line;
        // The others wait for the first to start them.
        self.vcpus.iter().take(1).try_for_each(|first| {
            boot::load(
                self.machine.memory.guest(),
                first,
                config,
                [kernel, initramfs],
                &command_line,
            )
        })
    }

    pub(crate) fn restore(&self, state: &MachineState) -> Result<()> {
        for (id, (vcpu, saved)) in self.vcpus.iter().zip(&state.vcpus).enumerate() {
            saved.restore(vcpu, self.machine.host, id == 0)?;
        }
        state.vm.restore(&self.machine.vm)?;
        self.machine.devices.restore(&state.devices)
    }

    /// Maps pages that the guest is about to touch.
    pub(crate) fn prefetch(&self, set: &WorkingSet) {
        let Machine { host, memory, .. } = self.machine;
        memory.prefetch(set, self.vcpus.first().filter(|_| host.pre_faults));
    }

    /// Starts the threads. Each, the caller too, is under seccomp before the guest runs.
    ///
    /// Unless a workspace `will_be_bound`, its thread can reach no directory either.
    pub(crate) fn start(
        self,
        filters: &'static Filters,
        landlock: Use,
        will_be_bound: bool,
    ) -> Result<Running> {
        let machine = self.machine;
        let vcpus: Vec<_> = self.vcpus.into_iter().map(Vcpu::new).collect();
        let crew = Crew::new(filters, vcpus.len() + 1);
        // Threads inherit Landlock from the one that starts them.
        let shut_in = |now: bool| match now && landlock != Use::Never {
            true => landlock::confine(None, &[]).context("apply Landlock"),
            false => Ok(()),
        };
        shut_in(!will_be_bound)?;
        let prepare = move || {
            if landlock == Use::AtOnce {
                machine.devices.fs.with(Fs::take_up_binding);
            }
        };
        crew.spawn("workspace".into(), Role::Fs, prepare, || {
            machine.serve_workspace()
        })?;
        shut_in(will_be_bound)?;
        for (id, &vcpu) in vcpus.iter().enumerate() {
            let work = || machine.stop(vcpu.run(&machine.devices));
            crew.spawn(format!("vcpu{id}"), Role::Vcpu, || vcpu.claim(), work)?;
        }
        crew.release()?;
        Ok(Running { machine, vcpus })
    }
}

impl Running {
    pub(crate) fn pause(&mut self) -> Paused<'_> {
        self.vcpus.iter().for_each(|vcpu| vcpu.request_pause());
        let vcpus = self.vcpus.iter().map(|vcpu| vcpu.hold()).collect();
        for device in self.machine.devices.virtio() {
            device.set_paused(true);
        }
        Paused {
            running: self,
            vcpus,
        }
    }
}

impl Paused<'_> {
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

    /// Encodes the machine's state, and writes to `file` the memory that has changed or, if
    /// `whole`, all of it.
    #[expect(unsafe_code, reason = "only a paused machine's memory holds still")]
    pub(crate) fn save(
        &self,
        file: &File,
        pagemap: &File,
        whole: bool,
    ) -> Result<(Vec<u8>, Layer)> {
        let machine = self.running.machine;
        let state = MachineState {
            shape: machine.shape.clone(),
            devices: machine.devices.save()?,
            vcpus: (self.vcpus.iter())
                .map(|vcpu| VcpuState::save(vcpu, machine.host))
                .collect::<Result<_>>()?,
            // After the TSCs, so that neither of the guest's clocks is saved ahead of kvm-clock.
            vm: VmState::save(&machine.vm)?,
        };
        // SAFETY: the vCPUs are held and the devices are paused for as long as `self` lives.
        let layer = unsafe { machine.memory.write_layer(file, pagemap, whole) }?;
        Ok((state.encode()?, layer))
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        for device in self.running.machine.devices.virtio() {
            device.set_paused(false);
        }
        for (vcpu, held) in self.running.vcpus.iter().zip(self.vcpus.drain(..)) {
            vcpu.resume(held);
        }
    }
}

//! A PC-like machine with devices of the caller's choice, which runs in the caller's process.
//!
//! It is what `keiki-vmm` serves Firecracker's API with. A process calls [`prepare_process`], makes
//! one [`Vm`] from a [`Spec`], and then keeps calling [`Vm::serve`] on the same thread. A [`Vm`] that
//! cannot be made leaves the process free to try again.

mod assembly;
mod console;
mod controls;
pub(crate) mod filters;
mod spec;

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, SystemTime};

pub use linux_loader::cmdline::Cmdline;
use serde::{Deserialize, Serialize};

use self::assembly::{Assembly, Handles};
pub use self::controls::Meters;
pub use self::filters::{CustomFilters, Seccomp};
pub use self::spec::*;
pub use crate::devices::MAX_DEVICES;
pub use crate::devices::limiter::{Limits, Rate};
pub use crate::devices::meter::{Count, Flow, Meter};
pub use crate::devices::platform::BootTimer;
pub use crate::devices::virtio::balloon::{BalloonReport, BalloonSpec};
pub use crate::devices::virtio::block::{Disk, DriveSpec};
pub use crate::devices::virtio::fs::MAX_TAG_BYTES;
pub use crate::devices::virtio::net::{InterfaceSpec, Responder, Tap};
pub use crate::devices::virtio::vsock::Exchange;
use crate::error::{Context, Error};
use crate::events::EventLoop;
pub use crate::fatal::exit_now;
use crate::machine::{Paused, Running};
pub use crate::memory::FaultRegion;
use crate::memory::Ram;
use crate::state::MachineState;
use crate::x86::boot::Boot;
pub use crate::x86::cpuid::Register;
pub use crate::x86::template::{Bits, CpuTemplate, LeafChange};
use crate::x86::{acpi, cpuid};
use crate::{Failure, Stop, fatal, threads, vcpu};

type Result<T> = std::result::Result<T, Failure>;

/// Readies the process for a machine, before it starts any thread.
///
/// `last_words` gets the reason and the signal, if any, when the process panics, breaks its seccomp
/// filter, loses a mapped file or gets one of `fatal_signals`. It may run in a signal handler.
pub fn prepare_process(fatal_signals: &[c_int], last_words: fn(Option<c_int>, &str)) -> Result<()> {
    threads::use_one_arena();
    fatal::report_to(last_words);
    fatal::catch()?;
    fatal::catch_also(fatal_signals)?;
    Ok(vcpu::catch_kicks()?)
}

/// A machine that has been started.
pub struct Vm {
    running: Running,
    paused: Option<Paused>,
    events: EventLoop,
    handles: Handles,
    /// Open for as long as the machine lives, so that a page is never taken for zeros.
    _faults: Option<OwnedFd>,
}

/// What comes before the machine's own state.
#[derive(Serialize, Deserialize)]
struct Preface {
    saved_at: SystemTime,
}

impl Vm {
    /// Boots `kernel`. The calling thread is under seccomp from here on.
    pub fn boot(spec: Spec, kernel: Kernel<'_>) -> Result<Self> {
        let ram = Ram::zeroed(spec.memory_bytes, spec.huge_pages)?;
        let vcpus = spec.vcpus;
        Self::build(spec, ram, None, false, |assembly| {
            let devices = &assembly.built.machine.devices;
            let mut line = kernel.command_line;
            let command_line = (line.insert_str(devices.kernel_parameters()))
                .and_then(|()| line.as_cstring())
                .context("add the devices to the kernel's command line")?;
            assembly.built.boot(&Boot {
                kernel: kernel.image,
                initramfs: kernel.initramfs,
                command_line: &command_line.to_string_lossy(),
                acpi_tables: &acpi::build(vcpus, devices.virtio.len()),
            })?;
            assembly.renew_generation().map(|()| None)
        })
    }

    /// Carries on from a saved machine that had the same `spec`, and starts out paused. The calling
    /// thread is under seccomp from here on.
    pub fn restore(spec: Spec, saved: Saved<'_>) -> Result<Self> {
        let (preface, state): (Preface, _) = postcard::take_from_bytes(saved.state)
            .map_err(|error| Error::InvalidState(error.to_string()))?;
        let state = MachineState::decode(state)?;
        let mut ram = Ram::zeroed(spec.memory_bytes, spec.huge_pages)?;
        if let Backing::File(file) = saved.memory {
            ram.load_flat(file)?;
        }
        Self::build(spec, ram, Some(&state), true, |assembly| {
            let machine = &assembly.built.machine;
            cpuid::check_compatible(&state.shape.cpu_model, &machine.host.cpu_model)?;
            let mut faults = None;
            if let Backing::Faults(hand_over) = saved.memory {
                let (uffd, regions) = machine.ram.trap_faults().context("set up userfaultfd")?;
                hand_over(&uffd, &regions).context("reach the page-fault handler")?;
                faults = Some(uffd);
            }
            let skipped = preface.saved_at.elapsed().ok().filter(|_| saved.catches_up);
            assembly
                .built
                .restore(&state, skipped.unwrap_or_default())?;
            assembly.renew_generation()?;
            assembly.announce_generation();
            Ok(faults)
        })
    }

    fn build(
        spec: Spec,
        mut ram: Ram,
        state: Option<&MachineState>,
        paused: bool,
        load: impl FnOnce(&Assembly) -> crate::error::Result<Option<OwnedFd>>,
    ) -> Result<Self> {
        if spec.track_changes {
            ram.track_changes();
        }
        let ram = &*Box::leak(Box::new(ram));
        let loaded = Assembly::new(spec, ram, state.map(|state| &state.shape))
            .and_then(|assembly| Ok((load(&assembly)?, assembly)));
        let (faults, assembly) = loaded.inspect_err(|_| ram.discard_all())?;
        // Threads that have been started cannot be taken back.
        let (running, events, handles) = (assembly.start(paused))
            .unwrap_or_else(|error| fatal::exit(format_args!("{}", Failure::from(error))));
        let mut vm = Self {
            running,
            paused: None,
            events,
            handles,
            _faults: faults,
        };
        vm.wake_for(&vm.running.machine.stopped.as_raw_fd());
        if paused {
            vm.pause();
        }
        Ok(vm)
    }

    /// Has [`Self::serve`] return whenever `source`, which must stay open, becomes readable.
    pub fn wake_for(&mut self, source: &impl AsRawFd) {
        self.events.on_edge(vec![source.as_raw_fd()], || {});
    }

    /// Waits for up to `limit` for the devices to have work, and does it. Returns why the machine
    /// has stopped, if it has.
    pub fn serve(&mut self, limit: Option<Duration>) -> Option<Stop> {
        let milliseconds = limit.map_or(-1, |it| {
            i32::try_from(it.as_millis() + 1).unwrap_or(i32::MAX)
        });
        match self.events.turn(milliseconds) {
            Ok(()) => self.running.machine.stop_reason().cloned(),
            Err(error) => Some(Stop::Fault(Failure::from(error).message)),
        }
    }

    /// Returns once the vCPUs have stopped and the devices have finished what they had begun.
    pub fn pause(&mut self) {
        self.paused
            .get_or_insert_with(|| self.running.pause())
            .excuse();
    }

    /// Lets a paused machine go on.
    pub fn resume(&mut self) {
        self.paused = None;
    }

    /// Whether it is paused.
    pub fn is_paused(&self) -> bool {
        self.paused.is_some()
    }

    /// Everything of a paused machine but its [`Spec`] and its memory.
    pub fn state(&self) -> Result<Vec<u8>> {
        let state = self.stillness()?.state()?.encode()?;
        let preface = postcard::to_stdvec(&Preface {
            saved_at: SystemTime::now(),
        });
        Ok([preface.context("encode the machine's state")?, state].concat())
    }

    /// After [`Self::state`], writes each byte of RAM to its own offset in `file`, and then calls
    /// `commit`. Unless `whole`, only what has changed since the last commit is written or, if changes
    /// are not tracked, all that is in the host's memory.
    #[expect(unsafe_code, reason = "only a paused machine's memory holds still")]
    pub fn save_memory(
        &self,
        file: &File,
        whole: bool,
        commit: impl FnOnce() -> std::io::Result<()>,
    ) -> Result<()> {
        let (machine, _paused) = (&self.running.machine, self.stillness()?);
        // SAFETY: the vCPUs are held and the devices are paused.
        unsafe { machine.ram.write_flat(&machine.vm, file, whole) }?;
        commit().context("write the state file")?;
        machine.ram.forget_changes();
        Ok(())
    }

    fn stillness(&self) -> Result<&Paused> {
        let refusal = || Error::Config("a machine must be paused to be saved".into()).into();
        self.paused.as_ref().ok_or_else(refusal)
    }
}

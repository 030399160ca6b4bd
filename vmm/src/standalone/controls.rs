//! What can be changed in a standalone machine while it runs, and read from it. Devices are named by
//! their places in its [`Spec`](super::Spec).

use std::sync::Arc;

use super::assembly::Handles;
use super::{BalloonReport, BalloonSpec, Count, Disk, Limits, Meter, Result, Vm};
use crate::devices::virtio::Device;
use crate::devices::virtio::mmio::{Mmio, Transport};
use crate::error::{Context, Error};
use crate::machine::Machine;
use crate::threads::lock;

/// Changes `device`, and gives it a turn in which to act on that.
fn change<D: Device>(
    device: Option<&Arc<Mmio<D>>>,
    action: impl FnOnce(&mut D),
) -> Result<&Mmio<D>> {
    let device = device
        .ok_or_else(|| Error::Config(format!("the machine has no such {} device", D::NAME)))?;
    device.with(action);
    device.ring();
    Ok(device)
}

impl Vm {
    /// Presses the keys on its keyboard.
    pub fn press_ctrl_alt_del(&self) -> Result<()> {
        let mut platform = self.running.machine.devices.platform.iter();
        Ok(platform.try_for_each(|it| lock(&it.keyboard).press_ctrl_alt_del())?)
    }

    /// Puts `disk` behind a drive, and tells the guest its size.
    pub fn change_disk(&self, drive: usize, disk: Arc<Disk>) -> Result<()> {
        change(self.handles.drives.get(drive), |it| it.disk = disk).map(Mmio::announce_config)
    }

    /// Changes a drive's limits.
    pub fn limit_drive(&self, drive: usize, limits: Limits) -> Result<()> {
        change(self.handles.drives.get(drive), |it| {
            it.limiter.change(limits)
        })
        .map(drop)
    }

    /// Changes a network interface's limits.
    pub fn limit_interface(
        &self,
        interface: usize,
        to_guest: Limits,
        from_guest: Limits,
    ) -> Result<()> {
        change(self.handles.interfaces.get(interface), |it| {
            it.to_guest.change(to_guest);
            it.from_guest.change(from_guest);
        })
        .map(drop)
    }

    /// Changes a pmem device's limits.
    pub fn limit_pmem(&self, pmem: usize, limits: Limits) -> Result<()> {
        change(self.handles.pmem.get(pmem), |it| {
            it.limiter.iter_mut().for_each(|it| it.change(limits))
        })
        .map(drop)
    }

    /// Changes the balloon's target and its interval. The rest of `spec` must be as it was.
    pub fn change_balloon(&self, spec: BalloonSpec) -> Result<()> {
        change(self.handles.balloon.as_ref(), |it| it.spec = spec).map(Mmio::announce_config)
    }

    /// Whether the guest has a driver for its balloon.
    pub fn has_balloon_driver(&self) -> bool {
        self.handles.balloon.as_ref().is_some_and(|it| it.is_live())
    }

    /// What the guest last told its balloon.
    pub fn balloon_report(&self) -> Option<BalloonReport> {
        Some(self.handles.balloon.as_ref()?.with(|it| it.report.clone()))
    }

    /// Writes every drive and pmem image to the host's storage, as a snapshot of it assumes.
    pub fn flush(&self) -> Result<()> {
        for drive in &self.handles.drives {
            drive.with(|it| it.flush()).context("flush a drive")?;
        }
        for pmem in &self.handles.pmem {
            pmem.with(|it| it.flush()).context("flush a pmem image")?;
        }
        Ok(())
    }

    /// Pauses the machine, and flushes the drives that its guest could, for a process that will exit.
    pub fn finish(&mut self) -> Result<()> {
        self.pause();
        for drive in &self.handles.drives {
            drive
                .with(|it| if it.flushes { it.flush() } else { Ok(()) })
                .context("flush a drive")?;
        }
        Ok(())
    }

    /// Its counts, which any thread can read.
    pub fn meters(&self) -> Meters {
        Meters {
            machine: self.running.machine.clone(),
            handles: self.handles.clone(),
        }
    }
}

/// The counts of a machine's devices.
pub struct Meters {
    machine: Arc<Machine>,
    handles: Handles,
}

impl Meters {
    /// Those of each drive.
    pub fn drives(&self) -> impl Iterator<Item = &Meter> {
        self.handles.drives.iter().map(|it| it.meter())
    }

    /// Those of each network interface.
    pub fn interfaces(&self) -> impl Iterator<Item = &Meter> {
        self.handles.interfaces.iter().map(|it| it.meter())
    }

    /// Those of each pmem device.
    pub fn pmem(&self) -> impl Iterator<Item = &Meter> {
        self.handles.pmem.iter().map(|it| it.meter())
    }

    /// Those of every virtio device.
    pub fn virtio(&self) -> impl Iterator<Item = &Meter> {
        self.machine.devices.virtio.iter().map(|it| it.meter())
    }

    /// The balloon's.
    pub fn balloon(&self) -> Option<&Meter> {
        Some(self.handles.balloon.as_ref()?.meter())
    }

    /// The vsock device's.
    pub fn vsock(&self) -> Option<&Meter> {
        Some(self.handles.vsock.as_ref()?.meter())
    }

    /// The entropy device's.
    pub fn entropy(&self) -> Option<&Meter> {
        Some(self.handles.entropy.as_ref()?.meter())
    }

    /// The serial port's.
    pub fn serial(&self) -> &Meter {
        &self.machine.devices.serial.meter
    }

    /// The console's bytes that its file refused, and those that were over its limit.
    pub fn console_losses(&self) -> [&Count; 2] {
        [
            &self.handles.console.refused,
            &self.handles.console.over_limit,
        ]
    }

    /// The keyboard controller's, and those of the vCPUs' exits for ports and for addresses.
    pub fn platform(&self) -> Option<[&Meter; 3]> {
        let platform = self.machine.devices.platform.as_ref()?;
        Some([
            &platform.keyboard_meter,
            &platform.port_meter,
            &platform.memory_meter,
        ])
    }
}

//! The machine's devices, and the routing of a vCPU's accesses to them.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
pub(crate) mod irq;
pub(crate) mod keyboard;
pub(crate) mod limiter;
pub(crate) mod meter;
pub(crate) mod platform;
pub(crate) mod serial;
mod timer;
pub(crate) mod virtio;

use std::sync::Arc;

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use serde::{Deserialize, Serialize};

use self::irq::Irq;
use self::keyboard::KeyboardState;
use self::meter::Flow;
use self::platform::Platform;
use self::serial::{Serial, SerialState, Sink};
use self::virtio::Device;
use self::virtio::mmio::{Mmio, QUEUE_NOTIFY, SavedDevice, Transport};
use crate::error::{Context, Error, Result};
use crate::machine::Stop;
use crate::memory::Ram;
use crate::threads::lock;
use crate::x86::layout::{self, SERIAL_IRQ, SERIAL_PORTS, VIRTIO_BASE, VIRTIO_IRQS, VIRTIO_STRIDE};

/// The most virtio devices that a machine can have, since each needs an interrupt line.
pub const MAX_DEVICES: usize = (VIRTIO_IRQS.end - VIRTIO_IRQS.start) as usize;
/// What reading an address with nothing behind it gives.
const OPEN_BUS: u8 = 0xff;

pub(crate) struct Devices {
    vm: Arc<VmFd>,
    ram: &'static Ram,
    pub(crate) serial: Serial,
    /// A sandbox has none.
    pub(crate) platform: Option<Platform>,
    /// In the order of their addresses.
    pub(crate) virtio: Vec<Arc<dyn Transport>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DevicesState {
    serial: SerialState,
    keyboard: Option<KeyboardState>,
    #[serde(deserialize_with = "crate::state::at_most::<_, _, MAX_DEVICES>")]
    pub(crate) virtio: Vec<SavedDevice>,
}

impl DevicesState {
    pub(crate) fn has<D: Device>(&self) -> bool {
        self.virtio.iter().any(|it| it.state::<D>().is_some())
    }
}

impl Devices {
    /// A serial port, whose output goes to `console`, and nothing else.
    pub(crate) fn new(vm: &Arc<VmFd>, ram: &'static Ram, console: Option<Sink>) -> Self {
        Self {
            vm: vm.clone(),
            ram,
            serial: Serial::new(Irq::new(vm.clone(), SERIAL_IRQ), console),
            platform: None,
            virtio: Vec::new(),
        }
    }

    pub(crate) fn irq(&self, line: u32) -> Irq {
        Irq::new(self.vm.clone(), line)
    }

    /// Adds a device whose doorbell the guest rings without leaving KVM. One serves all of its
    /// queues, since each registration waits on SRCU.
    pub(crate) fn attach<D: Device + 'static>(&mut self, device: D) -> Result<Arc<Mmio<D>>> {
        let (address, _) = layout::virtio_slot(self.virtio.len());
        let device = self.attach_quiet(device)?;
        let register = IoEventAddress::Mmio(address + QUEUE_NOTIFY);
        (self
            .vm
            .register_ioevent(device.doorbell(), &register, NoDatamatch))
        .context("register a device's doorbell")?;
        Ok(device)
    }

    /// Adds a device that is rung so seldom that it takes the slow way, through the vCPU.
    pub(crate) fn attach_quiet<D: Device + 'static>(&mut self, device: D) -> Result<Arc<Mmio<D>>> {
        if self.virtio.len() == MAX_DEVICES {
            return Err(Error::Config(format!(
                "a machine has at most {MAX_DEVICES} virtio devices"
            )));
        }
        let (_, line) = layout::virtio_slot(self.virtio.len());
        let device = Arc::new(Mmio::new(device, self.ram, self.irq(line))?);
        self.virtio.push(device.clone());
        Ok(device)
    }

    /// The kernel parameters that say where the devices are.
    pub(crate) fn kernel_parameters(&self) -> String {
        let slots = (0..self.virtio.len()).map(layout::virtio_slot);
        (slots.map(|(address, irq)| {
            format!("virtio_mmio.device={VIRTIO_STRIDE}@{address:#x}:{irq} ")
        }))
        .collect()
    }

    pub(crate) fn read_port(&self, port: u16, data: &mut [u8]) {
        self.measured(
            |it| &it.port_meter.to_guest,
            || match data {
                [byte] if SERIAL_PORTS.contains(&port) => {
                    *byte = self.serial.read(serial_offset(port))
                }
                [byte] => {
                    *byte = (self.platform.as_ref())
                        .and_then(|it| it.read_port(port))
                        .unwrap_or(OPEN_BUS)
                }
                _ => data.fill(OPEN_BUS),
            },
        );
    }

    pub(crate) fn write_port(&self, port: u16, data: &[u8]) -> std::result::Result<(), Stop> {
        self.measured(
            |it| &it.port_meter.from_guest,
            || {
                match (data, &self.platform) {
                    (&[byte], _) if SERIAL_PORTS.contains(&port) => {
                        self.serial.write(serial_offset(port), byte)
                    }
                    (&[byte], Some(platform)) => platform.write_port(port, byte)?,
                    _ => {}
                }
                Ok(())
            },
        )
    }

    pub(crate) fn read_memory(&self, address: u64, data: &mut [u8]) {
        self.measured(
            |it| &it.memory_meter.to_guest,
            || match self.virtio_at(address) {
                Some((device, offset)) => device.read(offset, data),
                None => data.fill(OPEN_BUS),
            },
        );
    }

    /// Writes to a read-only image arrive here too, and go nowhere.
    pub(crate) fn write_memory(&self, address: u64, data: &[u8]) -> std::result::Result<(), Stop> {
        self.measured(
            |it| &it.memory_meter.from_guest,
            || {
                match (self.virtio_at(address), &self.platform) {
                    (Some((device, offset)), _) => device.write(offset, data)?,
                    (None, Some(platform)) => platform.write_memory(address, data),
                    (None, None) => {}
                }
                Ok(())
            },
        )
    }

    fn measured<T>(&self, flow: fn(&Platform) -> &Flow, serve: impl FnOnce() -> T) -> T {
        match &self.platform {
            Some(platform) => platform.measure(flow, serve),
            None => serve(),
        }
    }

    fn virtio_at(&self, address: u64) -> Option<(&dyn Transport, u64)> {
        let offset = address.checked_sub(VIRTIO_BASE)?;
        let device = self.virtio.get((offset / VIRTIO_STRIDE) as usize)?;
        Some((&**device, offset % VIRTIO_STRIDE))
    }

    pub(crate) fn save(&self) -> Result<DevicesState> {
        Ok(DevicesState {
            serial: self.serial.save(),
            keyboard: (self.platform.as_ref()).map(|it| lock(&it.keyboard).state.clone()),
            virtio: self
                .virtio
                .iter()
                .map(|it| it.save())
                .collect::<Result<_>>()?,
        })
    }

    pub(crate) fn restore(&self, state: &DevicesState) -> Result<()> {
        if state.virtio.len() != self.virtio.len() {
            return Err(Error::InvalidState(
                "it has a wrong number of devices".into(),
            ));
        }
        self.serial.restore(&state.serial)?;
        if let Some((platform, saved)) = self.platform.as_ref().zip(state.keyboard.clone()) {
            lock(&platform.keyboard).state = saved;
        }
        (self.virtio.iter().zip(&state.virtio))
            .try_for_each(|(device, saved)| device.restore(saved))
    }
}

fn serial_offset(port: u16) -> u8 {
    (port - SERIAL_PORTS.start) as u8
}

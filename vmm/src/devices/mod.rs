//! The machine's devices, and the routing of a vCPU's accesses to them.

mod irq;
pub(crate) mod serial;
pub(crate) mod virtio;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use keiki_workspace::{Owner, Server};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use serde::{Deserialize, Serialize};
use vm_memory::GuestAddress;

use self::irq::Irq;
use self::serial::{Serial, SerialState};
use self::virtio::fs::Fs;
use self::virtio::mmio::{Mmio, QUEUE_NOTIFY, SavedDevice, Transport};
use self::virtio::pmem::Pmem;
use self::virtio::vsock::Vsock;
use crate::error::{Context, Result};
use crate::memory::Memory;
use crate::x86::layout::{FIRST_VIRTIO_IRQ, SERIAL_IRQ, SERIAL_PORTS, VIRTIO_BASE, VIRTIO_STRIDE};

const VIRTIO_COUNT: usize = 3;
/// What reading an address with nothing behind it gives.
const OPEN_BUS: u8 = 0xff;

/// What the devices are connected to on the host.
#[derive(Default)]
pub(crate) struct Backends {
    /// Gets a copy of the serial console's output.
    pub(crate) console: Option<File>,
    /// Takes over the vsock connection that a snapshot kept.
    pub(crate) kept_connection: Option<OwnedFd>,
}

pub(crate) struct Devices {
    pub(crate) serial: Serial,
    pub(crate) root: Mmio<Pmem>,
    pub(crate) vsock: Mmio<Vsock>,
    pub(crate) fs: Mmio<Fs>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DevicesState {
    serial: SerialState,
    virtio: [SavedDevice; VIRTIO_COUNT],
}

impl Devices {
    /// The guest sees the workspace's files as belonging to `owner`.
    pub(crate) fn new(
        vm: &Arc<VmFd>,
        memory: &'static Memory,
        owner: Owner,
        backends: Backends,
    ) -> Result<Self> {
        let irq = |line| Irq::new(vm.clone(), line);
        let slot = |index| irq(FIRST_VIRTIO_IRQ + index);
        let root = Pmem::new(memory.image_start(), memory.image_bytes());
        let vsock = Vsock::new(backends.kept_connection).context("create the vsock device")?;
        let devices = Self {
            serial: Serial::new(irq(SERIAL_IRQ), backends.console),
            root: Mmio::new(root, memory.guest(), slot(0))?,
            vsock: Mmio::new(vsock, memory.guest(), slot(1))?,
            fs: Mmio::new(Fs::new(Server::new(owner)), memory.guest(), slot(2))?,
        };
        // One doorbell serves all of a device's queues, since each registration waits on SRCU.
        // The root device is rung so seldom that it takes the slow way, through the vCPU.
        for (index, device) in (0..).zip(devices.virtio()).skip(1) {
            let register = IoEventAddress::Mmio(virtio_address(index) + QUEUE_NOTIFY);
            (vm.register_ioevent(device.doorbell(), &register, NoDatamatch))
                .context("register a device's doorbell")?;
        }
        Ok(devices)
    }

    /// The virtio devices, in the order of their addresses.
    pub(crate) fn virtio(&self) -> [&dyn Transport; VIRTIO_COUNT] {
        [&self.root, &self.vsock, &self.fs]
    }

    /// The kernel parameters that say where the devices are.
    pub(crate) fn kernel_parameters() -> String {
        let parameter = |index: u32| {
            let (address, irq) = (virtio_address(index), FIRST_VIRTIO_IRQ + index);
            format!("virtio_mmio.device={VIRTIO_STRIDE}@{address:#x}:{irq} ")
        };
        (0..VIRTIO_COUNT as u32).map(parameter).collect()
    }

    pub(crate) fn read_port(&self, port: u16, data: &mut [u8]) {
        match data {
            [byte] if SERIAL_PORTS.contains(&port) => *byte = self.serial.read(serial_offset(port)),
            _ => data.fill(OPEN_BUS),
        }
    }

    pub(crate) fn write_port(&self, port: u16, data: &[u8]) {
        if let (true, &[byte]) = (SERIAL_PORTS.contains(&port), data) {
            self.serial.write(serial_offset(port), byte);
        }
    }

    pub(crate) fn read_memory(&self, address: GuestAddress, data: &mut [u8]) {
        match self.virtio_at(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(OPEN_BUS),
        }
    }

    /// Writes to the read-only root image arrive here too, and go nowhere.
    pub(crate) fn write_memory(
        &self,
        address: GuestAddress,
        data: &[u8],
    ) -> std::result::Result<(), virtio::Failure> {
        match self.virtio_at(address) {
            Some((device, offset)) => device.write(offset, data),
            None => Ok(()),
        }
    }

    fn virtio_at(&self, address: GuestAddress) -> Option<(&dyn Transport, u64)> {
        let offset = address.0.checked_sub(VIRTIO_BASE)?;
        let device = *self.virtio().get((offset / VIRTIO_STRIDE) as usize)?;
        Some((device, offset % VIRTIO_STRIDE))
    }

    pub(crate) fn save(&self) -> Result<DevicesState> {
        let [root, vsock, fs] = self.virtio().map(Transport::save);
        Ok(DevicesState {
            serial: self.serial.save(),
            virtio: [root?, vsock?, fs?],
        })
    }

    pub(crate) fn restore(&self, state: &DevicesState) -> Result<()> {
        self.serial.restore(&state.serial)?;
        (self.virtio().iter().zip(&state.virtio))
            .try_for_each(|(device, saved)| device.restore(saved))
    }
}

fn virtio_address(index: u32) -> u64 {
    VIRTIO_BASE + u64::from(index) * VIRTIO_STRIDE
}

fn serial_offset(port: u16) -> u8 {
    (port - SERIAL_PORTS.start) as u8
}

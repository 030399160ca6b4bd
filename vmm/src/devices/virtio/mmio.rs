//! Virtio over MMIO, version 2 (virtio 1.2, section 4.2).

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueT;
use vmm_sys_util::eventfd::EventFd;

use super::queue::{Queue, SavedQueue, Turn};
use super::{Device, Failure, Violation, Work};
use crate::devices::irq::Irq;
use crate::devices::meter::Meter;
use crate::error::{Context, Error, Result};
use crate::memory::Ram;
use crate::threads::lock;

pub(crate) const QUEUE_NOTIFY: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
/// By this, keiki's kernel knows that it need not ask vsock or virtio-fs why they interrupted it.
const VENDOR: u32 = u32::from_le_bytes(*b"keik");
const VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;
const EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
const FEATURES: u64 = VERSION_1 | EVENT_IDX;
/// More than any device has.
const MAX_QUEUES: usize = 64;
const LIVE: u32 = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;

/// What the machine does with a device of any type.
pub(crate) trait Transport: Send + Sync {
    fn read(&self, offset: u64, data: &mut [u8]);
    fn write(&self, offset: u64, data: &[u8]) -> std::result::Result<(), Failure>;
    /// Rung when the device may have work. Whoever serves the device waits on it.
    fn doorbell(&self) -> &EventFd;
    /// The doorbell, and the other descriptors whose edges call for a turn of work.
    fn events(&self) -> Vec<RawFd>;
    /// Gives the device one turn of work, and then interrupts the guest if it wants to know.
    fn process(&self) -> std::result::Result<(), Failure>;
    /// From now on the device holds no request, and leaves guest memory alone.
    fn pause(&self) -> std::result::Result<(), Failure>;
    fn resume(&self);
    fn meter(&self) -> &Meter;
    fn save(&self) -> Result<SavedDevice>;
    fn restore(&self, saved: &SavedDevice) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedDevice {
    name: String,
    version: u16,
    payload: Vec<u8>,
    registers: Registers,
    #[serde(deserialize_with = "crate::state::at_most::<_, _, MAX_QUEUES>")]
    queues: Vec<SavedQueue>,
    interrupt_status: u32,
    /// With EVENT_IDX, a guest that has rung once for these will not ring again.
    has_offers: bool,
}

impl SavedDevice {
    /// The device's own state, if it is a `D`.
    pub(crate) fn state<D: Device>(&self) -> Option<D::State> {
        let is_one = (&*self.name, self.version) == (D::NAME, D::STATE_VERSION);
        is_one.then(|| postcard::from_bytes(&self.payload).ok())?
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    selected_queue: u32,
    config_generation: u32,
}

pub(crate) struct Mmio<D> {
    inner: Mutex<Inner<D>>,
    /// Outside the lock, so that the guest's interrupt handler never waits for the device.
    interrupt_status: AtomicU32,
    irq: Irq,
    doorbell: EventFd,
    meter: Meter,
}

struct Inner<D> {
    device: D,
    registers: Registers,
    queues: Vec<Queue>,
    paused: bool,
}

impl<D: Device> Mmio<D> {
    pub(crate) fn new(device: D, ram: &'static Ram, irq: Irq) -> Result<Self> {
        let queues = (D::QUEUE_SIZES.iter())
            .map(|size| Queue::new(*size, ram))
            .collect::<std::result::Result<_, _>>()
            .context("create a device's queues")?;
        Ok(Self {
            inner: Mutex::new(Inner {
                device,
                registers: Registers::default(),
                queues,
                paused: false,
            }),
            interrupt_status: AtomicU32::new(0),
            irq,
            doorbell: EventFd::new(libc::EFD_CLOEXEC).context("create a device's doorbell")?,
            meter: Meter::default(),
        })
    }

    /// Reaches the device from the host's side.
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut D) -> T) -> T {
        action(&mut lock(&self.inner).device)
    }

    /// Whether a driver has brought the device up.
    pub(crate) fn is_live(&self) -> bool {
        lock(&self.inner).is_live()
    }

    /// Tells the driver that the configuration space has changed.
    pub(crate) fn announce_config(&self) {
        let mut inner = lock(&self.inner);
        inner.registers.config_generation = inner.registers.config_generation.wrapping_add(1);
        if inner.is_live() {
            (self.interrupt_status).fetch_or(VIRTIO_MMIO_INT_CONFIG, Ordering::SeqCst);
            self.meter.config_changes.add(1);
            self.irq.pulse();
        }
    }

    /// Has a device that is live and not paused do `work`, and acts on what that calls for.
    fn take_turn(
        &self,
        work: fn(&mut D, &mut [Queue], &Meter) -> Work,
    ) -> std::result::Result<(), Failure> {
        let mut inner = lock(&self.inner);
        let turn = inner.take_turn(work, &self.meter).map_err(Self::failure)?;
        if turn.interrupt {
            (self.interrupt_status).fetch_or(VIRTIO_MMIO_INT_VRING, Ordering::SeqCst);
        }
        drop(inner);
        if turn.unfinished {
            self.ring();
        }
        if turn.interrupt {
            self.meter.interrupts.add(1);
            self.irq.pulse();
        }
        Ok(())
    }

    pub(crate) fn ring(&self) {
        // This fails only when the counter is full, and then the bell has been rung.
        let _ = self.doorbell.write(1);
    }

    fn failure(violation: Violation) -> Failure {
        Failure {
            device: D::NAME,
            violation,
        }
    }
}

impl<D: Device> Transport for Mmio<D> {
    fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            let config = self.with(|device| device.config());
            for (byte, value) in data.iter_mut().zip(config.iter().skip(start as usize)) {
                *byte = *value;
            }
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(data) {
            let value = match offset as u32 {
                VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status.load(Ordering::SeqCst),
                register => lock(&self.inner).read(register),
            };
            *word = value.to_le_bytes();
        }
    }

    fn write(&self, offset: u64, data: &[u8]) -> std::result::Result<(), Failure> {
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            self.with(|device| device.write_config(start, data));
            return Ok(());
        }
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else {
            return Ok(());
        };
        match offset as u32 {
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.interrupt_status.fetch_and(!value, Ordering::SeqCst);
            }
            VIRTIO_MMIO_QUEUE_NOTIFY => self.ring(),
            VIRTIO_MMIO_STATUS if value == 0 => {
                let mut inner = lock(&self.inner);
                inner.reset();
                self.interrupt_status.store(0, Ordering::SeqCst);
            }
            VIRTIO_MMIO_STATUS => {
                lock(&self.inner).set_status(value).map_err(Self::failure)?;
                // The host may have had work waiting for the driver.
                self.ring();
            }
            register => lock(&self.inner).configure(register, value),
        }
        Ok(())
    }

    fn doorbell(&self) -> &EventFd {
        &self.doorbell
    }

    fn events(&self) -> Vec<RawFd> {
        let host = self.with(|it| Vec::from_iter(it.host_events().iter().map(AsRawFd::as_raw_fd)));
        [host, vec![self.doorbell.as_raw_fd()]].concat()
    }

    fn process(&self) -> std::result::Result<(), Failure> {
        self.meter.turns.add(1);
        self.take_turn(D::process)
    }

    /// A device that holds requests is served by the thread that pauses it, so none is taken
    /// between these two steps.
    fn pause(&self) -> std::result::Result<(), Failure> {
        let settled = self.take_turn(D::settle);
        lock(&self.inner).paused = true;
        settled
    }

    fn resume(&self) {
        lock(&self.inner).paused = false;
        self.ring();
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }

    fn save(&self) -> Result<SavedDevice> {
        let inner = lock(&self.inner);
        Ok(SavedDevice {
            name: D::NAME.into(),
            version: D::STATE_VERSION,
            payload: postcard::to_stdvec(&inner.device.save()?).context("encode a device")?,
            registers: inner.registers,
            queues: inner.queues.iter().map(Queue::save).collect(),
            interrupt_status: self.interrupt_status.load(Ordering::SeqCst),
            has_offers: inner.queues.iter().any(Queue::has_offers),
        })
    }

    fn restore(&self, saved: &SavedDevice) -> Result<()> {
        let invalid =
            |why: &dyn std::fmt::Display| Error::InvalidState(format!("{}: {why}", D::NAME));
        if (&*saved.name, saved.version) != (D::NAME, D::STATE_VERSION) {
            let found = format!("found {:?} version {}", saved.name, saved.version);
            return Err(invalid(&found));
        }
        if saved.queues.len() != D::QUEUE_SIZES.len() {
            return Err(invalid(&"wrong number of queues"));
        }
        let mut inner = lock(&self.inner);
        for (queue, saved) in inner.queues.iter_mut().zip(&saved.queues) {
            queue.restore(saved).map_err(|error| invalid(&error))?;
        }
        let state = postcard::from_bytes(&saved.payload).map_err(|error| invalid(&error))?;
        inner.device.restore(state)?;
        inner.registers = saved.registers;
        if inner.is_live() {
            inner.device.negotiate(saved.registers.driver_features);
        }

        // The source may have been saved between deciding on an interrupt and raising it.
        (self.interrupt_status).store(saved.interrupt_status, Ordering::SeqCst);
        if saved.interrupt_status != 0 {
            self.irq.pulse();
        }
        if saved.has_offers {
            self.ring();
        }
        Ok(())
    }
}

impl<D: Device> Inner<D> {
    fn is_live(&self) -> bool {
        self.registers.status & LIVE == LIVE
    }

    fn features(&self) -> u64 {
        FEATURES | self.device.features()
    }

    fn take_turn(
        &mut self,
        work: fn(&mut D, &mut [Queue], &Meter) -> Work,
        meter: &Meter,
    ) -> Work<Turn> {
        let mut total = Turn::default();
        if self.is_live() && !self.paused {
            work(&mut self.device, &mut self.queues, meter)?;
            for queue in &mut self.queues {
                let turn = queue.end_turn()?;
                total.interrupt |= turn.interrupt;
                total.unfinished |= turn.unfinished;
            }
        }
        Ok(total)
    }

    fn read(&self, register: u32) -> u32 {
        let queue = self.queues.get(self.registers.selected_queue as usize);
        match register {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => D::ID,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => match self.registers.device_features_page {
                page @ 0..=1 => (self.features() >> (32 * page)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.ring.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.map_or(0, |queue| queue.ring.ready().into()),
            VIRTIO_MMIO_STATUS => self.registers.status,
            VIRTIO_MMIO_CONFIG_GENERATION => self.registers.config_generation,
            // All ones say that there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    fn configure(&mut self, register: u32, value: u32) {
        let registers = &mut self.registers;
        let negotiated = registers.status & VIRTIO_CONFIG_S_FEATURES_OK != 0;
        match register {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES if !negotiated && registers.driver_features_page < 2 => {
                let shift = 32 * registers.driver_features_page;
                registers.driver_features &= !(u64::from(u32::MAX) << shift);
                registers.driver_features |= u64::from(value) << shift;
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.selected_queue = value,
            VIRTIO_MMIO_QUEUE_READY if value == 0 => self.configure_queue(register, value),
            // The rings were checked when the device went live, so they stay as they are.
            _ if self.is_live() => {}
            _ => self.configure_queue(register, value),
        }
    }

    fn configure_queue(&mut self, register: u32, value: u32) {
        let Some(Queue { ring, .. }) = self.queues.get_mut(self.registers.selected_queue as usize)
        else {
            return;
        };
        match register {
            VIRTIO_MMIO_QUEUE_NUM => ring.set_size(value.try_into().unwrap_or(0)),
            VIRTIO_MMIO_QUEUE_READY => ring.set_ready(value == 1),
            VIRTIO_MMIO_QUEUE_DESC_LOW => ring.set_desc_table_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => ring.set_desc_table_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => ring.set_avail_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => ring.set_avail_ring_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_USED_LOW => ring.set_used_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_USED_HIGH => ring.set_used_ring_address(None, Some(value)),
            _ => {}
        }
    }

    fn set_status(&mut self, value: u32) -> Work {
        let features = self.registers.driver_features;
        let acceptable = features & !self.features() == 0 && features & VERSION_1 != 0;
        // A driver learns that its features are refused by reading this bit back as zero.
        let refused = if acceptable {
            0
        } else {
            VIRTIO_CONFIG_S_FEATURES_OK
        };
        let status = self.registers.status | value & !refused;
        if status & LIVE == LIVE && !self.is_live() {
            for queue in &mut self.queues {
                queue.check()?;
                queue.ring.set_event_idx(features & EVENT_IDX != 0);
            }
            self.device.negotiate(features);
        }
        self.registers.status = status;
        Ok(())
    }

    fn reset(&mut self) {
        self.registers = Registers::default();
        self.queues.iter_mut().for_each(Queue::reset);
        self.device.reset();
    }
}

#[cfg(test)]
mod hostile;
#[cfg(test)]
mod tests;

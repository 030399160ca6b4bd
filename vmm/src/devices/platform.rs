//! What a guest that was not built for keiki expects of a PC, beyond its serial port.

use std::sync::Mutex;
use std::time::Instant;

use super::irq::Irq;
use super::keyboard::{COMMAND_PORT, DATA_PORT, Keyboard};
use super::meter::{Flow, Meter};
use crate::machine::Stop;
use crate::threads::lock;
use crate::x86::layout::BOOT_TIMER;

/// What a guest writes to the boot timer when it has booted.
const BOOTED: u8 = 123;
/// There is no clock there. All ones would say that it is busy, and Linux would wait a second for it.
const CMOS_DATA_PORT: u16 = 0x71;

/// Called on a vCPU's thread when the guest says that it has booted.
pub type BootTimer = Box<dyn Fn() + Send + Sync>;

pub(crate) struct Platform {
    pub(crate) keyboard: Mutex<Keyboard>,
    boot_timer: Option<BootTimer>,
    /// With resets as its other work.
    pub(crate) keyboard_meter: Meter,
    /// The vCPUs' exits for a port.
    pub(crate) port_meter: Meter,
    /// Those for an address.
    pub(crate) memory_meter: Meter,
}

impl Platform {
    pub(crate) fn new(keyboard: Irq, boot_timer: Option<BootTimer>) -> Self {
        Self {
            keyboard: Mutex::new(Keyboard::new(keyboard)),
            boot_timer,
            keyboard_meter: Meter::default(),
            port_meter: Meter::default(),
            memory_meter: Meter::default(),
        }
    }

    pub(super) fn read_port(&self, port: u16) -> Option<u8> {
        if port == CMOS_DATA_PORT {
            return Some(0);
        }
        matches!(port, DATA_PORT | COMMAND_PORT).then(|| {
            self.keyboard_meter.to_guest.count(Some(1));
            lock(&self.keyboard).read(port)
        })
    }

    pub(super) fn write_port(&self, port: u16, byte: u8) -> Result<(), Stop> {
        if matches!(port, DATA_PORT | COMMAND_PORT) {
            self.keyboard_meter.from_guest.count(Some(1));
            if lock(&self.keyboard).write(port, byte).is_some() {
                self.keyboard_meter.other.count(Some(0));
                return Err(Stop::Reset);
            }
        }
        Ok(())
    }

    pub(super) fn write_memory(&self, address: u64, data: &[u8]) {
        if let (BOOT_TIMER, [BOOTED], Some(report)) = (address, data, &self.boot_timer) {
            report();
        }
    }

    /// Counts and times one exit.
    pub(super) fn measure<T>(&self, flow: fn(&Self) -> &Flow, serve: impl FnOnce() -> T) -> T {
        let (began, result) = (Instant::now(), serve());
        flow(self).requests.add(1);
        flow(self).time(began);
        result
    }
}

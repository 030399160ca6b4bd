//! The 16550A serial console.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Mutex, OnceLock};

use serde::{Deserialize, Serialize};
use vm_superio::serial::NoEvents;
use vmm_sys_util::eventfd::EventFd;

use super::irq::Irq;
use super::meter::Meter;
use crate::error::{Error, Result};
use crate::threads::lock;

/// How much of the console's latest output is kept, to explain a crash.
const TAIL_BYTES: usize = 8192;
const FIFO_BYTES: usize = 64;
/// The register through which bytes come and go.
const DATA: u8 = 0;

#[derive(Serialize, Deserialize)]
#[serde(remote = "vm_superio::SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SerialState(#[serde(with = "Registers")] vm_superio::SerialState);

/// Where the console's output goes, until a write there fails.
pub(crate) type Sink = Box<dyn Write + Send>;

pub(crate) struct Serial {
    uart: Mutex<vm_superio::Serial<Irq, NoEvents, Output>>,
    /// Rung when the guest has emptied its buffer, if somebody has input for it.
    pub(crate) has_room: OnceLock<EventFd>,
    pub(crate) meter: Meter,
}

#[derive(Default)]
struct Output {
    tail: VecDeque<u8>,
    copy: Option<Sink>,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.tail.extend(bytes);
        self.tail
            .drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        // A reader that has gone away is no reason to stop the guest.
        self.copy.take_if(|copy| copy.write_all(bytes).is_err());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Serial {
    pub(super) fn new(irq: Irq, copy: Option<Sink>) -> Self {
        let output = Output {
            tail: VecDeque::new(),
            copy,
        };
        Self {
            uart: Mutex::new(vm_superio::Serial::new(irq, output)),
            has_room: OnceLock::new(),
            meter: Meter::default(),
        }
    }

    pub(super) fn read(&self, offset: u8) -> u8 {
        let mut uart = lock(&self.uart);
        let (byte, room) = (uart.read(offset), uart.fifo_capacity());
        if offset == DATA {
            self.meter.to_guest.count(Some(1));
            if let Some(bell) = self.has_room.get().filter(|_| room == FIFO_BYTES) {
                let _ = bell.write(1);
            }
        }
        byte
    }

    /// Has `source` fill as much of the guest's input buffer as is free, and returns its count.
    pub(crate) fn feed(&self, source: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let mut bytes = vec![0; lock(&self.uart).fifo_capacity()];
        let len = if bytes.is_empty() {
            0
        } else {
            source(&mut bytes)
        };
        bytes.truncate(len);
        lock(&self.uart).enqueue_raw_bytes(&bytes).unwrap_or(0)
    }

    pub(super) fn write(&self, offset: u8, value: u8) {
        if offset == DATA {
            self.meter.from_guest.count(Some(1));
        }
        // Neither the interrupt nor the output can fail.
        let _ = lock(&self.uart).write(offset, value);
    }

    /// The latest output.
    pub(crate) fn tail(&self) -> Vec<u8> {
        lock(&self.uart).writer().tail.iter().copied().collect()
    }

    pub(super) fn save(&self) -> SerialState {
        SerialState(lock(&self.uart).state())
    }

    pub(super) fn restore(&self, state: &SerialState) -> Result<()> {
        let mut uart = lock(&self.uart);
        let output = std::mem::take(uart.writer_mut());
        let irq = uart.interrupt_evt().clone();
        *uart = vm_superio::Serial::from_state(&state.0, irq, NoEvents, output)
            .map_err(|error| Error::InvalidState(format!("serial port: {error}")))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicU32;

    use super::*;

    fn serial() -> Serial {
        Serial::new(Irq::new(Arc::new(AtomicU32::new(0)), 4), None)
    }

    #[test]
    fn a_flood_keeps_only_its_end() {
        let serial = serial();
        let flood: Vec<u8> = (0..3 * TAIL_BYTES).map(|n| (n % 251) as u8).collect();
        flood.iter().for_each(|byte| serial.write(0, *byte));
        assert_eq!(serial.tail(), flood[2 * TAIL_BYTES..]);
    }

    #[test]
    fn registers_survive_a_snapshot() {
        const SCRATCH: u8 = 7;
        let (source, copy) = (serial(), serial());
        source.write(SCRATCH, 0x5a);
        copy.restore(&source.save()).unwrap();
        assert_eq!(copy.read(SCRATCH), 0x5a);
    }
}

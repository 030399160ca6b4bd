//! A device's interrupt line.
//!
//! Lines are driven by KVM_IRQ_LINE. An irqfd on an IO-APIC pin goes through a kernel worker, which
//! is one more hand-off for each request and a delivery that a snapshot could miss.

use std::convert::Infallible;
use std::sync::Arc;

use kvm_ioctls::VmFd;

pub(crate) trait IrqChip: Send + Sync {
    /// Gives `line` a rising edge.
    fn pulse(&self, line: u32);
}

impl IrqChip for VmFd {
    fn pulse(&self, line: u32) {
        // Lowering comes first: however two threads interleave, an edge follows each one's work.
        // The call fails only for a machine that has no interrupt controller.
        let _ = self.set_irq_line(line, false);
        let _ = self.set_irq_line(line, true);
    }
}

#[derive(Clone)]
pub(crate) struct Irq {
    chip: Arc<dyn IrqChip>,
    line: u32,
}

impl Irq {
    pub(crate) fn new(chip: Arc<dyn IrqChip>, line: u32) -> Self {
        Self { chip, line }
    }

    pub(crate) fn pulse(&self) {
        self.chip.pulse(self.line);
    }
}

impl vm_superio::Trigger for Irq {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.pulse();
        Ok(())
    }
}

/// Counts the edges, for tests.
#[cfg(any(test, feature = "fuzzing"))]
impl IrqChip for std::sync::atomic::AtomicU32 {
    fn pulse(&self, _line: u32) {
        self.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
    }
}

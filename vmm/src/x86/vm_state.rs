//! The parts of a machine that its vCPUs share: the interrupt controllers and kvm-clock.

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip,
};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::layout::KVM_TSS;
use crate::error::{Context, Result};

#[derive(Serialize, Deserialize)]
pub(crate) struct VmState {
    chips: [kvm_irqchip; 3],
    clock_ns: u64,
}

/// Adds what must exist before the first vCPU.
pub(crate) fn prepare(vm: &VmFd) -> Result<()> {
    vm.set_tss_address(KVM_TSS).context("place KVM's TSS")?;
    vm.create_irq_chip()
        .context("create the interrupt controllers")
}

impl VmState {
    pub(crate) fn save(vm: &VmFd) -> Result<Self> {
        let ids = [
            KVM_IRQCHIP_PIC_MASTER,
            KVM_IRQCHIP_PIC_SLAVE,
            KVM_IRQCHIP_IOAPIC,
        ];
        let mut chips = ids.map(|chip_id| kvm_irqchip {
            chip_id,
            ..kvm_irqchip::default()
        });
        for chip in &mut chips {
            vm.get_irqchip(chip)
                .context("read an interrupt controller")?;
        }
        let clock_ns = vm.get_clock().context("read kvm-clock")?.clock;
        Ok(Self { chips, clock_ns })
    }

    /// Loads the state once the vCPUs have theirs, so that pending interrupts find their targets.
    pub(crate) fn restore(&self, vm: &VmFd) -> Result<()> {
        for chip in &self.chips {
            vm.set_irqchip(chip)
                .context("set an interrupt controller")?;
        }
        // Without flags the clock goes on from where it stopped, in step with the TSC.
        let clock = kvm_clock_data {
            clock: self.clock_ns,
            ..kvm_clock_data::default()
        };
        vm.set_clock(&clock).context("set kvm-clock")
    }
}

//! The parts of a machine that its vCPUs share: the interrupt controllers and the clocks.

use std::time::Duration;

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    KVM_PIT_SPEAKER_DUMMY, KVM_PMU_CAP_DISABLE, kvm_clock_data, kvm_enable_cap, kvm_irqchip,
    kvm_pit_config, kvm_pit_state2,
};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::layout::KVM_TSS;
use crate::error::{Context, Result};
use crate::host::Host;

#[derive(Serialize, Deserialize)]
pub(crate) struct VmState {
    chips: [kvm_irqchip; 3],
    pit: Option<kvm_pit_state2>,
    clock_ns: u64,
}

/// Adds what must exist before the first vCPU.
pub(crate) fn prepare(vm: &VmFd, host: &Host, has_pit: bool) -> Result<()> {
    // Four of AMD's counters are there whatever CPUID says, and would be backed by the host's.
    if host.has_counters {
        let none = kvm_enable_cap {
            cap: KVM_CAP_PMU_CAPABILITY,
            args: [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0],
            ..kvm_enable_cap::default()
        };
        (vm.enable_cap(&none)).context("withhold the performance counters")?;
    }
    vm.set_tss_address(KVM_TSS).context("place KVM's TSS")?;
    vm.create_irq_chip()
        .context("create the interrupt controllers")?;
    if has_pit {
        let config = kvm_pit_config {
            flags: KVM_PIT_SPEAKER_DUMMY,
            ..kvm_pit_config::default()
        };
        vm.create_pit2(config).context("create the PIT")?;
    }
    Ok(())
}

impl VmState {
    pub(crate) fn save(vm: &VmFd, has_pit: bool) -> Result<Self> {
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
        let pit = has_pit
            .then(|| vm.get_pit2())
            .transpose()
            .context("read the PIT")?;
        Ok(Self {
            chips,
            pit,
            clock_ns,
        })
    }

    /// Loads the state once the vCPUs have theirs, so that pending interrupts find their targets.
    pub(crate) fn restore(&self, vm: &VmFd, skipped: Duration) -> Result<()> {
        for chip in &self.chips {
            vm.set_irqchip(chip)
                .context("set an interrupt controller")?;
        }
        self.pit
            .iter()
            .try_for_each(|pit| vm.set_pit2(pit))
            .context("set the PIT")?;
        // Without flags the clock goes on from where it stopped, in step with the TSC.
        let clock = kvm_clock_data {
            clock: self.clock_ns.saturating_add(skipped.as_nanos() as u64),
            ..kvm_clock_data::default()
        };
        vm.set_clock(&clock).context("set kvm-clock")
    }
}

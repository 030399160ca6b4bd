//! A user's changes to the CPU that a guest sees.

use kvm_bindings::kvm_cpuid_entry2;
use serde::{Deserialize, Serialize};

use super::cpuid::Register;
use crate::error::{Error, Result};

/// Bits to force in a register.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bits {
    /// Which.
    pub mask: u64,
    /// Their values.
    pub value: u64,
}

impl Bits {
    pub(super) fn apply(self, register: u64) -> u64 {
        register & !self.mask | self.value & self.mask
    }
}

/// Changes to one leaf of CPUID.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeafChange {
    /// EAX, as the instruction takes it.
    pub leaf: u32,
    /// ECX, likewise.
    pub subleaf: u32,
    /// The leaf's `KVM_CPUID_FLAG_*`.
    pub flags: u32,
    /// The changes to what it returns.
    pub registers: Vec<(Register, Bits)>,
}

/// Changes to the CPU that the host would give. The topology is filled in afterwards.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CpuTemplate {
    /// Capabilities that KVM must have, besides those that keiki checks for.
    pub required_capabilities: Vec<u32>,
    /// Those of keiki's that are not to be checked for.
    pub waived_capabilities: Vec<u32>,
    /// The changes to CPUID.
    pub leaves: Vec<LeafChange>,
    /// The changes to MSRs at boot, by their addresses.
    pub msrs: Vec<(u32, Bits)>,
}

impl CpuTemplate {
    pub(crate) fn apply(&self, model: &mut [kvm_cpuid_entry2]) -> Result<()> {
        for LeafChange {
            leaf,
            subleaf,
            flags,
            registers,
        } in &self.leaves
        {
            let entry = (model.iter_mut().find(|it| (it.function, it.index) == (*leaf, *subleaf))).ok_or_else(|| {
                Error::Config(format!(
                    "the CPU template changes CPUID {leaf:#x}.{subleaf}, which this host's KVM lacks"
                ))
            })?;
            entry.flags = *flags;
            for (register, bits) in registers {
                let register = register.of(entry);
                *register = bits.apply((*register).into()) as u32;
            }
        }
        Ok(())
    }
}

//! Model-specific registers: which to set at boot, which to save, and in what order.

use std::ops::RangeInclusive;

use kvm_bindings::{KVM_MAX_MSR_ENTRIES, Msrs, kvm_msr_entry};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};

use super::template::Bits;
use crate::error::{Context, Error, Result};

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
const MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;
const DEBUG_CONTROL: u32 = 0x1d9;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const MTRRS_ON_WRITE_BACK: u64 = 1 << 11 | 6;

/// KVM emulates these but leaves them out of its list.
const MTRRS: [RangeInclusive<u32>; 5] = [
    0x200..=0x20f,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26f,
    MTRR_DEFAULT_TYPE..=MTRR_DEFAULT_TYPE,
];

/// Listed by KVM, but holding no state of a guest of ours.
const NOT_SAVED: &[RangeInclusive<u32>] = &[
    // Hyper-V's interface and nested VMX, which CPUID does not offer.
    0x4000_0000..=0x4000_01ff,
    0x480..=0x491,
    // kvm-clock's wall clock, old and new: a command to write the time to memory once.
    0x11..=0x11,
    0x4b56_4d00..=0x4b56_4d00,
    // What KVM could do for Intel's performance counters. No guest of ours can read it, and a host
    // with fewer would refuse it.
    0x345..=0x345,
    // AMD's core counters. Without them, KVM can refuse to set what it lets us read.
    0xc001_0200..=0xc001_020b,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Msr {
    index: u32,
    value: u64,
}

/// The registers to save, given KVM_GET_MSR_INDEX_LIST, in the order in which to restore them.
pub(crate) fn to_save(listed: &[u32]) -> Vec<u32> {
    let mut indices: Vec<u32> = (listed.iter().copied())
        .filter(|index| !NOT_SAVED.iter().any(|range| range.contains(index)))
        .chain(MTRRS.into_iter().flatten())
        .collect();
    // KVM turns the deadline into a host timer by comparing it with the TSC.
    indices.sort_by_key(|&index| index == TSC_DEADLINE);
    indices
}

/// Sets what firmware would, and makes a CPU template's `changes`.
pub(crate) fn set_for_boot(vcpu: &VcpuFd, changes: &[(u32, Bits)]) -> Result<()> {
    let mut msrs = read(vcpu, &[MISC_ENABLE])?;
    msrs.iter_mut().for_each(|msr| msr.value |= FAST_STRINGS);
    msrs.push(Msr {
        index: MTRR_DEFAULT_TYPE,
        value: MTRRS_ON_WRITE_BACK,
    });
    write(vcpu, &msrs)?;
    for &(index, bits) in changes {
        let refusal = || {
            Error::Config(format!(
                "this host's KVM refuses the CPU template's change to MSR {index:#x}"
            ))
        };
        let value = bits.apply(read(vcpu, &[index])?.pop().ok_or_else(refusal)?.value);
        write(vcpu, &[Msr { index, value }]).map_err(|_| refusal())?;
    }
    Ok(())
}

/// Reads those of `indices` that this vCPU has.
pub(crate) fn read(vcpu: &VcpuFd, mut indices: &[u32]) -> Result<Vec<Msr>> {
    let mut msrs = Vec::new();
    while !indices.is_empty() {
        let mut batch = batch(indices.iter().map(|&index| Msr { index, value: 0 }))?;
        let done = vcpu.get_msrs(&mut batch).context("read MSRs")?;
        msrs.extend(batch.as_slice().iter().take(done).map(|entry| Msr {
            index: entry.index,
            value: entry.data,
        }));
        // KVM stops at a register that the guest's CPUID rules out.
        let skipped = usize::from(done < batch.as_slice().len());
        indices = indices.get(done + skipped..).unwrap_or_default();
    }
    Ok(msrs)
}

pub(crate) fn write(vcpu: &VcpuFd, mut msrs: &[Msr]) -> Result<()> {
    while !msrs.is_empty() {
        let batch = batch(msrs.iter().copied())?;
        let mut done = vcpu.set_msrs(&batch).context("write MSRs")?;
        if let Some(refused) = msrs.get(done).filter(|_| done < batch.as_slice().len()) {
            // Some can be read and not written, which is harmless if they hold the right value.
            let held = read(vcpu, &[refused.index])?;
            if held.first().map_or(0, |msr| msr.value) != refused.value {
                return Err(Error::Incompatible(format!(
                    "this host's KVM refuses the value {:#x} for MSR {:#x}",
                    refused.value, refused.index
                )));
            }
            done += 1;
        }
        msrs = msrs.get(done..).unwrap_or_default();
    }
    Ok(())
}

/// Makes sure that KVM takes the first vCPU's TSC at its word.
///
/// Before Linux 6.7, a value within a second of the last one written, which for a new vCPU is zero,
/// is taken for a request to stay in step with that. So a distant one is written first.
pub(crate) fn prepare_for_tsc(vcpu: &VcpuFd, msrs: &[Msr], khz: u32) -> Result<()> {
    match (msrs.iter()).any(|msr| msr.index == TSC && msr.value < far_in_cycles(khz)) {
        true => upset_tsc(vcpu, msrs, khz),
        false => Ok(()),
    }
}

/// Writes a TSC far from that in `msrs`. A vCPU that has run needs this on every kernel.
pub(crate) fn upset_tsc(vcpu: &VcpuFd, msrs: &[Msr], khz: u32) -> Result<()> {
    msrs.iter()
        .filter(|msr| msr.index == TSC)
        .try_for_each(|tsc| {
            let value = tsc.value.wrapping_add(far_in_cycles(khz));
            write(vcpu, &[Msr { value, ..*tsc }])
        })
}

/// Ten seconds.
fn far_in_cycles(khz: u32) -> u64 {
    u64::from(khz) * 10_000
}

/// Makes a timer that reads as expired fire again after a restore.
///
/// KVM clears the deadline when the timer fires. A spare tick is harmless, and a lost one leaves a
/// sleeping guest asleep for good.
pub(crate) fn rearm_expired_timer(msrs: &mut [Msr]) {
    let now = msrs.iter().find(|msr| msr.index == TSC).copied();
    for msr in msrs.iter_mut() {
        if msr.index == TSC_DEADLINE && msr.value == 0 {
            msr.value = now.map_or(1, |tsc| tsc.value);
        }
    }
}

/// The debug controls as they are after reset.
const DEBUGGING_OFF: Msr = Msr {
    index: DEBUG_CONTROL,
    value: 0,
};

/// Spares the host's log a line for each restore: where AMD's last-branch records are missing, as
/// they can be inside a virtual machine, KVM reports every write to the debug controls.
pub(crate) fn omit_idle_debug_control(msrs: &mut Vec<Msr>) {
    msrs.retain(|msr| *msr != DEBUGGING_OFF);
}

/// Does for a vCPU that has run what [`omit_idle_debug_control`] has left out.
pub(crate) fn reset_debug_control(vcpu: &VcpuFd) -> Result<()> {
    match read(vcpu, &[DEBUG_CONTROL])?.as_slice() {
        [] | [DEBUGGING_OFF] => Ok(()),
        _ => write(vcpu, &[DEBUGGING_OFF]),
    }
}

fn batch(msrs: impl Iterator<Item = Msr>) -> Result<Msrs> {
    // KVM takes fewer than its maximum.
    let entries: Vec<_> = (msrs.take(KVM_MAX_MSR_ENTRIES - 1))
        .map(|Msr { index, value }| kvm_msr_entry {
            index,
            data: value,
            reserved: 0,
        })
        .collect();
    Msrs::from_entries(&entries).context("list MSRs")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_is_restored_last_and_foreign_registers_never() {
        let indices = to_save(&[TSC_DEADLINE, 0x4000_0001, TSC, 0x481, 0x345, 0xda0]);
        assert_eq!(indices[..2], [TSC, 0xda0]);
        assert_eq!(
            indices[indices.len() - 2..],
            [MTRR_DEFAULT_TYPE, TSC_DEADLINE]
        );
    }

    #[test]
    fn a_zero_deadline_becomes_due_at_once_and_another_is_kept() {
        for (saved, restored) in [(0, 500), (900, 900)] {
            let mut msrs =
                [(TSC, 500), (TSC_DEADLINE, saved)].map(|(index, value)| Msr { index, value });
            rearm_expired_timer(&mut msrs);
            assert_eq!(msrs[1].value, restored);
        }
    }
}

//! Saving and restoring a vCPU. In both directions the order matters.

use kvm_bindings::{
    CpuId, Xsave, kvm_cpuid_entry2, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_regs,
    kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::msr::{self, Msr};
use crate::error::{Context, Error, Result};
use crate::host::Host;

/// KVM's own tolerance, within which it treats two TSC rates as one.
const TSC_TOLERANCE_PPM: u64 = 250;
const CR4_GLOBAL_PAGES: u64 = 1 << 7;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VcpuState {
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: kvm_xsave,
    /// The XSAVE area beyond its first 4 KiB.
    xsave_extra: Vec<u32>,
    xcrs: kvm_xcrs,
    debug_regs: kvm_debugregs,
    msrs: Vec<Msr>,
    lapic: kvm_lapic_state,
    events: kvm_vcpu_events,
    tsc_khz: u32,
}

pub(crate) fn set_cpuid(vcpu: &VcpuFd, entries: &[kvm_cpuid_entry2]) -> Result<()> {
    let cpuid = CpuId::from_entries(entries).context("list the CPUID leaves")?;
    vcpu.set_cpuid2(&cpuid).context("set the CPUID")
}

impl VcpuState {
    /// The state of a vCPU that last left KVM_RUN with EINTR, so that no I/O is half done.
    pub(crate) fn save(vcpu: &VcpuFd, host: &Host) -> Result<Self> {
        // This takes pending INIT and SIPI signals, which change the rest.
        let mp_state = vcpu.get_mp_state().context("read the run state")?;
        // The MSRs come before the APIC, so that a timer that fires between them is seen twice
        // and not missed.
        let mut msrs = msr::read(vcpu, &host.saved_msrs)?;
        msr::rearm_expired_timer(&mut msrs);
        msr::omit_idle_debug_control(&mut msrs);
        let (xsave, xsave_extra) = get_xsave(vcpu, host).context("read the XSAVE area")?;
        Ok(Self {
            mp_state,
            msrs,
            xsave,
            xsave_extra,
            regs: vcpu.get_regs().context("read the registers")?,
            sregs: vcpu.get_sregs().context("read the special registers")?,
            xcrs: vcpu.get_xcrs().context("read the XCRs")?,
            debug_regs: vcpu.get_debug_regs().context("read the debug registers")?,
            lapic: vcpu.get_lapic().context("read the local APIC")?,
            tsc_khz: vcpu.get_tsc_khz().context("read the TSC's rate")?,
            events: vcpu.get_vcpu_events().context("read pending events")?,
        })
    }

    /// Makes a vCPU that has run as ready for [`Self::restore`] as a new one.
    pub(crate) fn unsettle(&self, vcpu: &VcpuFd, is_first: bool) -> Result<()> {
        // The guest's page tables have changed behind its TLB, which KVM flushes only if a control
        // register changes too.
        let mut sregs = self.sregs;
        sregs.cr4 ^= CR4_GLOBAL_PAGES;
        vcpu.set_sregs(&sregs).context("flush the TLB")?;
        msr::reset_debug_control(vcpu)?;
        match is_first {
            true => msr::upset_tsc(vcpu, &self.msrs, self.tsc_khz),
            false => Ok(()),
        }
    }

    /// Loads the state into a new vCPU that has its CPUID.
    pub(crate) fn restore(&self, vcpu: &VcpuFd, host: &Host, is_first: bool) -> Result<()> {
        let rate = vcpu.get_tsc_khz().context("read the TSC's rate")?;
        if needs_scaling(self.tsc_khz, rate, host.scales_tsc)? {
            vcpu.set_tsc_khz(self.tsc_khz).context("scale the TSC")?;
        }
        if is_first {
            msr::prepare_for_tsc(vcpu, &self.msrs, self.tsc_khz)?;
        }
        // The special registers hold the APIC's mode, the APIC holds the timer's mode, and only
        // in that mode does KVM take the deadline, which is the last of the MSRs.
        (vcpu.set_sregs(&self.sregs)).context("set the special registers")?;
        vcpu.set_regs(&self.regs).context("set the registers")?;
        vcpu.set_xcrs(&self.xcrs).context("set the XCRs")?;
        self.set_xsave(vcpu, host)?;
        (vcpu.set_debug_regs(&self.debug_regs)).context("set the debug registers")?;
        vcpu.set_lapic(&self.lapic).context("set the local APIC")?;
        msr::write(vcpu, &self.msrs)?;
        (vcpu.set_mp_state(self.mp_state)).context("set the run state")?;
        // Setting the registers drops a pending exception, so events come last.
        (vcpu.set_vcpu_events(&self.events)).context("set pending events")
    }

    #[expect(unsafe_code, reason = "KVM reads a buffer whose size it alone knows")]
    fn set_xsave(&self, vcpu: &VcpuFd, host: &Host) -> Result<()> {
        let words = host.xsave_extra_words.unwrap_or(0);
        if self.xsave_extra.len() > words {
            return Err(Error::Incompatible(
                "its XSAVE area is larger than this host's".into(),
            ));
        }
        let mut xsave = Xsave::new(words).context("allocate the XSAVE area")?;
        for (word, saved) in xsave.as_mut_slice().iter_mut().zip(&self.xsave_extra) {
            *word = *saved;
        }
        // SAFETY: the wrapper's length field is left alone.
        unsafe { xsave.as_mut_fam_struct() }.xsave.region = self.xsave.region;
        // SAFETY: the buffer has the size that KVM_CAP_XSAVE2 reported, and this process never
        // asks for the dynamic features that would make the area grow.
        unsafe { vcpu.set_xsave2(&xsave) }.context("set the XSAVE area")
    }
}

#[expect(unsafe_code, reason = "KVM fills a buffer whose size it alone knows")]
fn get_xsave(vcpu: &VcpuFd, host: &Host) -> std::io::Result<(kvm_xsave, Vec<u32>)> {
    let Some(words) = host.xsave_extra_words else {
        return Ok((vcpu.get_xsave()?, Vec::new()));
    };
    let mut whole = Xsave::new(words).map_err(std::io::Error::other)?;
    // SAFETY: the buffer has the size that KVM_CAP_XSAVE2 reported, and this process never asks
    // for the dynamic features that would make the area grow.
    unsafe { vcpu.get_xsave2(&mut whole) }?;
    let mut first = kvm_xsave::default();
    (first.as_mut_bytes()).copy_from_slice(whole.as_fam_struct_ref().xsave.as_bytes());
    Ok((first, whole.as_slice().to_vec()))
}

fn needs_scaling(saved_khz: u32, host_khz: u32, can_scale: bool) -> Result<bool> {
    let drift = u64::from(saved_khz.abs_diff(host_khz)) * 1_000_000;
    let differs = drift > u64::from(host_khz) * TSC_TOLERANCE_PPM;
    if differs && !can_scale {
        return Err(Error::Incompatible(format!(
            "its TSC ran at {saved_khz} kHz, and this CPU's runs at {host_khz} kHz and cannot \
             be scaled"
        )));
    }
    Ok(differs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_tsc_rate_is_scaled_or_refused_by_name() {
        assert!(!needs_scaling(2_600_000, 2_600_200, false).unwrap());
        assert!(needs_scaling(2_600_000, 3_000_000, true).unwrap());
        let refusal = needs_scaling(2_600_000, 3_000_000, false).unwrap_err();
        assert!(refusal.to_string().contains("2600000 kHz"));
    }
}

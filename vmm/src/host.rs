//! What this host's KVM can do, asked once by a launcher on behalf of all its monitors.

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_PRE_FAULT_MEMORY, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
    kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm};

use crate::error::{Context, Error, Result};
use crate::x86::template::{Bits, CpuTemplate};
use crate::x86::{cpuid, msr};

/// All of these are in Linux 5.10.
const REQUIRED: [Cap; 12] = [
    Cap::AdjustClock,
    Cap::Debugregs,
    Cap::GetTscKhz,
    Cap::ImmediateExit,
    Cap::Ioeventfd,
    Cap::Irqchip,
    Cap::MpState,
    Cap::ReadonlyMem,
    Cap::TscDeadlineTimer,
    Cap::VcpuEvents,
    Cap::Xcrs,
    Cap::Xsave,
];

pub(crate) struct Host {
    /// The CPU that guests get, before each vCPU's place in it is filled in.
    pub(crate) cpu_model: Vec<kvm_cpuid_entry2>,
    pub(crate) saved_msrs: Vec<u32>,
    /// What a CPU template does to them at boot.
    pub(crate) msr_changes: Vec<(u32, Bits)>,
    /// How far the XSAVE area reaches past 4 KiB; `None` before Linux 5.17, where it cannot.
    pub(crate) xsave_extra_words: Option<usize>,
    pub(crate) scales_tsc: bool,
    /// Whether guests get performance counters unless KVM is told otherwise, as it can be from 5.18.
    pub(crate) has_counters: bool,
    /// Whether KVM_PRE_FAULT_MEMORY exists, as it does from Linux 6.11 with nested paging.
    pub(crate) pre_faults: bool,
    /// On CPUs with the iTLB multihit erratum, KVM splits a huge page from which the guest runs code.
    pub(crate) splits_code_pages: bool,
    /// Without EPT or NPT, KVM runs a guest on its own copies of the guest's page tables.
    shadows_page_tables: bool,
}

impl Host {
    pub(crate) fn probe(kvm: &Kvm, template: &CpuTemplate) -> Result<Self> {
        let lacks = |capability: u32| kvm.check_extension_raw(capability.into()) <= 0;
        if let Some(missing) = template.required_capabilities.iter().find(|it| lacks(**it)) {
            return Err(Error::Config(format!(
                "the CPU template needs the capability {missing}, which this host's KVM lacks"
            )));
        }
        let mut checked =
            (REQUIRED.iter()).filter(|cap| !template.waived_capabilities.contains(&(**cap as u32)));
        if let Some(missing) = checked.find(|cap| lacks(**cap as u32)) {
            return Err(Error::Config(format!(
                "this host's KVM lacks the capability {missing:?}; keiki needs Linux 5.10 or later"
            )));
        }
        let supported = (kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES))
            .context("ask KVM for its CPU features")?;
        let listed = kvm.get_msr_index_list().context("ask KVM for its MSRs")?;
        let xsave_bytes = usize::try_from(kvm.check_extension_int(Cap::Xsave2)).unwrap_or(0);
        let mut cpu_model = cpuid::model(supported.as_slice());
        template.apply(&mut cpu_model)?;
        let changed = template.msrs.iter().map(|(index, _)| *index);
        let unlisted = Vec::from_iter(changed.filter(|index| !listed.as_slice().contains(index)));
        Ok(Self {
            cpu_model,
            saved_msrs: msr::to_save(&[listed.as_slice(), &unlisted].concat()),
            msr_changes: template.msrs.clone(),
            xsave_extra_words: (xsave_bytes.checked_sub(size_of::<kvm_xsave>()))
                .map(|bytes| bytes.div_ceil(size_of::<u32>())),
            scales_tsc: kvm.check_extension(Cap::TscControl),
            has_counters: !lacks(KVM_CAP_PMU_CAPABILITY),
            pre_faults: kvm.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) > 0,
            splits_code_pages: switch("kvm", "nx_huge_pages") == Some(true),
            shadows_page_tables: switch("kvm_intel", "ept").or_else(|| switch("kvm_amd", "npt"))
                == Some(false),
        })
    }

    /// KVM updates shadow page tables only when the guest writes to its own. Nothing makes it drop
    /// them short of removing a memory slot, which a confined monitor may not do.
    pub(crate) fn allow_rollback(&self) -> Result<()> {
        match self.shadows_page_tables {
            true => Err(Error::Config(
                "rolling back needs nested paging (EPT or NPT), which this host's KVM does not \
                 use; start a new sandbox from the snapshot instead"
                    .into(),
            )),
            false => Ok(()),
        }
    }
}

/// A kernel module's parameter that is either on or off, if the module is loaded.
fn switch(module: &str, name: &str) -> Option<bool> {
    let value = std::fs::read(format!("/sys/module/{module}/parameters/{name}")).ok()?;
    Some(matches!(value.first()?, b'Y' | b'1'))
}

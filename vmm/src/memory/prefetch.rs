//! Recording a clone's working set, and mapping it ahead of the next clone.
//!
//! A clone's time is nearly all page faults, each an exit from the guest. Mapping the same pages in
//! bulk takes none. Every step here is an optimisation that an older kernel may refuse.

#![expect(unsafe_code, reason = "ioctls that no dependency wraps")]

use std::os::fd::OwnedFd;

use keiki_snapshot::{PageSet, WorkingSet, byte_range};
use kvm_bindings::{KVMIO, kvm_pre_fault_memory};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

use super::Memory;
use super::mapping::{Hint, Mapping};
use super::userfault::stop_fault_around;
use crate::x86::layout;

mod ioctl {
    use vmm_sys_util::ioctl_iowr_nr;

    use super::{KVMIO, kvm_pre_fault_memory};

    ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);
}

/// While this lives, the page map shows only the pages that the guest has touched.
///
/// The kernel usually maps a faulting page's neighbours too, but not in a range that is registered
/// with a userfaultfd. No page is ever protected, so no fault is ever sent to it.
pub(crate) struct Recording(Option<OwnedFd>);

impl Recording {
    /// Whether reads are recorded as exactly as writes. That takes Linux 6.7.
    pub(super) fn is_exact(&self) -> bool {
        self.0.is_some()
    }
}

impl Memory {
    pub(crate) fn record(&self) -> Recording {
        let mappings = [&self.ram.mapping, &self.image.mapping];
        for mapping in mappings {
            let _ = mapping.advise(0..mapping.len(), Hint::SmallPages);
        }
        Recording(stop_fault_around(&mappings).ok())
    }

    /// Keeps the host from giving every clone a whole huge page for a write to memory that is still
    /// zero. Further out they stay allowed, for the guest that needs much.
    pub(crate) fn expect(&self, set: &WorkingSet) {
        advise(
            &self.ram.mapping,
            &set.written.difference(&self.inherited),
            Hint::SmallPages,
        );
    }

    /// Maps the working set into this process and, given a vCPU that can, into the guest.
    pub(crate) fn prefetch(&self, set: &WorkingSet, pre_faulter: Option<&VcpuFd>) {
        // Pre-faulting asks only to read, so it would leave these shared.
        self.copy_written(set);
        if pre_faulter.is_none_or(|vcpu| !self.pre_fault(set, vcpu)) {
            advise(&self.ram.mapping, &set.read, Hint::PopulateRead);
            advise(&self.image.mapping, &set.image, Hint::PopulateRead);
        }
    }

    /// Gives this process its own copy of each page that a clone is expected to write.
    pub(crate) fn copy_written(&self, set: &WorkingSet) {
        advise(&self.ram.mapping, &set.written, Hint::PopulateWrite);
    }

    /// # Safety
    ///
    /// Nothing may have written to RAM, or its contents would change.
    pub(crate) unsafe fn drop_copies(&self) {
        // SAFETY: by the caller's promise.
        unsafe { self.ram.mapping.revert() };
    }

    fn pre_fault(&self, set: &WorkingSet, vcpu: &VcpuFd) -> bool {
        let touched = set.written.union(&set.read);
        let ram = (touched.runs().iter())
            .flat_map(|run| layout::ram_regions(byte_range(run)))
            .map(|region| (region.start.0, region.bytes.len()));
        let image = (set.image.runs().iter().map(byte_range))
            .map(|bytes| (self.image.start.0 + bytes.start as u64, bytes.len()));
        ram.chain(image).all(|(gpa, bytes)| {
            let mut range = kvm_pre_fault_memory {
                gpa,
                size: bytes as u64,
                ..kvm_pre_fault_memory::default()
            };
            // SAFETY: the argument has the type that the request names, and outlives the call.
            unsafe { ioctl_with_mut_ref(vcpu, ioctl::KVM_PRE_FAULT_MEMORY(), &mut range) >= 0 }
        })
    }
}

fn advise(mapping: &Mapping, pages: &PageSet, hint: Hint) {
    let _ = (pages.runs().iter()).try_for_each(|run| mapping.advise(byte_range(run), hint));
}

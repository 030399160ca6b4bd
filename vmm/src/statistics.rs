//! What a machine has cost so far, for benchmarks and budgets.

use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use kvm_bindings::KVMIO;
use kvm_ioctls::VcpuFd;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use vmm_sys_util::ioctl::{_IOC_NONE, ioctl, ioctl_expr};
use zerocopy::{FromBytes, IntoBytes};

pub(crate) const KVM_GET_STATS_FD: u64 = ioctl_expr(_IOC_NONE, KVMIO, 0xce, 0);

/// A step on a monitor's way to its guest's first instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Phase {
    /// The launcher has made the process, with its cgroup and namespaces.
    Fork,
    /// It has given up its privileges.
    Jail,
    /// It has created the VM, its vCPUs and its devices.
    Create,
    /// It has loaded the saved state, or the kernel.
    Load,
    /// It has mapped the working set.
    Prefetch,
    /// Its threads have started and are under seccomp.
    Confine,
}

/// A machine's counts. Those that come from KVM need Linux 5.14, and `faults` 5.19.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    /// When each phase ended, on the host's `CLOCK_MONOTONIC`.
    pub phases: Vec<(Phase, Duration)>,
    /// The times that a vCPU has left the guest.
    pub exits: Option<u64>,
    /// Those of the exits that were for a page.
    pub faults: Option<u64>,
    /// Those that were for a device's register.
    pub device_exits: Option<u64>,
    /// The pages of RAM that the machine has to itself.
    pub private_pages: u64,
}

impl Statistics {
    pub(crate) fn mark(&mut self, phase: Phase) {
        let now = clock_gettime(ClockId::Monotonic).try_into();
        self.phases.push((phase, now.unwrap_or_default()));
    }
}

/// The counters `names` of a paused vCPU, by the API document's section on KVM_GET_STATS_FD.
#[expect(unsafe_code, reason = "no dependency wraps this ioctl")]
pub(crate) fn counters<const N: usize>(
    vcpu: &VcpuFd,
    names: [&str; N],
) -> io::Result<[Option<u64>; N]> {
    // SAFETY: the request takes no argument.
    let file = match unsafe { ioctl(vcpu, KVM_GET_STATS_FD) } {
        // SAFETY: the descriptor is new, so nothing else owns it.
        fd @ 0.. => unsafe { File::from_raw_fd(fd) },
        _ => return Err(io::Error::last_os_error()),
    };
    let [_, name_bytes, count, _, descriptors, data]: [u32; 6] = read(&file, 0)?;
    let descriptor_bytes = size_of::<[u32; 4]>() as u32;
    let (mut values, mut name) = ([None; N], vec![0; name_bytes as usize]);
    for at in (0..count).map(|index| descriptors + index * (descriptor_bytes + name_bytes)) {
        file.read_exact_at(&mut name, (at + descriptor_bytes).into())?;
        let found = name.split(|byte| *byte == 0).next();
        if let Some((value, _)) = values
            .iter_mut()
            .zip(names)
            .find(|(_, it)| found == Some(it.as_bytes()))
        {
            let [_, _, offset, _]: [u32; 4] = read(&file, at)?;
            *value = Some(read(&file, data + offset)?);
        }
    }
    Ok(values)
}

fn read<T: FromBytes + IntoBytes>(file: &File, offset: u32) -> io::Result<T> {
    let mut value = T::new_zeroed();
    file.read_exact_at(value.as_mut_bytes(), offset.into())?;
    Ok(value)
}

//! The shape of the machine in which a template is booted.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use keiki_vmm::{MAX_MEMORY_BYTES, MAX_VCPUS, MIN_MEMORY_BYTES};

use crate::{Error, Result};

const MIB: u64 = 1 << 20;
/// What the guest's kernel, init and a loaded interpreter's page tables need beside a job.
const SYSTEM_BYTES: u64 = 128 * MIB;
/// RAM grows in steps, so that similar limits share a warm snapshot.
const STEP_BYTES: u64 = 256 * MIB;

/// A machine to boot a template in. Each shape has a warm snapshot of its own.
///
/// Start from [`Template::machine`](crate::Template::machine).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Machine {
    /// The number of vCPUs.
    pub cpus: u8,
    /// The size of RAM, in whole mebibytes.
    pub memory_bytes: u64,
    /// The size of a scratch disk for what the guest writes to its root. Without one, that takes
    /// up RAM.
    pub disk_bytes: Option<u64>,
    /// An ELF vmlinux or a bzImage to use in place of keiki's own kernel.
    pub kernel: Option<PathBuf>,
    /// Kernel parameters to add to keiki's own.
    pub kernel_args: String,
    /// Gets the console's output, if the machine has to be booted. It is no part of the shape.
    pub console: Option<Arc<OwnedFd>>,
}

impl Machine {
    pub(crate) fn new(cpus: u8, memory_bytes: u64) -> Self {
        Self {
            cpus,
            memory_bytes,
            disk_bytes: None,
            kernel: None,
            kernel_args: String::new(),
            console: None,
        }
    }

    /// Adds RAM if that is needed for a job to use `bytes` of it.
    pub fn make_room_for(&mut self, bytes: u64) {
        // The kernel describes each page with a 64th of it, and page tables take some more.
        let needed = bytes
            .saturating_add(bytes / 32)
            .saturating_add(SYSTEM_BYTES);
        if needed > self.memory_bytes {
            self.memory_bytes = needed
                .checked_next_multiple_of(STEP_BYTES)
                .unwrap_or(u64::MAX);
        }
    }

    /// Says what keeps such a machine from booting, as far as that can be told without trying.
    pub fn check(&self) -> Result<()> {
        if !(1..=MAX_VCPUS).contains(&self.cpus) {
            return Err(Error::Invalid(format!(
                "a sandbox has 1 to {MAX_VCPUS} CPUs"
            )));
        }
        let sizes = MIN_MEMORY_BYTES as u64..=MAX_MEMORY_BYTES as u64;
        if !sizes.contains(&self.memory_bytes) || !self.memory_bytes.is_multiple_of(MIB) {
            return Err(Error::Invalid(format!(
                "a sandbox's RAM is a whole number of MiB, from {} MiB to {} GiB",
                MIN_MEMORY_BYTES >> 20,
                MAX_MEMORY_BYTES >> 30
            )));
        }
        let Some(path) = &self.kernel else {
            return Ok(());
        };
        match keiki_kernel::missing_options(path)? {
            Some(missing) if !missing.is_empty() => Err(Error::Kernel {
                path: path.clone(),
                problem: format!("it needs these options built in: {}", missing.join(", ")),
            }),
            _ => Ok(()),
        }
    }
}

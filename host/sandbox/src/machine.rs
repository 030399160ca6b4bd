//! The shape of the machine in which a template is booted.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use keiki_vmm::{MAX_DISK_BYTES, MAX_MEMORY_BYTES, MAX_VCPUS, MIN_DISK_BYTES, MIN_MEMORY_BYTES};

use crate::{Error, Result};

const MIB: u64 = 1 << 20;
/// What the guest's kernel, init and a loaded interpreter's page tables need beside a job.
const SYSTEM_BYTES: u64 = 128 * MIB;
/// RAM grows in steps, so that similar limits share a warm snapshot.
const STEP_BYTES: u64 = 256 * MIB;
/// The guest's kernel describes each page of its root image, as it does those of RAM.
const IMAGE_BYTES_PER_BYTE_OF_RAM: u64 = 64;
/// What must be left beside those descriptions, if they take over a quarter of RAM.
const ROOM_BYTES: u64 = 64 * MIB;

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
    /// The size of a scratch disk for what the guest writes to its root, in whole mebibytes from
    /// 16 MiB to 1 TiB. Without one, that takes up RAM, and at most half of it.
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
        let sizes = MIN_DISK_BYTES..=MAX_DISK_BYTES;
        if (self.disk_bytes).is_some_and(|it| !sizes.contains(&it) || !it.is_multiple_of(MIB)) {
            return Err(Error::Invalid(format!(
                "a scratch disk is a whole number of MiB, from {} MiB to {} GiB",
                MIN_DISK_BYTES >> 20,
                MAX_DISK_BYTES >> 30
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

    /// The least RAM in which a root image of `image_bytes` can be booted.
    fn least_memory_for(image_bytes: u64) -> u64 {
        let descriptions = image_bytes / IMAGE_BYTES_PER_BYTE_OF_RAM;
        (descriptions + ROOM_BYTES.min(3 * descriptions)).next_multiple_of(MIB)
    }

    pub(crate) fn check_room_for_image(&self, image_bytes: u64) -> Result<()> {
        match Self::least_memory_for(image_bytes) {
            needed if needed > self.memory_bytes => Err(Error::Invalid(format!(
                "a root image of {} MiB needs a machine with at least {} MiB of RAM, and this one \
                 has {} MiB; give it more",
                image_bytes.div_ceil(MIB),
                needed / MIB,
                self.memory_bytes / MIB
            ))),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_that_is_too_large_names_the_ram_that_it_needs() {
        let check = |ram, image| Machine::new(1, ram * MIB).check_room_for_image(image * MIB);
        let refusal = check(256, 16 << 10).unwrap_err().to_string();
        assert!(refusal.contains("at least 320 MiB of RAM"), "{refusal}");
        check(320, 16 << 10).unwrap();
        check(48, 600).unwrap();
    }

    #[test]
    fn a_disk_of_a_wrong_size_is_refused() {
        let check = |bytes| {
            let mut machine = Machine::new(1, 128 * MIB);
            machine.disk_bytes = Some(bytes);
            machine.check().map_err(|it| it.to_string())
        };
        assert_eq!(
            [MIN_DISK_BYTES, MAX_DISK_BYTES].map(check),
            [Ok(()), Ok(())]
        );
        for bytes in [0, 15 * MIB, 16 * MIB + 4096, MAX_DISK_BYTES + MIB] {
            assert!(check(bytes).unwrap_err().ends_with("16 MiB to 1024 GiB"));
        }
    }
}

//! A machine's size, and what it boots.

use std::path::PathBuf;

use keiki_vmm::{MAX_MEMORY_BYTES, MAX_VCPUS};
use serde::{Deserialize, Serialize};

use crate::error::{Fault, Result, refuse};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BootSource {
    pub(crate) kernel_image_path: PathBuf,
    pub(crate) initrd_path: Option<PathBuf>,
    pub(crate) boot_args: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum HugePages {
    #[default]
    None,
    #[serde(rename = "2M")]
    TwoMebibytes,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Machine {
    pub(crate) vcpu_count: u8,
    pub(crate) mem_size_mib: usize,
    #[serde(default)]
    pub(crate) smt: bool,
    #[serde(default, skip_serializing)]
    cpu_template: Option<String>,
    #[serde(default)]
    pub(crate) track_dirty_pages: bool,
    #[serde(default)]
    pub(crate) huge_pages: HugePages,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MachineChange {
    vcpu_count: Option<u8>,
    mem_size_mib: Option<usize>,
    smt: Option<bool>,
    /// `None` as text takes a custom template away.
    pub(crate) cpu_template: Option<String>,
    track_dirty_pages: Option<bool>,
    huge_pages: Option<HugePages>,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            vcpu_count: 1,
            mem_size_mib: 128,
            smt: false,
            cpu_template: None,
            track_dirty_pages: false,
            huge_pages: HugePages::None,
        }
    }
}

impl From<Machine> for MachineChange {
    fn from(machine: Machine) -> Self {
        Self {
            vcpu_count: Some(machine.vcpu_count),
            mem_size_mib: Some(machine.mem_size_mib),
            smt: Some(machine.smt),
            cpu_template: machine.cpu_template,
            track_dirty_pages: Some(machine.track_dirty_pages),
            huge_pages: Some(machine.huge_pages),
        }
    }
}

impl Machine {
    pub(crate) fn changed(&self, change: &MachineChange) -> Result<Self> {
        if change
            .cpu_template
            .as_ref()
            .is_some_and(|name| name != "None")
        {
            return Err(Fault::Unsupported(
                "static CPU templates; send the template's JSON to /cpu-config",
            ));
        }
        let new = Self {
            vcpu_count: change.vcpu_count.unwrap_or(self.vcpu_count),
            mem_size_mib: change.mem_size_mib.unwrap_or(self.mem_size_mib),
            smt: change.smt.unwrap_or(self.smt),
            cpu_template: None,
            track_dirty_pages: change.track_dirty_pages.unwrap_or(self.track_dirty_pages),
            huge_pages: change.huge_pages.unwrap_or(self.huge_pages),
        };
        if !(1..=MAX_VCPUS).contains(&new.vcpu_count) {
            refuse!("vcpu_count must be from 1 to {MAX_VCPUS}");
        }
        if new.smt && new.vcpu_count != 1 && !new.vcpu_count.is_multiple_of(2) {
            refuse!("with smt, vcpu_count must be 1 or even");
        }
        if !(1..=MAX_MEMORY_BYTES >> 20).contains(&new.mem_size_mib) {
            refuse!("mem_size_mib must be from 1 to {}", MAX_MEMORY_BYTES >> 20);
        }
        if new.huge_pages != HugePages::None && !new.mem_size_mib.is_multiple_of(2) {
            refuse!("with huge pages, mem_size_mib must be even");
        }
        Ok(new)
    }
}

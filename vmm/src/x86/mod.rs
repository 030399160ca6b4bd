//! Everything that is particular to x86-64.

pub(crate) mod acpi;
pub(crate) mod boot;
pub(crate) mod cpuid;
pub(crate) mod layout;
mod long_mode;
mod mptable;
pub(crate) mod msr;
mod pvh;
pub(crate) mod template;
pub(crate) mod vcpu_state;
pub(crate) mod vm_state;

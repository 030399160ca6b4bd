//! Finds out whether this machine's KVM can run a Linux guest.
//!
//! Every `keiki run` asks, so the answer takes two CPUID leaves and a few system calls, and no VM.

use std::arch::x86_64::__cpuid;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fmt, io};

const DEVICE: &str = "/dev/kvm";

/// The KVM API document, section 4.1: programs must refuse any other version.
const API_VERSION: i32 = 12;

/// A processor's extension for running virtual machines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extension {
    /// Intel VT-x.
    Vmx,
    /// AMD-V.
    Svm,
}

/// The state of KVM on this machine. `Display` says what is so, and [`Kvm::fix`] what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kvm {
    /// It can run guests.
    Usable,
    /// It is there, but this process may not open it.
    Denied {
        /// The group that may, if there is one.
        group: Option<String>,
    },
    /// There is no device, or no driver behind it.
    Missing {
        /// What the processor offers.
        extension: Option<Extension>,
    },
    /// There is a device, but it cannot run Linux.
    Unusable {
        /// What is wrong with it.
        why: Flaw,
    },
}

/// What is wrong with a `/dev/kvm`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    /// It is PVM, which some cloud machines offer in place of nested virtualisation.
    #[error("is a software backend (kvm_pvm), which cannot run an ordinary Linux guest")]
    Pvm,
    /// Whatever it is, no hardware stands behind it.
    #[error("has no hardware behind it: the processor offers neither VT-x nor AMD-V")]
    NoExtension,
    /// It speaks another version of the API.
    #[error("speaks version {0} of KVM's API, not {API_VERSION}")]
    ApiVersion(i32),
    /// It failed with this `errno`.
    #[error("does not answer: {}", io::Error::from_raw_os_error(*.0))]
    Failing(i32),
}

/// Looks at the processor and `/dev/kvm`. It takes microseconds.
pub fn probe() -> Kvm {
    let is_pvm = Path::new("/sys/module/kvm_pvm").exists();
    judge(extension(), is_pvm, api_version())
}

fn judge(extension: Option<Extension>, is_pvm: bool, api_version: io::Result<i32>) -> Kvm {
    let why = match api_version.map_err(|error| error.raw_os_error().unwrap_or(libc::EIO)) {
        Err(libc::ENOENT | libc::ENODEV | libc::ENXIO) => return Kvm::Missing { extension },
        // These come before permission, which would not help.
        _ if is_pvm => Flaw::Pvm,
        _ if extension.is_none() => Flaw::NoExtension,
        Err(libc::EACCES) => return Kvm::Denied { group: group() },
        Err(libc::EPERM) => return Kvm::Denied { group: None },
        Err(errno) => Flaw::Failing(errno),
        Ok(API_VERSION) => return Kvm::Usable,
        Ok(other) => Flaw::ApiVersion(other),
    };
    Kvm::Unusable { why }
}

fn extension() -> Option<Extension> {
    const VMX: u32 = 1 << 5;
    const SVM: u32 = 1 << 2;
    // Every x86-64 processor has both leaves.
    if __cpuid(1).ecx & VMX != 0 {
        Some(Extension::Vmx)
    } else {
        (__cpuid(0x8000_0001).ecx & SVM != 0).then_some(Extension::Svm)
    }
}

#[expect(unsafe_code, reason = "one ioctl does not justify a KVM crate")]
fn api_version() -> io::Result<i32> {
    const KVM_GET_API_VERSION: libc::Ioctl = 0xAE00;
    let device = File::options().read(true).write(true).open(DEVICE)?;
    // SAFETY: the descriptor is open, and the request takes no pointer, so it touches no memory.
    match unsafe { libc::ioctl(device.as_raw_fd(), KVM_GET_API_VERSION, 0_usize) } {
        -1 => Err(io::Error::last_os_error()),
        version => Ok(version),
    }
}

/// The group that may read and write the device, unless that is root's.
fn group() -> Option<String> {
    let device = fs::metadata(DEVICE).ok()?;
    if device.gid() == 0 || device.mode() & 0o060 != 0o060 {
        return None;
    }
    let id = device.gid().to_string();
    let groups = fs::read_to_string("/etc/group").unwrap_or_default();
    let line = groups
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&id));
    let name = line.and_then(|line| line.split(':').next());
    Some(name.unwrap_or(&id).to_owned())
}

impl Kvm {
    /// What the user can do to get a usable KVM, if it is not usable yet.
    pub fn fix(&self) -> Option<String> {
        let load = |module| {
            format!(
                "run `sudo modprobe {module}`; if that fails, enable virtualisation in the BIOS; \
                 in a container, pass the device in with `--device {DEVICE}`"
            )
        };
        Some(match self {
            Self::Usable => return None,
            Self::Denied { group: Some(group) } => {
                format!("run `sudo usermod -aG {group} $USER`, then log in again")
            }
            Self::Denied { group: None } => format!(
                "run `sudo setfacl -m u:$USER:rw {DEVICE}`; \
                 in a container, pass the device in with `--device {DEVICE}`"
            ),
            Self::Missing {
                extension: Some(Extension::Vmx),
            } => load("kvm_intel"),
            Self::Missing {
                extension: Some(Extension::Svm),
            } => load("kvm_amd"),
            Self::Missing { extension: None }
            | Self::Unusable {
                why: Flaw::Pvm | Flaw::NoExtension,
            } => {
                "on a virtual machine, turn on nested virtualisation or choose a type that has it; \
                 on a physical one, enable virtualisation in the BIOS"
                    .to_owned()
            }
            Self::Unusable {
                why: Flaw::ApiVersion(_) | Flaw::Failing(_),
            } => "look for KVM's messages in `sudo dmesg`".to_owned(),
        })
    }
}

impl fmt::Display for Kvm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Usable => write!(f, "{DEVICE} is usable"),
            Self::Denied { .. } => write!(f, "you have no permission to open {DEVICE}"),
            Self::Missing { extension: Some(_) } => write!(f, "there is no working {DEVICE}"),
            Self::Missing { extension: None } => {
                write!(f, "the processor offers neither VT-x nor AMD-V")
            }
            Self::Unusable { why } => write!(f, "{DEVICE} {why}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SVM: Option<Extension> = Some(Extension::Svm);

    fn failing(errno: i32) -> io::Result<i32> {
        Err(io::Error::from_raw_os_error(errno))
    }

    #[test]
    fn hardware_and_a_device_that_answers_are_usable() {
        assert_eq!(judge(SVM, false, Ok(12)), Kvm::Usable);
        assert_eq!(Kvm::Usable.fix(), None);
    }

    #[test]
    fn a_device_that_answers_is_not_enough() {
        assert!(judge(None, true, Ok(12)).to_string().contains("kvm_pvm"));
        assert!(matches!(judge(None, false, Ok(12)), Kvm::Unusable { .. }));
        assert!(matches!(judge(SVM, false, Ok(11)), Kvm::Unusable { .. }));
    }

    #[test]
    fn permission_is_blamed_only_where_it_would_help() {
        let denied = || failing(libc::EACCES);
        assert!(matches!(judge(SVM, false, denied()), Kvm::Denied { .. }));
        assert!(matches!(judge(None, true, denied()), Kvm::Unusable { .. }));
    }

    #[test]
    fn the_fix_for_a_missing_device_depends_on_the_processor() {
        let fix = |extension| {
            judge(extension, false, failing(libc::ENOENT))
                .fix()
                .unwrap()
        };
        assert!(fix(SVM).contains("modprobe kvm_amd"));
        assert!(fix(Some(Extension::Vmx)).contains("modprobe kvm_intel"));
        assert!(fix(None).contains("nested virtualisation"));
    }
}

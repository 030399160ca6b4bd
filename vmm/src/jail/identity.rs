//! Who a monitor is: nobody, with no capability.

use std::io;

use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{
    CapabilitiesSecureBits, CapabilitySet, CapabilitySets, capabilities, set_capabilities,
    set_capabilities_secure_bits, set_thread_groups, set_thread_res_gid, set_thread_res_uid,
};
use serde::{Deserialize, Serialize};

use super::{Layers, namespaces};

/// A user and a group of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Ids {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl Ids {
    /// What root's monitors run as.
    pub(crate) const NOBODY: Self = Self {
        uid: 65534,
        gid: 65534,
    };
}

/// Whether this process is root, and not just that of a namespace with no other user.
pub(super) fn can_change() -> bool {
    let needed = CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::SETPCAP;
    let holds_nobody = |line: &str| {
        let fields: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
        matches!(fields[..], [first, _, count] if (first..first + count).contains(&Ids::NOBODY.uid.into()))
    };
    geteuid().is_root()
        && capabilities(None).is_ok_and(|sets| sets.effective.contains(needed))
        && std::fs::read_to_string("/proc/self/uid_map")
            .map_or(true, |map| map.lines().any(holds_nobody))
}

/// The process must have one thread. Under root, it goes on to reach files as `files_as`.
#[expect(unsafe_code, reason = "no dependency wraps setfsuid")]
pub(super) fn give_up(layers: &Layers, files_as: Ids) -> io::Result<()> {
    if layers.privileged {
        let (user, group) = (
            Uid::from_raw(Ids::NOBODY.uid),
            Gid::from_raw(Ids::NOBODY.gid),
        );
        // The capabilities have to outlast the change, for the two steps after it.
        set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        set_thread_groups(&[])?;
        set_thread_res_gid(group, group, group)?;
        set_thread_res_uid(user, user, user)?;
        if files_as != Ids::NOBODY {
            // SAFETY: the calls take only integers.
            unsafe { (libc::setfsgid(files_as.gid), libc::setfsuid(files_as.uid)) };
        }
        if layers.user_namespaces {
            namespaces::unshare(libc::CLONE_NEWUSER)?;
        }
    }
    let none = CapabilitySet::empty();
    let sets = CapabilitySets {
        effective: none,
        permitted: none,
        inheritable: none,
    };
    set_capabilities(None, sets)?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

//! Landlock: a second wall around the workspace, which holds where namespaces are not to be had.
//!
//! It binds only the calling thread and those that it goes on to start, and can never be widened.
//! So the workspace's thread shuts itself in when it learns its directories, and the others at once.

use std::os::fd::BorrowedFd;

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError,
};

use super::Gap;

/// The first that lets a file move between directories, from Linux 5.19.
const OLDEST: ABI = ABI::V2;
/// Adds truncation.
const NEWEST: ABI = ABI::V3;

/// The calls that [`confine`] makes, apart from `stat` and `close`.
pub(crate) const SYSCALLS: [libc::c_long; 3] = [
    libc::SYS_landlock_add_rule,
    libc::SYS_landlock_create_ruleset,
    libc::SYS_landlock_restrict_self,
];

/// When the workspace's thread shuts itself in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Never,
    /// At the guest's first request, which keeps the cost off a clone's way.
    OnDemand,
    /// As soon as it has its directories, since no mount namespace hides the rest.
    AtOnce,
}

pub(super) fn probe() -> Result<(), Gap> {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict
        .handle_access(AccessFs::from_all(OLDEST))
        .map(drop)
        .map_err(|_| {
            let fix = "use Linux 5.19 or later, with `landlock` in the kernel's `lsm=` list";
            Gap::new(
                "Landlock",
                "the kernel does not offer it, or offers only its first version",
                fix,
            )
        })
}

/// Lets the calling thread, which has `no_new_privs`, reach nothing but these directories.
pub(crate) fn confine(
    readable: &[BorrowedFd<'_>],
    writable: &[BorrowedFd<'_>],
) -> Result<(), RulesetError> {
    let all = AccessFs::from_all(NEWEST);
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let write = all & !(AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock);
    let mut rules = Ruleset::default()
        .handle_access(all)?
        .create()?
        .no_new_privs(false);
    let writable = writable.iter().map(|directory| (*directory, write));
    for (directory, access) in readable.iter().map(|it| (*it, read)).chain(writable) {
        rules = rules.add_rule(PathBeneath::new(directory, access))?;
    }
    rules.restrict_self().map(drop)
}

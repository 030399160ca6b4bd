//! Takes up the cgroup that systemd delegates to a unit with `Delegate=yes`.
//!
//! systemd only hands it over. Its owner must leave it and turn the controllers on, or the monitors
//! get no limits (systemd's `CGROUP_DELEGATION.md`).

use std::path::{Path, PathBuf};
use std::{env, fs, io, process};

const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];

/// Does nothing unless systemd has started this very process. What fails shows as a gap in the jail.
pub(crate) fn take_up_cgroup() {
    let is_main = env::var("SYSTEMD_EXEC_PID").is_ok_and(|it| it == process::id().to_string());
    let Some(own) = is_main.then(own_cgroup).flatten() else {
        return;
    };
    // With `DelegateSubgroup=`, it is the parent.
    if let Some(unit) = own.ancestors().take(2).find(|it| is_delegated(it)) {
        let _ = take_up(unit, &own);
    }
}

fn own_cgroup() -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = membership.lines().find_map(|it| it.strip_prefix("0::/"))?;
    Some(Path::new("/sys/fs/cgroup").join(own))
}

/// systemd 251 and later mark it.
fn is_delegated(cgroup: &Path) -> bool {
    let mut mark = [0];
    rustix::fs::getxattr(cgroup, "user.delegate", &mut mark).is_ok() && mark == *b"1"
}

fn take_up(unit: &Path, own: &Path) -> io::Result<()> {
    if own == unit {
        let leaf = unit.join("service");
        fs::create_dir_all(&leaf)?;
        fs::write(leaf.join("cgroup.procs"), process::id().to_string())?;
    }
    let given = fs::read_to_string(unit.join("cgroup.controllers"))?;
    let wanted = given
        .split_whitespace()
        .filter(|it| CONTROLLERS.contains(it));
    let change = Vec::from_iter(wanted.map(|it| format!("+{it}"))).join(" ");
    fs::write(unit.join("cgroup.subtree_control"), change)
}

#[test]
fn the_service_leaves_its_unit_and_turns_on_what_it_was_given() {
    let directory = tempfile::tempdir().unwrap();
    let unit = directory.path();
    let read = |name| fs::read_to_string(unit.join(name)).unwrap();
    fs::write(unit.join("cgroup.controllers"), "cpuset io memory pids\n").unwrap();
    take_up(unit, &unit.join("elsewhere")).unwrap();
    assert_eq!(read("cgroup.subtree_control"), "+memory +pids");
    assert!(!unit.join("service").exists());
    take_up(unit, unit).unwrap();
    assert_eq!(read("service/cgroup.procs"), process::id().to_string());
}

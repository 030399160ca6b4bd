//! Puts the jailer, and so the monitor, in its cgroups.

use std::fs;
use std::path::{Path, PathBuf};

use super::args::Args;
use crate::error::{Context, Fault, Result, refuse};

pub(super) fn join(args: &Args, parent: &Path) -> Result<()> {
    let mounts = || fs::read_to_string("/proc/mounts").cannot("read /proc/mounts");
    let own = parent.join(&args.id);
    let mut groups = Vec::new();
    if args.cgroup_version == 2 && args.cgroup.is_empty() {
        // With nothing to set, the parent itself is joined, if somebody has made it.
        groups.extend(Some(mount_point(&mounts()?, None)?.join(parent)).filter(|it| it.exists()));
    }
    for setting in &args.cgroup {
        let controller = setting.controller.as_str();
        let top = mount_point(
            &mounts()?,
            Some(controller).filter(|_| args.cgroup_version == 1),
        )?;
        match args.cgroup_version {
            1 => create_v1(&top, &own, controller)?,
            _ => create_v2(&top, &own, controller)?,
        }
        write(&top.join(&own).join(&setting.file), &setting.value)?;
        groups.push(top.join(&own));
    }
    // Each move waits for RCU.
    groups.sort();
    groups.dedup();
    groups
        .iter()
        .try_for_each(|group| write(&group.join("cgroup.procs"), &std::process::id().to_string()))
}

/// Where the v1 hierarchy of a `controller` is, or else the v2 one.
fn mount_point(mounts: &str, controller: Option<&str>) -> Result<PathBuf> {
    let found = mounts.lines().find_map(|line| {
        match (Vec::from_iter(line.split(' ')).as_slice(), controller) {
            ([_, path, "cgroup2", ..], None) => Some(*path),
            ([_, path, "cgroup", options, ..], Some(name))
                if options.split(',').any(|it| it == name) =>
            {
                Some(*path)
            }
            _ => None,
        }
    });
    found.map(|path| path.replace("\\040", " ").into()).ok_or_else(|| {
        Fault::Refused(controller.map_or("cgroup v2 is not mounted".into(), |name| {
            format!("no cgroup v1 hierarchy has the controller {name:?}; on a host with v2, pass --cgroup-version 2")
        }))
    })
}

/// Creates `own` beneath `top` a step at a time, and calls `each` with every parent and its child.
fn descend(top: &Path, own: &Path, each: impl Fn(&Path, &Path) -> Result<()>) -> Result<()> {
    own.iter().try_fold(top.to_owned(), |parent, name| {
        let child = parent.join(name);
        fs::create_dir_all(&child).cannot_at("create the cgroup", &child)?;
        each(&parent, &child).map(|()| child)
    })?;
    Ok(())
}

/// A new cpuset has no CPU and no memory, and so takes no process.
fn create_v1(top: &Path, own: &Path, controller: &str) -> Result<()> {
    descend(top, own, |parent, child| {
        for file in ["cpuset.cpus", "cpuset.mems"]
            .into_iter()
            .filter(|_| controller == "cpuset")
        {
            if read(&child.join(file))?.trim().is_empty() {
                write(&child.join(file), &read(&parent.join(file))?)?;
            }
        }
        Ok(())
    })
}

fn create_v2(top: &Path, own: &Path, controller: &str) -> Result<()> {
    if !read(&top.join("cgroup.controllers"))?
        .split_whitespace()
        .any(|it| it == controller)
    {
        refuse!("this host's cgroup v2 has no controller {controller:?}");
    }
    descend(top, own, |parent, _| {
        write(
            &parent.join("cgroup.subtree_control"),
            &format!("+{controller}"),
        )
    })
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).cannot_at("read", path)
}

fn write(path: &Path, value: &str) -> Result<()> {
    fs::write(path, value).cannot(format_args!("write {value:?} to {path:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hybrid_host_has_each_controller_where_it_is_mounted() {
        let mounts = "c /c/cpuset cgroup rw,cpuset 0 0\nc /c/both cgroup rw,cpu,cpuacct 0 0\nc /c/unified cgroup2 rw 0 0\n";
        assert_eq!(
            mount_point(mounts, Some("cpu")).unwrap(),
            Path::new("/c/both")
        );
        assert_eq!(mount_point(mounts, None).unwrap(), Path::new("/c/unified"));
        assert!(
            mount_point(mounts, Some("pids"))
                .unwrap_err()
                .to_string()
                .contains("--cgroup-version 2")
        );
    }
}

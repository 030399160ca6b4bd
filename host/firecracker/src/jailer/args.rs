//! `keiki-jailer`'s command line.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use clap::{Parser, value_parser};
use rustix::process::Resource;

/// Runs keiki-vmm in a jail, with the command line of Firecracker's jailer.
#[derive(Parser)]
#[command(name = "keiki-jailer", version)]
pub(crate) struct Args {
    /// The machine's name: up to 64 letters, digits and hyphens
    #[arg(long, value_parser = crate::args::id, allow_hyphen_values = true)]
    pub(super) id: String,
    /// The monitor, which is copied into the jail
    #[arg(long, value_name = "PATH")]
    pub(super) exec_file: PathBuf,
    /// The user to run it as
    #[arg(long, value_parser = value_parser!(u32).range(..i64::from(u32::MAX)))]
    pub(super) uid: u32,
    /// The group to run it as
    #[arg(long, value_parser = value_parser!(u32).range(..i64::from(u32::MAX)))]
    pub(super) gid: u32,
    /// The jail is DIR/<the monitor's file name>/<ID>/root
    #[arg(long, value_name = "DIR", default_value = "/srv/jailer")]
    pub(super) chroot_base_dir: PathBuf,
    /// Join this network namespace
    #[arg(long, value_name = "PATH")]
    pub(super) netns: Option<PathBuf>,
    /// Leave the monitor running in a session of its own, on /dev/null
    #[arg(long)]
    pub(super) daemonize: bool,
    /// Leave the monitor running in a new PID namespace
    #[arg(long)]
    pub(super) new_pid_ns: bool,
    /// A setting for the monitor's cgroup, such as cpuset.cpus=0; repeatable
    #[arg(long, value_name = "FILE=VALUE", value_parser = setting)]
    pub(super) cgroup: Vec<Setting>,
    /// 1 or 2
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=2))]
    pub(super) cgroup_version: u8,
    /// The parent of the monitor's cgroup [default: the monitor's file name]
    #[arg(long, value_name = "PATH", value_parser = relative)]
    pub(super) parent_cgroup: Option<PathBuf>,
    /// fsize=BYTES, or no-file=N [default: no-file=2048]; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = limit)]
    pub(super) resource_limit: Vec<(Resource, u64)>,
    /// The monitor's own arguments
    #[arg(last = true)]
    pub(super) monitor_args: Vec<OsString>,
}

#[derive(Clone)]
pub(super) struct Setting {
    pub(super) controller: String,
    pub(super) file: String,
    pub(super) value: String,
}

fn setting(text: &str) -> Result<Setting, &'static str> {
    let parse = || {
        let (file, value) = text
            .split_once('=')
            .filter(|(file, value)| !file.contains('/') && !value.is_empty())?;
        let (controller, _) = file
            .split_once('.')
            .filter(|(controller, _)| !controller.is_empty())?;
        Some(Setting {
            controller: controller.into(),
            file: file.into(),
            value: value.into(),
        })
    };
    parse().ok_or("expected CONTROLLER.FILE=VALUE")
}

fn relative(text: &str) -> Result<PathBuf, &'static str> {
    let stays_inside = Path::new(text)
        .components()
        .all(|it| matches!(it, Component::Normal(_)));
    stays_inside
        .then(|| text.into())
        .ok_or("expected a relative path without . or ..")
}

fn limit(text: &str) -> Result<(Resource, u64), &'static str> {
    match text
        .split_once('=')
        .map(|(name, value)| (name, value.parse()))
    {
        Some(("fsize", Ok(bytes))) => Ok((Resource::Fsize, bytes)),
        Some(("no-file", Ok(count))) => Ok((Resource::Nofile, count)),
        _ => Err("expected fsize=BYTES or no-file=N"),
    }
}

//! `keiki-jailer`: gives a monitor a root, cgroups, namespaces and a user of its own, and runs it.

mod args;
mod cgroups;
mod root;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use clap::Parser;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use rustix::time::ClockId;

pub(crate) use self::args::Args;
use self::root::Root;
use crate::error::{Context, Result, refuse};
use crate::{exit, microseconds};

const DEFAULT_OPEN_FILES: u64 = 2048;

/// The whole of the `keiki-jailer` program.
///
/// # Safety
///
/// This must be the first thing that `main` does: the process has one thread and uses no descriptor.
#[expect(unsafe_code, reason = "closes the descriptors that it inherited")]
pub unsafe fn main() -> ExitCode {
    let started = microseconds(ClockId::Monotonic);
    if std::env::args_os()
        .take_while(|it| it != "--")
        .any(|it| it == "--version")
    {
        let _ = writeln!(io::stdout(), "{}", crate::args::version("Jailer"));
        return ExitCode::SUCCESS;
    }
    let args = match Args::try_parse() {
        Ok(args) => args,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() {
                exit::FAILURE.into()
            } else {
                ExitCode::SUCCESS
            };
        }
    };
    // SAFETY: by the caller's promise, no descriptor has an owner.
    let closed = match unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    match closed
        .cannot("close inherited descriptors")
        .and_then(|()| run(&args, started))
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(fault) => {
            let _ = writeln!(io::stderr(), "keiki-jailer: {fault}");
            exit::FAILURE.into()
        }
    }
}

fn run(args: &Args, started: u64) -> Result<()> {
    let program = fs::canonicalize(&args.exec_file).cannot_at("find", &args.exec_file)?;
    let Some(name) = program.file_name().filter(|_| program.is_file()) else {
        refuse!("{program:?} is not a file");
    };
    let base = fs::canonicalize(&args.chroot_base_dir).cannot_at("find", &args.chroot_base_dir)?;
    let root = Root::create(
        base.join(name).join(&args.id).join("root"),
        (args.uid, args.gid),
    )?;
    let pid_name = Path::new(name).with_added_extension("pid");
    if root.has(&pid_name) {
        refuse!(
            "the jail of {:?} has been used; choose another --id, or remove it",
            args.id
        );
    }
    root.copy_in(&program, name)?;
    if let Some(path) = &args.netns {
        let namespace = File::open(path).cannot_at("open", path)?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .cannot_at("join the network namespace", path)?;
    }
    limit_resources(&args.resource_limit)?;
    cgroups::join(args, args.parent_cgroup.as_deref().unwrap_or(name.as_ref()))?;

    let mut command = Command::new(Path::new("/").join(name));
    if args.daemonize {
        let null = || {
            File::options()
                .read(true)
                .write(true)
                .open("/dev/null")
                .cannot("open /dev/null")
        };
        command.stdin(null()?).stdout(null()?).stderr(null()?);
    }
    root.enter()?;
    start(args, command, &pid_name, started)
}

/// Of two limits on one resource, the later wins.
fn limit_resources(limits: &[(Resource, u64)]) -> Result<()> {
    for (resource, default) in [
        (Resource::Fsize, None),
        (Resource::Nofile, Some(DEFAULT_OPEN_FILES)),
    ] {
        if let Some(limit) = limits
            .iter()
            .rfind(|it| it.0 == resource)
            .map(|it| it.1)
            .or(default)
        {
            let (current, maximum) = (Some(limit), Some(limit));
            setrlimit(resource, Rlimit { current, maximum })
                .cannot(format_args!("limit {resource:?} to {limit}"))?;
        }
    }
    Ok(())
}

#[expect(unsafe_code, reason = "makes a namespace")]
fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only unsharing the descriptors could be unsound, and no caller asks for that.
    unsafe { rustix::thread::unshare_unsafe(flags) }
}

/// Becomes the monitor or, for a daemon or a new PID namespace, leaves it running as a child.
#[expect(
    unsafe_code,
    reason = "a session can be started only between fork and exec"
)]
fn start(args: &Args, mut command: Command, pid_path: &Path, started: u64) -> Result<()> {
    let (detaches, cpu_time) = (
        args.daemonize || args.new_pid_ns,
        microseconds(ClockId::ProcessCPUTime),
    );
    let times = [
        ("--start-time-us", started),
        ("--start-time-cpu-us", if detaches { 0 } else { cpu_time }),
        ("--parent-cpu-time-us", cpu_time),
    ];
    command
        .env_clear()
        .uid(args.uid)
        .gid(args.gid)
        .args(["--id", &args.id]);
    command
        .args(
            times
                .into_iter()
                .flat_map(|(flag, time)| [flag.into(), time.to_string()]),
        )
        .args(&args.monitor_args);

    let mut pid_file = File::create_new(pid_path).cannot("create the pid file")?;
    let mut record = |pid: u32| {
        pid_file
            .write_all(pid.to_string().as_bytes())
            .cannot("write the pid file")
    };
    if !detaches {
        record(std::process::id())?;
        return Err(command.exec()).cannot("run the monitor, which must be static");
    }
    if args.new_pid_ns {
        unshare(UnshareFlags::NEWPID).cannot("create a PID namespace")?;
    }
    // SAFETY: the closure makes one system call; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    record(
        command
            .spawn()
            .cannot("run the monitor, which must be static")?
            .id(),
    )
}

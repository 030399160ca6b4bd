//! The launcher: does once all that does not differ between machines, and then forks.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::process::ExitCode;

use keiki_snapshot::WorkingSet;
use keiki_workspace::Binding;
use kvm_ioctls::Kvm;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::FileType;
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit, WaitOptions};

use super::channel::{Channel, Rights};
use super::messages::{Failure, Origin, RELEASE, Setup, Spawn};
use super::monitor::{self, Assignment, Plan, Start};
use super::{scratch, sys};
use crate::devices::Backends;
use crate::error::{Context, Error, Result};
use crate::host::Host;
use crate::memory::Memory;
use crate::seccomp::Filters;
use crate::state::MachineState;
use crate::x86::cpuid;
use crate::{fatal, vcpu};

struct Launcher {
    owner: Channel,
    exits: OwnedFd,
    scratch_root: PathBuf,
    /// Each live monitor's scratch directory.
    monitors: HashMap<Pid, PathBuf>,
}

/// The whole of the launcher's executable, whose standard input is a socket from its owner.
///
/// # Safety
///
/// This must be the first thing that `main` does: the process has one thread and uses no descriptor.
#[expect(unsafe_code, reason = "takes over the process")]
pub unsafe fn main() -> ExitCode {
    let input = rustix::fs::fstat(io::stdin()).map(|stat| FileType::from_raw_mode(stat.st_mode));
    if input != Ok(FileType::Socket) {
        eprintln!("keiki-launcher is started by keiki, and takes no commands; try `keiki --help`");
        return ExitCode::from(2);
    }
    // SAFETY: by the caller's promise.
    let owner = Channel(unsafe { sys::take_standard_input() }.into());
    let (plan, exits, scratch_root) = match set_up(&owner) {
        Ok(parts) => parts,
        Err(error) => {
            let _ = owner.send(&Err::<(), Failure>(error.into()), &[]);
            return ExitCode::FAILURE;
        }
    };
    let _ = owner.send(&Ok::<(), Failure>(()), &[]);
    let mut launcher = Launcher {
        owner,
        exits,
        scratch_root,
        monitors: HashMap::new(),
    };
    while let Ok((spawn, rights)) = launcher.next_request() {
        // SAFETY: the launcher starts no thread.
        match unsafe { launcher.spawn(spawn, rights) } {
            Ok(Some(assignment)) => launcher.become_monitor(plan, assignment),
            Ok(None) => {}
            Err(error) => drop(launcher.owner.send(&Err::<i32, Failure>(error.into()), &[])),
        }
    }
    launcher.finish();
    ExitCode::SUCCESS
}

fn set_up(owner: &Channel) -> Result<(Plan, OwnedFd, PathBuf)> {
    // The terminal's signals are for the owner, whose exit then ends everything in order.
    let _ = process::setsid();
    sys::use_one_arena();
    let no_core = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    process::setrlimit(Resource::Core, no_core).context("turn off core dumps")?;
    let exits = sys::watch_children().context("watch for monitors' exits")?;
    fatal::catch()?;
    vcpu::catch_kicks()?;

    let kvm = Kvm::new().context("open /dev/kvm")?;
    let host = Host::probe(&kvm)?;
    let filters = Filters::compile()?;

    let (setup, mut rights): (Setup, _) = owner.receive().context("read the launcher's setup")?;
    if setup.release != RELEASE {
        return Err(Error::Config(format!(
            "keiki-launcher is version {RELEASE}, and keiki is {}; install them together",
            setup.release
        )));
    }
    let mut file = || rights.take::<File>().context("receive a file");
    let image = file()?;
    let (memory, start, working_set) = match setup.origin {
        Origin::Boot(config) => (
            Memory::new(config.memory_bytes, &image)?,
            Start::Boot(config, file()?),
            WorkingSet::default(),
        ),
        Origin::Snapshot {
            state,
            memory_map,
            working_set,
        } => {
            let state = MachineState::decode(&state)?;
            cpuid::check_compatible(&state.shape.cpu_model, &host.cpu_model)?;
            let layers: Vec<_> =
                (memory_map.layers.iter().map(|_| file())).collect::<Result<_>>()?;
            let memory = Memory::layered(&memory_map, &layers, &image)?;
            (memory, Start::Restore(Box::new(state)), working_set)
        }
    };
    let plan = Plan {
        kvm,
        host: Box::leak(Box::new(host)),
        filters: Box::leak(Box::new(filters)),
        memory: Box::leak(Box::new(memory)),
        working_set: Box::leak(Box::new(working_set)),
        start,
    };
    Ok((plan, exits, setup.scratch))
}

impl Launcher {
    /// Cleans up after monitors until the owner asks for another, or goes away.
    fn next_request(&mut self) -> io::Result<(Spawn, Rights)> {
        loop {
            let mut watched = [self.owner.as_fd(), self.exits.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            retry_on_intr(|| poll(&mut watched, None))?;
            let [asked, exited] = watched.map(|fd| !fd.revents().is_empty());
            if exited {
                rustix::io::read(&self.exits, &mut [0; size_of::<libc::signalfd_siginfo>()])?;
                while self.reap(WaitOptions::NOHANG) {}
            }
            if asked {
                return self.owner.receive();
            }
        }
    }

    /// Forks a monitor. In that child, returns what it is to do.
    ///
    /// # Safety
    ///
    /// The process must have one thread.
    #[expect(unsafe_code, reason = "forks")]
    unsafe fn spawn(&mut self, spawn: Spawn, rights: Rights) -> Result<Option<Assignment>> {
        let (path, scratch) = scratch::create(&self.scratch_root)
            .context("create a directory for the workspace's changes")?;
        let forked = assign(spawn, rights, scratch).and_then(|assignment| {
            // SAFETY: by the caller's promise.
            Ok((unsafe { sys::fork() }?, assignment))
        });
        match forked.context("start a monitor") {
            Ok((None, assignment)) => Ok(Some(assignment)),
            Ok((Some(pid), _)) => {
                self.monitors.insert(pid, path);
                let pidfd =
                    process::pidfd_open(pid, PidfdFlags::empty()).context("open a pidfd")?;
                let _ = (self.owner).send(&Ok::<_, Failure>(pid.as_raw_pid()), &[pidfd.as_fd()]);
                Ok(None)
            }
            Err(error) => {
                scratch::remove(&path);
                Err(error)
            }
        }
    }

    fn become_monitor(self, plan: Plan, assignment: Assignment) -> ! {
        // Only the descriptors go. Freeing the rest would copy pages that are still shared.
        drop((self.owner, self.exits));
        monitor::run(plan, assignment)
    }

    /// Whether a monitor had exited.
    fn reap(&mut self, options: WaitOptions) -> bool {
        let Ok(Some((pid, _))) = retry_on_intr(|| process::wait(options)) else {
            return false;
        };
        if let Some(path) = self.monitors.remove(&pid) {
            scratch::remove(&path);
        }
        true
    }

    /// Stays until the last monitor has gone, so that nothing is left even of a killed owner.
    fn finish(mut self) {
        while self.reap(WaitOptions::empty()) {}
        scratch::sweep(&self.scratch_root);
    }
}

fn assign(spawn: Spawn, mut rights: Rights, scratch: OwnedFd) -> io::Result<Assignment> {
    Ok(Assignment {
        owner: Channel(rights.take()?),
        backends: Backends {
            kept_connection: rights.take_if(spawn.kept_connection)?,
            console: rights.take_if(spawn.console)?,
        },
        workspace: match spawn.workspace {
            Some(bind) => Some(Binding {
                mode: bind.mode,
                directory: rights.take_if(bind.directory)?,
                scratch,
            }),
            None => None,
        },
        prefetch: spawn.prefetch,
    })
}

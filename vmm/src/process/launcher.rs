//! The launcher: does once all that does not differ between machines, and then forks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitCode;

use keiki_snapshot::{MemoryMap, WorkingSet};
use kvm_ioctls::Kvm;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::FileType;
use rustix::io::retry_on_intr;
use rustix::process::{self, WaitOptions};
use serde::Serialize;

use super::assembly::{Backends, Plan, Start};
use super::channel::{Channel, Rights};
use super::messages::{Failure, Order, Origin, Place, RELEASE, Spawn, Task};
use super::monitor::{self, Assignment};
use super::saving::receive_layers;
use super::stock::Stock;
use super::sys;
use crate::error::{Context, Error, Result};
use crate::host::Host;
use crate::jail::{Cell, Jail, Side, Size, mounts};
use crate::memory::Memory;
use crate::seccomp::Filters;
use crate::state::MachineState;
use crate::x86::cpuid;
use crate::x86::template::CpuTemplate;
use crate::{fatal, threads, vcpu};

struct Launcher {
    owner: Channel,
    exits: OwnedFd,
    jail: Jail,
    /// By process id.
    monitors: BTreeMap<i32, Cell>,
    stock: Stock,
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
    // The terminal's signals are for the owner, whose exit then ends everything in order.
    let _ = process::setsid();
    // SAFETY: by the caller's promise.
    match unsafe { obey(&owner) } {
        Ok(None) => {}
        Err(error) => refuse(&owner, error),
        Ok(Some((plan, jail, exits))) => {
            let monitors = BTreeMap::new();
            // SAFETY: nothing has started a thread.
            unsafe {
                Launcher {
                    owner,
                    exits,
                    jail,
                    monitors,
                    stock: Stock::Unwanted,
                }
                .serve(plan)
            };
        }
    }
    ExitCode::SUCCESS
}

fn grant(owner: &Channel, answer: impl Serialize, fds: &[BorrowedFd<'_>]) {
    // An owner that has gone is noticed at the next read.
    let _ = owner.send(&Ok::<_, Failure>(answer), fds);
}

fn refuse(owner: &Channel, error: Error) {
    let _ = owner.send(&Err::<(), Failure>(error.into()), &[]);
}

/// Does the first message's task. If that is to launch, returns all that is needed for it.
///
/// # Safety
///
/// The process must have one thread.
#[expect(unsafe_code, reason = "forks")]
unsafe fn obey(owner: &Channel) -> Result<Option<(Plan, Jail, OwnedFd)>> {
    let (task, mut rights) = owner.receive().context("read the launcher's task")?;
    match task {
        Task::Launch {
            release,
            place,
            pieces,
            disk,
            origin,
        } => {
            if release != RELEASE {
                return Err(Error::Config(format!(
                    "keiki-launcher is version {RELEASE}, and keiki is {release}; install them together"
                )));
            }
            let exits = sys::watch_children().context("watch for monitors' exits")?;
            let (plan, size) = plan(pieces, disk, origin, rights)?;
            let jail = Jail::build(&place.scratch, place.cgroup, size)?;
            grant(owner, &jail.layers, &[]);
            return Ok(Some((plan, jail, exits)));
        }
        Task::Probe(Place { scratch, cgroup }) => {
            let mut jail = Jail::build(&scratch, cgroup, Size::default())?;
            // SAFETY: by the caller's promise.
            match unsafe { jail.fork(None) }? {
                Side::Monitor(mut keys) => {
                    let layers = jail.layers.clone();
                    jail.lock(&mut keys)?;
                    grant(owner, layers, &[]);
                }
                Side::Launcher(_, _, cell) => {
                    let _ = retry_on_intr(|| process::wait(WaitOptions::empty()));
                    jail.release(cell);
                    jail.sweep();
                }
            }
        }
        Task::Detach { read_only } => {
            let mount = (rights.take::<OwnedFd>())
                .and_then(|directory| mounts::detach_unprivileged(directory.as_fd(), read_only));
            grant(owner, (), &[mount.context("mount the workspace")?.as_fd()]);
        }
        Task::HoldUserNamespace => {
            mounts::enter_user_namespace().context("create a user namespace")?;
            grant(owner, (), &[]);
            let _ = owner.receive::<()>();
        }
    }
    Ok(None)
}

fn plan(
    pieces: usize,
    disk: Option<MemoryMap>,
    origin: Origin,
    mut rights: Rights,
) -> Result<(Plan, Size)> {
    threads::use_one_arena();
    fatal::catch()?;
    vcpu::catch_kicks()?;
    let kvm = Kvm::new().context("open /dev/kvm")?;
    let host = Host::probe(&kvm, &CpuTemplate::default())?;

    let image = rights.take_many(pieces).context("receive the root image")?;
    let disk = (disk.map(|map| receive_layers(&map, &mut rights))).transpose()?;
    let mut file = || rights.take::<File>().context("receive a file");
    let (vcpus, memory, start, working_set) = match origin {
        Origin::Boot(config) => (
            config.vcpus,
            Memory::new(config.memory_bytes, &image)?,
            Start::Boot(config, file()?, file()?),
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
            memory.expect(&working_set);
            (
                state.shape.vcpus,
                memory,
                Start::Restore(Box::new(state)),
                working_set,
            )
        }
    };
    let size = Size {
        vcpus,
        memory_bytes: memory.ram.len(),
    };
    let plan = Plan {
        kvm,
        host: Box::leak(Box::new(host)),
        filters: Box::leak(Box::new(Filters::compile()?)),
        memory: Box::leak(Box::new(memory)),
        working_set: Box::leak(Box::new(working_set)),
        disk,
        start,
    };
    Ok((plan, size))
}

impl Launcher {
    /// Forks monitors until the owner goes. Then it stays until the last of them has gone too, so
    /// that nothing is left even of an owner that was killed.
    ///
    /// # Safety
    ///
    /// The process must have one thread.
    #[expect(unsafe_code, reason = "forks")]
    unsafe fn serve(mut self, mut plan: Plan) {
        while let Ok((order, rights)) = self.next_request(&plan) {
            let Order::Spawn(spawn) = order else {
                match self.keep_hot(&mut plan) {
                    Ok(()) => grant(&self.owner, (), &[]),
                    Err(error) => refuse(&self.owner, error),
                }
                continue;
            };
            let files_as = spawn.files_as;
            let forked = assign(spawn, rights)
                .context("start a monitor")
                .and_then(|assignment| {
                    // SAFETY: by the caller's promise.
                    Ok((unsafe { self.jail.fork(files_as) }?, assignment))
                });
            match forked {
                Ok((Side::Monitor(keys), assignment)) => {
                    // Only the descriptors go. Freeing the rest would copy pages that are shared.
                    drop((self.owner, self.exits));
                    monitor::run(plan, self.jail, keys, assignment)
                }
                Ok((Side::Launcher(pid, pidfd, cell), _)) => {
                    // SAFETY: only the launcher's children write to guest memory.
                    unsafe { self.stock.hand_over(plan.memory) };
                    let pid = pid.as_raw_pid();
                    grant(&self.owner, (pid, &cell.scratch), &[pidfd.as_fd()]);
                    self.monitors.insert(pid, cell);
                }
                Err(error) => refuse(&self.owner, error),
            }
        }
        while self.reap(WaitOptions::empty()) {}
        self.jail.sweep();
    }

    #[expect(unsafe_code, reason = "replaces the pages of guest memory")]
    fn keep_hot(&mut self, plan: &mut Plan) -> Result<()> {
        if self.stock == Stock::Unwanted {
            let pagemap = self.jail.pagemap()?;
            // SAFETY: only the launcher's children build machines.
            let rest = unsafe { plan.memory.keep_hot(plan.working_set, &pagemap) };
            if !plan.host.splits_code_pages {
                plan.working_set = Box::leak(Box::new(rest));
            }
            self.stock = Stock::Empty;
            self.stock.fill(plan.memory, plan.working_set);
        }
        Ok(())
    }

    /// Cleans up after monitors until the owner asks for another, or goes away.
    fn next_request(&mut self, plan: &Plan) -> io::Result<(Order, Rights)> {
        loop {
            let mut watched = [self.owner.as_fd(), self.exits.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            retry_on_intr(|| poll(&mut watched, self.stock.wait()))?;
            let [asked, exited] = watched.map(|fd| !fd.revents().is_empty());
            if exited {
                rustix::io::read(&self.exits, &mut [0; size_of::<libc::signalfd_siginfo>()])?;
                while self.reap(WaitOptions::NOHANG) {}
            }
            if asked {
                return self.owner.receive();
            }
            self.stock.fill(plan.memory, plan.working_set);
        }
    }

    /// Whether a monitor had exited.
    fn reap(&mut self, options: WaitOptions) -> bool {
        let Ok(Some((pid, _))) = retry_on_intr(|| process::wait(options)) else {
            return false;
        };
        if let Some(cell) = self.monitors.remove(&pid.as_raw_pid()) {
            self.jail.release(cell);
        }
        true
    }
}

fn assign(spawn: Spawn, mut rights: Rights) -> io::Result<Assignment> {
    Ok(Assignment {
        owner: Channel(rights.take()?),
        backends: Backends {
            kept_connection: rights.take_if(spawn.kept_connection)?,
            console: rights.take_if(spawn.console)?,
            disk_top: rights.take_if(spawn.disk_top)?,
            switchboard: rights.take_if(spawn.switchboard)?,
        },
        workspace: spawn
            .workspace
            .map(|bind| bind.receive(&mut rights))
            .transpose()?,
        prefetch: spawn.prefetch,
    })
}

//! Starts a program the way `vfork` does, directly inside its cgroup.
//!
//! Copying init's page tables and moving a process between cgroups would each cost more than the
//! rest of a short job. So the child borrows init's memory and stack until it calls `execve`, and
//! in that time makes only system calls: it allocates nothing and drops nothing of init's.

use std::arch::asm;
use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, mem, ptr};

use rustix::process::{self, Pid, Resource, Rlimit};
use rustix::thread;

use super::check;
use crate::account::Credentials;

/// From linux/sched.h. libc's constant is too narrow to hold it.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

const OPEN_FILES: Rlimit = Rlimit {
    current: Some(1 << 16),
    maximum: Some(1 << 20),
};

/// Everything about the new process.
pub(crate) struct Plan<'a> {
    /// The paths at which the program may be, in order.
    pub(crate) candidates: &'a [CString],
    pub(crate) argv: &'a [CString],
    pub(crate) env: &'a [CString],
    pub(crate) directory: &'a CStr,
    pub(crate) credentials: &'a Credentials,
    /// These become descriptors 0, 1, 2 and so on. None may already have one of those numbers.
    pub(crate) descriptors: &'a [BorrowedFd<'a>],
    /// Whether the first of them becomes the controlling terminal.
    pub(crate) has_terminal: bool,
    pub(crate) cgroup: BorrowedFd<'a>,
}

/// The part of starting a process that failed.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Create,
    BecomeUser,
    EnterDirectory,
    Execute,
}

/// What the parent lends to the child.
struct Loan<'a> {
    plan: &'a Plan<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Option<(Step, io::Error)>,
}

/// Returns once the program is running. A child that failed is left to be reaped as an orphan.
pub(crate) fn spawn(plan: &Plan<'_>) -> Result<Pid, (Step, io::Error)> {
    let pointers = |strings: &[CString]| {
        strings
            .iter()
            .map(|s| s.as_ptr())
            .chain([ptr::null()])
            .collect()
    };
    let mut loan = Loan {
        plan,
        argv: pointers(plan.argv),
        env: pointers(plan.env),
        failure: None,
    };
    // SAFETY: clone_args is plain data, for which zeros are valid.
    let mut arguments: libc::clone_args = unsafe { mem::zeroed() };
    arguments.flags = (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | CLONE_INTO_CGROUP;
    arguments.exit_signal = libc::SIGCHLD as u64;
    arguments.cgroup = plan.cgroup.as_raw_fd() as u64;

    let result: i64;
    // SAFETY: CLONE_VFORK stops this thread until the child has executed or exited, so the child
    // has sole use of `loan` and of the stack below this frame, which an asm block may use and
    // finds aligned for a call. `child` never returns, so only the parent leaves the block. Init
    // has no signal handler that could run on the shared stack.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {child}",
            "2:",
            child = sym child,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of_val(&arguments),
            in("rdx") &raw mut loan,
            clobber_abi("C"),
        );
    }
    let result = result as i32;
    match (loan.failure, Pid::from_raw(result.max(0))) {
        (Some(failure), _) => Err(failure),
        (None, Some(pid)) => Ok(pid),
        (None, None) => Err((Step::Create, io::Error::from_raw_os_error(-result))),
    }
}

extern "C" fn child(loan: &mut Loan<'_>) -> ! {
    let Err(failure) = become_program(loan);
    loan.failure = Some(failure);
    // SAFETY: _exit runs no handler, so it leaves the shared memory as it is.
    unsafe { libc::_exit(1) }
}

fn become_program(loan: &Loan<'_>) -> Result<Infallible, (Step, io::Error)> {
    let plan = loan.plan;
    leave_init(plan.descriptors).map_err(|error| (Step::Create, error))?;
    if plan.has_terminal {
        process::ioctl_tiocsctty(rustix::stdio::stdin())
            .map_err(|error| (Step::Create, error.into()))?;
    }
    become_user(plan.credentials).map_err(|error| (Step::BecomeUser, error.into()))?;
    process::chdir(plan.directory).map_err(|error| (Step::EnterDirectory, error.into()))?;

    // As in a shell, a match that may not be run is reported only if no later one runs.
    let mut verdict = libc::ENOENT;
    for path in plan.candidates {
        // SAFETY: both arrays end in a null pointer, and their strings belong to `plan`.
        unsafe { libc::execve(path.as_ptr(), loan.argv.as_ptr(), loan.env.as_ptr()) };
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR) => {}
            Some(libc::EACCES) if plan.candidates.len() == 1 || rustix::fs::stat(path).is_ok() => {
                verdict = libc::EACCES;
            }
            // A directory of PATH that this user may not search.
            Some(libc::EACCES) => {}
            _ => return Err((Step::Execute, error)),
        }
    }
    Err((Step::Execute, io::Error::from_raw_os_error(verdict)))
}

/// Sheds what a job should not inherit from init.
fn leave_init(descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    process::setsid()?;
    process::setrlimit(Resource::Nofile, OPEN_FILES)?;
    super::schedule(libc::SCHED_OTHER, 0)?;
    for (number, descriptor) in (0..).zip(descriptors) {
        // SAFETY: the child has its own descriptor table, so this closes nothing of init's.
        check(unsafe { libc::dup2(descriptor.as_raw_fd(), number) })?;
    }
    // SAFETY: zeros are an empty signal set, which the call only reads.
    check(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut()) })
        .map(drop)
}

/// The kernel clears all capabilities when the user ids stop being root's.
fn become_user(credentials: &Credentials) -> rustix::io::Result<()> {
    let Credentials {
        uid,
        gid,
        ref groups,
    } = *credentials;
    thread::set_thread_groups(groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)
}

//! The system calls that have no safe wrapper. All of init's `unsafe` is here and beneath.

#![expect(unsafe_code, reason = "rustix does not wrap these calls")]

pub(crate) mod network;
pub(crate) mod spawn;

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{mem, ptr};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::Pid;

/// `_IOW('R', 3, int[2])` and `_IO('R', 7)`, from linux/random.h.
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

const LISTEN_BACKLOG: c_int = 1024;

type BindOrConnect = unsafe extern "C" fn(c_int, *const libc::sockaddr, libc::socklen_t) -> c_int;

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// A non-blocking socket that listens on a vsock port.
pub(crate) fn listen_on_vsock(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock(libc::bind, libc::VMADDR_CID_ANY, port)?;
    net::listen(&socket, LISTEN_BACKLOG)?;
    Ok(socket)
}

/// Begins a connection to a `port` of the host.
pub(crate) fn knock_on_vsock(port: u32) -> io::Result<OwnedFd> {
    vsock(libc::connect, libc::VMADDR_CID_HOST, port)
}

/// A non-blocking vsock stream that has been bound or has begun to connect.
fn vsock(call: BindOrConnect, cid: u32, port: u32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, flags, None)?;
    address_vsock(socket, call, cid, port)
}

fn address_vsock(socket: OwnedFd, call: BindOrConnect, cid: u32, port: u32) -> io::Result<OwnedFd> {
    let address = libc::sockaddr_vm {
        svm_family: AddressFamily::VSOCK.as_raw(),
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: cid,
        svm_zero: [0; 4],
    };
    let length = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `address`, which outlives the call.
    match check(unsafe { call(socket.as_raw_fd(), (&raw const address).cast(), length) }) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Brings up `lo`, to which the kernel then gives its usual addresses.
pub(crate) fn raise_loopback() -> io::Result<()> {
    let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: an ifreq is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    [request.ifr_name[0], request.ifr_name[1]] = b"lo".map(u8::cast_signed);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    // SAFETY: SIOCSIFFLAGS reads one ifreq.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) })
        .map(drop)
}

/// Mixes `entropy` into the kernel's pool and rekeys its generator from it at once.
pub(crate) fn reseed_kernel(random: BorrowedFd<'_>, entropy: &[u8]) -> io::Result<()> {
    /// `struct rand_pool_info`, with room for one piece.
    #[repr(C)]
    struct Piece {
        bits: c_int,
        length: c_int,
        bytes: [u8; 64],
    }

    for chunk in entropy.chunks(64) {
        let length = chunk.len() as c_int;
        let mut piece = Piece {
            bits: 8 * length,
            length,
            bytes: [0; 64],
        };
        piece
            .bytes
            .iter_mut()
            .zip(chunk)
            .for_each(|(to, from)| *to = *from);
        // SAFETY: the kernel reads the two counts and `length` bytes, all within `piece`.
        check(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &raw const piece) })?;
    }
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0) }).map(drop)
}

/// Blocks SIGCHLD, and returns a non-blocking descriptor that is readable while one is pending.
pub(crate) fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: zeros are an empty signal set, each call gets a pointer to that set, and nothing
    // else owns the descriptor that signalfd returns.
    unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigaddset(&raw mut set, libc::SIGCHLD);
        check(libc::sigprocmask(
            libc::SIG_BLOCK,
            &raw const set,
            ptr::null_mut(),
        ))?;
        let fd = check(libc::signalfd(
            -1,
            &raw const set,
            libc::SFD_CLOEXEC | libc::SFD_NONBLOCK,
        ))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// Sends any signal, real-time ones included, to the group that `leader` leads.
pub(crate) fn signal_group(leader: Pid, signal: c_int) -> io::Result<()> {
    // SAFETY: the call takes no pointer, and init belongs to no job's group.
    check(unsafe { libc::killpg(leader.as_raw_pid(), signal) }).map(drop)
}

/// Sends a signal to the first thread of another process, and so interrupts that thread's wait.
pub(crate) fn signal_main_thread(process: Pid, signal: c_int) -> io::Result<()> {
    let pid = process.as_raw_pid();
    // SAFETY: the call takes no pointer, and the target is not this process.
    check(unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, signal) } as c_int).map(drop)
}

/// Sets the caller's scheduling policy, which must not be a real-time one, and its niceness.
pub(crate) fn schedule(policy: c_int, niceness: c_int) -> io::Result<()> {
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call reads one sched_param.
    check(unsafe { libc::sched_setscheduler(0, policy, &raw const parameters) })?;
    Ok(rustix::process::setpriority_process(None, niceness)?)
}

/// Faults in all of init's memory, so that no clone takes a fault on code that has not yet run.
pub(crate) fn map_own_pages() {
    // Only speed depends on this.
    let _ = rustix::mm::mlockall(rustix::mm::MlockAllFlags::CURRENT);
    let _ = rustix::mm::munlockall();
}

/// Has a write to a closed socket fail, where it would end the process.
pub(crate) fn ignore_broken_pipes() {
    // SAFETY: ignoring a signal installs no code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}

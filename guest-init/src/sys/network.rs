//! Socket options and BPF, for the guest's way out.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::check;

/// From linux/bpf.h.
const MAP_CREATE: c_int = 0;
const MAP_UPDATE_ELEM: c_int = 2;
const PROG_LOAD: c_int = 5;
const LINK_CREATE: c_int = 28;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;

/// From linux/vm_sockets.h.
const SO_VM_SOCKETS_CONNECT_TIMEOUT: c_int = 6;
/// The host keeps a guest waiting that is over its rate.
const CONNECT_TIME: libc::timeval = libc::timeval {
    tv_sec: 120,
    tv_usec: 0,
};

pub(crate) fn set_option<T>(
    socket: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    value: &T,
) -> io::Result<()> {
    let (pointer, length) = (
        std::ptr::from_ref(value).cast(),
        size_of::<T>() as libc::socklen_t,
    );
    // SAFETY: the pointer and the length describe `value`, which the kernel only reads.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, length) }).map(drop)
}

pub(crate) fn attach_filter(
    socket: BorrowedFd<'_>,
    filter: &[libc::sock_filter],
) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_ptr().cast_mut(),
    };
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
}

/// A blocking stream to a vsock `port` of the host.
pub(crate) fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    let socket = net::socket_with(
        AddressFamily::VSOCK,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    set_option(
        socket.as_fd(),
        libc::AF_VSOCK,
        SO_VM_SOCKETS_CONNECT_TIMEOUT,
        &CONNECT_TIME,
    )?;
    super::address_vsock(socket, libc::connect, libc::VMADDR_CID_HOST, port)
}

/// A BPF map that holds `socket` under the key 0.
pub(crate) fn socket_map(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let (key, value) = (0u32, socket.as_raw_fd() as u64);
    let map = create(MAP_CREATE, &[pair(MAP_TYPE_SOCKMAP, 4), pair(8, 1)])?;
    let entry = [
        map.as_raw_fd() as u64,
        (&raw const key) as u64,
        (&raw const value) as u64,
    ];
    bpf(MAP_UPDATE_ELEM, &entry).map(|_| map)
}

/// Has `program` choose the listeners in this network namespace, while the result is open.
pub(crate) fn attach_lookup(program: &[u64]) -> io::Result<OwnedFd> {
    let (kind, licence) = (
        pair(PROG_TYPE_SK_LOOKUP, program.len() as u32),
        c"Apache-2.0".as_ptr(),
    );
    let attributes = [
        kind,
        program.as_ptr() as u64,
        licence as u64,
        0,
        0,
        0,
        0,
        0,
        pair(0, ATTACH_SK_LOOKUP),
    ];
    let (program, namespace) = (
        create(PROG_LOAD, &attributes)?,
        File::open("/proc/self/ns/net")?,
    );
    let ends = pair(program.as_raw_fd() as u32, namespace.as_raw_fd() as u32);
    create(LINK_CREATE, &[ends, pair(ATTACH_SK_LOOKUP, 0)])
}

/// Two 32-bit fields of `bpf_attr`.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

fn create(command: c_int, attributes: &[u64]) -> io::Result<OwnedFd> {
    // SAFETY: each of these commands returns a new descriptor.
    bpf(command, attributes).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

fn bpf(command: c_int, attributes: &[u64]) -> io::Result<c_int> {
    // SAFETY: with no log asked for, the commands above only read `attributes` and what it points to.
    check(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_ptr(),
            size_of_val(attributes),
        )
    } as c_int)
}

/// The descriptors 3, 4 and 5, with which init starts the carrier. Only its `main` calls this, once.
pub(crate) fn inherited_sockets() -> [OwnedFd; 3] {
    // SAFETY: nothing else in that process owns them.
    [3, 4, 5].map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

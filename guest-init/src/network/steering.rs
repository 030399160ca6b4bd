//! Brings every outward connection to one listener, but only once the host has made it.
//!
//! A listener would finish the handshake by itself, and a program would learn of a denial only
//! when it read. So the listener drops a SYN that lacks a mark. A raw socket sees that SYN, and the
//! carrier answers it with a reset, or sends it again with the mark.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET,
    BPF_W, sock_filter,
};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto, sockopt};

use super::OWN_ADDRESS;
use crate::sys::network::{attach_filter, attach_lookup, set_option, socket_map};

const MARK: u32 = 0x6b65;
/// Nothing connects to it by this number. It is that of a service which nobody runs.
const PORT: u16 = 1;
const BACKLOG: i32 = 1024;

const TCP_FLAGS: u32 = 13;
const SYN: u32 = 0x02;
const ACK: u32 = 0x10;
const IP_SOURCE: u32 = 12;
const IP_DESTINATION: u32 = 16;

const fn step(code: u32, k: u32) -> sock_filter {
    skip(code, k, 0, 0)
}

const fn skip(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    let code = code as u16;
    sock_filter { code, jt, jf, k }
}

const IF_EQUAL: u32 = BPF_JMP | BPF_JEQ;
const LOAD_MARK: sock_filter = step(
    BPF_LD | BPF_W | BPF_ABS,
    (libc::SKF_AD_OFF + libc::SKF_AD_MARK) as u32,
);
const KEEP: sock_filter = step(BPF_RET, u32::MAX);
const DROP: sock_filter = step(BPF_RET, 0);

/// Its connections have the address and the port that their programs asked for.
pub(super) fn listener() -> io::Result<OwnedFd> {
    const ALL_BUT_UNMARKED_SYNS: &[sock_filter] = &[
        step(BPF_LD | BPF_B | BPF_ABS, TCP_FLAGS),
        step(BPF_ALU | BPF_AND, SYN | ACK),
        skip(IF_EQUAL, SYN, 0, 2),
        LOAD_MARK,
        skip(IF_EQUAL, MARK, 0, 1),
        KEEP,
        DROP,
    ];
    let socket = net::socket_with(
        AddressFamily::INET,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    set_option(socket.as_fd(), libc::SOL_IP, libc::IP_TRANSPARENT, &1)?;
    attach_filter(socket.as_fd(), ALL_BUT_UNMARKED_SYNS)?;
    // Its connections must not keep the guest's own servers from the same ports.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    net::bind(&socket, &SocketAddrV4::new(OWN_ADDRESS, PORT))?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Reads the SYNs that the listener drops, and marks the packets that are sent on it.
pub(super) fn watcher() -> io::Result<OwnedFd> {
    const UNMARKED_OUTWARD_SYNS: &[sock_filter] = &[
        step(BPF_LDX | BPF_B | BPF_MSH, 0),
        step(BPF_LD | BPF_B | BPF_IND, TCP_FLAGS),
        step(BPF_ALU | BPF_AND, SYN | ACK),
        skip(IF_EQUAL, SYN, 0, 7),
        step(BPF_LD | BPF_W | BPF_ABS, IP_SOURCE),
        skip(IF_EQUAL, OWN_ADDRESS.to_bits(), 0, 5),
        step(BPF_LD | BPF_W | BPF_ABS, IP_DESTINATION),
        skip(IF_EQUAL, OWN_ADDRESS.to_bits(), 3, 0),
        LOAD_MARK,
        skip(IF_EQUAL, MARK, 1, 0),
        KEEP,
        DROP,
    ];
    let socket = net::socket_with(
        AddressFamily::INET,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(ipproto::TCP),
    )?;
    attach_filter(socket.as_fd(), UNMARKED_OUTWARD_SYNS)?;
    set_option(socket.as_fd(), libc::SOL_IP, libc::IP_HDRINCL, &1)?;
    set_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_MARK, &MARK)?;
    Ok(socket)
}

/// Has `listener` take the connections from the guest's address to any other, even where a server
/// of the guest listens on every address. That lasts while the result is open.
pub(super) fn steer_to(listener: &OwnedFd) -> io::Result<OwnedFd> {
    // From linux/bpf.h: opcodes, the fields of `bpf_sk_lookup`, and helpers.
    let (copy, set, add, load, store, load_wide) = (0xbf, 0xb7, 0x07, 0x61, 0x62, 0x18);
    let (if_equal, if_unequal, call, exit) = (0x15, 0x55, 0x85, 0x95);
    let (protocol, remote_ip4, local_ip4) = (12, 16, 40);
    let (map_lookup_elem, sk_release, sk_assign, pseudo_map_fd, sk_pass) = (1, 86, 124, 1, 1);

    let (map, own) = (
        socket_map(listener.as_fd())?,
        i32::from_ne_bytes(OWN_ADDRESS.octets()),
    );
    // Each is an opcode, a destination and a source register, an offset and a constant. Every jump
    // is to the last but one.
    let program: [(u8, u8, u8, i16, i32); 23] = [
        (copy, 6, 1, 0, 0),
        (load, 2, 6, protocol, 0),
        (if_unequal, 2, 0, 18, libc::IPPROTO_TCP),
        (load, 2, 6, remote_ip4, 0),
        (if_unequal, 2, 0, 16, own),
        (load, 2, 6, local_ip4, 0),
        (if_equal, 2, 0, 14, own),
        (store, 10, 0, -4, 0),
        (load_wide, 1, pseudo_map_fd, 0, map.as_raw_fd()),
        (0, 0, 0, 0, 0),
        (copy, 2, 10, 0, 0),
        (add, 2, 0, 0, -4),
        (call, 0, 0, 0, map_lookup_elem),
        (if_equal, 0, 0, 7, 0),
        (copy, 7, 0, 0, 0),
        (copy, 1, 6, 0, 0),
        (copy, 2, 7, 0, 0),
        (set, 3, 0, 0, 0),
        (call, 0, 0, 0, sk_assign),
        (copy, 1, 7, 0, 0),
        (call, 0, 0, 0, sk_release),
        (set, 0, 0, 0, sk_pass),
        (exit, 0, 0, 0, 0),
    ];
    attach_lookup(&program.map(|(opcode, to, from, offset, constant)| {
        let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), constant.to_ne_bytes());
        u64::from_ne_bytes([opcode, from << 4 | to, a, b, c, d, e, f])
    }))
}

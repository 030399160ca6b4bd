//! Carries one connection of the host's on to a TCP port of the guest's loopback.
//!
//! The host sends the port as two bytes, little-endian, and is answered with one: 0 or an `errno`.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::AsFd;
use std::thread;

use rustix::net::{Shutdown, shutdown};

use super::{copy, unbuffered};

pub(super) fn main() -> io::Result<()> {
    let (mut host, mut port) = (unbuffered(io::stdin())?, [0; 2]);
    host.read_exact(&mut port)?;
    let port = u16::from_le_bytes(port);
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))
        .or_else(|error| TcpStream::connect((Ipv6Addr::LOCALHOST, port)).or(Err(error)));
    let errno = (server.as_ref().err()).map_or(0, |it| it.raw_os_error().unwrap_or(libc::EIO));
    host.write_all(&[errno as u8])?;
    let server = server?;
    server.set_nodelay(true)?;
    // A write to a peer that has gone must not end the other direction, which may hold an answer.
    crate::sys::ignore_broken_pipes();
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || carry(&host, &server))?;
        if !carry(&server, &host) {
            // Nobody is left to answer.
            let _ = shutdown(&host, Shutdown::Both);
        }
        Ok(())
    })
}

/// Returns whether `from` came to its end.
fn carry(from: impl Read, to: impl Write + AsFd + Copy) -> bool {
    let copied = copy(from, to);
    let _ = shutdown(to, Shutdown::Write);
    copied.is_ok()
}

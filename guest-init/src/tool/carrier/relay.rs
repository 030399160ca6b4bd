//! Moves one connection's bytes, and passes on how each direction ends.

use std::fs::File;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::thread::{self, Builder};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Result, retry_on_intr};
use rustix::net::{self, SendFlags, Shutdown, shutdown, sockopt};
use rustix::pipe::{SpliceFlags, pipe, splice};

use super::STACK_BYTES;

/// What a pipe holds, and a vsock packet.
const PIECE_BYTES: usize = 64 << 10;
/// A program's close looks like the end of its side alone, until a probe finds nobody there.
const PROBE_TIME: Duration = Duration::from_secs(20);

pub(super) fn carry(program: &TcpStream, host: &File) {
    thread::scope(|scope| {
        let upward = Builder::new()
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, || {
                if pump(program, host).is_ok() {
                    let _ = shutdown(host, Shutdown::Write);
                    await_departure(program);
                }
                // The host may have stopped reading, and still have an answer on its way.
                if is_closed(program) {
                    let _ = shutdown(host, Shutdown::Both);
                }
            });
        match upward.is_ok() && pump(host, program).is_ok() && is_clean_end(program, host) {
            true => drop(shutdown(program, Shutdown::Write)),
            false => {
                // Dissolving a connection resets it, and wakes the other thread.
                let _ = net::connect_unspec(program);
                let _ = shutdown(host, Shutdown::Both);
            }
        }
    });
}

fn pump(from: impl AsFd, to: impl AsFd) -> Result<()> {
    let (reader, writer) = pipe()?;
    let flags = SpliceFlags::empty();
    while let mut left @ 1.. =
        retry_on_intr(|| splice(&from, None, &writer, None, PIECE_BYTES, flags))?
    {
        while left > 0 {
            left -= retry_on_intr(|| splice(&reader, None, &to, None, left, flags))?;
        }
    }
    Ok(())
}

/// A vsock that has been reset reads as ended too, but takes no more. After the program's own end
/// it takes none either way.
fn is_clean_end(program: &TcpStream, host: &File) -> bool {
    net::send(host, &[], SendFlags::NOSIGNAL).is_ok() || has(program, PollFlags::RDHUP)
}

/// Returns when the program has reset the connection, or both sides have ended.
fn await_departure(program: &TcpStream) {
    let _ = sockopt::set_tcp_keepidle(program, PROBE_TIME)
        .and_then(|()| sockopt::set_socket_keepalive(program, true));
    let _ = retry_on_intr(|| poll(&mut [PollFd::new(program, PollFlags::HUP)], None));
}

fn is_closed(program: &TcpStream) -> bool {
    has(program, PollFlags::HUP)
}

fn has(program: &TcpStream, event: PollFlags) -> bool {
    let mut watched = [PollFd::new(program, event)];
    poll(&mut watched, Some(&Default::default())).is_ok()
        && watched.iter().any(|it| it.revents().contains(event))
}

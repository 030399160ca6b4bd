//! What a program can learn about the outside while it runs in the emulated host.

use std::io;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use keiki_emulator_agent::facts::Fact;
use keiki_emulator_agent::{control, file_identity, is_inside};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use serde::de::DeserializeOwned;

use crate::Errand;

/// Whether `fd` is a terminal, or the pipe that stands for one inside the emulated host.
///
/// The pipe itself is recognised, not its number, so a child with redirected streams is not misled.
pub fn is_terminal(fd: impl AsFd) -> bool {
    window_size(fd).is_some()
}

/// The rows and columns of the terminal, if [`is_terminal`]. One that was never told has zeros.
///
/// Inside the emulated host, the answer has changed by the time that SIGWINCH arrives.
pub fn window_size(fd: impl AsFd) -> Option<(u16, u16)> {
    match rustix::termios::tcgetwinsize(&fd) {
        Ok(size) => Some((size.ws_row, size.ws_col)),
        Err(_) => Fact::Terminal(&file_identity(fd).ok()?).read(),
    }
}

/// Inside the emulated host, the listener that gets the connections of
/// [`Command::listeners`](crate::Command::listeners)`[index]`.
///
/// It has the outer one's address if that is a loopback or wildcard one, and is otherwise on
/// 127.0.0.1, with the same port if that is free. Each call gives a copy of the same socket, which
/// listens until the command ends. The caller must be root, and in the command's PID namespace.
pub fn listener(index: usize) -> io::Result<TcpListener> {
    let missing = || {
        let message = format!("this process was given no listener {index} by an emulated host");
        io::Error::new(io::ErrorKind::NotFound, message)
    };
    let (fd, inode): (_, u64) = Fact::Listener(index).read().ok_or_else(missing)?;
    let agent = pidfd_open(Pid::INIT, PidfdFlags::empty())?;
    let socket = pidfd_getfd(agent, fd, PidfdGetfdFlags::empty())?;
    // In another PID namespace, PID 1 is not the agent.
    if rustix::fs::fstat(&socket)?.st_ino != inode {
        return Err(missing());
    }
    Ok(socket.into())
}

/// Whether this process is in an emulated host whose command has an [`outside`](crate::Command::outside).
pub fn has_outside() -> bool {
    is_inside() && errands_address().is_some()
}

/// Has the outer process do `errand`. Returns its answer, and the stream that this came on.
pub fn run_errand<T: DeserializeOwned>(errand: &Errand) -> io::Result<(T, TcpStream)> {
    let stream = TcpStream::connect(errands_address().ok_or(io::ErrorKind::NetworkUnreachable)?)?;
    control::send(&stream, errand)?;
    let answer: Result<T, String> = control::receive(&stream)?;
    Ok((answer.map_err(io::Error::other)?, stream))
}

fn errands_address() -> Option<(IpAddr, u16)> {
    Fact::Errands.read()
}

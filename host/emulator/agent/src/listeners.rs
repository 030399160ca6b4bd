//! The listeners that stand for the outer process's.
//!
//! The agent holds them, so that connections queue until the program accepts. The program takes a
//! copy when it wants one: an inherited descriptor would leak into all that it starts.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use keiki_emulator_agent::Port;
use keiki_emulator_agent::facts::Fact;
use keiki_emulator_agent::tunnel::{BACKLOG, Tunnel};

use crate::machine::open_port;

/// Listens in place of each of `outer`, and for `errands`, and starts carrying their connections.
pub(crate) fn start(outer: &[SocketAddr], errands: bool) -> Result<Vec<TcpListener>> {
    if outer.is_empty() && !errands {
        return Ok(Vec::new());
    }
    let listeners = (outer.iter().enumerate())
        .map(|(index, &address)| {
            listen(index, address).with_context(|| format!("cannot listen in place of {address}"))
        })
        .collect::<Result<Vec<_>>>()?;
    let destinations = listeners.iter().map(TcpListener::local_addr);
    let tunnel = Tunnel::new(
        open_port(Port::Tunnel)?.into(),
        errands
            .then(listen_for_errands)
            .into_iter()
            .collect::<Result<_>>()?,
        destinations.collect::<Result<_, _>>()?,
    )?
    .inner();
    thread::spawn(move || {
        let outcome = tunnel.run(Duration::MAX);
        if let Err(error) = outcome.context("cannot carry connections") {
            crate::give_up(&error);
        }
    });
    Ok(listeners)
}

fn listen_for_errands() -> Result<Arc<TcpListener>> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    Fact::Errands.publish((Ipv4Addr::LOCALHOST, listener.local_addr()?.port()))?;
    Ok(listener.into())
}

/// Keeps as much of the address as loopback allows, for a program that tells its user where it is.
fn listen(index: usize, outer: SocketAddr) -> Result<TcpListener> {
    let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let listener = TcpListener::bind([outer, loopback(outer.port()), loopback(0)].as_slice())?;
    rustix::net::listen(&listener, BACKLOG)?;
    let inode = rustix::fs::fstat(&listener)?.st_ino;
    Fact::Listener(index).publish((listener.as_raw_fd(), inode))?;
    Ok(listener)
}

//! `--publish`: carries connections from ports of this machine to ports of the guest.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use keiki_sandbox::{Call, Sandbox};
use rustix::net::{Shutdown, shutdown};

use crate::{host, notice};

/// How long the answers that are on their way may take once the job has ended.
const LAST_WORDS_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Publish {
    address: SocketAddr,
    guest_port: u16,
}

pub(super) struct Ports {
    listeners: Vec<(Arc<TcpListener>, u16)>,
    /// Each connection holds a copy of the sender until the guest has no more to say on it.
    open: (Sender<()>, Receiver<()>),
}

impl Publish {
    /// `[[ADDRESS:]PORT:]GUEST_PORT`. The address is loopback unless it is given.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let (here, there) = text.rsplit_once(':').unwrap_or((text, text));
        let local = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let address = here.parse().map(local).or_else(|_| here.parse()).ok();
        match (address, there.parse()) {
            (Some(address), Ok(guest_port @ 1..)) => Ok(Self {
                address,
                guest_port,
            }),
            _ => Err("expected ports, such as 8000, 8080:80 or 0.0.0.0:8080:80"),
        }
    }
}

impl Ports {
    pub(super) fn bind(wanted: &[Publish]) -> Result<Self> {
        let is_carried = host::has_carried_ports();
        let bind = |(index, it): (usize, &Publish)| {
            let listener = match is_carried {
                true => keiki_emulator::listener(index),
                false => TcpListener::bind(it.address),
            };
            let listener = listener.with_context(|| format!("cannot listen on {}", it.address))?;
            listener.set_nonblocking(true)?;
            if it.address.port() == 0 && !is_carried {
                notice(format_args!(
                    "forwarding {} to port {}",
                    listener.local_addr()?,
                    it.guest_port
                ));
            }
            Ok((Arc::new(listener), it.guest_port))
        };
        Ok(Self {
            listeners: wanted.iter().enumerate().map(bind).collect::<Result<_>>()?,
            open: mpsc::channel(),
        })
    }

    pub(super) fn listeners(&self) -> Vec<Arc<TcpListener>> {
        self.listeners.iter().map(|it| it.0.clone()).collect()
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.listeners.iter().map(|it| it.0.as_fd())
    }

    /// Takes one connection from each port that has one. It is closed if the guest refuses it.
    pub(super) fn accept(&self, sandbox: &mut Sandbox) {
        for (listener, port) in &self.listeners {
            if let Ok((client, _)) = listener.accept()
                && let Ok(call) = sandbox.dial(*port)
            {
                let open = self.open.0.clone();
                let _ = thread::Builder::new().spawn(move || join(&client, call, open));
            }
        }
    }

    pub(super) fn finish(self) {
        let (sender, receiver) = self.open;
        drop(sender);
        let _ = receiver.recv_timeout(LAST_WORDS_TIME);
    }
}

fn join(client: &TcpStream, call: Call, open: Sender<()>) -> Result<()> {
    let guest = &call.answer()?;
    client.set_nodelay(true)?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || carry(client, guest))?;
        carry(guest, client);
        drop(open);
        Ok(())
    })
}

fn carry(mut from: impl Read + AsFd, mut to: impl Write + AsFd) {
    if io::copy(&mut from, &mut to).is_err() {
        let _ = shutdown(from, Shutdown::Read);
    }
    let _ = shutdown(to, Shutdown::Write);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_published_on_loopback_unless_an_address_is_given() {
        for (text, address) in [
            ("80", "127.0.0.1:80"),
            ("0:80", "127.0.0.1:0"),
            ("[::]:8080:80", "[::]:8080"),
        ] {
            let (address, guest_port) = (address.parse().unwrap(), 80);
            assert_eq!(
                Publish::parse(text),
                Ok(Publish {
                    address,
                    guest_port
                })
            );
        }
        for text in ["", "0", "80:", "web:80", "1:70000"] {
            assert!(Publish::parse(text).is_err(), "{text}");
        }
    }
}

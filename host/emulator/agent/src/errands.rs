//! What the outer process does for a program inside, which has no network of its own.
//!
//! The program connects to a port that the tunnel leads out, sends one [`Errand`], and is answered
//! with a `Result<_, String>`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use serde::{Deserialize, Serialize};

use crate::control;

const MAX_FILE_BYTES: u64 = 8 << 20;

/// A request from inside.
#[derive(Debug, Serialize, Deserialize)]
pub enum Errand {
    /// The addresses of a name.
    Resolve(String),
    /// Whether an address is the outer machine's own.
    IsOwn(IpAddr),
    /// After the answer, the stream leads to this address.
    Connect(SocketAddr, Duration),
    /// The start of a file as it is now. The share would give what it has cached.
    Read(OsString),
}

/// The outer machine's network.
#[derive(Clone, Copy, Debug)]
pub struct Outside {
    /// Does [`Errand::Resolve`].
    pub resolve: fn(&str) -> io::Result<Vec<IpAddr>>,
    /// Does [`Errand::IsOwn`].
    pub is_own: fn(IpAddr) -> bool,
}

impl Outside {
    /// Does the errand that `client` sends.
    pub fn serve(self, client: &TcpStream) -> io::Result<()> {
        match control::receive(client)? {
            Errand::Resolve(name) => answer(client, &(self.resolve)(&name)),
            Errand::IsOwn(address) => answer(client, &Ok((self.is_own)(address))),
            Errand::Read(path) => {
                let mut bytes = Vec::new();
                let read =
                    File::open(path).and_then(|it| it.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
                answer(client, &read.map(|_| bytes))
            }
            Errand::Connect(address, time) => match TcpStream::connect_timeout(&address, time) {
                Ok(server) => answer(client, &Ok(())).and_then(|()| join(client, &server)),
                Err(error) => answer::<()>(client, &Err(error)),
            },
        }
    }
}

fn answer<T: Serialize>(client: &TcpStream, outcome: &io::Result<T>) -> io::Result<()> {
    control::send(client, &outcome.as_ref().map_err(ToString::to_string))
}

fn join(client: &TcpStream, server: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || carry(client, server))?;
        carry(server, client);
        Ok(())
    })
}

/// A reset on one side becomes one on the other.
fn carry(mut from: &TcpStream, mut to: &TcpStream) {
    if io::copy(&mut from, &mut to)
        .and_then(|_| to.shutdown(Shutdown::Write))
        .is_err()
    {
        let _ = set_socket_linger(to, Some(Duration::ZERO));
        let _ = rustix::net::connect_unspec(to);
    }
}

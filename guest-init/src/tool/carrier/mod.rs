//! Carries the guest's outward connections to the host, each on two threads of its own.

mod names;
mod packet;
mod relay;

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Builder};
use std::time::Duration;

use keiki_protocol::{Dial, DialAnswer, EGRESS_PORT};
use rustix::io::retry_on_intr;
use rustix::net::{self, RecvFlags, SendFlags};

use self::names::Names;
use self::packet::{MAX_SYN_BYTES, Syn};
use crate::sys;

const STACK_BYTES: usize = 128 << 10;
/// A program that is still there finishes its handshake at once.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Somewhat more than a host admits.
const MAX_CALLS: usize = 1024;

/// A program's own address, and the one that it asked for.
type Ends = (SocketAddr, SocketAddr);

struct Carrier {
    watcher: OwnedFd,
    names: Mutex<Names>,
    /// The first sequence number of each call, and who waits for its connection.
    calls: Mutex<HashMap<Ends, (u32, SyncSender<TcpStream>)>>,
}

pub(super) fn main() -> io::Result<()> {
    // It is the one process of init's that users always see.
    rustix::thread::set_name(c"keiki-network")?;
    sys::ignore_broken_pipes();
    let [listener, watcher, name_server] = sys::network::inherited_sockets();
    let carrier: &Carrier = Box::leak(Box::new(Carrier {
        watcher,
        names: Mutex::default(),
        calls: Mutex::default(),
    }));
    spawn(move || names::serve(&name_server.into(), &carrier.names))?;
    spawn(move || carrier.accept(&listener.into()))?;
    carrier.watch().map(drop)
}

impl Carrier {
    fn watch(&'static self) -> io::Result<Infallible> {
        loop {
            let mut packet = [0; MAX_SYN_BYTES];
            retry_on_intr(|| net::recv(&self.watcher, &mut packet, RecvFlags::empty()))?;
            let Some(syn) = Syn::parse(&packet) else {
                continue;
            };
            let (ends, (post, inbox)) = ((syn.from.into(), syn.to.into()), mpsc::sync_channel(1));
            let mut calls = lock(&self.calls);
            if calls.get(&ends).is_some_and(|it| it.0 == syn.sequence) {
                // The program has sent it again.
                continue;
            }
            let (reset, sequence) = (syn.reset(), syn.sequence);
            let call = move || {
                self.call(&syn, &inbox);
                lock(&self.calls).retain(|key, it| (*key, it.0) != (ends, sequence));
            };
            match calls.len() < MAX_CALLS && spawn(call).is_ok() {
                true => drop(calls.insert(ends, (sequence, post))),
                false => self.inject(&reset),
            }
        }
    }

    fn call(&self, syn: &Syn, inbox: &mpsc::Receiver<TcpStream>) {
        let host = lock(&self.names).behind(*syn.to.ip());
        let port = Some(syn.to.port()).filter(|it| *it != 0);
        let Some(Ok(Some(host))) = host.zip(port).map(|(host, port)| ask(host, port)) else {
            return self.inject(&syn.reset());
        };
        self.inject(&syn.again());
        if let Ok(program) = inbox.recv_timeout(HANDSHAKE_TIME) {
            relay::carry(&program, &host);
        }
    }

    fn accept(&self, listener: &TcpListener) {
        loop {
            let Ok((stream, from)) = listener.accept() else {
                // The guest is out of memory or descriptors, for now.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            let calls = lock(&self.calls);
            if let Some((_, post)) = stream
                .local_addr()
                .ok()
                .and_then(|to| calls.get(&(from, to)))
            {
                let _ = post.try_send(stream);
            }
        }
    }

    /// If it is lost, the program's own timeout ends its wait.
    fn inject(&self, packet: &[u8]) {
        // This address only chooses the route. The packet has its own.
        let loopback = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0);
        let _ = net::sendto(&self.watcher, packet, SendFlags::empty(), &loopback);
    }
}

/// The stream to the host, if that admits the connection or the lookup.
fn ask(host: String, port: u16) -> io::Result<Option<File>> {
    let Some(dial) = (Dial { host, port }).encode() else {
        return Ok(None);
    };
    let (mut stream, mut answer) = (File::from(sys::network::connect_to_host(EGRESS_PORT)?), [0]);
    stream.write_all(&dial)?;
    stream.read_exact(&mut answer)?;
    Ok((answer == [DialAnswer::Admitted as u8]).then_some(stream))
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    Builder::new().stack_size(STACK_BYTES).spawn(work).map(drop)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

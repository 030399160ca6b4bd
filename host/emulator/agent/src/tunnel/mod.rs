//! Carries many TCP connections over one port.
//!
//! QEMU's own forwarding binds its own sockets and brings a whole network with it, and a port for
//! each connection would allow a few dozen. So the connections share a port, which is always read:
//! each may send only what the other end has promised to hold, and a stalled one delays no other.
//!
//! Both ends run this same loop. An end opens a connection for each that its listeners accept, and
//! the other connects it to the destination of the same index. The inner end's only listener
//! is that for errands.

mod connection;
mod wire;

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use self::connection::Connection;
use self::wire::{Frame, Id, Wire};
use crate::errands::Outside;

/// The most connections that are carried at once. Others wait in their listener's queue.
pub const MAX_CONNECTIONS: usize = 1024;

/// The length of a listener's queue: the kernel's default ceiling, `net.core.somaxconn`.
pub const BACKLOG: i32 = 4096;

/// How often to try what no event announces: a descriptor come free, or a slow reader's progress.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

const EVENTS_AT_ONCE: usize = 256;

/// The sources of events other than connections, whose ids count up from zero and from this.
const FIRST_INNER_ID: u64 = 1 << 62;
const PORT: u64 = u64::MAX;
const LISTENER: u64 = PORT - 1;
const FINISH: u64 = PORT - 2;

/// One end of the tunnel. Dropping it resets the connections that have data yet to come.
pub struct Tunnel {
    epoll: OwnedFd,
    wire: Wire,
    listeners: Vec<Arc<TcpListener>>,
    destinations: Vec<SocketAddr>,
    outside: Option<Outside>,
    /// A listener's queue may hold a connection.
    accept_due: bool,
    next_id: u64,
    connections: HashMap<Id, Connection>,
    /// Those of our making that the other end still holds. They count against the limit too.
    open_there: HashSet<Id>,
    finisher: Finisher,
}

/// Tells a running [`Tunnel`] to finish.
#[derive(Clone)]
pub struct Finisher(Arc<OwnedFd>);

impl Finisher {
    /// The tunnel accepts no more, delivers all that the other end's sockets send, and returns.
    pub fn finish(&self) {
        // It fails only if the counter is full, and then it has been said already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl Tunnel {
    /// Makes `port` and `listeners` non-blocking, and gives the latter a queue of [`BACKLOG`].
    pub fn new(
        port: OwnedFd,
        listeners: Vec<Arc<TcpListener>>,
        destinations: Vec<SocketAddr>,
    ) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let finish = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let once = EventFlags::IN | EventFlags::ONESHOT;
        epoll::add(&epoll, &finish, EventData::new_u64(FINISH), once)?;
        watch(&epoll, &port, PORT)?;
        for listener in &listeners {
            net::listen(listener, BACKLOG)?;
            watch(&epoll, listener, LISTENER)?;
        }
        Ok(Self {
            epoll,
            wire: Wire::new(port),
            listeners,
            destinations,
            outside: None,
            accept_due: false,
            next_id: 0,
            connections: HashMap::new(),
            open_there: HashSet::new(),
            finisher: Finisher(Arc::new(finish)),
        })
    }

    /// Makes this the inner end, whose connections have ids of their own.
    #[must_use]
    pub fn inner(mut self) -> Self {
        self.next_id = FIRST_INNER_ID;
        self
    }

    /// Has `outside` serve the connections that the other end opens.
    #[must_use]
    pub fn with_errands(mut self, outside: Option<Outside>) -> Self {
        self.outside = outside;
        self
    }

    /// A handle for another thread.
    pub fn finisher(&self) -> Finisher {
        self.finisher.clone()
    }

    /// Carries connections until the port closes or the tunnel has finished.
    ///
    /// While it finishes, a connection whose reader takes nothing for `patience` is reset.
    pub fn run(mut self, patience: Duration) -> io::Result<()> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match self.carry().and_then(|()| self.drain(patience)) {
            Err(error) if matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn carry(&mut self) -> io::Result<()> {
        loop {
            let must_retry = self.accept().is_err();
            if self.turn(must_retry.then_some(RETRY_INTERVAL))? {
                return Ok(());
            }
        }
    }

    fn drain(&mut self, patience: Duration) -> io::Result<()> {
        let start = Instant::now();
        let mut retried = start;
        loop {
            if retried.elapsed() >= RETRY_INTERVAL {
                // A socket takes more long before it says so.
                for id in Vec::from_iter(self.connections.keys().copied()) {
                    self.advance(id, |_| {});
                }
                retried = Instant::now();
                if start.elapsed() >= patience {
                    self.connections.retain(|_, it| !it.is_stalled(patience));
                }
            }
            self.connections.retain(|_, it| !it.has_delivered_all());
            if self.connections.is_empty() {
                return Ok(());
            }
            self.turn(Some(RETRY_INTERVAL))?;
        }
    }

    /// Sends what is queued, then waits for events and handles them. True means: finish.
    fn turn(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        self.wire.flush()?;
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut events = Vec::with_capacity(EVENTS_AT_ONCE);
        retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref()))?;
        let mut finish = false;
        for epoll::Event { flags, data, .. } in events {
            match data.u64() {
                FINISH => finish = true,
                LISTENER => self.accept_due = true,
                PORT => {
                    for (id, frame, bytes) in self.wire.receive()? {
                        self.obey(id, frame, &bytes);
                    }
                }
                id => self.advance(Id(id), |it| it.on_event(flags.contains(EventFlags::ERR))),
            }
        }
        Ok(finish)
    }

    /// Takes from each listener in turn, for as long as there is room.
    fn accept(&mut self) -> io::Result<()> {
        while self.accept_due && self.connections.len().max(self.open_there.len()) < MAX_CONNECTIONS
        {
            let (id, count) = (Id(self.next_id), self.listeners.len());
            let in_turn = self.listeners.iter().enumerate().cycle();
            let accepted =
                (in_turn.skip(id.0 as usize % count).take(count)).find_map(|(index, listener)| {
                    match listener.accept() {
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
                        outcome => Some((index, outcome)),
                    }
                });
            let Some((index, outcome)) = accepted else {
                self.accept_due = false;
                break;
            };
            self.adopt(id, outcome?.0)?;
            self.next_id += 1;
            self.open_there.insert(id);
            self.wire.send(id, Frame::Open(index));
        }
        Ok(())
    }

    fn obey(&mut self, id: Id, frame: Frame, bytes: &[u8]) {
        match frame {
            Frame::Open(index) => {
                let socket = match self.outside {
                    Some(outside) => start_errand(outside).ok(),
                    None => self
                        .destinations
                        .get(index)
                        .and_then(|it| start_connecting(it).ok()),
                };
                if socket.is_none_or(|socket| self.adopt(id, socket).is_err()) {
                    self.wire.send(id, Frame::Closed);
                }
            }
            Frame::Data(_) => self.advance(id, |it| it.on_data(bytes)),
            Frame::Credit(bytes) => self.advance(id, |it| it.on_credit(bytes)),
            Frame::End => self.advance(id, Connection::on_end),
            Frame::Closed => {
                self.open_there.remove(&id);
                self.advance(id, Connection::on_closed);
            }
        }
    }

    fn adopt(&mut self, id: Id, socket: TcpStream) -> io::Result<()> {
        // The writer has had its chance to gather small writes.
        socket.set_nodelay(true)?;
        watch(&self.epoll, &socket, id.0)?;
        self.connections.insert(id, Connection::new(id, socket));
        Ok(())
    }

    /// Gives a connection its news, and lets it move what it can. News may outlive a connection.
    fn advance(&mut self, id: Id, tell: impl FnOnce(&mut Connection)) {
        if let Some(connection) = self.connections.get_mut(&id) {
            tell(connection);
            if connection.advance(&mut self.wire).is_break() {
                self.connections.remove(&id);
                self.wire.send(id, Frame::Closed);
            }
        }
    }
}

/// Events are edges, so whoever gets one goes on until the call would block, or remembers to.
fn watch(epoll: &OwnedFd, fd: impl AsFd, token: u64) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    let edges = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
    Ok(epoll::add(epoll, fd, EventData::new_u64(token), edges)?)
}

/// A pair of TCP sockets carries a reset, as a Unix pair would not. Nobody else gets to use it.
fn start_errand(outside: Outside) -> io::Result<TcpStream> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    let (far, caller) = listener.accept()?;
    if caller != near.local_addr()? {
        return Err(io::ErrorKind::AddrInUse.into());
    }
    std::thread::Builder::new().spawn(move || outside.serve(&far))?;
    Ok(near)
}

/// A blocking connect would hold up every connection when one listener's queue is full.
fn start_connecting(address: &SocketAddr) -> io::Result<TcpStream> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    match net::connect(&socket, address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}

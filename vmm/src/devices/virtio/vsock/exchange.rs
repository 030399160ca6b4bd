//! Firecracker's convention for a vsock on Unix sockets.
//!
//! A program on the host connects to `PATH` and sends `CONNECT PORT\n`. If the guest accepts, it reads
//! `OK HOST_PORT\n`. A guest that connects to a port of the host reaches the socket `PATH_PORT`.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::{MAX_CONNECTIONS, NO_TIME};

const MAX_LINE_BYTES: usize = 32;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The event data of the listener. Those of callers count up from it.
const LISTENER: u64 = 0;

/// The Unix sockets through which a guest's vsock is reached.
#[derive(Debug)]
pub struct Exchange {
    listener: UnixListener,
    path: PathBuf,
}

impl Exchange {
    /// Listens at `path`, which must not exist.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            path: path.into(),
        })
    }

    /// Where it listens.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Never waits: a listener whose queue is full counts as none.
    pub(super) fn dial(&self, port: u32) -> io::Result<OwnedFd> {
        let mut path = self.path.clone().into_os_string();
        path.push(format!("_{port}"));
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket)
    }
}

/// Tells a caller that the guest has accepted.
pub(super) fn welcome(socket: BorrowedFd<'_>, port: u32) -> io::Result<()> {
    net::send(
        socket,
        format!("OK {port}\n").as_bytes(),
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// Holds the callers that have yet to name a port.
pub(super) struct Lobby {
    pub(super) exchange: Arc<Exchange>,
    /// In the order of their arrival.
    waiting: BTreeMap<u64, OwnedFd>,
    arrivals: u64,
    /// Whether callers may be queued for whom there was no descriptor. They bring no new event.
    pub(super) is_starved: bool,
    events: OwnedFd,
}

impl Lobby {
    const INTEREST: EventFlags = EventFlags::IN
        .union(EventFlags::RDHUP)
        .union(EventFlags::ET);

    pub(super) fn new(exchange: Arc<Exchange>) -> io::Result<Self> {
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(
            &events,
            &exchange.listener,
            EventData::new_u64(LISTENER),
            Self::INTEREST,
        )?;
        Ok(Self {
            exchange,
            waiting: BTreeMap::new(),
            arrivals: LISTENER,
            is_starved: false,
            events,
        })
    }

    /// Those that have now named one, with nothing read beyond their line.
    pub(super) fn callers(&mut self) -> Vec<(u32, OwnedFd)> {
        let (mut buffer, mut callers) = ([MaybeUninit::uninit(); 32], Vec::new());
        if self.is_starved {
            self.admit();
        }
        while let Ok((events @ [_, ..], _)) = epoll::wait(&self.events, &mut buffer, Some(&NO_TIME))
        {
            for event in events {
                match event.data.u64() {
                    LISTENER => self.admit(),
                    id => callers.extend(self.hear(id, event.flags)),
                }
            }
        }
        callers
    }

    fn admit(&mut self) {
        loop {
            let accepted = net::accept_with(&self.exchange.listener, FLAGS);
            self.is_starved = accepted.as_ref().is_err_and(|errno| *errno != Errno::AGAIN);
            let Ok(socket) = accepted else { return };
            if self.waiting.len() == MAX_CONNECTIONS {
                self.waiting.pop_first();
            }
            self.arrivals += 1;
            if epoll::add(
                &self.events,
                &socket,
                EventData::new_u64(self.arrivals),
                Self::INTEREST,
            )
            .is_ok()
            {
                self.waiting.insert(self.arrivals, socket);
            }
        }
    }

    fn hear(&mut self, id: u64, events: EventFlags) -> Option<(u32, OwnedFd)> {
        let (socket, mut buffer) = (self.waiting.remove(&id)?, [0; MAX_LINE_BYTES]);
        let len = match net::recv(&socket, &mut buffer, RecvFlags::PEEK) {
            Err(Errno::AGAIN) => 0,
            peeked => peeked.ok()?.0,
        };
        let Some(end) = buffer.iter().position(|byte| *byte == b'\n') else {
            if len < MAX_LINE_BYTES && !events.contains(EventFlags::RDHUP) {
                self.waiting.insert(id, socket);
            }
            return None;
        };
        let line = buffer.get_mut(..=end)?;
        net::recv(&socket, &mut *line, RecvFlags::empty()).ok()?;
        epoll::delete(&self.events, &socket).ok()?;
        let (verb, port) = str::from_utf8(line).ok()?.trim().split_once(' ')?;
        let port = port.trim().parse().ok()?;
        verb.eq_ignore_ascii_case("CONNECT")
            .then_some((port, socket))
    }
}

impl AsFd for Lobby {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_line_may_come_in_pieces_and_what_follows_it_is_left() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("vsock");
        let mut lobby = Lobby::new(Arc::new(Exchange::bind(&path).unwrap())).unwrap();
        let call = |text: &str| {
            let mut caller = UnixStream::connect(&path).unwrap();
            caller.write_all(text.as_bytes()).unwrap();
            caller
        };
        let (mut slow, _rude, _endless) = (call("conn"), call("HELLO 1\n"), call(&"9".repeat(99)));
        drop(call("CONNECT 1"));
        assert!(lobby.callers().is_empty());
        assert_eq!(lobby.waiting.len(), 1);

        slow.write_all(b"ect 52\r\nhello").unwrap();
        let [(port, socket)] = <[_; 1]>::try_from(lobby.callers()).unwrap();
        let mut rest = [0; 5];
        UnixStream::from(socket).read_exact(&mut rest).unwrap();
        assert_eq!((port, &rest), (52, b"hello"));
    }
}

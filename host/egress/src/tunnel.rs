//! Carries bytes between a guest and a server, through the kernel's pipes and without a copy.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;

use crate::call::{Break, Call, Direction};
use crate::gate::lock;
use crate::hello::Opening;
use crate::socket::Socket;
use crate::uplink::Server;

const PIPE_BYTES: usize = 256 << 10;
const MAX_SPARE_PIPES: usize = 8;

/// Only a connection with bytes under way holds a pipe, so idle ones cost two descriptors and not six.
static SPARE_PIPES: Mutex<Vec<Pipe>> = Mutex::new(Vec::new());

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipe {
    fn take() -> rustix::io::Result<Self> {
        if let Some(spare) = lock(&SPARE_PIPES).pop() {
            return Ok(spare);
        }
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // A user who is over the kernel's allowance keeps the usual size.
        let _ = fcntl_setpipe_size(&writer, PIPE_BYTES);
        Ok(Self { reader, writer })
    }

    /// It must be empty, for the next user is another sandbox.
    fn give_back(self) {
        let mut spares = lock(&SPARE_PIPES);
        if spares.len() < MAX_SPARE_PIPES {
            spares.push(self);
        }
    }
}

/// The server may speak first, so it is heard while the guest's `opening` is awaited.
pub(crate) async fn carry(
    call: &Call,
    server: Server,
    opening: Option<Opening>,
) -> Result<(), Break> {
    let (guest, early) = (&call.guest, server.early);
    let server = Socket::new(server.stream.into_std()?)?;
    // A stream that is cut short ends in a reset, so that the server cannot take it for whole.
    set_socket_linger(&server, Some(Duration::ZERO)).map_err(io::Error::from)?;
    let mut upward = pin!(async {
        let mut opening = match opening {
            Some(opening) => opening,
            None => Opening::read(guest).await?,
        };
        if opening.is_tls() && call.host.name().is_some() {
            opening.check(guest, &call.host).await?;
        }
        pump(call, Direction::FromGuest, opening.0, guest, &server).await?;
        Ok(set_socket_linger(&server, None).map_err(io::Error::from)?)
    });
    let mut downward = pin!(pump(call, Direction::ToGuest, early.into(), &server, guest));
    tokio::select! {
        sent = &mut upward => match sent {
            Err(Break::Objection(objection)) => Err(objection.into()),
            // A server that has stopped reading may still have an answer on its way.
            _ => tokio::select! {
                biased;
                received = downward => Ok(received?),
                () = guest.hangup() => Ok(()),
            },
        },
        received = &mut downward => match received {
            Ok(()) => upward.await,
            Err(error) => Err(error.into()),
        },
    }
}

/// Sends `first`, then all that `from` has, and then the end.
async fn pump(
    call: &Call,
    direction: Direction,
    first: Vec<u8>,
    from: &Socket,
    to: &Socket,
) -> io::Result<()> {
    if !first.is_empty() {
        call.count(direction, first.len())?;
        to.write_all(&first).await?;
    }
    drop(first);
    loop {
        let (pipe, mut left) = from
            .when(Interest::READABLE, |socket| {
                let pipe = Pipe::take()?;
                match splice(
                    socket,
                    None,
                    &pipe.writer,
                    None,
                    PIPE_BYTES,
                    SpliceFlags::NONBLOCK,
                ) {
                    Ok(count) => Ok((pipe, count)),
                    Err(errno) => {
                        pipe.give_back();
                        Err(errno)
                    }
                }
            })
            .await?;
        if left == 0 {
            pipe.give_back();
            to.end_writing();
            return Ok(());
        }
        if let Some(time) = call.count(direction, left)? {
            tokio::time::sleep_until(time).await;
        }
        while left > 0 {
            let send = |socket: std::os::fd::BorrowedFd<'_>| {
                splice(
                    &pipe.reader,
                    None,
                    socket,
                    None,
                    left,
                    SpliceFlags::NONBLOCK,
                )
            };
            left -= to.when(Interest::WRITABLE, send).await?;
        }
        pipe.give_back();
    }
}

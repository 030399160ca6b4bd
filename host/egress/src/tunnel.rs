//! Carries bytes between a guest and a server, through the kernel's pipes and without a copy.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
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

    /// Takes what `socket` has, and says how much that is.
    fn fill(socket: BorrowedFd<'_>) -> rustix::io::Result<(Self, usize)> {
        let pipe = Self::take()?;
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
    }

    fn pour(&self, socket: BorrowedFd<'_>, count: usize) -> rustix::io::Result<usize> {
        splice(
            &self.reader,
            None,
            socket,
            None,
            count,
            SpliceFlags::NONBLOCK,
        )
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
    let end_upward = || {
        server.end_writing();
        set_socket_linger(&server, None).map_err(io::Error::from)
    };
    let mut upward = pin!(send(call, opening, &server));
    let mut downward = pin!(pump(call, Direction::ToGuest, early.into(), &server, guest));
    tokio::select! {
        sent = &mut upward => match sent {
            // A guest that has been reset reads as ended too, but takes no more.
            Ok(()) if guest.is_deaf() => return Err(Break::Reset),
            Ok(()) => end_upward()?,
            // A server that has stopped reading may still have an answer on its way.
            Err(Break::Reset) => {}
            Err(objection) => return Err(objection),
        },
        received = &mut downward => {
            received?;
            guest.end_writing();
            upward.await?;
            return Ok(end_upward()?);
        }
    }
    tokio::select! {
        biased;
        received = downward => Ok(received.map(|()| guest.end_writing())?),
        () = guest.hangup() => Ok(()),
    }
}

async fn send(call: &Call, opening: Option<Opening>, server: &Socket) -> Result<(), Break> {
    let mut opening = match opening {
        Some(opening) => opening,
        None => Opening::read(&call.guest).await?,
    };
    if opening.is_tls() && call.host.name().is_some() {
        opening.check(&call.guest, &call.host).await?;
    }
    Ok(pump(call, Direction::FromGuest, opening.0, &call.guest, server).await?)
}

/// Sends `first`, and then all that `from` has.
async fn pump(
    call: &Call,
    direction: Direction,
    first: Vec<u8>,
    from: &Socket,
    to: &Socket,
) -> io::Result<()> {
    let take_on = async |count: usize| {
        let load = matches!(direction, Direction::FromGuest).then(|| call.gate.meter.upload());
        if let Some(time) = call.count(direction, count)? {
            tokio::time::sleep_until(time).await;
        }
        io::Result::Ok(load)
    };
    if !first.is_empty() {
        let _load = take_on(first.len()).await?;
        to.write_all(&first).await?;
    }
    drop(first);
    loop {
        let (pipe, mut left) = from.when(Interest::READABLE, Pipe::fill).await?;
        if left == 0 {
            pipe.give_back();
            return Ok(());
        }
        let _load = take_on(left).await?;
        while left > 0 {
            left -= to
                .when(Interest::WRITABLE, |it| pipe.pour(it, left))
                .await?;
        }
        pipe.give_back();
    }
}

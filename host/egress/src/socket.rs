//! A socket that several tasks can use at once.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// No event tells a peer that has gone from one that has only ended its side, so that is asked.
const HANGUP_POLL: Duration = Duration::from_secs(1);

pub(crate) struct Socket(AsyncFd<OwnedFd>);

impl Socket {
    pub(crate) fn new(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = socket.into();
        rustix::io::ioctl_fionbio(&socket, true)?;
        #[expect(
            unsafe_code,
            reason = "Tokio has no safe way to watch a bare descriptor"
        )]
        // SAFETY: an OwnedFd stays open, and the same, for as long as it lives.
        Ok(Self(unsafe { AsyncFd::register(socket) }?))
    }

    /// Repeats `call` whenever the socket is ready, until it would not block.
    pub(crate) async fn when<T>(
        &self,
        interest: Interest,
        mut call: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        tokio::task::coop::consume_budget().await;
        self.0.async_io(interest, |it| Ok(call(it.as_fd())?)).await
    }

    pub(crate) async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        std::future::poll_fn(|context| self.poll_read(context, buffer)).await
    }

    pub(crate) async fn read_exact(&self, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            match self.read(buffer).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => buffer = buffer.split_at_mut(count).1,
            }
        }
        Ok(())
    }

    pub(crate) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let count = std::future::poll_fn(|context| self.poll_write(context, bytes)).await?;
            bytes = bytes.split_at(count).1;
        }
        Ok(())
    }

    pub(crate) fn poll_read(
        &self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut guard = ready!(self.0.poll_read_ready(context))?;
            if let Ok(done) =
                guard.try_io(|it| Ok(net::recv(it, &mut *buffer, RecvFlags::empty())?.0))
            {
                return Poll::Ready(done);
            }
        }
    }

    pub(crate) fn poll_write(
        &self,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut guard = ready!(self.0.poll_write_ready(context))?;
            if let Ok(done) = guard.try_io(|it| Ok(net::send(it, bytes, SendFlags::NOSIGNAL)?)) {
                return Poll::Ready(done);
            }
        }
    }

    pub(crate) fn end_writing(&self) {
        // It fails only if the peer has gone.
        let _ = net::shutdown(self, Shutdown::Write);
    }

    /// Whether the peer of a Unix socket can be sent no more.
    pub(crate) fn is_deaf(&self) -> bool {
        net::send(self, &[], SendFlags::NOSIGNAL).is_err()
    }

    /// Returns once it [is](Self::is_deaf).
    pub(crate) async fn hangup(&self) {
        while !self.is_deaf() {
            tokio::time::sleep(HANGUP_POLL).await;
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}

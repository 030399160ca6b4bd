//! The guest's side of a call as a stream, with its bytes counted and paced.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep_until};

use crate::call::{Call, Direction};
use crate::hello::Opening;

pub(super) struct Guest {
    call: Arc<Call>,
    unread: Bytes,
    reading: Rest,
    writing: Rest,
}

impl Guest {
    pub(super) fn new(call: Arc<Call>, opening: Opening) -> io::Result<Self> {
        let mut reading = Rest(None);
        reading.after(&call, Direction::FromGuest, opening.0.len())?;
        Ok(Self {
            call,
            unread: opening.0.into(),
            reading,
            writing: Rest(None),
        })
    }
}

/// The wait that one direction owes to the limit on bandwidth.
struct Rest(Option<Pin<Box<Sleep>>>);

impl Rest {
    fn after(&mut self, call: &Call, direction: Direction, bytes: usize) -> io::Result<()> {
        if bytes > 0 {
            self.0 = call
                .count(direction, bytes)?
                .map(|time| Box::pin(sleep_until(time)));
        }
        Ok(())
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        (self.0.as_mut()).map_or(Poll::Ready(()), |sleep| sleep.as_mut().poll(context))
    }
}

impl AsyncRead for Guest {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            call,
            unread,
            reading,
            ..
        } = self.get_mut();
        if !unread.is_empty() {
            buffer.put_slice(&unread.split_to(unread.len().min(buffer.remaining())));
            return Poll::Ready(Ok(()));
        }
        ready!(reading.poll(context));
        let count = ready!(call.guest.poll_read(context, buffer.initialize_unfilled()))?;
        reading.after(call, Direction::FromGuest, count)?;
        buffer.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Guest {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { call, writing, .. } = self.get_mut();
        ready!(writing.poll(context));
        let count = ready!(call.guest.poll_write(context, bytes))?;
        Poll::Ready(
            writing
                .after(call, Direction::ToGuest, count)
                .map(|()| count),
        )
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.call.guest.end_writing();
        Poll::Ready(Ok(()))
    }
}

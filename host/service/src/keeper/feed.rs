//! A job's events on their way to one reader.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use keiki_sandbox::{Outcome, Stream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::handle::Bell;
use crate::error::{Refusal, Reply};

/// With so much unread, a job is held back.
const MAX_UNREAD_BYTES: usize = 256 << 10;
/// What a piece costs beside its bytes.
const PIECE_BYTES: usize = 128;

#[derive(Clone)]
pub(crate) enum Piece {
    /// With its first process's id in the guest.
    Started(u32),
    Output(Stream, Bytes),
    End(Outcome),
}

impl Piece {
    fn cost(&self) -> usize {
        match self {
            Self::Output(_, bytes) => PIECE_BYTES + bytes.len(),
            Self::Started(_) | Self::End(_) => PIECE_BYTES,
        }
    }
}

pub(crate) struct Feed {
    pieces: UnboundedReceiver<Piece>,
    unread: Arc<AtomicUsize>,
    bell: Bell,
}

pub(super) struct Feeder {
    pieces: UnboundedSender<Piece>,
    unread: Arc<AtomicUsize>,
}

pub(super) fn feed(bell: &Bell) -> (Feeder, Feed) {
    let ((sender, pieces), unread) = (unbounded_channel(), Arc::<AtomicUsize>::default());
    let feeder = Feeder {
        pieces: sender,
        unread: unread.clone(),
    };
    (
        feeder,
        Feed {
            pieces,
            unread,
            bell: bell.clone(),
        },
    )
}

impl Feeder {
    pub(super) fn push(&self, piece: &Piece) {
        self.unread.fetch_add(piece.cost(), SeqCst);
        let _ = self.pieces.send(piece.clone());
    }

    pub(super) fn is_full(&self) -> bool {
        self.unread.load(SeqCst) >= MAX_UNREAD_BYTES
    }

    pub(super) fn is_read(&self) -> bool {
        !self.pieces.is_closed()
    }
}

impl Feed {
    /// Fails if the sandbox has gone first.
    pub(crate) async fn next(&mut self) -> Reply<Piece> {
        let piece = self.pieces.recv().await.ok_or_else(Refusal::gone)?;
        if self.unread.fetch_sub(piece.cost(), SeqCst) >= MAX_UNREAD_BYTES {
            self.bell.ring();
        }
        Ok(piece)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        if !self.pieces.is_closed() {
            self.pieces.close();
            self.bell.ring();
        }
    }
}

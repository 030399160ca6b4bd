//! A job's events on their way to one reader.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use keiki_sandbox::egress::Event;
use keiki_sandbox::{JobId, Outcome, Stream};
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
    /// What the sandbox was denied while the job ran. It comes just before the end.
    Denied(Vec<Event>),
    End(Outcome),
}

impl Piece {
    fn cost(&self) -> usize {
        match self {
            Self::Output(_, bytes) => PIECE_BYTES + bytes.len(),
            Self::Started(_) | Self::Denied(_) | Self::End(_) => PIECE_BYTES,
        }
    }
}

/// Lines for the standard error of a client who cannot change the policy.
pub(crate) fn explain(denied: &[Event]) -> String {
    let line =
        |it: &Event| format!("keiki: {it}\n").replacen("; --allow", "; the operator's --allow", 1);
    denied.iter().map(line).collect()
}

pub(crate) struct Feed {
    pub(crate) id: JobId,
    /// The job's id in the audit log.
    pub(crate) run: String,
    pieces: UnboundedReceiver<Piece>,
    unread: Arc<AtomicUsize>,
    bell: Bell,
}

pub(super) struct Feeder {
    pieces: UnboundedSender<Piece>,
    unread: Arc<AtomicUsize>,
}

pub(super) fn feed(bell: &Bell, id: JobId, run: String) -> (Feeder, Feed) {
    let ((sender, pieces), unread) = (unbounded_channel(), Arc::<AtomicUsize>::default());
    let feeder = Feeder {
        pieces: sender,
        unread: unread.clone(),
    };
    (
        feeder,
        Feed {
            id,
            run,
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

    /// Whether [`next`](Self::next) would wait.
    pub(crate) fn is_waiting(&self) -> bool {
        self.pieces.is_empty() && !self.pieces.is_closed()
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

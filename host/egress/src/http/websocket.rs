//! A WebSocket (RFC 6455), with the echoes in its server's messages hidden.
//!
//! An echo may span the frames of a message, so those are cut anew, as section 5.4 allows.

use std::io;
use std::sync::Arc;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, copy, split};

use crate::broker::{Echoes, Scrubber};

const FINAL: u8 = 0x80;
const EXTENDED: u8 = 0x70;
const CONTROL: u8 = 0x08;
const CONTINUATION: u8 = 0x00;
const MAX_SHORT_BYTES: u8 = 125;
const WORD_FOLLOWS: u8 = 126;
const QUADWORD_FOLLOWS: u8 = 127;
const PIECE_BYTES: u64 = 256 << 10;

/// Both connections, once their HTTP is over.
pub(super) struct Upgrade {
    pub(super) guest: OnUpgrade,
    pub(super) server: OnUpgrade,
    pub(super) echoes: Arc<Echoes>,
}

impl Upgrade {
    pub(super) async fn carry(self) -> hyper::Result<()> {
        let (mut from_guest, mut to_guest) = split(TokioIo::new(self.guest.await?));
        let (mut from_server, mut to_server) = split(TokioIo::new(self.server.await?));
        let upward = async {
            copy(&mut from_guest, &mut to_server).await?;
            to_server.shutdown().await
        };
        let downward = async {
            match self.echoes.is_empty() {
                true => drop(copy(&mut from_server, &mut to_guest).await?),
                false => scrub(BufReader::new(from_server), &mut to_guest, self.echoes).await?,
            }
            to_guest.shutdown().await
        };
        // The protocol has a closing frame of its own, by which each side knows a clean end.
        tokio::select! {
            _ = upward => Ok(()),
            _ = downward => Ok(()),
        }
    }
}

pub(crate) async fn scrub(
    mut server: impl AsyncRead + Unpin,
    mut guest: impl AsyncWrite + Unpin,
    echoes: Arc<Echoes>,
) -> io::Result<()> {
    let mut scrubber = Scrubber::new(echoes.clone());
    while let Ok(first) = server.read_u8().await {
        let mut left = match server.read_u8().await? {
            length @ ..=MAX_SHORT_BYTES if first & EXTENDED == 0 => length.into(),
            WORD_FOLLOWS if first & (EXTENDED | CONTROL) == 0 => server.read_u16().await?.into(),
            QUADWORD_FOLLOWS if first & (EXTENDED | CONTROL) == 0 => server.read_u64().await?,
            // It is masked, compressed or malformed.
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        let mut opcode = first & !FINAL;
        loop {
            let mut piece = vec![0; left.min(PIECE_BYTES) as usize];
            left -= server.read_exact(&mut piece).await? as u64;
            let last = if left == 0 { first & FINAL } else { 0 };
            if first & CONTROL != 0 {
                echoes.hide(&mut piece);
            } else {
                piece = scrubber.push(&piece);
                if last == FINAL {
                    piece.extend(scrubber.finish());
                }
            }
            guest.write_all(&frame(last | opcode, &piece)).await?;
            guest.flush().await?;
            opcode = CONTINUATION;
            if left == 0 {
                break;
            }
        }
    }
    Ok(())
}

fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    match (u8::try_from(payload.len()), u16::try_from(payload.len())) {
        (Ok(length @ ..=MAX_SHORT_BYTES), _) => [&[first, length], payload].concat(),
        (_, Ok(length)) => [&[first, WORD_FOLLOWS], &length.to_be_bytes(), payload].concat(),
        _ => [
            &[first, QUADWORD_FOLLOWS][..],
            &(payload.len() as u64).to_be_bytes(),
            payload,
        ]
        .concat(),
    }
}

//! All of a job's events, for a client that wants one answer.

use keiki_sandbox::egress::Event;
use keiki_sandbox::{Captured, Outcome, Stream};

use super::{Feed, Piece};
use crate::error::Reply;

pub(crate) struct Gathered {
    pub(crate) run: String,
    pub(crate) outcome: Outcome,
    pub(crate) stdout: Captured,
    pub(crate) stderr: Captured,
    pub(crate) results: Captured,
    pub(crate) denied: Vec<Event>,
}

impl Feed {
    pub(crate) async fn gather(mut self) -> Reply<Gathered> {
        let ([mut stdout, mut stderr, mut results], mut denied) =
            (<[Captured; 3]>::default(), Vec::new());
        loop {
            match self.next().await? {
                Piece::Started(_) => {}
                Piece::Output(Stream::Stdout, bytes) => stdout.push(&bytes),
                Piece::Output(Stream::Stderr, bytes) => stderr.push(&bytes),
                Piece::Output(_, bytes) => results.push(&bytes),
                Piece::Denied(events) => denied = events,
                Piece::End(outcome) => {
                    let run = std::mem::take(&mut self.run);
                    return Ok(Gathered {
                        run,
                        outcome,
                        stdout,
                        stderr,
                        results,
                        denied,
                    });
                }
            }
        }
    }
}

//! What the `frames` target in `fuzz/` does to a session. It panics when it has found a fault.

#![allow(
    clippy::unwrap_used,
    reason = "a panic is how a fuzzer learns of a fault"
)]

use std::io::{Read, Write};

use keiki_protocol::{Event as Frame, HEADER_BYTES};
use serde::{Deserialize, Serialize};

use super::*;
use crate::output::Collector;

/// Bounds the time that one step takes.
const MAX_FLOOD_BYTES: usize = 2 * WINDOW;

/// One thing that the caller or the guest does. Jobs count from 1.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// The caller starts a command, or a cell that may be the interpreter's last.
    Start(Option<bool>),
    /// It gives a job this much input.
    Input(u8, u16),
    /// It pings.
    Ping,
    /// It takes all the events of one job, or of all.
    Take(Option<u8>),
    /// The guest sends these bytes, and then so many more times.
    Hear(Vec<u8>, u8),
    /// It sends a job's stream this much output.
    Flood(u8, u8, u32),
    /// It reads what the host has sent.
    GuestReads,
}

struct Conversation {
    session: Session,
    guest: UnixStream,
    sent: Decoder,
    started: u32,
    running: BTreeMap<JobId, Collector>,
}

/// Takes a session through `steps`, until it gives up on the guest. The caller must get events for
/// running jobs alone, with no more output than a window and no text that could drive a terminal.
pub fn converse(steps: &[Step]) {
    let (near, guest) = UnixStream::pair().unwrap();
    guest.set_nonblocking(true).unwrap();
    let mut talk = Conversation {
        session: Session::new(near),
        guest,
        sent: Decoder::new(),
        started: 0,
        running: BTreeMap::new(),
    };
    if let Err(Broken::Protocol(what)) = steps.iter().try_for_each(|step| talk.perform(step)) {
        assert_is_printable(&what);
    }
    talk.take(None);
}

fn assert_is_printable(text: &str) {
    assert!(!text.contains(|it: char| it.is_control() && it != '\t'));
}

impl Conversation {
    fn perform(&mut self, step: &Step) -> Result<(), Broken> {
        let job = |number: &u8| JobId((*number).into());
        match step {
            Step::Start(cell) => {
                self.started += 1;
                let (id, user) = (JobId(self.started), "user".into());
                let context = Context::unnamed(crate::Language::Python);
                let turn = cell.map(|is_last| Turn {
                    context,
                    user,
                    is_last,
                });
                self.session
                    .track(id, turn, Some(Duration::from_secs(3600)));
                self.running.insert(id, Collector::default());
            }
            Step::Input(number, len) => {
                (self.session).write_input(job(number), &vec![0; (*len).into()]);
            }
            Step::Ping => self.session.tell(&Request::Ping),
            Step::Take(only) => self.take(only.as_ref().map(job)),
            Step::Hear(bytes, more) => self.hear(&bytes.repeat(usize::from(*more) + 1))?,
            Step::Flood(number, stream, len) => {
                let output = vec![0; *len as usize % MAX_FLOOD_BYTES];
                let mut bytes = Vec::with_capacity(output.len() + 8 * HEADER_BYTES);
                for chunk in output.chunks(MAX_DATA_BYTES) {
                    let frame = match stream % 2 {
                        0 => Frame::Stdout(job(number), chunk),
                        _ => Frame::Stderr(job(number), chunk),
                    };
                    frame.encode(&mut bytes).unwrap();
                }
                self.hear(&bytes)?;
            }
            Step::GuestReads => {
                self.session.flush();
                while let Ok(1..) = self.sent.fill(|space| self.guest.read(space)) {
                    while self.sent.next_request().unwrap().is_some() {}
                }
            }
        }
        Ok(())
    }

    fn hear(&mut self, mut bytes: &[u8]) -> Result<(), Broken> {
        while !bytes.is_empty() {
            bytes = bytes.split_at(self.guest.write(bytes).unwrap()).1;
            while rustix::io::ioctl_fionread(&self.session.stream).unwrap() > 0 {
                self.session.exchange(None, &[])?;
            }
        }
        Ok(())
    }

    fn take(&mut self, only: Option<JobId>) {
        let mut held = BTreeMap::<_, usize>::new();
        while let Some(event) = self.session.take_event(only) {
            let (Event::Output(id, ..)
            | Event::InputRoom(id)
            | Event::Started(id, _)
            | Event::Finished(id, _)) = event;
            assert!(only.is_none_or(|it| it == id));
            if let Event::Output(_, stream, bytes) = &event {
                let total = held.entry((id, *stream as usize)).or_default();
                *total += bytes.len();
                assert!(*total <= WINDOW);
            }
            if let Some(output) = self.running.get_mut(&id).unwrap().take(event) {
                self.running.remove(&id);
                assert_is_printable(output.outcome.error.as_deref().unwrap_or_default());
                output.value();
            }
        }
    }
}
